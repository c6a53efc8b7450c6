//! Checks a user's algorithm on the layouts of a job that its build did not cover.
//!
//! A process checks each case once, for all its ranks and communicators. Processes do not share the work: one that waited
//! for another's verdict would wait as long, and registering would have to be a collective.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, OnceLock};

use roundel_dsl::{
    CheckError, Layout, Program, Report, Shape, check_roots, is_covered, sampled_roots,
};
use roundel_transports::lock;
use xxhash_rust::xxh3::Xxh3;

use super::Topology;

type Verdict = Result<Report, CheckError>;

/// By a hash of the program, the layout and the root.
static VERDICTS: Mutex<BTreeMap<u128, Arc<OnceLock<Verdict>>>> = Mutex::new(BTreeMap::new());

fn once_in_process(case: impl Hash, check: impl FnOnce() -> Verdict) -> Verdict {
    let mut key = Xxh3::new();
    case.hash(&mut key);
    let verdict = Arc::clone(lock(&VERDICTS).entry(key.digest128()).or_default());
    verdict.get_or_init(check).clone()
}

impl Topology {
    /// Checks a program with a sample of its roots, where the build found it to have the properties `claimed`. It
    /// gives those that hold here, and the topology to run it on if this one does not suit.
    pub(crate) fn check(
        &self,
        program: &Program,
        claimed: Report,
    ) -> Result<(Report, Option<Self>), CheckError> {
        let check = |topology: &Self| {
            let layout = topology.layout(0);
            // Which trees it runs on is settled here, so every root has a say.
            let roots = match program.shape {
                Shape::Tree if program.collective.is_rooted() => Vec::from_iter(0..layout.ranks()),
                _ => Vec::from_iter(sampled_roots(program, layout)),
            };
            roots.into_iter().try_fold(claimed, |report, root| {
                topology.check_root(program, report, root)
            })
        };
        let (report, ranks) = (check(self), self.ranks());
        let keeps_all = |here: &Report| here.is_like(claimed, ranks);
        if program.shape != Shape::Tree || report.as_ref().is_ok_and(keeps_all) {
            return Ok((report?, None));
        }
        // A tree may count on leaving each node by its first rank, as in all the layouts that the compiler checks.
        let layouts = self
            .layouts
            .iter()
            .map(|layout| layout.clone().headed_by(0));
        let by_first_ranks = Self {
            layouts: layouts.collect(),
            ..*self
        };
        Ok((check(&by_first_ranks)?, Some(by_first_ranks)))
    }

    /// Checks a program with one root, and gives those of the properties `claimed` that hold with it.
    pub(crate) fn check_root(&self, program: &Program, claimed: Report, root: usize) -> Verdict {
        let is_new = |layout: &&Layout| {
            layout.ranks() > 1
                && !is_covered(layout, program.shape)
                && program.admits(layout).is_ok()
        };
        let mut layouts = self.layouts(program.shape).iter().filter(is_new);
        let hash = std::cell::LazyCell::new(|| program.hash());
        layouts.try_fold(claimed, |report, layout| {
            let check = || check_roots(program, layout, [root]);
            once_in_process((*hash, layout, root), check).map(|here| report.and(here))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use super::*;

    #[test]
    fn the_ranks_of_a_process_check_each_case_once() {
        let (checks, report) = (AtomicU32::new(0), crate::collectives::send_recv().0.report);
        let check = || {
            checks.fetch_add(1, Relaxed);
            Ok(report)
        };
        std::thread::scope(|scope| {
            for rank in 0..16 {
                scope.spawn(move || {
                    assert_eq!(once_in_process(("a case", rank % 2), check), Ok(report))
                });
            }
        });
        assert_eq!(checks.into_inner(), 2);
    }
}
