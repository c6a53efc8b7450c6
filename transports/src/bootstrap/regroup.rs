//! The survivors of a failed communicator agree on who they are.
//!
//! Each follows the lowest rank that it can reach. That rank waits until every other follows it or is lost, and then
//! decides. A follower takes a decision only from the rank that it follows, and a leader first takes any that it
//! finds. So when a leader dies, the next either inherits its decision or knows that no follower has it.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::control::{Address, BRIEFLY, Reply, Request, Response, Stage, ask_all};
use crate::fault::{ErrorKind, Fault};
use crate::job::member::Member;
use crate::job::roster::name_ranks;
use crate::os::interrupt::is_interrupted;
use crate::os::{Moment, Warnings, lock};
use crate::rank::Handle;

/// A rank that is silent for this long is left out.
pub(crate) const SILENCE: Duration = Duration::from_secs(5);

/// What became of a rank that was waited for.
enum Fate {
    Follows(Box<Member>),
    /// It cannot go on as part of another group.
    Lost,
    /// It may be doing just that.
    Apart,
}

enum Poll {
    Ended(Vec<(usize, Fate)>),
    Decided(Vec<Member>),
}

pub(crate) struct Regrouping<'a> {
    pub handle: &'a Handle,
    /// Its `socket` is its old rank.
    pub own: Member,
    pub without: &'a [usize],
    pub timeout: Duration,
    /// How many aborts had come before, which are no reason to stop.
    pub aborts: u32,
}

impl Regrouping<'_> {
    /// The members of the new communicator, in their old order.
    pub(crate) fn agree(&self) -> Result<Vec<Member>, Fault> {
        let all = self.decision()?;
        *lock(&self.handle.0.stage) = Stage::Decided(all.clone());
        if !all.contains(&self.own) {
            let message = format!(
                "the others have shrunk the communicator without rank {}",
                self.handle.rank()
            );
            return Err(Fault::new(ErrorKind::Aborted, message).blaming(self.handle.rank()));
        }
        Ok(all)
    }

    fn decision(&self) -> Result<Vec<Member>, Fault> {
        let (state, mut outcomes) = (&self.handle.0, Vec::new());
        let wanted =
            Vec::from_iter((0..state.settings.ranks).filter(|rank| !self.without.contains(rank)));
        for (place, &leader) in wanted
            .iter()
            .enumerate()
            .take_while(|&(_, &rank)| rank <= state.rank)
        {
            *lock(&state.stage) = Stage::Following(leader, Box::new(self.own.clone()));
            let awaited = if leader == state.rank {
                &wanted[place + 1..]
            } else {
                &wanted[place..=place]
            };
            match self.poll_ranks(awaited)? {
                Poll::Decided(all) => return Ok(all),
                Poll::Ended(polled) => outcomes.extend(polled),
            }
        }
        let (mut all, mut apart) = (vec![self.own.clone()], Vec::new());
        outcomes.sort_by_key(|&(rank, _)| rank);
        for (rank, outcome) in outcomes {
            match outcome {
                Fate::Follows(member) => all.push(*member),
                Fate::Apart => apart.push(rank),
                Fate::Lost => {}
            }
        }
        // Both sides of a cut cable would otherwise go on, each as the whole job.
        if apart
            .first()
            .is_some_and(|&first| (apart.len(), state.rank) > (all.len(), first))
        {
            let (count, apart) = (all.len(), name_ranks(&apart));
            let message = format!(
                "rank {} reaches only {count} of the ranks, too few to go on without {apart}, which may be alive",
                state.rank
            );
            return Err(Fault::new(ErrorKind::PeerLost, message));
        }
        Ok(all)
    }

    /// Asks these ranks until each follows this one or is given up, or one has decided.
    fn poll_ranks(&self, ranks: &[usize]) -> Result<Poll, Fault> {
        let (state, started, silence) = (&self.handle.0, Moment::now(), SILENCE.min(self.timeout));
        let is_wanted = || state.aborts.load(Relaxed) == self.aborts && !is_interrupted();
        let overdue = self
            .handle
            .fault()
            .filter(|fault| fault.kind == ErrorKind::Timeout)
            .and_then(|fault| fault.culprit);
        let (mut pending, mut polled, mut warnings) =
            (ranks.to_vec(), Vec::new(), Warnings::before(self.timeout));
        loop {
            let queries = Vec::from_iter(
                pending
                    .iter()
                    .map(|&rank| self.handle.query(rank, Request::Regroup, silence)),
            );
            let (waited, replies) = (started.elapsed(), ask_all(&state.id, &queries, is_wanted));
            if !is_wanted() {
                let message = format!(
                    "rank {} aborted the communicator while it shrank",
                    state.rank
                );
                return Err(Fault::new(ErrorKind::Aborted, message).blaming(state.rank));
            }
            for ((rank, reply), query) in std::mem::take(&mut pending)
                .into_iter()
                .zip(replies)
                .zip(queries)
            {
                let outcome = match reply? {
                    Reply::Answered(Response::Stage(Stage::Decided(all)), _) => {
                        return Ok(Poll::Decided(all));
                    }
                    Reply::Answered(Response::Stage(Stage::Following(leader, member)), _) => {
                        match leader == state.rank {
                            true => Some(Fate::Follows(member)),
                            // A lower rank's own wait ends, and a higher one is about to give up on its leader.
                            false => {
                                (rank > state.rank && waited >= 4 * silence).then_some(Fate::Apart)
                            }
                        }
                    }
                    Reply::Answered(..) => (waited
                        >= if overdue == Some(rank) {
                            silence
                        } else {
                            self.timeout
                        })
                    .then_some(Fate::Lost),
                    Reply::Nobody => Some(Fate::Lost),
                    // No cable lies within a machine. A stopped rank finds the decision when it wakes.
                    Reply::Silence if matches!(query.address, Address::Local(..)) => {
                        Some(Fate::Lost)
                    }
                    Reply::Silence => Some(Fate::Apart),
                };
                match outcome {
                    Some(outcome) => polled.push((rank, outcome)),
                    None => pending.push(rank),
                }
            }
            if pending.is_empty() {
                return Ok(Poll::Ended(polled));
            }
            if let Some(due) = warnings.due(waited) {
                crate::os::warn(&format!(
                    "rank {} has waited {due:?} for {} to shrink",
                    state.rank,
                    name_ranks(&pending)
                ));
            }
            std::thread::sleep((waited / 8).clamp(BRIEFLY / 50, BRIEFLY));
        }
    }
}
