//! How ranks find each other, and where the memory of their connections lives.
//!
//! A rank's [`Endpoint`] runs a control thread that answers its peers, off the data path. A connection's
//! memory belongs to its receiver; the sender asks for it on first use.

mod bootstrap;
mod connection;
mod control;
mod endpoint;
mod fault;
mod filter;
mod hardware;
mod history;
mod id;
mod inbox;
mod members;
mod memory;
mod network;
mod options;
mod region;

pub use connection::{Route, Settings, Transport};
pub use endpoint::{Endpoint, Handle, Seat};
pub use fault::{ErrorKind, Fault};
pub use filter::Filter;
pub use hardware::{Distance, Hardware, Location};
pub use history::{Lane, Record};
pub use id::JobId;
pub use members::{Gpu, Members, Path};
pub use memory::{Allocation, Export, HostMemory, Memory, Ticket};
pub use options::{Family, Options};
