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
    pub fn meet(&self, peer: usize) -> Result<Option<OwnedFd>, Fault> {
        let (handle, timeout) = (&self.handle, *lock(&self.timeout));
        let own = lock(&handle.0.steps).own;
        Joining::new(handle, timeout).until(|| {
            match handle.ask(
                handle.query(peer, Request::Meet(own), handle.briefly(peer)),
                || true,
            )? {
                Reply::Answered(Response::Met, file) => Ok(Ok(file)),
                // It may have met everyone, and left.
                Reply::Nobody if lock(&handle.0.steps).heard.get(&peer) >= Some(&own) => {
                    Ok(Ok(None))
                }
                Reply::Nobody => Err(handle.lose(peer)),
                // It is late only because it waits for these, unless it has yet to hear that this rank has come.
                Reply::Answered(Response::Absent(ranks), _)
                    if !ranks.is_empty() && !ranks.contains(&handle.rank()) =>
                {
                    Ok(Err(ranks))
                }
                _ => Ok(Err(vec![peer])),
            }
        })
    }

    /// Closes the file of [`Self::step`], once every peer has it.
    pub fn close_file(&self) {
        lock(&self.handle.0.steps).file = None;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_rank_that_is_a_step_behind_at_start_up_passes_on_the_blame() {
        let joined = crate::testing::join("aaa", |_, _| {});
        let ranks = Vec::from_iter(joined.into_iter().map(Result::unwrap));
        ranks[2].set_timeout(std::time::Duration::from_secs(2));
        [0, 2, 2].iter().for_each(|&rank| ranks[rank].step(None));
        std::thread::scope(|scope| {
            scope.spawn(|| ranks[0].meet(1).unwrap());
            let outcome = ranks[2].meet(0);
            ranks[1].step(None);
            assert_eq!(outcome.unwrap_err().culprit, Some(1));
        });
    }
}
