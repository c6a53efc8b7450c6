//! Device, pinned, imported and mapped memory.

mod allocation;
mod calls;
mod copy;
mod directory;
mod host;
mod ipc;
mod multicast;
mod object;
mod pages;
mod physical;
mod pool;
mod reservation;
mod shareable;
mod team;
mod window;

pub(crate) use allocation::Allocation;
pub(crate) use calls::AccessDescription;
pub(crate) use copy::{End, Fill, Transfer};
pub(crate) use directory::{Directory, View};
pub(crate) use ipc::IpcHandle;
pub(crate) use multicast::MulticastProperties;
pub(crate) use object::Object;
pub(crate) use physical::MemoryProperties;
pub(crate) use pool::PoolProperties;
