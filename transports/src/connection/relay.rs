//! A connection over a network has a FIFO at each end. A relay empties the sender's into the receiver's.

use std::fmt::Debug;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use roundel_device::wire::{self, Format, HEAD, SLOTS, TAIL};
use rustix::event::PollFd;

use crate::local::memory::{Allocation, DmaBuf};

/// One end of a connection over a network. Nothing in it blocks.
pub(crate) trait Relay: Debug + Send {
    /// Moves what it can, and tells whether anything moved. An error means that nothing ever will again.
    fn pump(&mut self) -> io::Result<bool>;

    /// As [`Self::pump`], for a kernel that awaits nothing more.
    fn pump_without_read_ahead(&mut self) -> io::Result<bool> {
        self.pump()
    }

    /// [`Stream::send`](roundel_device::arch::cpu::Stream::send), at the sending end of a stream.
    fn send(&mut self, _payload: &[u8]) -> io::Result<bool> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// [`Stream::receive`](roundel_device::arch::cpu::Stream::receive), at the receiving end of a stream.
    fn receive(&mut self, _landing: Option<&mut [u8]>) -> io::Result<bool> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Whether what the kernel has published will arrive even if this process exits. A receiving end always is.
    fn is_flushed(&self) -> bool;

    /// Whether the peer's machine has all that was flushed, so that no news of this rank can overtake it.
    fn is_delivered(&self) -> bool {
        self.is_flushed()
    }

    /// Whether something has left that the peer's machine has not acknowledged.
    fn is_in_flight(&self) -> bool {
        false
    }

    /// What to sleep on until pumping is worthwhile, if the relay waits for the network and has such a thing.
    fn interest(&self) -> Option<PollFd<'_>> {
        None
    }
}

/// One end's FIFO, as its relay sees it. The kernel publishes the tail under every protocol, after a fence.
#[derive(Clone, Debug)]
pub(crate) struct Staging {
    /// Host memory that is laid out as a connection, with or without the slots.
    pub counters: Allocation,
    /// The first slot, at the address that a NIC is given.
    pub slots: Allocation,
    /// If the slots lie on a GPU, where the host cannot touch them: their dma-buf, or why they have none.
    pub on_gpu: Option<Result<DmaBuf, String>>,
    pub slot_len: u32,
    pub first_step: u64,
}

impl Staging {
    fn word(&self, offset: usize) -> &AtomicU64 {
        let word = std::ptr::with_exposed_provenance_mut(self.counters.address as usize + offset);
        // SAFETY: the counters are host memory that `self` keeps, and both sides use their words atomically.
        unsafe { AtomicU64::from_ptr(word) }
    }

    /// The bytes of one slot, with its header.
    pub(crate) fn stride(&self) -> usize {
        Format::stride(self.slot_len) as usize
    }

    /// The address of a step's slot.
    pub(crate) fn slot(&self, step: u64) -> u64 {
        self.slots.address + step % SLOTS * self.stride() as u64
    }

    /// The steps whose slots have been filled.
    pub(crate) fn tail(&self) -> u64 {
        self.word(TAIL).load(Acquire)
    }

    /// The steps whose slots have been emptied.
    pub(crate) fn head(&self) -> u64 {
        self.word(HEAD).load(Acquire)
    }

    /// At the sending end: the bytes to carry, from the start of the slot, of a step before the tail.
    pub(crate) fn len(&self, step: u64) -> usize {
        (self.word(wire::length_of(step)).load(Relaxed) as usize).min(self.stride())
    }

    /// At the sending end: frees the slots of the steps before this one.
    pub(crate) fn set_head(&self, step: u64) {
        self.word(HEAD).store(step, Release);
    }

    /// At the receiving end of a stream: says where a step's payload lies.
    pub(crate) fn set_lead(&self, step: u64, lead: u64) {
        self.word(wire::length_of(step)).store(lead, Relaxed);
    }

    /// As the kernel of a receiving end: what [`Self::set_lead`] has said, or else 0.
    pub(crate) fn lead(&self, step: u64) -> usize {
        self.word(wire::length_of(step)).load(Relaxed) as usize % wire::simple::LEADS
    }

    /// As the kernel of a sending end: publishes so many bytes of a step's slot.
    pub(crate) fn publish(&self, step: u64, len: usize) {
        self.word(wire::length_of(step)).store(len as u64, Relaxed);
        self.set_tail(step + 1);
    }

    /// At the receiving end: hands the kernel the slots of the steps before this one.
    pub(crate) fn set_tail(&self, step: u64) {
        self.word(TAIL).store(step, Release);
    }
}
