//! The CPU's protocols and reductions.

mod cache;
mod cursor;
mod distance;
mod fast_path;
pub mod fifo;
mod ipc_registration;
mod links;
mod memory;
mod recording;
pub mod reduce;
pub mod registration;
mod slice;
pub mod stage;
mod stream;
mod wait_reason;

pub use cache::{bypasses_cache, looks_ahead};
pub use cursor::{Cursor, Stop, Turn, Work};
pub use fast_path::FastPath;
pub use ipc_registration::IpcRegistration;
pub use links::{Link, Links};
pub use memory::{Mapped, Memory};
pub use recording::{Direction, Recorder, Role};
pub use stream::Stream;
pub use wait_reason::WaitReason;
