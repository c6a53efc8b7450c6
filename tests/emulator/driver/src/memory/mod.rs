//! Device, pinned and imported memory.

mod allocation;
mod calls;
mod copy;
mod directory;
mod host;
mod ipc;
mod pages;

pub use allocation::Allocation;
pub use calls::AccessDescription;
pub use copy::{End, Fill, Transfer};
pub use directory::{Directory, View};
pub use ipc::IpcHandle;
