//! How ranks find each other, and what carries their connections.
//!
//! A rank's [`Endpoint`] runs a control thread that serves its peers' requests, off the data path. Within a node, a
//! connection's memory belongs to its receiver, and the sender asks for it on first use. Across a network each end
//! has its own, and the two are [`Relayed`].
//!
//! The folders are layers, in the order that `docs/architecture.md` gives. Each uses only those below it.

mod bootstrap;
mod collnet;
mod config;
mod connection;
mod control;
mod endpoint;
mod fault;
mod health;
mod job;
mod local;
mod net;
mod os;
mod rank;
#[cfg(test)]
mod tests;
mod topology;

pub use bootstrap::InitParams;
pub use bootstrap::directory::Directory;
pub use collnet::Reducer;
pub use config::id::JobId;
pub use config::{
    Family, FifoLayout, Filter, Options, ReducerSecret, SendLimits, ServerList, Settings, Transport,
};
pub use connection::{Connection, ConnectionKey, Pumped, Relayed};
pub use control::{Borrowed, Need, Wait};
pub use endpoint::{ChildInfo, Endpoint, ShrinkState};
pub use fault::{ErrorKind, Fault};
pub use health::abort::AbortFlag;
pub use health::stall::Stall;
pub use job::history::{CallFormatter, Lane, Record};
pub use job::member::{Gpu, Nvlink, PeerAccess};
pub use job::members::{Members, Path};
pub use job::rails::NicShare;
pub use local::memory::{
    Allocation, Borrower, DmaBuf, Export, HostMemory, Memory, PoolRequest, Registrable, Segment,
    Ticket,
};
pub use local::shared_buffers::{SharedAllocation, Window};
pub use net::ib::usable_ports as usable_rdma_ports;
pub use net::interface::{Interface, InterfaceChoice, default_address};
pub use net::{GpuState, Proxy};
pub use os::interrupt::{interruptible, is_interrupted, is_interruptible};
pub use os::{DefaultFloatMode, Moment, lock, warn, warn_once};
pub use rank::{Handle, LocalDevice};
pub use topology::{Distance, Fabric, Hardware, P2pLevel, Port};
