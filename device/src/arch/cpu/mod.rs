//! The CPU's protocols and reductions.

mod cache;
mod distance;
mod express;
pub mod fifo;
pub mod grant;
mod lack;
mod links;
mod loan;
mod memory;
mod recording;
pub mod reduce;
mod slice;
mod stream;
mod task;

pub use cache::{looks_ahead, streams};
pub use distance::{SHIFTED_WIDELY_WITHIN, SHIFTED_WITHIN};
pub use express::{Express, Move};
pub use lack::Lack;
pub use links::{Link, Links};
pub use loan::Loan;
pub use memory::{Mapped, Memory};
pub use recording::{Direction, Role};
pub use stream::Stream;
pub use task::{Stop, Task, Turn, Work};
