//! How far apart the first two cores are. A hypervisor moves them, and times at different distances cannot be compared.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Instant;

use anyhow::Result;
use rustix::thread::sched_getaffinity;

use crate::report::median;
use crate::worker::pin;

const BATCHES: u32 = 9;
const ROUND_TRIPS: u32 = 200;
/// Far cores take several times as long as near ones, and one distance varies by much less than this.
const LEAST_SPREAD: f64 = 2.0;

/// The nanoseconds in which a line passes from one core to the other, or 0 if there is only one.
pub(crate) fn probe() -> Result<f64> {
    if sched_getaffinity(None)?.count() < 2 {
        return Ok(0.0);
    }
    let ball = AtomicU32::new(0);
    let play = |side: u32| {
        // The other side waits for this one, pinned or not.
        let pinned = pin(side as usize);
        let batches = (0..BATCHES).map(|batch| {
            let start = Instant::now();
            for trip in batch * ROUND_TRIPS..(batch + 1) * ROUND_TRIPS {
                while ball.load(Relaxed) != 2 * trip + side {}
                ball.store(2 * trip + side + 1, Relaxed);
            }
            start.elapsed().as_secs_f64() * 1e9 / f64::from(2 * ROUND_TRIPS)
        });
        let nanoseconds = median(batches.collect());
        pinned.map(|()| nanoseconds)
    };
    thread::scope(|scope| {
        let sides = [0, 1].map(|side| scope.spawn(move || play(side)));
        let [first, second] = sides.map(|side| side.join().expect("a side does not panic"));
        second.and(first)
    })
}

/// The probes that count as one distance.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Distance {
    /// `None` if the run has seen no other.
    pub name: Option<&'static str>,
    bounds: [f64; 2],
}

impl Distance {
    /// One distance, or a near and a far one. The outer tenths are left out, since a probe may be interrupted.
    pub(crate) fn all_among(mut probes: Vec<f64>) -> Vec<Self> {
        probes.sort_by(f64::total_cmp);
        let tenth = probes.len() / 10;
        let (low, high) = (probes[tenth], probes[probes.len() - 1 - tenth]);
        let between = |name, from, to| Self {
            name,
            bounds: [from, to],
        };
        if high <= LEAST_SPREAD * low {
            return vec![between(None, high / LEAST_SPREAD, low * LEAST_SPREAD)];
        }
        let middle = (low * high).sqrt();
        vec![
            between(Some("near"), 0.0, middle),
            between(Some("far"), middle, f64::INFINITY),
        ]
    }

    /// Whether a turn began and ended at this distance.
    pub(crate) fn holds(&self, probes: [f64; 2]) -> bool {
        let [from, to] = self.bounds;
        probes.iter().all(|probe| (from..=to).contains(probe))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_counts_only_at_the_distance_that_it_kept() {
        let distances = Distance::all_among([30.0, 34.0, 140.0, 150.0].repeat(5));
        let names = |probes| {
            let holding = distances.iter().filter(|distance| distance.holds(probes));
            Vec::from_iter(holding.filter_map(|distance| distance.name))
        };
        assert_eq!(names([30.0, 40.0]), ["near"]);
        assert_eq!(names([150.0, 120.0]), ["far"]);
        assert!(names([30.0, 150.0]).is_empty());
    }

    #[test]
    fn a_stray_probe_makes_no_second_distance() {
        let [only] = Distance::all_among([vec![30.0; 19], vec![900.0]].concat())[..] else {
            panic!("there are two distances");
        };
        assert!(only.holds([28.0, 36.0]) && !only.holds([30.0, 900.0]));
        assert!(Distance::all_among(vec![0.0; 4])[0].holds([0.0; 2]));
    }
}
