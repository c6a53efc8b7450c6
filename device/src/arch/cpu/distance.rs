//! Whether a peer's core shares a cache with this one, which can change whenever either thread is moved.
//!
//! An AMD CPU passes lines between its groups of cores no faster than it reads memory, and only a few at a time. A sender
//! in another group does several times better to write a payload past the caches; one in the same group does worse.
//! Virtual machines hide their cores' places, so a sender times its loads of the FIFO's head against a load from memory.

use std::sync::LazyLock;

use super::cache::{IS_AMD, IS_ZEN_5_OR_LATER, LONGEST_RECLAIM};

/// A prefetcher may bring the line early for dozens of loads in a row. So only this many hits count as much as one miss.
const HITS_FOR_A_MISS: u16 = 64;
/// Six misses in a row change the verdict, whatever came before.
const PROOF: u16 = 6 * HITS_FOR_A_MISS;

/// Below this, streaming to a far slot gains nothing on a Zen 5's string copy.
const SHORTEST_STREAM: usize = 64 << 10;

/// The ticks of a load from memory on this machine. `None` on other makers' CPUs, where no gain has been measured.
static MEMORY_LATENCY: LazyLock<Option<u64>> = LazyLock::new(|| IS_AMD.then(memory_latency));

/// What recent loads of a word that the peer writes have shown.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Distance {
    /// `None` if it is not probed, and the peer counts as near.
    memory_latency: Option<u64>,
    /// Whether a payload since the last probe had a use for the verdict. A probe would slow a run of short calls.
    is_wanted: bool,
    /// The slow loads less the fast ones, weighted and within bounds.
    evidence: u16,
    has_fast_strings: bool,
}

impl Distance {
    pub(super) fn probed() -> Self {
        Self {
            memory_latency: *MEMORY_LATENCY,
            has_fast_strings: *IS_ZEN_5_OR_LATER,
            ..Self::default()
        }
    }

    /// Notes that a payload is being sent.
    #[inline(always)]
    pub(super) fn carry(&mut self, len: usize) {
        self.is_wanted |= self.memory_latency.is_some() && len >= LONGEST_RECLAIM;
    }

    /// A payload whose lines can all be asked for at once would gain less than the fence after its stores costs.
    #[inline(always)]
    pub(super) fn bypasses_cache(&self, len: usize) -> bool {
        self.evidence >= PROOF && len >= LONGEST_RECLAIM
    }

    /// Whether a payload that lies whole in other memory is better copied as a string than by a loop, at any distance.
    ///
    /// A loop's stores must first fetch each line back from the receiver's core, and on a Zen 5 that takes up to four times
    /// as long. It has been measured on no other CPU.
    #[inline(always)]
    pub(super) fn prefers_string(&self, len: usize) -> bool {
        self.has_fast_strings && len >= LONGEST_RECLAIM
    }

    /// [`Self::prefers_string`], for a slot. A string reads the payload again, so if a pass that is made anyway
    /// `can_stream`, it does better to stream a long one to a far slot as it goes.
    #[inline(always)]
    pub(super) fn prefers_string_to_slot(&self, len: usize, can_stream: bool) -> bool {
        let streams = can_stream && len >= SHORTEST_STREAM && self.bypasses_cache(len);
        self.prefers_string(len) && !streams
    }

    /// Runs a load. If it finds something other than `known`, it must have fetched the line from the peer.
    #[inline(always)]
    pub(super) fn probe(&mut self, known: u64, load: impl FnOnce() -> u64) -> u64 {
        if !self.is_wanted {
            return load();
        }
        let (before, found, after) = (ticks(), load(), ticks());
        if found != known {
            self.is_wanted = false;
            self.note(after.wrapping_sub(before));
        }
        found
    }

    /// A shared cache answers in about half of memory's time, and this core's own in far less.
    fn note(&mut self, ticks: u64) {
        let memory = self.memory_latency.unwrap_or(u64::MAX);
        self.evidence = if ticks >= memory / 4 * 3 {
            (self.evidence + HITS_FOR_A_MISS).min(2 * PROOF - 1)
        } else if ticks >= memory / 3 {
            self.evidence.saturating_sub(HITS_FOR_A_MISS)
        } else {
            self.evidence.saturating_sub(1)
        };
    }
}

/// The median of a few loads of a line that has been flushed.
fn memory_latency() -> u64 {
    let word = Box::new(0_u64);
    let mut samples = [0; 31].map(|_: u64| {
        // SAFETY: the word is alive, and every x86-64 CPU has both instructions.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            {
                std::arch::x86_64::_mm_clflush((&raw const *word).cast());
                std::arch::x86_64::_mm_mfence();
            }
            let (before, _, after) = (ticks(), (&raw const *word).read_volatile(), ticks());
            after.wrapping_sub(before)
        }
    });
    samples.sort_unstable();
    samples[samples.len() / 2]
}

/// The time-stamp counter, after earlier loads have ended and before later ones begin.
#[inline(always)]
fn ticks() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has both instructions, and neither touches memory.
    return unsafe {
        use std::arch::x86_64::{_mm_lfence, _rdtsc};
        (_mm_lfence(), _rdtsc(), _mm_lfence()).1
    };
    #[cfg(not(target_arch = "x86_64"))]
    0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_verdict_follows_the_loads_at_any_clock_rate() {
        for memory in [120, 360, 3600] {
            let mut distance = Distance {
                memory_latency: Some(memory),
                ..Distance::default()
            };
            let mut is_far_after = |loads: usize, percent: u64| {
                (0..loads).for_each(|_| distance.note(memory * percent / 100));
                assert!(!distance.bypasses_cache(LONGEST_RECLAIM - 1));
                distance.bypasses_cache(LONGEST_RECLAIM)
            };
            assert!(!is_far_after(5, 110) && is_far_after(1, 110));
            assert!(is_far_after(100, 110) && is_far_after(100, 10));
            assert!(!is_far_after(6, 50));
        }
    }

    #[test]
    fn only_a_long_payload_with_two_targets_is_streamed_to_a_far_zen_5() {
        let is_string = |evidence, len, can_stream| {
            let distance = Distance {
                evidence,
                has_fast_strings: true,
                ..Distance::default()
            };
            distance.prefers_string_to_slot(len, can_stream)
        };
        assert!(!is_string(PROOF, SHORTEST_STREAM, true));
        assert!(is_string(PROOF - 1, SHORTEST_STREAM, true));
        assert!(is_string(PROOF, SHORTEST_STREAM - 1, true));
        assert!(is_string(PROOF, SHORTEST_STREAM, false));
    }

    #[test]
    fn one_long_payload_among_short_ones_asks_for_one_probe() {
        let mut distance = Distance {
            memory_latency: Some(360),
            ..Distance::default()
        };
        distance.carry(8);
        assert!(!distance.is_wanted);
        distance.carry(LONGEST_RECLAIM);
        distance.carry(8);
        assert_eq!((distance.probe(3, || 3), distance.is_wanted), (3, true));
        assert_eq!((distance.probe(3, || 4), distance.is_wanted), (4, false));
    }
}
