//! The connections that lead to one rank. Whichever end asks first makes one.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use crate::connection::{Route, Settings, Transport};
use crate::fault::Fault;
use crate::members::Path;
use crate::memory::{Allocation, HostMemory, Memory, Ticket};

#[derive(Debug)]
pub(crate) struct Inbox {
    rank: usize,
    settings: Settings,
    /// Nothing once the rank has left.
    memory: Option<Arc<dyn Memory>>,
    connections: HashMap<(usize, Route), Incoming>,
}

#[derive(Debug)]
pub(crate) struct Incoming {
    pub allocation: Allocation,
    /// What a sender needs to map it, until the sender has fetched that.
    pub ticket: Option<(Ticket, Arc<OwnedFd>)>,
}

impl Inbox {
    pub fn new(rank: usize, settings: Settings, memory: Arc<dyn Memory>) -> Self {
        Self {
            rank,
            settings,
            memory: Some(memory),
            connections: HashMap::new(),
        }
    }

    pub fn open(
        &mut self,
        sender: usize,
        route: Route,
        path: Path,
    ) -> Result<&mut Incoming, Fault> {
        let vacancy = match self.connections.entry((sender, route)) {
            Entry::Occupied(entry) => return Ok(entry.into_mut()),
            Entry::Vacant(vacancy) => vacancy,
        };
        let memory = (self.memory.as_ref()).ok_or_else(|| Fault::peer_lost(sender, self.rank))?;
        let len = self.settings.connection_len(route.protocol);
        let initial = self.settings.initial_bytes(route.protocol);
        let export = match path.transport {
            Transport::P2p if path.is_within_process => {
                return Ok(vacancy.insert(Incoming {
                    allocation: memory.allocate(len, &initial)?,
                    ticket: None,
                }));
            }
            Transport::P2p => memory.export(len, &initial)?,
            Transport::Shm => {
                let mut export = HostMemory.export(len, &initial)?;
                export.allocation = memory.adopt(export.allocation, len)?;
                export
            }
        };
        Ok(vacancy.insert(Incoming {
            allocation: export.allocation,
            ticket: Some((export.ticket, export.file)),
        }))
    }

    /// Lets go of all memory, and makes no more connections.
    pub fn close(&mut self) {
        self.memory = None;
        self.connections = HashMap::new();
    }
}
