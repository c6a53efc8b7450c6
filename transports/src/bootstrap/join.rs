//! Start-up: each rank finds rank 0, registers there, and gets the roster from its parent.

use std::cell::Cell;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::control::{Address, BRIEFLY, Query, Reply, Request, Response};
use crate::fault::{ErrorKind, Fault};
use crate::health::inspect::Finding;
use crate::job::member::Member;
use crate::job::members::Members;
use crate::job::roster;
use crate::job::roster::{Roster, name_ranks};
use crate::os::{Moment, Warnings, clock, lock};
use crate::rank::Handle;

/// How long one request may take before it is asked afresh.
pub(crate) const ATTEMPT: Duration = Duration::from_secs(2);
/// How often a rank looks whether those that it expects to hear from are alive.
const BETWEEN_LIVENESS_CHECKS: Duration = Duration::from_millis(250);
/// How long the directory, or the rank 0 that it names, may refuse calls before it is taken for gone.
const BEFORE_GIVING_UP: Duration = Duration::from_secs(1);
/// Bounds the rate at which a large job's ranks together ask rank 0.
const PAUSE_PER_RANK: Duration = Duration::from_micros(500);

pub(crate) struct Joining<'a> {
    handle: &'a Handle,
    parent: Option<&'a Handle>,
    timeout: Duration,
    started: Moment,
    next_liveness_check: Cell<Duration>,
    refused_since: Cell<Option<Moment>>,
}

/// What a step has made, or the ranks that it still waits for.
type Attempt<T> = Result<Result<T, Vec<usize>>, Fault>;

impl<'a> Joining<'a> {
    pub(crate) fn new(handle: &'a Handle, timeout: Duration) -> Self {
        Self {
            handle,
            parent: None,
            timeout,
            started: Moment::now(),
            next_liveness_check: Cell::new(BETWEEN_LIVENESS_CHECKS),
            refused_since: Cell::new(None),
        }
    }

    pub(crate) fn child_of(self, parent: Option<&'a Handle>) -> Self {
        Self { parent, ..self }
    }

    pub(crate) fn run(&self, own_table: &[u8]) -> Result<Arc<Members>, Fault> {
        let state = &self.handle.0;
        let (all, tuning_table) = if state.rank == 0 {
            (self.gather()?, own_table.to_vec())
        } else {
            self.register()?
        };
        let members = Arc::new(Members::new(all, &state.settings, tuning_table)?);
        state.members.get_or_init(|| Arc::clone(&members));
        self.until(|| {
            self.check_liveness(|roster| [roster.take_quiet(), roster.unserved()].concat())?;
            let absent = lock(&state.roster).absent();
            Ok(if absent.is_empty() {
                Ok(())
            } else {
                Err(absent)
            })
        })?;
        Ok(members)
    }

    pub(crate) fn until<T>(&self, mut step: impl FnMut() -> Attempt<T>) -> Result<T, Fault> {
        let (state, began, mut warnings) = (
            &self.handle.0,
            Moment::now(),
            Warnings::before(self.timeout),
        );
        loop {
            state.fault.get().cloned().map_or(Ok(()), Err)?;
            match step()? {
                Ok(made) => {
                    lock(&state.awaited).clear();
                    return Ok(made);
                }
                Err(_) if let Some(Err(fault)) = self.parent.map(Handle::poll_deaths) => {
                    return Err(Fault::new(
                        fault.kind,
                        format!("in the communicator that was being split, {fault}"),
                    ));
                }
                Err(absent) if self.started.elapsed() >= self.timeout => {
                    let fault =
                        Fault::new(ErrorKind::Timeout, self.complaint(&absent, self.timeout));
                    return Err(if let [only] = absent[..] {
                        fault.blaming(only)
                    } else {
                        fault
                    });
                }
                Err(absent) => {
                    // Every rank of a large job would say the same.
                    if let Some(due) = warnings
                        .due(self.started.elapsed())
                        .filter(|_| state.rank == 0 || absent == [0])
                    {
                        crate::os::warn(&format!(
                            "{}; the timeout is {:?}",
                            self.complaint(&absent, due),
                            self.timeout
                        ));
                    }
                    *lock(&state.awaited) = absent;
                    self.handle.heed_interrupt();
                }
            }
            clock::sleep(
                (began.elapsed() / 8).clamp(Duration::from_micros(200), self.longest_pause()),
            );
        }
    }

    fn longest_pause(&self) -> Duration {
        BRIEFLY.max(PAUSE_PER_RANK * self.handle.0.settings.ranks as u32)
    }

    /// Now and then, fails if one of these ranks is gone. None of them can have finished starting.
    fn check_liveness(&self, ranks: impl Fn(&mut Roster) -> Vec<usize>) -> Result<(), Fault> {
        let handle = self.handle;
        if self.started.elapsed() < self.next_liveness_check.get() {
            return Ok(());
        }
        let ranks = ranks(&mut lock(&handle.0.roster));
        let queries = Vec::from_iter(
            ranks
                .iter()
                .map(|&rank| handle.inspection(rank, None, BRIEFLY)),
        );
        let findings = handle.inspect(&queries, || true)?;
        self.next_liveness_check
            .set(self.started.elapsed() + BETWEEN_LIVENESS_CHECKS.max(2 * self.longest_pause()));
        // One may have finished and left since the list was made.
        let is_lost = |(rank, finding): &(usize, Finding)| {
            matches!(finding, Finding::Gone) && lock(&handle.0.roster).awaits(*rank)
        };
        ranks
            .into_iter()
            .zip(findings)
            .find(is_lost)
            .map_or(Ok(()), |(rank, _)| Err(handle.lose(rank)))
    }

    fn complaint(&self, absent: &[usize], waited: Duration) -> String {
        let hint = match self.handle.0.id.directory {
            Some(directory) if absent == [0] => format!(", or cannot be found through {directory}"),
            _ => String::new(),
        };
        format!(
            "{} did not join within {waited:?}{hint}",
            name_ranks(absent)
        )
    }

    fn ask(&self, address: Address, peer: usize, request: Request) -> Result<Reply, Fault> {
        // Even at the deadline, so that a rank is not blamed for a response that it had no time to give.
        let patience = self
            .timeout
            .saturating_sub(self.started.elapsed())
            .clamp(8 * BRIEFLY, ATTEMPT);
        self.handle.ask(
            Query {
                address,
                ..self.handle.query(peer, request, patience)
            },
            || true,
        )
    }

    /// Notes whether a call that start-up needs was refused, and tells whether such calls have been for too long.
    fn is_hopeless(&self, is_refused: bool) -> bool {
        let since = self.refused_since.get().unwrap_or_else(Moment::now);
        self.refused_since.set(is_refused.then_some(since));
        is_refused && since.elapsed() >= BEFORE_GIVING_UP
    }

    fn lose_directory(&self, directory: SocketAddr) -> Fault {
        let message = format!(
            "the process that made this unique id has exited, or a firewall refuses calls to {directory}, so the ranks \
             cannot find each other"
        );
        Fault::new(ErrorKind::PeerLost, message)
    }

    fn gather(&self) -> Result<Vec<Member>, Fault> {
        let state = &self.handle.0;
        lock(&state.roster).join(0, state.own.clone(), &state.settings, &state.settings)?;
        let announce =
            |directory, address| self.ask(Address::Tcp(directory), 0, Request::Announce(address));
        let mut next_announcement = Duration::ZERO;
        let all = self.until(|| {
            self.check_liveness(Roster::take_quiet)?;
            if let Some(all) = lock(&state.roster).all() {
                return Ok(Ok(all));
            }
            // It is repeated, since only that shows whether the ranks which are absent can still find this one.
            if let Some(directory) = state.id.directory
                && self.started.elapsed() >= next_announcement
            {
                let reply = announce(directory, state.own.address)?;
                if self.is_hopeless(matches!(reply, Reply::Nobody)) {
                    return Err(self.lose_directory(directory));
                }
                next_announcement = self.started.elapsed() + BETWEEN_LIVENESS_CHECKS;
            }
            Ok(Err(lock(&state.roster).absent()))
        })?;
        // After a failure the entry stays, so that a rank which comes late finds this one gone.
        if let Some(directory) = state.id.directory
            && !next_announcement.is_zero()
        {
            drop(announce(directory, None));
        }
        Ok(all)
    }

    fn register(&self) -> Result<(Vec<Member>, Vec<u8>), Fault> {
        let (state, mut absent) = (&self.handle.0, None);
        let request = Request::Join(Box::new(state.own.clone()), state.settings);
        let parent = self.until(|| {
            match self.ask(state.address_of(0), 0, request.clone())? {
                Reply::Answered(Response::Parent(parent), _) => return Ok(Ok(parent)),
                Reply::Answered(Response::Absent(ranks), _) => absent = Some(ranks),
                Reply::Nobody if absent.is_some() => return Err(self.handle.lose(0)),
                Reply::Nobody => self.locate()?,
                Reply::Silence => return Ok(Err(vec![0])),
                _ => {}
            }
            Ok(Err(absent.clone().unwrap_or(vec![0])))
        })?;
        let above = roster::parent(state.rank);
        state.meet(above, &parent);
        self.until(
            || match self.ask(state.address_of(above), above, Request::Roster)? {
                Reply::Answered(Response::Roster(all, tuning_table), _)
                    if all.len() == state.settings.ranks =>
                {
                    Ok(Ok((all, tuning_table)))
                }
                Reply::Nobody => Err(self.handle.lose(above)),
                Reply::Answered(Response::Absent(ranks), _) if !ranks.is_empty() => Ok(Err(ranks)),
                _ => Ok(Err(vec![above])),
            },
        )
    }

    /// Asks the directory for rank 0, which has just refused a call, and may be on another machine.
    fn locate(&self) -> Result<(), Fault> {
        let state = &self.handle.0;
        let Some(directory) = state.id.directory else {
            return Ok(());
        };
        match self.ask(Address::Tcp(directory), 0, Request::Locate)? {
            Reply::Nobody if self.is_hopeless(true) => Err(self.lose_directory(directory)),
            Reply::Nobody => Ok(()),
            Reply::Answered(Response::Located(address), _) => {
                let has_refused = lock(&state.contacts).insert(0, address) == Some(address);
                match self.is_hopeless(has_refused) {
                    true => Err(self.handle.lose(0)),
                    false => Ok(()),
                }
            }
            _ => {
                self.refused_since.set(None);
                Ok(())
            }
        }
    }
}
