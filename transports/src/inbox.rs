//! The connections that lead to one rank, over any transport but sockets. Whichever end asks first makes one.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use crate::connection::{Connection, Route, Transport};
use crate::control::{Answer, Desk, Outcome};
use crate::fault::{ErrorKind, Fault};
use crate::lock;
use crate::memory::{HostMemory, Memory, Ticket};
use crate::network::ib::Prepared;

/// Nothing once the rank has left. Its lock is never held while memory is made, which may wait for a kernel.
#[derive(Debug)]
pub(crate) struct Inbox(Mutex<Option<Contents>>);

#[derive(Debug)]
struct Contents {
    memory: Arc<dyn Memory>,
    entries: HashMap<(usize, Route), Arc<Entry>>,
}

#[derive(Debug, Default)]
struct Entry {
    made: OnceLock<Result<Connection, Fault>>,
    is_ordered: AtomicBool,
    /// What the sender needs, until it has fetched that.
    handover: Mutex<Option<Handover>>,
}

#[derive(Debug)]
enum Handover {
    Memory(Ticket, Arc<OwnedFd>),
    Verbs(Box<Prepared>),
}

impl Inbox {
    pub fn new(memory: Arc<dyn Memory>) -> Self {
        Self(Mutex::new(Some(Contents {
            memory,
            entries: HashMap::new(),
        })))
    }

    /// Lets go of all memory, and makes no more connections.
    pub fn close(&self) {
        let _after_the_lock = lock(&self.0).take();
    }
}

impl Desk {
    fn entry(&self, sender: usize, route: Route) -> Result<(Arc<Entry>, Arc<dyn Memory>), Fault> {
        let mut contents = lock(&self.inbox.0);
        let Contents { memory, entries } = contents
            .as_mut()
            .ok_or_else(|| Fault::peer_lost(sender, self.rank))?;
        Ok((
            Arc::clone(entries.entry((sender, route)).or_default()),
            Arc::clone(memory),
        ))
    }

    /// The receiving end of a connection.
    pub fn open(&self, sender: usize, route: Route) -> Result<Connection, Fault> {
        let (entry, memory) = self.entry(sender, route)?;
        let make = || {
            let (connection, handover) = self.make(sender, route, &*memory)?;
            *lock(&entry.handover) = handover;
            Ok(connection)
        };
        entry.made.get_or_init(make).clone()
    }

    fn make(
        &self,
        sender: usize,
        route: Route,
        memory: &dyn Memory,
    ) -> Result<(Connection, Option<Handover>), Fault> {
        let members = self
            .members
            .get()
            .ok_or_else(|| Fault::new(ErrorKind::Internal, "a rank has no roster"))?;
        let (path, settings) = (
            members.path(sender, self.rank),
            members.settings().unrelayed(),
        );
        let len = settings.connection_len(route.protocol);
        let initial = || settings.initial_bytes(route.protocol);
        let export = match path.transport {
            Transport::P2p if path.is_within_process => {
                return Ok((memory.allocate(len, &initial())?.into(), None));
            }
            Transport::P2p => memory.export(len, &initial())?,
            Transport::Ib => {
                let (connection, prepared) =
                    self.network
                        .prepare(members, [sender, self.rank], route, memory)?;
                return Ok((connection, Some(Handover::Verbs(Box::new(prepared)))));
            }
            _ => {
                let mut export = HostMemory.export(len, &initial())?;
                export.allocation = memory.adopt(export.allocation, len)?;
                export
            }
        };
        Ok((
            export.allocation.into(),
            Some(Handover::Memory(export.ticket, export.file)),
        ))
    }

    /// Answers a sender that asks for its connection.
    pub fn hand_over(
        self: &Arc<Self>,
        sender: usize,
        route: Route,
        greeting: &[u8],
    ) -> Result<Outcome, Fault> {
        let (entry, _) = self.entry(sender, route)?;
        // A GPU's driver may wait for a kernel that waits for another of this thread's callers.
        if entry.made.get().is_none() && self.own.gpu.is_some() {
            if !entry.is_ordered.swap(true, Relaxed) {
                let desk = Arc::clone(self);
                let thread =
                    std::thread::Builder::new().spawn(move || drop(desk.open(sender, route)));
                thread.map_err(|error| Fault::system("start a thread to connect a peer", error))?;
            }
            return Ok(Answer::Later.into());
        }
        let connection = self.open(sender, route)?;
        let handover = lock(&entry.handover).take();
        Ok(match (handover, connection.relay) {
            (Some(Handover::Memory(ticket, file)), _) => Outcome {
                file: Some(file),
                ..Answer::Memory(ticket).into()
            },
            (Some(Handover::Verbs(prepared)), Some(relay)) => {
                let own = prepared.greeting();
                relay.connect(*prepared, greeting)?;
                Answer::Greeting(own).into()
            }
            _ => Answer::No.into(),
        })
    }
}
