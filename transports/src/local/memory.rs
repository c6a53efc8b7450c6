//! What a backend must provide for its connections, and the CPU's provider.

use std::any::Any;
use std::fmt::Debug;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::region::Region;
use crate::fault::Fault;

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

/// How a NIC's driver can be told of some of a GPU's memory.
#[derive(Clone, Debug)]
pub struct DmaBuf {
    /// Stands for a larger block.
    pub file: Arc<OwnedFd>,
    /// Where the memory starts in it.
    pub offset: u64,
}

/// A GPU's memory that a NIC can register, with its dma-buf or why it has none.
pub type Registrable = (Allocation, Result<DmaBuf, String>);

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

/// A piece of a GPU's memory that its rank lends, and its place in that rank's *window*: a range of addresses that each
/// peer keeps for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Segment {
    /// The loan that it is part of. A rank never uses a number twice.
    pub loan: u64,
    /// Where it starts in the window.
    pub offset: u64,
    /// Its bytes.
    pub len: u64,
}

/// A GPU rank's windows on its peers' memory.
pub trait Borrower: Sync {
    /// Unmaps some of a lender's segments, and then maps others, saying of each how that went. That can wait for running
    /// kernels, so it does nothing and returns `None` unless the rank's pause within `patience`.
    fn remap(
        &self,
        lender: usize,
        old: &[Segment],
        new: &[(Segment, OwnedFd)],
        patience: Duration,
    ) -> Option<Vec<Result<(), Fault>>>;
}

/// Asks the peer that made a ticket for the descriptor of its [pool](Memory::pool).
pub type PoolRequest<'a> = &'a dyn Fn() -> Result<OwnedFd, Fault>;

/// Where a rank's connections lie. Any thread may call it, and no call waits for a kernel unless it says so.
///
/// New memory holds `len` zeros, or `initial` if that is not empty.
pub trait Memory: Debug + Send + Sync {
    /// Memory for ranks of this process.
    fn allocate(&self, len: usize, initial: &[u8]) -> Result<Allocation, Fault>;

    /// Memory that another process can [`import`](Self::import).
    fn export(&self, len: usize, initial: &[u8]) -> Result<Export, Fault>;

    /// [`Self::export`] for the control thread. Returns `None` if that would need a driver call or a lock that is held.
    fn export_at_once(&self, _len: usize) -> Option<Export> {
        None
    }

    /// The descriptor of the pool that its exports come from, once there is one.
    fn pool(&self) -> Option<Arc<OwnedFd>> {
        None
    }

    /// Maps a peer's export.
    fn import(
        &self,
        ticket: &Ticket,
        file: OwnedFd,
        len: usize,
        pool: PoolRequest<'_>,
    ) -> Result<Allocation, Fault>;

    /// What maps the buffers that peers lend, on a GPU.
    fn borrower(&self) -> Option<&dyn Borrower> {
        None
    }

    /// Sets aside memory that a NIC can register. It may wait for kernels, so it is for start-up.
    fn reserve_for_rdma(&self, _len: usize) -> Result<(), Fault> {
        Ok(())
    }

    /// Memory that a NIC can register. Beyond the reserve, it fails if the rank's kernels go on for `patience`.
    fn allocate_for_rdma(&self, len: usize, _patience: Duration) -> Result<Registrable, Fault> {
        Ok((self.allocate(len, &[])?, Err("it is the host's".into())))
    }

    /// Lets kernels reach host memory. It may wait for kernels, so only the rank's own thread calls it.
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

    fn import(
        &self,
        _: &Ticket,
        file: OwnedFd,
        len: usize,
        _: PoolRequest<'_>,
    ) -> Result<Allocation, Fault> {
        Ok(Region::import(&file, len)?.holding(&[]))
    }

    fn adopt(&self, host: Allocation, _: usize) -> Result<Allocation, Fault> {
        Ok(host)
    }
}
