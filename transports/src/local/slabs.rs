//! Host memory for a GPU rank's connections.
//!
//! Pinning memory can wait for the GPU's running kernels. So connections are cut from slabs, and each slab is pinned
//! once: the first at start-up, and any other by the rank's own call. Making a slab needs no call of the driver's, so a
//! peer that asks for a connection never waits for this rank's kernels.

use std::os::fd::OwnedFd;

use roundel_device::wire::Protocol;
use rustix::param::page_size;

use super::memory::{Allocation, Ticket};
use super::region::Region;
use crate::config::Transport;
use crate::fault::{ErrorKind, Fault};
use crate::job::members::Members;

/// Away from NVLink, the planner gives a collective four channels, and a send as many.
const USUAL_CONNECTIONS: usize = 8;
/// The most that a rank reserves for SHM, and again for the network.
const MOST_RESERVED: usize = 128 << 20;
/// Ranks that share a context cannot count on pinning later, since one's kernel may be waiting for another's launch.
/// They reserve more, and enough for every channel if the buffers are small.
const MOST_RESERVED_IF_SHARING: usize = 256 << 20;
const MOST_FOR_EVERY_CHANNEL: usize = 8 << 20;
const LONGEST_LATER_SLAB: usize = 64 << 20;

/// The length of the first slab that a receiver makes for one sender over SHM.
pub(crate) fn shm_reserve(members: &Members, [sender, receiver]: [usize; 2]) -> usize {
    let is_sharing = members.shares_context(sender) || members.shares_context(receiver);
    let senders = count_peers(members, receiver, |transport| transport == Transport::Shm);
    // LL128 is never used over SHM.
    reserve(
        members,
        &[Protocol::Simple, Protocol::Ll],
        senders,
        is_sharing,
    ) / senders.max(1)
}

/// The length of a rank's first slab for its ends of connections over networks. It is zero if it has none.
pub(crate) fn network_reserve(members: &Members, rank: usize) -> usize {
    let peers = count_peers(members, rank, Transport::is_network)
        + usize::from(members.settings().reducers.count > 0);
    reserve(
        members,
        Protocol::ALL,
        2 * peers,
        members.shares_context(rank),
    )
}

fn count_peers(members: &Members, rank: usize, is_counted: impl Fn(Transport) -> bool) -> usize {
    let peers = (0..members.settings().ranks).filter(|&peer| peer != rank);
    peers
        .filter(|&peer| is_counted(members.path(rank, peer).transport))
        .count()
}

/// The bytes to reserve for so many links, each of which goes one way.
fn reserve(members: &Members, protocols: &[Protocol], links: usize, is_sharing: bool) -> usize {
    let settings = members.settings();
    let each: usize = (protocols.iter())
        .map(|&protocol| footprint(settings.fifo(protocol).size()))
        .sum();
    if !is_sharing {
        return (links * USUAL_CONNECTIONS * each).min(MOST_RESERVED);
    }
    // A channel can have two connections for collectives, and one for sends.
    let for_every_channel = 3 * settings.max_blocks.unwrap_or(0) as usize * each;
    let per_link = (USUAL_CONNECTIONS * each).max(for_every_channel.min(MOST_FOR_EVERY_CHANNEL));
    (links * per_link).min(MOST_RESERVED_IF_SHARING)
}

/// A NIC registers whole pages, so connections share none.
fn footprint(len: usize) -> usize {
    len.next_multiple_of(page_size())
}

#[derive(Debug)]
struct Slab {
    memory: Allocation,
    len: usize,
    used: usize,
    /// Until the sender has fetched it.
    file: Option<OwnedFd>,
}

/// Zeroed memory that is never reused.
#[derive(Debug)]
pub(crate) struct Slabs {
    is_shared: bool,
    first_len: usize,
    slabs: Vec<Slab>,
}

impl Slabs {
    pub(crate) fn new(is_shared: bool, first_len: usize) -> Self {
        Self {
            is_shared,
            first_len,
            slabs: Vec::new(),
        }
    }

    /// Makes the first slab if there is none, and gives its start.
    pub(crate) fn first(&mut self) -> Result<(Allocation, Ticket), Fault> {
        if self.slabs.is_empty() {
            self.grow(self.first_len)?;
        }
        Ok((self.slabs[0].memory.clone(), ticket(0, 0)))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.slabs.is_empty()
    }

    /// Returns `None` if that would need another slab.
    pub(crate) fn take_at_once(&mut self, len: usize) -> Option<(Allocation, Ticket)> {
        let len = footprint(len);
        let index = (self.slabs.iter()).position(|slab| slab.len - slab.used >= len)?;
        let slab = &mut self.slabs[index];
        slab.used += len;
        let offset = slab.used - len;
        Some((slab.memory.after(offset), ticket(index, offset)))
    }

    /// `len` bytes, which begin with `initial`.
    pub(crate) fn take(
        &mut self,
        len: usize,
        initial: &[u8],
    ) -> Result<(Allocation, Ticket), Fault> {
        self.first()?;
        let (memory, ticket) = loop {
            match self.take_at_once(len) {
                Some(taken) => break taken,
                None => {
                    // Doubling keeps the slabs few.
                    let so_far: usize = self.slabs.iter().map(|slab| slab.len).sum();
                    let connections = so_far.min(LONGEST_LATER_SLAB) / footprint(len);
                    self.grow(connections.max(1) * footprint(len))?;
                }
            }
        };
        let start = std::ptr::with_exposed_provenance_mut::<u8>(memory.address as usize);
        // SAFETY: these `len` bytes of the slab have been given to nobody else.
        unsafe { start.copy_from_nonoverlapping(initial.as_ptr(), initial.len().min(len)) };
        Ok((memory, ticket))
    }

    /// The descriptor of a ticket's slab, the first time that it is asked for.
    pub(crate) fn take_file(&mut self, ticket: &Ticket) -> Option<OwnedFd> {
        self.slabs.get_mut(slab_of(ticket).ok()?)?.file.take()
    }

    fn grow(&mut self, len: usize) -> Result<(), Fault> {
        let len = footprint(len.max(1));
        let (region, file) = match self.is_shared {
            true => Region::shareable(len).map(|(region, file)| (region, Some(file)))?,
            false => (Region::private(len)?, None),
        };
        self.slabs.push(Slab {
            memory: region.holding(&[]),
            len,
            used: 0,
            file,
        });
        Ok(())
    }
}

fn ticket(slab: usize, offset: usize) -> Ticket {
    Ticket {
        handle: slab.to_le_bytes().into(),
        offset: offset as u64,
    }
}

/// The number of a ticket's slab among those that its receiver has made for one sender.
pub(crate) fn slab_of(ticket: &Ticket) -> Result<usize, Fault> {
    let bytes = ticket.handle.as_slice().try_into();
    (bytes.map(usize::from_le_bytes))
        .map_err(|_| Fault::new(ErrorKind::Internal, "a peer's ticket is damaged"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_connections_need_few_slabs_and_each_file_is_given_once() {
        let (mut slabs, page) = (Slabs::new(true, 4 * page_size()), page_size());
        assert!(slabs.take_at_once(1).is_none());
        let taken = Vec::from_iter((0..64_u8).map(|index| slabs.take(page - 1, &[index]).unwrap()));
        assert_eq!(slabs.slabs.len(), 5);
        let files = Vec::from_iter(
            taken
                .iter()
                .filter_map(|(_, ticket)| slabs.take_file(ticket)),
        );
        let mapped = Vec::from_iter(
            files
                .iter()
                .map(|file| Region::import_all(file).unwrap().holding(&[])),
        );
        assert_eq!(mapped.len(), 5);
        for ((_, ticket), index) in taken.iter().zip(0_u8..) {
            let address = mapped[slab_of(ticket).unwrap()].address + ticket.offset;
            // SAFETY: the ticket names a page of that mapping.
            let found =
                unsafe { std::ptr::with_exposed_provenance::<[u8; 2]>(address as usize).read() };
            assert_eq!(found, [index, 0]);
        }
    }
}
