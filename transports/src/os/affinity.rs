//! Running near a device.

use std::thread;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Keeps this thread to those of some cores that it may use. If there are none, it stays as it is.
pub(crate) fn move_to(cores: &[usize]) {
    let (Ok(allowed), mut wanted) = (sched_getaffinity(None), CpuSet::new()) else {
        return;
    };
    cores
        .iter()
        .filter(|&&core| core < CpuSet::MAX_CPU && allowed.is_set(core))
        .for_each(|&core| wanted.set(core));
    if wanted.count() > 0
        && let Err(error) = sched_setaffinity(None, &wanted)
    {
        tracing::debug!(%error, "cannot move to the GPU's NUMA node");
    }
}

/// Does some work on one of these cores, if there are any.
pub(crate) fn near<T: Send>(cores: &[usize], work: impl Fn() -> T + Sync) -> T {
    let there = || {
        move_to(cores);
        work()
    };
    let elsewhere = || {
        thread::scope(|scope| {
            thread::Builder::new()
                .spawn_scoped(scope, there)
                .ok()?
                .join()
                .ok()
        })
    };
    (!cores.is_empty())
        .then(elsewhere)
        .flatten()
        .unwrap_or_else(&work)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_moves_to_the_cores_that_are_allowed_and_its_caller_does_not() {
        let allowed = || {
            let set = sched_getaffinity(None).unwrap();
            Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)))
        };
        let all = allowed();
        let last = all[all.len() - 1];
        assert_eq!(near(&[last, 100_000], allowed), [last]);
        assert_eq!((near(&[100_000], allowed), allowed()), (all.clone(), all));
    }
}
