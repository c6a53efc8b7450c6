//! A communicator that exists only on paper: what its planner would be told, and where its ranks and NICs are.

use std::fmt;

use roundel_device::launch::rendezvous::MAX_RANKS;
use roundel_transports::{ConnectionKey, Lane, NicShare, Settings};

use super::Cluster;
use crate::plan::rates::Rates;
use crate::plan::topology::Topology;
use crate::plan::tuning::{Setup, TuningTable};
use crate::plan::{BackendKind, Gpus, Hubs, LinkProperties, Machine, Network, Reach, Registry};
use crate::{Config, Result, Transport};

pub(super) struct Site {
    pub registry: Registry,
    pub rates: Rates,
    pub ranks: usize,
    pub ranks_per_node: usize,
    pub reducers: usize,
    settings: Settings,
}

impl Site {
    pub(super) fn new(cluster: &Cluster, config: &Config) -> Result<Self> {
        cluster.check()?;
        let (description, ranks, is_spread) =
            (cluster.description, cluster.ranks, cluster.nodes() > 1);
        let rates = description.rates();
        let params = config.params(rates.backend, ranks)?;
        let mut settings = params.settings;
        if is_spread {
            settings.slot_lens = settings.network_slot_lens;
        }
        let node_of = Vec::from_iter((0..ranks).map(|rank| rank / description.ranks_per_node));
        let topology = Topology::across(&node_of);
        let tuned = match &cluster.job {
            Some(job) => TuningTable::from_job(
                job,
                (job.ranks, job.settings) == (ranks, Setup::of(&settings)),
                &cluster.name,
            ),
            None => TuningTable {
                description: Some(description),
                source: Some(format!("the rates in {}", cluster.name)),
                ..TuningTable::default()
            },
        };
        let registry = Registry::new(
            topology,
            rates.backend,
            params.options,
            &config.preferred,
            tuned,
        )?;
        Ok(Self {
            registry,
            rates,
            ranks,
            ranks_per_node: description.ranks_per_node,
            reducers: cluster.reducers.unwrap_or(settings.reducers.count),
            settings,
        })
    }

    pub(super) fn node(&self, rank: usize) -> usize {
        rank / self.ranks_per_node
    }

    pub(super) fn nodes(&self) -> usize {
        self.ranks.div_ceil(self.ranks_per_node)
    }

    fn fewest_on_node(&self) -> usize {
        self.ranks - (self.nodes() - 1) * self.ranks_per_node
    }

    /// A GPU uses those nearest to it, and a thread on the CPU all of them.
    fn rank_nics(&self) -> usize {
        let nics = self.rates.network.nics;
        if self.rates.is_gpu() {
            (nics / self.ranks_per_node).max(1)
        } else {
            nics
        }
    }

    /// Which of its node's NICs a rank uses for a connection.
    pub(super) fn nic(&self, rank: usize, route: ConnectionKey) -> usize {
        let (nics, node_len) = (self.rates.network.nics, self.ranks_per_node);
        let (first, place, sharers) = match self.rates.is_gpu() {
            true => (rank % node_len * nics / node_len, 0, 1),
            false => (0, rank % node_len, node_len),
        };
        let share = NicShare {
            nics: self.rank_nics(),
            sharers,
            place,
        };
        (first + share.turn(node_len, route.channel, route.point_to_point)) % nics
    }

    pub(super) fn links(&self, lane: Lane) -> LinkProperties {
        let (Rates { local, network, .. }, settings) = (&self.rates, &self.settings);
        let [first, last] = lane.pair().unwrap_or([0, self.ranks - 1]);
        let is_far = self.node(first) != self.node(last);
        let has_local = !is_far || lane == Lane::COLLECTIVES && self.ranks_per_node > 1;
        let nics = [self.rank_nics(), network.nics];
        let is_few = lane != Lane::COLLECTIVES || self.ranks <= MAX_RANKS;
        let can_meet = self.rates.is_gpu()
            && !is_far
            && is_few
            && local.coherent
            && local.transport == Transport::P2p;
        let limits = (lane.pair())
            .map(|_| settings.send_limits(is_far, self.ranks_per_node.min(self.ranks)));
        LinkProperties {
            ranks: self.ranks,
            slot_lens: limits.map_or(settings.slot_lens, |limits| limits.slot_lens),
            most_channels: limits.map_or([u32::MAX; 3], |limits| limits.channels),
            machine: match self.rates.backend {
                BackendKind::Cpu => Machine::Cpu,
                BackendKind::Cuda => Machine::Gpus(Gpus {
                    blocks: settings.max_blocks.unwrap_or(u32::MAX),
                    are_near: local.coherent || !has_local,
                    are_alike: true,
                    has_fp8: true,
                    can_meet,
                }),
            },
            network: is_far.then(|| Network::new(network.transport, lane, settings.streams, nics)),
            reach: match has_local && local.direct && settings.direct {
                false if can_meet && settings.direct => Reach::SharedBuffers,
                false => Reach::NoLink,
                true if is_far => Reach::SomeLinks,
                true => Reach::AllLinks,
            },
            hubs: Hubs {
                reducers: self.reducers,
                has_switch: settings.nvls
                    && local.multicast
                    && self.rates.is_gpu()
                    && self.fewest_on_node() > 1,
            },
        }
    }
}

impl fmt::Debug for Site {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Site")
            .field("ranks", &self.ranks)
            .field("rates", &self.rates)
            .finish_non_exhaustive()
    }
}
