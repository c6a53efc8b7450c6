//! The connections that lead to one rank, over any transport but sockets. Whichever end asks first makes one.
//!
//! Host memory is not pinned here, since that is left to each end's own thread.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::RankState;
use crate::config::Transport;
use crate::connection::{Connection, ConnectionKey};
use crate::control::{Outcome, Response};
use crate::fault::{ErrorKind, Fault};
use crate::job::members::Members;
use crate::local::memory::{Allocation, Export, Memory, Ticket};
use crate::local::slabs;
use crate::local::slabs::Slabs;
use crate::net::ib::Prepared;
use crate::os::lock;

/// `None` once the rank has left. Its lock is never held while memory is made.
#[derive(Debug)]
pub(crate) struct Inbox(Mutex<Option<Contents>>);

#[derive(Debug)]
struct Contents {
    memory: Arc<dyn Memory>,
    entries: HashMap<(usize, ConnectionKey), Arc<Entry>>,
    /// By sender, for SHM on a GPU.
    shared: HashMap<usize, Arc<Shared>>,
}

#[derive(Debug, Default)]
struct Entry {
    /// It is locked while the connection is being made.
    made: Mutex<Option<Result<Made, Fault>>>,
    /// Whether a helper thread has been told to make it.
    is_ordered: AtomicBool,
}

#[derive(Debug)]
struct Made {
    connection: Connection,
    /// What the sender needs, until it has fetched that.
    handover: Option<Handover>,
}

#[derive(Debug)]
enum Handover {
    Memory(Ticket, Arc<OwnedFd>),
    Slab(Ticket),
    Verbs(Box<Prepared>),
}

#[derive(Debug)]
struct Shared {
    slabs: Mutex<Slabs>,
    /// Whether a helper thread has been told to make the first slab.
    is_ordered: AtomicBool,
}

impl From<Export> for Made {
    fn from(export: Export) -> Self {
        Self {
            connection: export.allocation.into(),
            handover: Some(Handover::Memory(export.ticket, export.file)),
        }
    }
}

impl From<(Allocation, Ticket)> for Made {
    fn from((allocation, ticket): (Allocation, Ticket)) -> Self {
        Self {
            connection: allocation.into(),
            handover: Some(Handover::Slab(ticket)),
        }
    }
}

impl Inbox {
    pub(crate) fn new(memory: Arc<dyn Memory>) -> Self {
        Self(Mutex::new(Some(Contents {
            memory,
            entries: HashMap::new(),
            shared: HashMap::new(),
        })))
    }

    pub(crate) fn pool(&self) -> Option<Arc<OwnedFd>> {
        lock(&self.0).as_ref()?.memory.pool()
    }

    pub(crate) fn memory(&self) -> Option<Arc<dyn Memory>> {
        Some(Arc::clone(&lock(&self.0).as_ref()?.memory))
    }

    /// Lets go of all memory, and makes no more connections.
    pub(crate) fn close(&self) {
        let _after_the_lock = lock(&self.0).take();
    }
}

impl RankState {
    fn with_contents<T>(
        &self,
        sender: usize,
        act: impl FnOnce(&mut Contents) -> T,
    ) -> Result<T, Fault> {
        let contents = lock(&self.inbox.0).as_mut().map(act);
        contents.ok_or_else(|| Fault::peer_lost(sender, self.rank))
    }

    fn entry(
        &self,
        sender: usize,
        route: ConnectionKey,
    ) -> Result<(Arc<Entry>, Arc<dyn Memory>), Fault> {
        self.with_contents(
            sender,
            |Contents {
                 memory, entries, ..
             }| {
                (
                    Arc::clone(entries.entry((sender, route)).or_default()),
                    Arc::clone(memory),
                )
            },
        )
    }

    fn shared_with(&self, sender: usize) -> Result<Arc<Shared>, Fault> {
        let members = self.joined_members()?;
        let new = || {
            Arc::new(Shared {
                slabs: Mutex::new(Slabs::new(
                    true,
                    slabs::shm_reserve(members, [sender, self.rank]),
                )),
                is_ordered: AtomicBool::new(false),
            })
        };
        self.with_contents(sender, |contents| {
            Arc::clone(contents.shared.entry(sender).or_insert_with(new))
        })
    }

    fn joined_members(&self) -> Result<&Members, Fault> {
        let members = self.members.get().map(Arc::as_ref);
        members.ok_or_else(|| Fault::new(ErrorKind::Internal, "a rank has no roster"))
    }

    /// The first slab for a sender over SHM on a GPU.
    pub(crate) fn reserve(&self, sender: usize) -> Result<Allocation, Fault> {
        Ok(lock(&self.shared_with(sender)?.slabs).first()?.0)
    }

    /// The receiving end of a connection.
    pub(crate) fn open(&self, sender: usize, route: ConnectionKey) -> Result<Connection, Fault> {
        let (entry, memory) = self.entry(sender, route)?;
        match lock(&entry.made).get_or_insert_with(|| self.make(sender, route, &*memory)) {
            Ok(made) => Ok(made.connection.clone()),
            Err(fault) => Err(fault.clone()),
        }
    }

    fn make(
        &self,
        sender: usize,
        route: ConnectionKey,
        memory: &dyn Memory,
    ) -> Result<Made, Fault> {
        let members = self.joined_members()?;
        let (path, ends) = (members.path(sender, self.rank), [sender, self.rank]);
        let len = route.len(members, ends);
        let initial = || route.initial_bytes(members, ends);
        Ok(match path.transport {
            Transport::P2p if path.is_within_process => Made {
                connection: memory.allocate(len, &initial())?.into(),
                handover: None,
            },
            Transport::Ib => {
                let (connection, prepared) =
                    self.network
                        .prepare(members, [sender, self.rank], route, memory)?;
                Made {
                    connection,
                    handover: Some(Handover::Verbs(Box::new(prepared))),
                }
            }
            Transport::Shm if self.own.gpu.is_some() => lock(&self.shared_with(sender)?.slabs)
                .take(len, &initial())?
                .into(),
            Transport::P2p | Transport::Shm => memory.export(len, &initial())?.into(),
            Transport::Socket => {
                let why = format!("rank {sender} asked for memory on a link that is a socket");
                return Err(Fault::new(ErrorKind::Internal, why));
            }
        })
    }

    /// Makes a GPU's connection from memory that is at hand, as most can be. Returns `None` for any other.
    fn make_at_once(
        &self,
        sender: usize,
        route: ConnectionKey,
        memory: &dyn Memory,
    ) -> Option<Made> {
        let members = self
            .members
            .get()
            .filter(|members| members.settings().first_step == 0)?;
        let len = route.len(members, [sender, self.rank]);
        match members.path(sender, self.rank).transport {
            Transport::P2p => memory.export_at_once(len).map(Made::from),
            Transport::Shm => {
                let shared = self.shared_with(sender).ok()?;
                shared
                    .slabs
                    .try_lock()
                    .ok()?
                    .take_at_once(len)
                    .map(Made::from)
            }
            _ => None,
        }
    }

    /// The control thread must not block, so a helper thread makes a GPU rank's memory, and the sender asks again.
    fn order(
        self: &Arc<Self>,
        is_ordered: &AtomicBool,
        work: impl FnOnce(&Self) + Send + 'static,
    ) -> Result<Outcome, Fault> {
        if !is_ordered.swap(true, Relaxed) {
            let state = Arc::clone(self);
            let thread = std::thread::Builder::new().spawn(move || work(&state));
            thread.map_err(|error| Fault::system("start a thread to connect a peer", error))?;
        }
        Ok(Response::Later.into())
    }

    /// Answers a sender that asks for its first slab.
    pub(crate) fn hand_over_reserve(self: &Arc<Self>, sender: usize) -> Result<Outcome, Fault> {
        let shared = self.shared_with(sender)?;
        match shared.slabs.try_lock() {
            Ok(mut slabs) if !slabs.is_empty() => {
                let (_, ticket) = slabs.first()?;
                Ok(slab_outcome(&mut slabs, ticket))
            }
            _ => self.order(&shared.is_ordered, move |state| {
                if let Err(fault) = state.reserve(sender) {
                    state.set_fault(fault);
                }
            }),
        }
    }

    /// Answers a sender that asks for its connection.
    pub(crate) fn hand_over(
        self: &Arc<Self>,
        sender: usize,
        route: ConnectionKey,
        greeting: &[u8],
    ) -> Result<Outcome, Fault> {
        let (entry, memory) = self.entry(sender, route)?;
        let later = || {
            self.order(&entry.is_ordered, move |state| {
                drop(state.open(sender, route))
            })
        };
        let mut made = match (&self.own.gpu, entry.made.try_lock()) {
            (_, Ok(made)) => made,
            (None, Err(_)) => lock(&entry.made),
            (Some(_), Err(_)) => return later(),
        };
        if made.is_none() {
            *made = match self.own.gpu {
                None => Some(self.make(sender, route, &*memory)),
                Some(_) => self.make_at_once(sender, route, &*memory).map(Ok),
            };
        }
        let Made {
            connection,
            handover,
        } = match &mut *made {
            None => return later(),
            Some(made) => made.as_mut().map_err(|fault| fault.clone())?,
        };
        Ok(match (handover.take(), &connection.relay) {
            (Some(Handover::Memory(ticket, file)), _) => Outcome {
                file: Some(file),
                ..Response::Memory(ticket).into()
            },
            (Some(Handover::Slab(ticket)), _) => match self.shared_with(sender)?.slabs.try_lock() {
                Ok(mut slabs) => slab_outcome(&mut slabs, ticket),
                Err(_) => {
                    *handover = Some(Handover::Slab(ticket));
                    Response::Later.into()
                }
            },
            (Some(Handover::Verbs(prepared)), Some(relay)) => {
                let own = prepared.greeting();
                relay.connect(prepared.connect(greeting))?;
                Response::Greeting(own).into()
            }
            _ => Response::No.into(),
        })
    }
}

/// A ticket, with its slab's descriptor unless the sender has had that.
fn slab_outcome(slabs: &mut Slabs, ticket: Ticket) -> Outcome {
    Outcome {
        file: slabs.take_file(&ticket).map(Arc::new),
        ..Response::Memory(ticket).into()
    }
}
