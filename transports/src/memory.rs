//! What a backend must provide for its connections, and the CPU's provider.

use std::any::Any;
use std::fmt::Debug;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::fault::Fault;
use crate::region::Region;

/// Memory that a rank's kernels can use.
#[derive(Clone, Debug)]
pub struct Allocation {
    /// Its start, as kernels see it: a multiple of 128.
    pub address: u64,
    /// Keeps it valid.
    pub owner: Arc<dyn Any + Send + Sync>,
}

impl Allocation {
    /// The part that follows so many bytes.
    pub(crate) fn after(&self, offset: usize) -> Self {
        Self {
            address: self.address + offset as u64,
            owner: Arc::clone(&self.owner),
        }
    }
}

/// Tells another process where to find an allocation.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ticket {
    /// Names a larger block.
    pub handle: Vec<u8>,
    /// Where the allocation starts in it.
    pub offset: u64,
}

/// An allocation, and what another process needs to map it.
#[derive(Debug)]
pub struct Export {
    /// As this rank sees it.
    pub allocation: Allocation,
    /// Where it is.
    pub ticket: Ticket,
    /// Travels with the ticket.
    pub file: Arc<OwnedFd>,
}

/// Where a rank's connections lie. Any thread may call it, the control thread included.
///
/// New memory holds `len` zeros, or `initial` if that is not empty.
pub trait Memory: Debug + Send + Sync {
    /// Memory for ranks of this process.
    fn allocate(&self, len: usize, initial: &[u8]) -> Result<Allocation, Fault>;

    /// Memory that another process can [`import`](Self::import).
    fn export(&self, len: usize, initial: &[u8]) -> Result<Export, Fault>;

    /// Maps a peer's export.
    fn import(&self, ticket: &Ticket, file: OwnedFd, len: usize) -> Result<Allocation, Fault>;

    /// Lets kernels reach memory from [`HostMemory`].
    fn adopt(&self, host: Allocation, len: usize) -> Result<Allocation, Fault>;
}

/// The host's own memory.
#[derive(Debug)]
pub struct HostMemory;

impl Memory for HostMemory {
    fn allocate(&self, len: usize, initial: &[u8]) -> Result<Allocation, Fault> {
        Ok(Region::private(len)?.holding(initial))
    }

    fn export(&self, len: usize, initial: &[u8]) -> Result<Export, Fault> {
        let (region, file) = Region::shareable(len)?;
        Ok(Export {
            allocation: region.holding(initial),
            ticket: Ticket::default(),
            file: Arc::new(file),
        })
    }

    fn import(&self, _: &Ticket, file: OwnedFd, len: usize) -> Result<Allocation, Fault> {
        Ok(Region::import(&file, len)?.holding(&[]))
    }

    fn adopt(&self, host: Allocation, _: usize) -> Result<Allocation, Fault> {
        Ok(host)
    }
}
