//! Whether a peer's core shares a cache with this one, which can change whenever either is moved.
//!
//! An AMD CPU passes lines between its groups of cores more slowly than through memory. A sender in another group does
//! better to stream a payload past the caches, and one in the same group does worse.

use super::cache::IS_AMD;

/// Of the time-stamp counter. A miss within a group takes about half as many, and one between groups about twice.
const FAR_TICKS: u64 = 200;
/// So many soundings in a row change the verdict, whatever came before.
const PATIENCE: u8 = 3;
/// A shorter payload gains less than its fence costs.
const SHORTEST_STREAMED: usize = 2 << 10;

/// What recent loads of a word that the peer writes have shown.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Distance {
    is_sounded: bool,
    is_feigned: bool,
    /// The slow ones less the fast ones, within bounds.
    evidence: u8,
}

impl Distance {
    /// One that is kept up, if that matters on this CPU.
    pub fn sounded() -> Self {
        Self {
            is_sounded: *IS_AMD,
            ..Self::default()
        }
    }

    /// One that always streams, so that tests reach that code on any machine.
    pub fn feigned() -> Self {
        Self {
            is_feigned: true,
            ..Self::default()
        }
    }

    /// Runs a load. If it finds something new, it must have fetched the line from the peer.
    #[inline(always)]
    pub fn sound(&mut self, known: u64, load: impl FnOnce() -> u64) -> u64 {
        if !self.is_sounded {
            return load();
        }
        let (before, found, after) = (ticks(), load(), ticks());
        if found != known {
            self.note(after.wrapping_sub(before));
        }
        found
    }

    #[inline(always)]
    fn note(&mut self, ticks: u64) {
        self.evidence = match ticks {
            FAR_TICKS.. => (self.evidence + 1).min(2 * PATIENCE - 1),
            _ => self.evidence.saturating_sub(1),
        };
    }

    #[inline(always)]
    pub fn favours_streaming(self, len: usize) -> bool {
        self.evidence >= PATIENCE && len >= SHORTEST_STREAMED || self.is_feigned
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
        let verdicts = [900, 900, 900, 900, 900, 900, 90, 90, 90, 90, 900].map(|ticks| {
            distance.note(ticks);
            u8::from(distance.favours_streaming(SHORTEST_STREAMED))
        });
        assert_eq!(verdicts, [0, 0, 1, 1, 1, 1, 1, 1, 0, 0, 0]);
    }
}
