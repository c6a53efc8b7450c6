//! Whether a peer's core shares a cache with this one, which can change whenever either is moved.
//!
//! An AMD CPU passes lines between its groups of cores more slowly than through memory. A sender in another group does
//! better to stream a payload past the caches, and one in the same group does worse.
//!
//! Within a group, a line passes faster once it has left the other core's level-2 cache for the shared one. So there a
//! short payload moves through its slot from lap to lap, and no line is reused soon.

use super::cache::{IS_AMD, OWN_CACHE};
use crate::wire::SLOTS;
use crate::wire::simple::SHIFTS;

/// Of the time-stamp counter. A miss within a group takes 150, or up to 270 amid large copies, and one between groups 400.
const FAR_TICKS: u64 = 256;
/// A faster load found the line in this core's own cache. A prefetcher may put it there for dozens of soundings in a
/// row, so only very many such hits show that the peer shares the core.
const MISS_TICKS: u64 = 110;
const HITS_FOR_A_MISS: u16 = 64;
/// So many misses in a row change the verdict, whatever came before.
const PATIENCE: u16 = 6;
/// The least evidence that the peer is far.
const PROOF: u16 = PATIENCE * HITS_FOR_A_MISS;
/// A shorter payload gains less than its fence costs.
const SHORTEST_STREAMED: usize = 2560;
/// A shorter payload is faster in the same lines each time.
const SHORTEST_SHIFTED: usize = 4 << 10;
/// So much of each slot is enough to overflow a level-2 cache of 512 KiB.
pub const SHIFTED_WITHIN: usize = 128 << 10;
/// The same for a cache of 1 MiB, as from Zen 4 on.
pub const SHIFTED_WIDELY_WITHIN: usize = 256 << 10;
/// A call with a longer buffer clears that cache by itself, and is only slowed by more lines.
const LONGEST_SHIFTED_WIDELY: usize = 512 << 10;
/// CPUs fetch cache lines in pairs.
const SHIFT_STEP: usize = 128;

const _: () = assert!(SHIFTED_WIDELY_WITHIN <= SHIFTS);

/// What recent loads of a word that the peer writes have shown.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Distance {
    is_sounded: bool,
    is_feigned: bool,
    /// Whether a core's own cache holds [`SHIFTED_WITHIN`] of every slot.
    has_large_cache: bool,
    /// Whether the peer had most of the FIFO still to read, when last seen.
    is_behind: bool,
    /// Whether the latest payload is to be shifted widely.
    is_wide: bool,
    /// Whether a payload since the last sounding had a use for the verdict. Sounding slows a run of short calls.
    is_wanted: bool,
    /// The slow ones less the fast ones, weighted and within bounds.
    evidence: u16,
}

impl Distance {
    /// One that is kept up, if that matters on this CPU.
    pub fn sounded() -> Self {
        Self {
            is_sounded: *IS_AMD,
            has_large_cache: OWN_CACHE.is_some_and(|len| len >= SLOTS as usize * SHIFTED_WITHIN),
            ..Self::default()
        }
    }

    /// One that always streams and shifts, so that tests reach that code on any machine.
    pub fn feigned() -> Self {
        Self {
            is_feigned: true,
            has_large_cache: true,
            ..Self::default()
        }
    }

    /// Notes that a payload is being sent, for a call whose longer buffer has `call_len` bytes.
    #[inline(always)]
    pub fn carry(&mut self, len: usize, call_len: usize) {
        // A reader that is behind has only just left the slot, and still holds its lines, however long the call.
        let would_overlap = self.is_behind && 2 * len > SHIFTED_WITHIN;
        self.is_wide = would_overlap || self.has_large_cache && call_len <= LONGEST_SHIFTED_WIDELY;
        self.is_wanted |= self.is_sounded && len >= SHORTEST_STREAMED;
    }

    /// Notes how many slots the peer has yet to read.
    #[inline(always)]
    pub fn trail(&mut self, unread: u64) {
        self.is_behind = unread >= SLOTS - 2;
    }

    /// Runs a load. If it finds something new, it must have fetched the line from the peer.
    #[inline(always)]
    pub fn sound(&mut self, known: u64, load: impl FnOnce() -> u64) -> u64 {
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

    #[inline(always)]
    fn note(&mut self, ticks: u64) {
        self.evidence = match ticks {
            FAR_TICKS.. => (self.evidence + HITS_FOR_A_MISS).min(2 * PROOF - 1),
            MISS_TICKS.. => self.evidence.saturating_sub(HITS_FOR_A_MISS),
            _ => self.evidence.saturating_sub(1),
        };
    }

    #[inline(always)]
    pub fn favours_streaming(self, len: usize) -> bool {
        self.evidence >= PROOF && len >= SHORTEST_STREAMED || self.is_feigned
    }

    /// How far into its slot a payload should start, on this lap of the FIFO.
    #[inline(always)]
    pub fn shift(self, lap: u64, len: usize, slot_len: u32) -> usize {
        let pays = len >= SHORTEST_SHIFTED && self.is_sounded && self.evidence < PROOF;
        if !(pays || self.is_feigned) {
            return 0;
        }
        let pitch = len.max(1).next_multiple_of(SHIFT_STEP);
        let within = if self.is_wide {
            SHIFTED_WIDELY_WITHIN
        } else {
            SHIFTED_WITHIN
        };
        let room = (slot_len as usize).clamp(pitch, within.max(pitch));
        // The last place overlaps the one before, so that all the room is used.
        (lap as usize % room.div_ceil(pitch) * pitch).min(room - pitch)
    }
}

/// After earlier loads have ended, and before later ones begin.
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
    fn one_odd_sounding_changes_nothing() {
        let mut distance = Distance::default();
        let mut streams_after = |ticks, count| {
            (0..count).for_each(|_| distance.note(ticks));
            distance.favours_streaming(SHORTEST_STREAMED)
        };
        assert!(!streams_after(900, PATIENCE - 1));
        assert!(streams_after(900, 1));
        assert!(streams_after(900, 100));
        assert!(streams_after(150, PATIENCE - 1));
        assert!(!streams_after(150, 1));
        assert!(!streams_after(150, 100));
        assert!(!streams_after(900, 1));
    }

    #[test]
    fn one_long_payload_among_short_ones_asks_for_one_sounding() {
        let mut distance = Distance {
            is_sounded: true,
            ..Distance::default()
        };
        distance.carry(8, 8);
        assert!(!distance.is_wanted);
        distance.carry(SHORTEST_STREAMED, 1 << 20);
        distance.carry(8, 8);
        assert_eq!((distance.sound(3, || 3), distance.is_wanted), (3, true));
        assert_eq!((distance.sound(3, || 4), distance.is_wanted), (4, false));
    }

    #[test]
    fn hits_count_only_in_their_hundreds() {
        let mut distance = Distance::default();
        (0..100).for_each(|_| distance.note(400));
        (0..200).for_each(|_| distance.note(70));
        assert!(distance.favours_streaming(SHORTEST_STREAMED));
        (0..200).for_each(|_| distance.note(70));
        assert!(!distance.favours_streaming(SHORTEST_STREAMED));
    }

    #[test]
    fn only_a_payload_for_a_near_core_is_shifted() {
        let near = Distance {
            is_sounded: true,
            ..Distance::default()
        };
        let far = Distance {
            evidence: PROOF,
            ..near
        };
        let kibibytes = |distance: Distance, len: usize, slot_len: u32| {
            [0, 1, 2, 3].map(|lap| distance.shift(lap, len << 10, slot_len << 10) >> 10)
        };
        assert_eq!(kibibytes(near, 48, 128), [0, 48, 80, 0]);
        assert_eq!(kibibytes(near, 48, 4096), [0, 48, 80, 0]);
        assert_eq!(kibibytes(near, 48, 64), [0, 16, 0, 16]);
        for (distance, len) in [(near, 2), (near, 200), (far, 48), (Distance::default(), 48)] {
            assert_eq!(kibibytes(distance, len, 256), [0; 4]);
        }
    }

    #[test]
    fn a_short_call_on_a_large_cache_is_shifted_widely() {
        let kibibytes = |has_large_cache, call_len: usize, slot_len: u32| {
            let mut distance = Distance {
                is_sounded: true,
                has_large_cache,
                ..Distance::default()
            };
            distance.carry(80 << 10, call_len << 10);
            [0, 1, 2, 3].map(|lap| distance.shift(lap, 80 << 10, slot_len << 10) >> 10)
        };
        assert_eq!(kibibytes(true, 512, 4096), [0, 80, 160, 176]);
        for (is_large, call_len, slot_len) in
            [(true, 513, 256), (false, 512, 256), (true, 512, 128)]
        {
            assert_eq!(kibibytes(is_large, call_len, slot_len), [0, 48, 0, 48]);
        }
    }

    #[test]
    fn a_long_payload_whose_reader_is_behind_is_shifted_widely() {
        let kibibytes = |unread, len: usize| {
            let mut distance = Distance {
                is_sounded: true,
                ..Distance::default()
            };
            distance.trail(unread);
            distance.carry(len << 10, 1 << 30);
            [0, 1, 2].map(|lap| distance.shift(lap, len << 10, 256 << 10) >> 10)
        };
        assert_eq!(kibibytes(6, 128), [0, 128, 0]);
        assert_eq!(kibibytes(5, 128), [0; 3]);
        assert_eq!(kibibytes(7, 64), [0, 64, 0]);
    }
}
