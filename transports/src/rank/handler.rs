//! How a rank's control thread responds to each request. No I/O happens here.

use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Weak};

use super::{RankState, neighbours};
use crate::config::Transport;
use crate::control::{Envelope, Outcome, Request, Response, Service, Status, WaitState};
use crate::fault::{ErrorKind, Fault};
use crate::job::history::Lane;
use crate::job::roster::{self, Roster};
use crate::local::memory::Ticket;
use crate::os::lock;

impl RankState {
    fn status(&self, lane: Lane, sequence: u64) -> Outcome {
        let wait_state = lock(&self.wait_state).clone();
        let waits_elsewhere = wait_state.is_none() && {
            let others = Vec::from_iter(neighbours().values().filter_map(Weak::upgrade));
            others
                .iter()
                .any(|other| other.id != self.id && lock(&other.wait_state).is_some())
        };
        Response::Status(Status {
            calls: self.history.window(lane, sequence),
            wait_state: wait_state.or_else(|| WaitState::of_start_up(&lock(&self.awaited))),
            waits_elsewhere,
            is_shrinking: self.is_shrinking.load(Acquire),
        })
        .into()
    }

    fn answer_dial(self: &Arc<Self>, asker: usize, request: Request) -> Result<Outcome, Fault> {
        let state = Arc::clone(self);
        let noting = |state: Arc<Self>, response, note: fn(&mut Roster, usize)| Outcome {
            response,
            file: None,
            then: Some(Box::new(move |_| note(&mut lock(&state.roster), asker))),
        };
        Ok(match (request, self.members.get()) {
            (Request::Join(member, settings), _) => {
                self.meet(asker, &member);
                let mut roster = lock(&self.roster);
                roster.join(asker, *member, &settings, &self.settings)?;
                match roster.whole(roster::parent(asker)) {
                    Some(parent) => noting(
                        state,
                        Response::Parent(Box::new(parent.clone())),
                        Roster::mark_directed,
                    ),
                    None => Response::Absent(roster.absent()).into(),
                }
            }
            (Request::Fail(fault), _) => return Err(fault),
            (Request::Double, None) => return Err(roster::claimed_twice(self.rank)),
            (Request::Inspect(lane, sequence), _) => self.status(lane, sequence),
            (Request::Farewell(calls), _) => {
                let sequence = calls.last().map_or(0, |last| last.sequence);
                lock(&self.leavers).insert(asker, calls);
                self.status(Lane::COLLECTIVES, sequence)
            }
            (Request::Heartbeat, _) => Outcome {
                then: Some(Box::new(move |socket| state.heartbeats.add(asker, socket))),
                ..Response::Yes.into()
            },
            (Request::Died(dead), _) => {
                self.note_death(dead);
                Response::No.into()
            }
            (Request::Shrinking(rank), _) => {
                self.shrinker.get_or_init(|| rank);
                self.wake_watchdog();
                Response::No.into()
            }
            // No call waits for these, so they are no reason to fail.
            (Request::Lent(_) | Request::Segments | Request::Segment(_), _)
                if self.is_shrinking.load(Acquire) =>
            {
                Response::No.into()
            }
            // Only a call that this rank has not made can need something new of it.
            _ if self.is_shrinking.load(Acquire) => return Err(Fault::shrinking(self.rank)),
            (Request::Roster | Request::Meet(_), None) => {
                Response::Absent(lock(&self.awaited).clone()).into()
            }
            (_, None) => Response::Later.into(),
            (Request::Roster, Some(members)) => noting(
                state,
                Response::Roster(members.all().to_vec(), members.tuning_table().to_vec()),
                Roster::mark_served,
            ),
            (_, _) if asker >= self.settings.ranks => {
                return Err(Fault::new(
                    ErrorKind::Mismatch,
                    format!("there is no rank {asker}"),
                ));
            }
            (Request::Connect(route, greeting), _) => self.hand_over(asker, route, &greeting)?,
            (Request::Meet(theirs), _) => {
                let mut steps = lock(&self.steps);
                steps.heard.insert(asker, theirs);
                match steps.own >= theirs {
                    true => Outcome {
                        file: steps.file.clone(),
                        ..Response::Met.into()
                    },
                    false => Response::Absent(lock(&self.awaited).clone()).into(),
                }
            }
            (Request::Arena, Some(members))
                if members.path(asker, self.rank).transport == Transport::Shm =>
            {
                Outcome {
                    file: crate::local::shared_buffers::file(),
                    ..Response::Memory(Ticket::default()).into()
                }
            }
            (Request::Reserve, Some(members))
                if self.own.gpu.is_some()
                    && members.path(asker, self.rank).transport == Transport::Shm =>
            {
                self.hand_over_reserve(asker)?
            }
            (Request::Pool, Some(members))
                if members.path(asker, self.rank).transport == Transport::P2p =>
            {
                Outcome {
                    file: self.inbox.pool(),
                    ..Response::Memory(Ticket::default()).into()
                }
            }
            (Request::Lent(version), _) => Response::Borrowed(self.follow(asker, version)?).into(),
            (Request::Segments, _) => lock(&self.lending).list().into(),
            (Request::Segment(segment), Some(members))
                if members.path(asker, self.rank).transport == Transport::P2p =>
            {
                Outcome {
                    file: lock(&self.lending).file(segment),
                    ..Response::Memory(Ticket::default()).into()
                }
            }
            (Request::Stream(route), _) => self
                .network
                .peer_socket(asker, route)
                .answer_dial(asker < self.rank),
            (
                Request::Announce(_)
                | Request::Arena
                | Request::Reserve
                | Request::Pool
                | Request::Segment(_)
                | Request::Locate
                | Request::Salt
                | Request::Double
                | Request::Regroup
                | Request::Ports
                | Request::Enrol(_)
                | Request::Progress(..),
                _,
            ) => Response::No.into(),
        })
    }
}

impl Service for RankState {
    fn secret(&self, name: u128) -> Option<u128> {
        (name == self.id.name).then_some(self.id.secret)
    }

    fn respond(
        self: Arc<Self>,
        _: u128,
        Envelope { from, to, request }: Envelope,
    ) -> Option<Outcome> {
        if to != self.rank {
            return None;
        }
        if matches!(request, Request::Regroup) {
            return Some(Response::Stage(lock(&self.stage).clone()).into());
        }
        let outcome = self
            .fault
            .get()
            .cloned()
            .map_or_else(|| self.answer_dial(from, request), Err);
        Some(outcome.unwrap_or_else(|fault| Response::Failed(self.set_fault(fault)).into()))
    }

    fn report_fault(&self, mut fault: Fault) {
        fault.message = format!("rank {} {}", self.rank, fault.message);
        self.set_fault(fault.blaming(self.rank));
    }
}
