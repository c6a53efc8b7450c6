//! Start-up: each rank finds rank 0, registers there, and gets the roster from its parent.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::control::{Address, Answer, Question, Reply};
use crate::fault::{ErrorKind, Fault};
use crate::handle::{BRIEFLY, Handle};
use crate::lock;
use crate::members::{Member, Members};
use crate::roster::{self, MOST_NAMED};

/// How long one question may take before it is asked afresh.
const ATTEMPT: Duration = Duration::from_secs(2);
/// Bounds the rate at which a large job's ranks together ask rank 0.
const PAUSE_PER_RANK: Duration = Duration::from_micros(500);

pub(crate) struct Joining<'a> {
    handle: &'a Handle,
    timeout: Duration,
    started: Instant,
}

/// What a step has made, or the ranks that it still waits for.
type Step<T> = Result<Result<T, Vec<usize>>, Fault>;

impl<'a> Joining<'a> {
    pub fn new(handle: &'a Handle, timeout: Duration) -> Self {
        Self {
            handle,
            timeout,
            started: Instant::now(),
        }
    }

    pub fn run(&self) -> Result<Arc<Members>, Fault> {
        let desk = &self.handle.0;
        let all = if desk.rank == 0 {
            self.gather()
        } else {
            self.register()
        }?;
        let members = Arc::new(Members::new(all, &desk.settings)?);
        desk.members.get_or_init(|| Arc::clone(&members));
        self.until(|| {
            let absent = lock(&desk.roster).absent();
            Ok(if absent.is_empty() {
                Ok(())
            } else {
                Err(absent)
            })
        })?;
        Ok(members)
    }

    pub fn until<T>(&self, mut step: impl FnMut() -> Step<T>) -> Result<T, Fault> {
        let (desk, began) = (&self.handle.0, Instant::now());
        loop {
            desk.fault.get().cloned().map_or(Ok(()), Err)?;
            match step()? {
                Ok(made) => return Ok(made),
                Err(absent) if self.started.elapsed() >= self.timeout => {
                    return Err(self.timeout(&absent));
                }
                Err(_) => {}
            }
            let longest = BRIEFLY.max(PAUSE_PER_RANK * desk.settings.ranks as u32);
            std::thread::sleep((began.elapsed() / 8).clamp(Duration::from_micros(200), longest));
        }
    }

    fn timeout(&self, absent: &[usize]) -> Fault {
        let named = Vec::from_iter(
            absent
                .iter()
                .take(MOST_NAMED)
                .map(|rank| format!("rank {rank}")),
        );
        let others = if absent.len() > MOST_NAMED {
            " and others"
        } else {
            ""
        };
        let hint = match self.handle.0.id.directory {
            Some(directory) if absent == [0] => format!(", or cannot be found through {directory}"),
            _ => String::new(),
        };
        let message = format!(
            "{}{others} did not join within {:?}{hint}",
            named.join(", "),
            self.timeout
        );
        Fault::new(ErrorKind::Timeout, message)
    }

    fn ask(&self, address: Address, peer: usize, question: Question) -> Result<Reply, Fault> {
        self.handle.ask_at(
            address,
            peer,
            question,
            ATTEMPT.min(self.timeout.saturating_sub(self.started.elapsed())),
        )
    }

    fn announce(&self, address: Option<SocketAddr>) -> Result<bool, Fault> {
        let Some(directory) = self.handle.0.id.directory else {
            return Ok(true);
        };
        Ok(matches!(
            self.ask(Address::Tcp(directory), 0, Question::Announce(address))?,
            Reply::Answered(..)
        ))
    }

    fn gather(&self) -> Result<Vec<Member>, Fault> {
        let desk = &self.handle.0;
        lock(&desk.roster).join(0, desk.own.clone(), &desk.settings, &desk.settings)?;
        // Ranks of this machine need no directory, so its absence is not yet an error.
        let mut is_announced = false;
        let all = self.until(|| {
            is_announced = is_announced || self.announce(desk.own.address)?;
            let roster = lock(&desk.roster);
            Ok(roster.all().ok_or_else(|| roster.absent()))
        });
        if is_announced {
            drop(self.announce(None));
        }
        all
    }

    fn register(&self) -> Result<Vec<Member>, Fault> {
        let (desk, mut absent) = (&self.handle.0, None);
        let question = Question::Join(Box::new(desk.own.clone()), desk.settings);
        let parent = self.until(|| {
            match self.ask(desk.address_of(0), 0, question.clone())? {
                Reply::Answered(Answer::Parent(parent), _) => return Ok(Ok(parent)),
                Reply::Answered(Answer::Absent(ranks), _) => absent = Some(ranks),
                Reply::Nobody if absent.is_some() => return Err(Fault::peer_lost(desk.rank, 0)),
                Reply::Nobody => self.locate()?,
                _ => {}
            }
            Ok(Err(absent.clone().unwrap_or(vec![0])))
        })?;
        let above = roster::parent(desk.rank);
        desk.meet(above, &parent);
        self.until(
            || match self.ask(desk.address_of(above), above, Question::Roster)? {
                Reply::Answered(Answer::Roster(all), _) if all.len() == desk.settings.ranks => {
                    Ok(Ok(all))
                }
                Reply::Nobody => Err(Fault::peer_lost(desk.rank, above)),
                _ => Ok(Err(vec![above])),
            },
        )
    }

    /// Asks the directory for rank 0, which may be on another machine.
    fn locate(&self) -> Result<(), Fault> {
        let desk = &self.handle.0;
        if let Some(directory) = desk.id.directory
            && let Reply::Answered(Answer::Located(address), _) =
                self.ask(Address::Tcp(directory), 0, Question::Locate)?
        {
            lock(&desk.contacts).insert(0, address);
        }
        Ok(())
    }
}
