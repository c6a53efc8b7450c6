//! Steps of start-up that the ranks of a node take together.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::Endpoint;
use crate::bootstrap::join::Joining;
use crate::control::{Reply, Request, Response};
use crate::fault::Fault;
use crate::os::lock;

impl Endpoint {
    /// Notes that this rank has taken one more step, perhaps with a file for those who [meet](Self::meet) it.
    pub fn step(&self, file: Option<OwnedFd>) {
        let mut steps = lock(&self.handle.0.steps);
        steps.own += 1;
        steps.file = file.map(Arc::new).or(steps.file.take());
    }

    /// Waits until a rank of this node has taken as many steps as this one, and gives its file if it still has one.
    ///
    /// The `held_up` ranks have the same thread, so they too tell their peers whom it awaits.
    pub fn meet(&self, peer: usize, held_up: &[&Self]) -> Result<Option<OwnedFd>, Fault> {
        let (handle, timeout) = (&self.handle, *lock(&self.timeout));
        let own = lock(&handle.0.steps).own;
        Joining::new(handle, timeout).until(|| {
            let query = handle.query(peer, Request::Meet(own), handle.briefly(peer));
            let attempt = match handle.ask(query, || true)? {
                Reply::Answered(Response::Met, file) => Ok(file),
                // It may have met everyone, and left.
                Reply::Nobody if lock(&handle.0.steps).heard.get(&peer) >= Some(&own) => Ok(None),
                Reply::Nobody => return Err(handle.lose(peer)),
                // It is late only because it waits for these, unless it has yet to hear that this rank has come.
                Reply::Answered(Response::Absent(ranks), _)
                    if !ranks.is_empty() && !ranks.contains(&handle.rank()) =>
                {
                    Err(ranks)
                }
                _ => Err(vec![peer]),
            };
            for other in held_up {
                *lock(&other.handle.0.awaited) =
                    attempt.as_ref().err().cloned().unwrap_or_default();
            }
            Ok(attempt)
        })
    }

    /// Closes the file of [`Self::step`], once every peer has it.
    pub fn close_file(&self) {
        lock(&self.handle.0.steps).file = None;
    }
}

#[cfg(test)]
mod tests {
    use std::thread;
    use std::time::Duration;

    use crate::tests::join;

    /// One thread has ranks 0 and 3, and awaits rank 1 as either. Rank 2 is a step ahead, and asks rank 0.
    #[test]
    fn a_rank_that_is_a_step_behind_at_start_up_passes_on_the_blame() {
        for waiter in [0, 3] {
            let ranks = Vec::from_iter(join("aaaa", |_, _| {}).into_iter().map(Result::unwrap));
            ranks[2].set_timeout(Duration::from_secs(2));
            [0, 3, 2, 2].iter().for_each(|&rank| ranks[rank].step(None));
            thread::scope(|scope| {
                scope.spawn(|| ranks[waiter].meet(1, &[&ranks[3 - waiter]]).unwrap());
                let outcome = ranks[2].meet(0, &[]);
                ranks[1].step(None);
                assert_eq!(outcome.unwrap_err().culprit, Some(1));
            });
        }
    }
}
