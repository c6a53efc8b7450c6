//! What a rank shares with its control thread, and how that thread answers. No I/O happens here.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};

use super::{Address, Answer, Envelope, Outcome, Question, Service};
use crate::connection::Settings;
use crate::fault::{ErrorKind, Fault};
use crate::history::History;
use crate::id::JobId;
use crate::inbox::Inbox;
use crate::lock;
use crate::members::{Member, Members};
use crate::network::Network;
use crate::roster::{self, Roster};

#[derive(Debug)]
pub(crate) struct Desk {
    pub id: JobId,
    pub rank: usize,
    pub settings: Settings,
    pub own: Member,
    /// The abort flag. The first fault is the cause, and stays.
    pub fault: OnceLock<Fault>,
    pub history: History,
    pub members: OnceLock<Arc<Members>>,
    /// Until then: the ranks known to be on other machines.
    pub contacts: Mutex<HashMap<usize, SocketAddr>>,
    pub roster: Mutex<Roster>,
    /// Whether its backend has finished starting.
    pub is_ready: AtomicBool,
    pub inbox: Inbox,
    pub network: Network,
}

impl Desk {
    /// Where a peer's control thread listens.
    pub fn address_of(&self, peer: usize) -> Address {
        let remote = match self.members.get() {
            Some(members) => members.all()[peer].address_from(&self.own),
            None => lock(&self.contacts).get(&peer).copied(),
        };
        remote.map_or(Address::Local(self.id.name, peer), Address::Tcp)
    }

    pub fn meet(&self, rank: usize, member: &Member) {
        lock(&self.contacts).extend(
            member
                .address_from(&self.own)
                .map(|address| (rank, address)),
        );
    }

    fn consider(self: &Arc<Self>, asker: usize, question: Question) -> Result<Outcome, Fault> {
        let desk = Arc::clone(self);
        let noting = |answer, note: fn(&mut Roster, usize)| Outcome {
            answer,
            file: None,
            then: Some(Box::new(move |_| note(&mut lock(&desk.roster), asker))),
        };
        Ok(match (question, self.members.get()) {
            (Question::Join(member, settings), _) => {
                self.meet(asker, &member);
                let mut roster = lock(&self.roster);
                roster.join(asker, *member, &settings, &self.settings)?;
                match roster.whole(roster::parent(asker)) {
                    Some(parent) => noting(
                        Answer::Parent(Box::new(parent.clone())),
                        Roster::mark_directed,
                    ),
                    None => Answer::Absent(roster.absent()).into(),
                }
            }
            (Question::Fail(fault), _) => return Err(fault),
            (Question::Compare(lane), _) => Answer::Calls(self.history.of_lane(lane)).into(),
            (_, None) => Answer::Later.into(),
            (Question::Roster, Some(members)) => {
                noting(Answer::Roster(members.all().to_vec()), Roster::mark_served)
            }
            (_, _) if asker >= self.settings.ranks => {
                return Err(Fault::new(
                    ErrorKind::Mismatch,
                    format!("there is no rank {asker}"),
                ));
            }
            (Question::Connect(route, greeting), _) => self.hand_over(asker, route, &greeting)?,
            (Question::Stream(route), _) => {
                self.network.line(asker, route).consider(asker < self.rank)
            }
            (Question::Announce(_) | Question::Locate, _) => Answer::No.into(),
        })
    }
}

impl Service for Desk {
    fn secret(&self, name: u128) -> Option<u128> {
        (name == self.id.name).then_some(self.id.secret)
    }

    fn answer(
        self: Arc<Self>,
        _: u128,
        Envelope { from, to, question }: Envelope,
    ) -> Option<Outcome> {
        if to != self.rank {
            return None;
        }
        let outcome = self
            .fault
            .get()
            .cloned()
            .map_or_else(|| self.consider(from, question), Err);
        Some(outcome.unwrap_or_else(|fault| {
            Answer::Failed(self.fault.get_or_init(|| fault).clone()).into()
        }))
    }

    fn suffer(&self, mut fault: Fault) {
        fault.message = format!("rank {} {}", self.rank, fault.message);
        self.fault.get_or_init(|| fault);
    }
}
