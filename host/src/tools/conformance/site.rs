//! Makes the communicators on which a suite runs: on one node, or on several that this machine stands in for.

use std::thread;

use roundel_dsl::Program;

use super::Suite;
use crate::plan::topology::Topology;
use crate::{Config, Error, ErrorKind, Reducer, Result, UniqueId};

/// Enough for channels and rails to take turns.
const REDUCERS: usize = 2;

/// Where the ranks of one communicator after another are.
pub(super) struct Site {
    pub ranks: usize,
    pub nodes: usize,
    reducers: Vec<Reducer>,
}

impl Site {
    /// One node if the algorithm runs there, and otherwise the fewest and the most that it admits.
    pub(super) fn choose(suite: &Suite, ranks: usize) -> Result<Vec<Self>> {
        let program = suite.algorithm.program()?;
        let counts = match suite.nodes {
            Some(nodes) if nodes == 0 || !ranks.is_multiple_of(nodes) => {
                return Err(Error::invalid(format!(
                    "{ranks} ranks do not fill {nodes} nodes evenly"
                )));
            }
            Some(nodes) => vec![nodes],
            None => node_counts(&program, ranks),
        };
        let site = |nodes| {
            let count = if program.needs().network { REDUCERS } else { 0 };
            let reducers = (0..count)
                .map(|_| Reducer::start("127.0.0.1:0"))
                .collect::<Result<_>>()?;
            Ok(Self {
                ranks,
                nodes,
                reducers,
            })
        };
        counts.into_iter().map(site).collect()
    }

    pub(super) fn topology(&self) -> Topology {
        spread(self.ranks, self.nodes)
    }

    /// `all` makes the ranks of one node together, and `join` makes one rank.
    pub(super) fn communicators<C: Send>(
        &self,
        config: Config,
        all: impl FnOnce(&Config) -> Result<Vec<C>>,
        join: impl Fn(&Config, &UniqueId, usize) -> Result<C> + Sync,
    ) -> Result<Vec<C>> {
        let config = config.reducers(self.reducers.iter().map(Reducer::address));
        if self.nodes == 1 {
            return all(&config);
        }
        let (id, config) = (
            crate::Config::new().fresh_id()?,
            config.variable("ROUNDEL_SOCKET_IFNAME", "lo"),
        );
        thread::scope(|scope| {
            let start = |rank: usize| {
                let node = format!("node {}", rank / (self.ranks / self.nodes));
                let (config, id, join) =
                    (config.clone().variable("ROUNDEL_NODE", &node), &id, &join);
                thread::Builder::new().spawn_scoped(scope, move || join(&config, id, rank))
            };
            let threads = Vec::from_iter((0..self.ranks).map(start));
            let lost = || {
                Error::new(
                    ErrorKind::System,
                    "a rank's thread did not start, or panicked",
                )
            };
            (threads.into_iter().map(|thread| {
                thread
                    .ok()
                    .and_then(|thread| thread.join().ok())
                    .ok_or_else(lost)?
            }))
            .collect()
        })
    }
}

fn spread(ranks: usize, nodes: usize) -> Topology {
    Topology::across(&Vec::from_iter(
        (0..ranks).map(|rank| rank / (ranks / nodes)),
    ))
}

fn node_counts(program: &Program, ranks: usize) -> Vec<usize> {
    let is_admitted = |&nodes: &usize| {
        ranks.is_multiple_of(nodes) && program.admits(spread(ranks, nodes).layout(0)).is_ok()
    };
    match Vec::from_iter((1..=ranks).filter(is_admitted))[..] {
        [] | [1, ..] => vec![1],
        [only] => vec![only],
        [fewest, .., most] => vec![fewest, most],
    }
}
