//! Reduction in the network. `docs/network.md` describes it.
//!
//! To a kernel a reducer is one more peer, numbered after the ranks. A *group* is one channel of one rail of a
//! communicator, with a member on each node. Each member gets back the fold of what all have sent.

mod address;
mod client;
mod server;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use self::client::Servers;
pub use self::server::Reducer;
use crate::config::Options;
use crate::config::id::derived;
use crate::connection::{Connection, ConnectionKey};
use crate::control::{Membership, Progress};
use crate::fault::{ErrorKind, Fault};
use crate::job::members::Members;
use crate::local::memory::Memory;
use crate::net::Network;
use crate::os::lock;

/// A kind of network that reduces. It has some reducers, which it numbers from 0.
pub(crate) trait Provider: Debug + Send + Sync {
    /// How many it has.
    fn count(&self) -> usize;

    /// One of them in words that an operator can act on.
    fn name(&self, reducer: usize) -> String;

    /// Joins a group without waiting for its other members, and gives the connections to and from it.
    fn enrol(
        &self,
        reducer: usize,
        membership: Membership,
        applicant: &Applicant<'_>,
    ) -> Result<[Connection; 2], Fault>;

    /// Asks reducers at once, each about some of this rank's groups. The error is the communicator's fault.
    fn consult(
        &self,
        client: Client<'_>,
        node: u32,
        groups: &[(usize, Vec<u128>)],
        patience: Duration,
    ) -> Result<Vec<Standing>, Fault>;
}

/// What came of consulting a reducer.
#[derive(Debug)]
pub(crate) enum Standing {
    /// For each group, unless the rank is no longer its member.
    Serving(Vec<Option<Progress>>),
    Gone,
    Silent,
}

/// A rank that makes requests of reducers.
#[derive(Clone, Copy)]
pub(crate) struct Client<'a> {
    pub rank: usize,
    /// The communicator's, which ends any wait for a response.
    pub fault: &'a OnceLock<Fault>,
}

/// A rank that needs a reducer on a route.
pub(crate) struct Applicant<'a> {
    pub client: Client<'a>,
    /// The job's.
    pub secret: u128,
    pub network: &'a Network,
    pub members: &'a Members,
    pub memory: &'a dyn Memory,
    pub peer: usize,
    pub route: ConnectionKey,
    pub timeout: Duration,
}

impl Applicant<'_> {
    fn membership(&self) -> Result<Membership, Fault> {
        let (members, rank) = (self.members, self.client.rank);
        let rail = members.rail(rank);
        let mates = members.on_rail(rail);
        if let Some(node) = mates.iter().position(Option::is_none) {
            let message = format!(
                "rank {rank} cannot use a reducer, since node {node} has fewer ranks than its own"
            );
            return Err(Fault::new(ErrorKind::Internal, message));
        }
        // One id may start several communicators in turn, but their ranks listen on other ports.
        let ports = Vec::from_iter(members.all().iter().map(|member| member.address));
        let material = ("group", members.run(), ports, rail, self.route.channel);
        Ok(Membership {
            group: derived(
                self.secret,
                &postcard::to_stdvec(&material).unwrap_or_default(),
            ),
            node: members.nodes()[rank] as u32,
            nodes: mates.len() as u32,
        })
    }
}

/// One rank's use of its job's reducers.
#[derive(Debug)]
pub(crate) struct Reducers {
    /// The first one's number as a peer.
    pub first: usize,
    pub provider: Box<dyn Provider>,
    /// By channel. Its lock is never held while a reducer is asked.
    joined: Mutex<HashMap<u32, (Membership, [Connection; 2])>>,
}

impl Reducers {
    pub(crate) fn new(options: &Options, ranks: usize) -> Result<Self, Fault> {
        Ok(Self {
            first: ranks,
            provider: Box::new(Servers::new(options)?),
            joined: Mutex::default(),
        })
    }

    /// Whether a peer is one of them.
    pub(crate) fn has(&self, peer: usize) -> bool {
        (peer.checked_sub(self.first)).is_some_and(|reducer| reducer < self.provider.count())
    }

    /// Any peer in words.
    pub(crate) fn name(&self, peer: usize) -> String {
        match self.has(peer) {
            true => self.provider.name(peer - self.first),
            false => format!("rank {peer}"),
        }
    }

    /// By their numbers as peers.
    pub(crate) fn names(&self) -> BTreeMap<usize, String> {
        let named = |reducer| (self.first + reducer, self.provider.name(reducer));
        (0..self.provider.count()).map(named).collect()
    }

    /// To and from the reducer. The first call for a channel joins its group.
    pub(crate) fn connections(&self, applicant: &Applicant<'_>) -> Result<[Connection; 2], Fault> {
        let (channel, peer) = (applicant.route.channel, applicant.peer);
        if let Some((_, connections)) = lock(&self.joined).get(&channel) {
            return Ok(connections.clone());
        }
        if !self.has(peer) {
            let message = "the settings count more reducers than the options list";
            return Err(Fault::new(ErrorKind::Internal, message));
        }
        let membership = applicant.membership()?;
        let connections = self
            .provider
            .enrol(peer - self.first, membership, applicant)?;
        lock(&self.joined).insert(channel, (membership, connections.clone()));
        Ok(connections)
    }

    /// The group that this rank has joined on a channel.
    pub(crate) fn group(&self, channel: u32) -> Option<u128> {
        Some(lock(&self.joined).get(&channel)?.0.group)
    }

    pub(crate) fn close(&self) {
        let _after_the_lock = std::mem::take(&mut *lock(&self.joined));
    }
}
