//! What the ends of a connection do with real memory: payloads in place, and hints to the caches.

use std::sync::atomic::Ordering::Relaxed;

use super::{Fifo, Receiver, Sender};
use crate::arch::cpu::cache;
use crate::arch::cpu::distance::Distance;
use crate::arch::cpu::memory::{Mapped, Memory};
use crate::wire::{self, Protocol, ll128, simple};

impl Fifo<Mapped> {
    /// Where the current header's flag lies.
    #[inline(always)]
    fn flag(&self, protocol: Protocol) -> *mut u8 {
        let flag = match protocol {
            Protocol::Simple => simple::FLAG,
            Protocol::Ll => 0,
            Protocol::Ll128 => ll128::FLAG,
        };
        self.memory.address(self.header() + flag, 1)
    }
}

impl Sender<Mapped> {
    /// Has it find out, as it goes, how far the receiver's core is. Only Simple has a use for that.
    pub fn probing(mut self, protocol: Protocol) -> Self {
        if protocol == Protocol::Simple && !self.fifo.is_relayed {
            self.distance = Distance::probed();
        }
        self
    }

    /// Where Simple's payload goes in the slot that has begun, for reducing straight into it.
    #[inline(always)]
    pub(in crate::arch::cpu) fn payload(&self, at: usize, len: usize) -> *mut u8 {
        let start = self.fifo.line(Protocol::Simple, at);
        self.fifo.memory.address(start, len)
    }

    /// Asks at once for the header of the slot that has begun, and for `len` bytes of its lines.
    ///
    /// A receiver that waits holds the header, and its prefetcher may have taken back claimed lines. Stores alone
    /// would miss on those in turn. LL gains nothing, since its header shares a cache line with its payload.
    #[inline(always)]
    pub(in crate::arch::cpu) fn reclaim(&self, protocol: Protocol, len: usize) {
        if protocol == Protocol::Ll
            || len > cache::LONGEST_RECLAIM
            || self.distance.bypasses_cache(len)
        {
            return;
        }
        let first = self.fifo.line(protocol, 0);
        cache::prefetch::<true>(self.fifo.memory.address(first, len), len);
        cache::prefetch::<true>(self.fifo.flag(protocol), 1);
    }

    /// Takes the lines that `len` bytes would fill in the next slot into this core's cache, if the slot is free.
    ///
    /// The receiver's core still holds them from its last read. Claiming them while this rank waits for an
    /// answer keeps that off the path of the next message, which is probably as long as the last.
    #[inline(always)]
    pub(in crate::arch::cpu) fn claim_next(&mut self, protocol: Protocol, len: usize) {
        let needs_no_lines = self.distance.bypasses_cache(len) || self.distance.prefers_string(len);
        if len > cache::LONGEST_CLAIM || needs_no_lines || !self.has_room() {
            return;
        }
        let first = self.fifo.line(protocol, 0);
        // The receiver polls the header, and would only take its line back.
        let (start, end) = (first.max(self.fifo.header() + cache::LINE), first + len);
        if start < end {
            cache::prefetch::<true>(self.fifo.memory.address(start, end - start), end - start);
        }
    }
}

impl Receiver<Mapped> {
    /// Where Simple's payload lies in the slot whose digest has come, for reducing straight out of it.
    #[inline(always)]
    pub(in crate::arch::cpu) fn payload(&self, at: usize, len: usize) -> *mut u8 {
        let start = self.fifo.line(Protocol::Simple, at);
        self.fifo.memory.address(start, len)
    }

    /// [`Self::payload`] of a step that came over a stream; `None` if it has landed elsewhere.
    #[inline(always)]
    pub(in crate::arch::cpu) fn streamed_payload(&self, at: usize, len: usize) -> Option<*mut u8> {
        let lead = (self.fifo.memory).load(wire::length_of(self.fifo.step), Relaxed);
        (lead < simple::LANDED).then(|| self.payload(at, len).wrapping_sub(lead as usize))
    }

    /// [`Self::digest`], looking again up to `spins` times.
    #[inline(always)]
    pub(in crate::arch::cpu) fn await_digest(
        &mut self,
        protocol: Protocol,
        mut spins: u32,
    ) -> Option<u64> {
        loop {
            let digest = self.digest(protocol);
            if digest.is_some() || spins == 0 {
                return digest;
            }
            std::hint::spin_loop();
            spins -= 1;
        }
    }

    /// Starts fetching the first of `len` bytes of lines, so that their misses overlap.
    #[inline(always)]
    pub(in crate::arch::cpu) fn fetch(&self, protocol: Protocol, len: usize) {
        let start = self.fifo.line(protocol, 0);
        let len = len
            .min(cache::LONGEST_FETCH)
            .min(self.fifo.slot_len as usize);
        cache::prefetch::<false>(self.fifo.memory.address(start, len), len);
    }

    /// Starts fetching the next header's flag, which a sender that needs no answer has probably written.
    #[inline(always)]
    pub(in crate::arch::cpu) fn fetch_header(&self, protocol: Protocol) {
        cache::prefetch::<false>(self.fifo.flag(protocol), 1);
    }
}
