//! Tells ranks on other machines where their rank 0 listens. A job's id holds the directory's address.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};

use crate::control::{Address, Answer, Envelope, Listener, Outcome, Question, Server, Service};
use crate::fault::Fault;
use crate::id::{JobId, derived, random};
use crate::lock;

/// Serves until dropped.
#[derive(Debug)]
pub struct Directory {
    address: SocketAddr,
    _server: Server,
}

#[derive(Clone, Copy)]
enum Jobs {
    One(JobId),
    /// Any whose secret comes from its name and this key, so that an id which is never used costs nothing.
    Keyed(u128),
}

struct Listing {
    jobs: Jobs,
    /// By name, while a job starts.
    roots: Mutex<HashMap<u128, SocketAddr>>,
}

impl Directory {
    /// Serves one job at an address that its ranks have agreed on.
    pub fn host(address: SocketAddr, id: &JobId) -> Result<Self, Fault> {
        Self::start(address, Jobs::One(*id))
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    fn start(address: SocketAddr, jobs: Jobs) -> Result<Self, Fault> {
        let failed = |error| Fault::system(&format!("listen for ranks at {address}"), error);
        let listener = Listener::new(Address::Tcp(address)).map_err(failed)?;
        let listing = Arc::new(Listing {
            jobs,
            roots: Mutex::default(),
        });
        Ok(Self {
            address: listener.address().map_err(failed)?,
            _server: Server::start("roundel-dir".into(), listing, vec![listener])?,
        })
    }
}

impl JobId {
    /// A fresh id that other machines can use while this process lives. All its ids for one address share a
    /// thread and a port.
    pub fn reachable_at(host: IpAddr) -> Result<Self, Fault> {
        // By process, since a forked child has none of its parent's threads.
        static OPEN: Mutex<Vec<(u32, u128, Directory)>> = Mutex::new(Vec::new());
        let (mut open, process) = (lock(&OPEN), std::process::id());
        let known = open
            .iter()
            .position(|(owner, _, directory)| (*owner, directory.address.ip()) == (process, host));
        let (_, key, directory) = match known {
            Some(index) => &mut open[index],
            None => {
                let key = random()?;
                open.push_mut((
                    process,
                    key,
                    Directory::start((host, 0).into(), Jobs::Keyed(key))?,
                ))
            }
        };
        let name = random()?;
        Ok(Self {
            name,
            secret: derived(*key, &name.to_le_bytes()),
            directory: Some(directory.address),
        })
    }
}

impl Service for Listing {
    fn secret(&self, name: u128) -> Option<u128> {
        match self.jobs {
            Jobs::One(id) => (id.name == name).then_some(id.secret),
            Jobs::Keyed(key) => Some(derived(key, &name.to_le_bytes())),
        }
    }

    fn answer(self: Arc<Self>, name: u128, envelope: Envelope) -> Option<Outcome> {
        let mut roots = lock(&self.roots);
        match envelope.question {
            Question::Announce(Some(address)) => drop(roots.insert(name, address)),
            Question::Announce(None) => drop(roots.remove(&name)),
            Question::Locate => {}
            _ => return None,
        }
        Some(
            roots
                .get(&name)
                .map_or(Answer::Later, |&address| Answer::Located(address))
                .into(),
        )
    }

    fn suffer(&self, fault: Fault) {
        tracing::warn!(%fault, "the directory is in trouble");
    }
}
