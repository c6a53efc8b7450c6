//! Tells ranks on other machines where their rank 0 listens. A job's id holds the directory's address.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};

use super::InitParams;
use super::join::ATTEMPT;
use crate::config::id::{JobId, derived, random};
use crate::control::{
    Address, BRIEFLY, Envelope, Listener, Outcome, Query, Reply, Request, Response, Server,
    Service, ask_all,
};
use crate::fault::{ErrorKind, Fault};
use crate::health::abort::AbortFlag;
use crate::os::interrupt::is_interrupted;
use crate::os::{Moment, Warnings, lock};

/// Serves until dropped.
#[derive(Debug)]
pub struct Directory {
    address: SocketAddr,
    _server: Server,
}

#[derive(Clone, Copy)]
enum Jobs {
    One(JobId),
    /// What ranks work out from a launcher, and the salt that sets their job apart from its namesakes.
    Launched(JobId, u128),
    /// Any whose secret comes from its name and this key, so that an id which is never used costs nothing.
    Keyed(u128),
}

struct Listing {
    jobs: Jobs,
    /// By name, while a job starts.
    roots: Mutex<HashMap<u128, SocketAddr>>,
}

impl Directory {
    /// Serves a launcher's job at an address that its ranks have agreed on, and gives the id for them to join.
    ///
    /// A launcher's name for a job may be unique only on the machine of rank 0, while sockets bear it on all. So
    /// the other ranks get the id from [`JobId::fetch`].
    pub fn host_launched(address: SocketAddr, id: &JobId) -> Result<(Self, JobId), Fault> {
        let salt = random()?;
        Ok((
            Self::start(address, Jobs::Launched(*id, salt))?,
            id.salted(salt),
        ))
    }

    pub(crate) fn host(address: SocketAddr, id: &JobId) -> Result<Self, Fault> {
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
    fn salted(&self, salt: u128) -> Self {
        Self {
            name: derived(salt, &self.name.to_le_bytes()),
            ..*self
        }
    }

    /// Waits for [`Directory::host_launched`] to serve this id, and gives the one to join.
    pub fn fetch(&self, rank: usize, params: &InitParams) -> Result<Self, Fault> {
        let Some(directory) = self.directory else {
            return Ok(*self);
        };
        let (started, mut warnings) = (Moment::now(), Warnings::before(params.options.timeout));
        let is_wanted =
            || !params.abort.as_ref().is_some_and(AbortFlag::is_set) && !is_interrupted();
        let complaint = |waited| {
            format!("rank 0 did not join within {waited:?}, or cannot be found through {directory}")
        };
        let envelope = Envelope {
            from: rank,
            to: 0,
            request: Request::Salt,
        };
        let query = [Query {
            address: Address::Tcp(directory),
            envelope,
            patience: ATTEMPT.min(params.options.timeout),
        }];
        loop {
            if let Reply::Answered(Response::Salt(salt), _) =
                ask_all(self, &query, is_wanted).remove(0)?
            {
                return Ok(self.salted(salt));
            }
            let waited = started.elapsed();
            if !is_wanted() {
                return Err(Fault::aborted(rank));
            } else if waited >= params.options.timeout {
                return Err(
                    Fault::new(ErrorKind::Timeout, complaint(params.options.timeout)).blaming(0),
                );
            } else if let Some(due) = warnings.due(waited) {
                crate::os::warn(&format!(
                    "{}; the timeout is {:?}",
                    complaint(due),
                    params.options.timeout
                ));
            }
            std::thread::sleep((waited / 8).clamp(BRIEFLY / 50, 2 * BRIEFLY));
        }
    }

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
            Jobs::Launched(id, salt) => [id.name, id.salted(salt).name]
                .contains(&name)
                .then_some(id.secret),
            Jobs::Keyed(key) => Some(derived(key, &name.to_le_bytes())),
        }
    }

    fn respond(self: Arc<Self>, name: u128, envelope: Envelope) -> Option<Outcome> {
        let mut roots = lock(&self.roots);
        match envelope.request {
            Request::Announce(Some(address)) => drop(roots.insert(name, address)),
            Request::Announce(None) => drop(roots.remove(&name)),
            Request::Locate => {}
            Request::Salt if let Jobs::Launched(_, salt) = self.jobs => {
                return Some(Response::Salt(salt).into());
            }
            _ => return None,
        }
        Some(
            roots
                .get(&name)
                .map_or(Response::Later, |&address| Response::Located(address))
                .into(),
        )
    }

    fn report_fault(&self, fault: Fault) {
        tracing::warn!(%fault, "the directory is in trouble");
    }
}
