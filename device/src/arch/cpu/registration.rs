//! Registrations, by which a rank lets a peer touch its buffers for one call.
//!
//! Within a process a registration holds addresses. Between processes it is an [IPC registration](super::ipc_registration), and holds offsets.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use super::memory::Memory;
use crate::wire::registration::{BUFFERS, CLOSED, STATE, in_use, open};

/// A caller's buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    address: usize,
    len: usize,
}

impl Span {
    /// The `len` bytes at `start`.
    #[inline(always)]
    pub fn new(start: *const u8, len: usize) -> Self {
        Self {
            address: start.expose_provenance(),
            len,
        }
    }

    /// Its length in bytes.
    pub fn size(self) -> usize {
        self.len
    }

    /// The `len` bytes at `offset`, if they are all inside.
    #[inline(always)]
    pub fn part(self, offset: usize, len: usize) -> Option<Self> {
        (offset.checked_add(len)? <= self.len).then(|| Self {
            address: self.address + offset,
            len,
        })
    }

    /// Whether it has all of another's bytes.
    pub(super) fn contains(self, other: Self) -> bool {
        (other.address.checked_sub(self.address))
            .is_some_and(|offset| self.part(offset, other.len).is_some())
    }

    /// The pages that lie wholly within it.
    pub fn whole_pages(self, page_len: usize) -> Self {
        let lead = self.address.wrapping_neg() % page_len;
        let len = self.len.saturating_sub(lead) / page_len * page_len;
        self.part(lead, len).unwrap_or_default()
    }

    /// Its first byte.
    #[inline(always)]
    pub fn start(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }
}

/// One registration of a connection, for one call.
pub struct Registration<'a, M> {
    /// The connection's memory.
    pub memory: &'a M,
    /// Where the registration lies in it.
    pub offset: usize,
    /// The call's digest.
    pub digest: u64,
}

impl<M: Memory> Registration<'_, M> {
    /// The owner admits the peer to its input and output.
    pub fn open(&self, buffers: [Span; 2]) {
        for (index, span) in buffers.into_iter().enumerate() {
            let at = self.offset + BUFFERS + 16 * index;
            self.memory.store(at, span.address as u64, Relaxed);
            self.memory.store(at + 8, span.len as u64, Relaxed);
        }
        // Releases the addresses, and the owner's earlier use of the buffers; pairs with `enter`.
        self.memory
            .store(self.offset + STATE, open(self.digest), Release);
    }

    /// The owner takes its buffers back, unless the peer is touching them at this moment.
    pub fn try_close(&self) -> bool {
        self.memory
            .replace(self.offset + STATE, open(self.digest), CLOSED)
            != in_use(self.digest)
    }

    /// The owner takes its buffers back from a process that may never leave them; pairs with `leave_unless_seized`.
    pub(super) fn seize(&self) {
        self.memory.store(self.offset + STATE, CLOSED, Relaxed);
        fence(SeqCst);
    }

    /// The output, if it is registered for this call. The peer may not touch it yet.
    pub(super) fn peek(&self) -> Option<Span> {
        (self.memory.load(self.offset + STATE, Acquire) == open(self.digest))
            .then(|| self.buffer(1))
    }

    /// As [`Self::leave`]. If this fails, what the peer has read may have been changing.
    pub(super) fn leave_unless_seized(&self) -> bool {
        fence(SeqCst);
        let held = in_use(self.digest);
        self.memory
            .replace(self.offset + STATE, held, open(self.digest))
            == held
    }

    /// The peer starts to touch the buffers, if they are registered for this call.
    pub fn enter(&self) -> bool {
        let (state, wanted) = (self.offset + STATE, open(self.digest));
        // Polling with a swap would keep taking the line from the owner.
        self.is_open() && self.memory.replace(state, wanted, in_use(self.digest)) == wanted
    }

    pub(super) fn is_open(&self) -> bool {
        self.memory.load(self.offset + STATE, Relaxed) == open(self.digest)
    }

    /// The input (0) or output (1) of a registration that the peer has entered.
    pub fn buffer(&self, index: u64) -> Span {
        let at = self.offset + BUFFERS + 16 * (index & 1) as usize;
        Span {
            address: self.memory.load(at, Relaxed) as usize,
            len: self.memory.load(at + 8, Relaxed) as usize,
        }
    }

    /// The peer stops touching the buffers; pairs with `try_close`.
    pub fn leave(&self) {
        self.memory
            .store(self.offset + STATE, open(self.digest), Release);
    }
}
