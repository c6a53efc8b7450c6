//! Where the ranks of a communicator live, and so how each pair is linked. All ranks work it out alike.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::member::{Gpu, Member, Nvlink, PeerAccess};
use super::rails::Rails;
use crate::config::{SendLimits, Settings, Transport};
use crate::fault::{ErrorKind, Fault};
use crate::topology::{Distance, P2pLevel};

/// Without NVSwitch, the driver lets a GPU map no more peers than this.
pub(super) const MOST_PEERS: usize = 8;

/// Why two ranks of one node cannot map each other's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Barrier {
    /// On the CPU.
    Processes,
    /// They have different contexts of one GPU in one process.
    Contexts,
    Mig,
    /// Neither CUDA nor NVML shows one's process the other's GPU.
    Unseen,
    /// Their processes share a network, but not what CUDA's IPC needs.
    Containers,
    NoPeerAccess,
    NoPools,
}

/// How two ranks reach each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Path {
    /// Where their FIFOs lie.
    pub transport: Transport,
    /// Whether they share an address space.
    pub is_within_process: bool,
    /// Whether it keeps 128-byte lines whole, as one GPU, NVLink and a relay do. The first two have atomics too.
    pub is_coherent: bool,
}

impl Path {
    /// Whether one rank may touch the other's buffers.
    pub fn allows_direct(self) -> bool {
        self.transport == Transport::P2p && self.is_within_process && self.is_coherent
    }
}

/// Every rank's place.
#[derive(Debug)]
pub struct Members {
    all: Vec<Member>,
    settings: Settings,
    process_count: usize,
    /// By rank. Nodes are numbered in the order of their first ranks.
    nodes: Vec<usize>,
    /// By node, its ranks in order.
    ranks_by_node: Vec<Vec<usize>>,
    longest_node: usize,
    /// Of the RDMA ports, and of the interfaces.
    pub(super) rails: [Rails; 2],
    /// By rank: whether another is in its process.
    has_company: Vec<bool>,
    /// By rank: whether P2P would give its GPU more than [`MOST_PEERS`].
    is_crowded: Vec<bool>,
    network: Option<Transport>,
    tuning_table: Vec<u8>,
}

impl Members {
    pub(crate) fn new(
        all: Vec<Member>,
        settings: &Settings,
        tuning_table: Vec<u8>,
    ) -> Result<Self, Fault> {
        let (mut processes, mut nodes) = (HashMap::<_, usize>::new(), HashMap::new());
        let mut node_of = Vec::new();
        for member in &all {
            *processes.entry(member.process).or_default() += 1;
            let next = nodes.len();
            node_of.push(
                *nodes
                    .entry((member.machine, member.is_labelled.then_some(&member.name)))
                    .or_insert(next),
            );
        }
        let mut ranks_by_node = vec![Vec::new(); nodes.len()];
        (node_of.iter().enumerate()).for_each(|(rank, &node)| ranks_by_node[node].push(rank));
        let mut members = Self {
            settings: *settings,
            longest_node: ranks_by_node.iter().map(Vec::len).fold(1, usize::max),
            rails: Rails::of(&all, &ranks_by_node),
            ranks_by_node,
            process_count: processes.len(),
            nodes: node_of,
            has_company: all
                .iter()
                .map(|member| processes[&member.process] > 1)
                .collect(),
            is_crowded: Vec::new(),
            network: None,
            tuning_table,
            all,
        };
        members.is_crowded = (0..members.all.len())
            .map(|rank| members.has_too_many_peers(rank))
            .collect();
        members.network = members.slowest_network();
        if members.network().is_some() {
            members.settings.slot_lens = settings.network_slot_lens;
        }
        members.obstacle().map_or(Ok(members), |message| {
            Err(Fault::new(ErrorKind::InvalidArgument, message))
        })
    }

    /// Why the job cannot be linked as it was asked to be.
    fn obstacle(&self) -> Option<String> {
        if self.network().is_some()
            && let Some(rank) = self.all.iter().position(|member| member.address.is_none())
        {
            return Some(format!(
                "the job has several nodes, but rank {rank} lacks ROUNDEL_NODE and so opened no port"
            ));
        }
        let why = match self.settings.transport? {
            Transport::P2p => match self
                .pairs_within_nodes()
                .find_map(|[a, b]| Some((a, b, self.barrier(a, b)?)))?
            {
                (.., Barrier::Processes) => {
                    "on the CPU it needs all of a node's ranks in one process".into()
                }
                (a, b, barrier) => format!(
                    "ranks {a} and {b} cannot map each other's GPU memory: {}",
                    self.describe(barrier, a, b)
                ),
            },
            Transport::Ib => self.why_not_all_ib()?,
            _ => return None,
        };
        Some(format!(
            "the {} transport was forced, but {why}",
            self.settings.transport?.name()
        ))
    }

    /// Why some two ranks could not use RDMA, if some could not.
    pub(crate) fn why_not_all_ib(&self) -> Option<String> {
        // Only the fabrics of their ports matter, and few ranks differ in those.
        let mut kinds = HashMap::<_, Vec<usize>>::new();
        for (rank, member) in self.all.iter().enumerate() {
            let fabrics = Vec::from_iter(member.nics().iter().map(|nic| nic.port.fabric));
            kinds.entry(fabrics).or_default().push(rank);
        }
        let mut samples = Vec::from_iter(
            kinds
                .into_values()
                .flat_map(|ranks| ranks.into_iter().take(2)),
        );
        samples.sort_unstable();
        pairs_of(&samples).find_map(|[a, b]| self.why_not_ib(a, b))
    }

    pub(super) fn why_not_ib(&self, a: usize, b: usize) -> Option<String> {
        let lack = |rank: usize| {
            Some(format!(
                "rank {rank} has no RDMA port: {}",
                self.all[rank].nics.as_ref().err()?
            ))
        };
        let are_apart = || !self.have_ports(a, b);
        (lack(a).or_else(|| lack(b))).or_else(|| {
            are_apart()
                .then(|| format!("ranks {a} and {b} have no RDMA ports that suit each other"))
        })
    }

    /// The ranks' settings, as they apply to these places.
    #[inline]
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The [tuning table](crate::InitParams::tuning_table) of rank 0, or that of the communicator from which this one shrank.
    pub fn tuning_table(&self) -> &[u8] {
        &self.tuning_table
    }

    /// The same on every rank, and different in each run of a program. It is no secret.
    pub fn run(&self) -> u128 {
        self.all[0].process
    }

    pub(crate) fn all(&self) -> &[Member] {
        &self.all
    }

    /// Each rank's node.
    pub fn nodes(&self) -> &[usize] {
        &self.nodes
    }

    /// A rank's place among those of its node, in the order of ranks.
    pub fn rail(&self, rank: usize) -> usize {
        self.node_ranks(rank).partition_point(|&other| other < rank)
    }

    /// The ranks of a rank's node, in order.
    pub fn node_ranks(&self, rank: usize) -> &[usize] {
        &self.ranks_by_node[self.nodes[rank]]
    }

    /// By node, the rank that has this place there, if it has so many.
    pub(crate) fn on_rail(&self, rail: usize) -> Vec<Option<usize>> {
        (self.ranks_by_node.iter())
            .map(|ranks| ranks.get(rail).copied())
            .collect()
    }

    /// The name of a rank's node, which others may share.
    pub fn node_name(&self, rank: usize) -> &str {
        &self.all[rank].name
    }

    /// The slowest network that the job uses, if any.
    pub fn network(&self) -> Option<Transport> {
        self.network
    }

    fn slowest_network(&self) -> Option<Transport> {
        let is_detour = |[a, b]: [usize; 2]| self.path(a, b).transport.is_network();
        let has_detours = || !self.settings.allows_shm && self.pairs_within_nodes().any(is_detour);
        match self.settings.transport.filter(|forced| forced.is_network()) {
            None if self.ranks_by_node.len() == 1 && !has_detours() => None,
            None if self.all.iter().all(|member| member.nics.is_ok()) => Some(Transport::Ib),
            None => Some(Transport::Socket),
            forced => forced,
        }
    }

    /// Those of the sends between two ranks.
    pub fn send_limits(&self, [a, b]: [usize; 2]) -> SendLimits {
        let is_far = self.path(a, b).transport.is_network();
        self.settings.send_limits(is_far, self.longest_node)
    }

    /// How many address spaces the ranks live in.
    pub fn process_count(&self) -> usize {
        self.process_count
    }

    /// A rank's GPU; `None` on the CPU backend.
    pub fn gpu(&self, rank: usize) -> Option<&Gpu> {
        self.all[rank].gpu.as_ref()
    }

    /// Whether another rank has this one's CUDA context.
    pub fn shares_context(&self, rank: usize) -> bool {
        self.has_company[rank]
            && (0..self.all.len()).any(|peer| peer != rank && self.have_one_context(rank, peer))
    }

    /// Whether two ranks have one CUDA context.
    pub fn have_one_context(&self, a: usize, b: usize) -> bool {
        let gpus = self.gpu(a).zip(self.gpu(b));
        self.all[a].process == self.all[b].process
            && gpus.is_some_and(|(a, b)| a.context == b.context)
    }

    /// Between the GPUs of two ranks of one node: by sysfs or the hardware file, or by NVML where those lack one.
    pub fn distance(&self, a: usize, b: usize) -> Distance {
        let [first, second] = [a, b].map(|rank| &self.all[rank].location);
        if first.is_known() && second.is_known() {
            return first.distance(second);
        }
        (self.access(a, b)).map_or(Distance::System, |access| access.distance)
    }

    /// What holds both ways between two ranks' GPUs. Returns `None` unless each one's process knows of the other.
    pub(super) fn access(&self, a: usize, b: usize) -> Option<PeerAccess> {
        let (first, second) = self.gpu(a).zip(self.gpu(b))?;
        let (to, from) = (first.access_to(second)?, second.access_to(first)?);
        Some(PeerAccess {
            device: to.device,
            can_map: to.can_map && from.can_map,
            nvlink: to.nvlink.min(from.nvlink),
            distance: to.distance.max(from.distance),
        })
    }

    /// The lowest level that lets two ranks of one node use P2P.
    pub(super) fn level(&self, a: usize, b: usize) -> P2pLevel {
        let device = |rank| self.gpu(rank).map(|gpu| gpu.device);
        match self.access(a, b) {
            _ if device(a) == device(b) => P2pLevel::Local,
            Some(access) if access.nvlink == Nvlink::Up => P2pLevel::Nvlink,
            _ => P2pLevel::Pcie(self.distance(a, b)),
        }
    }

    /// Whether two ranks of one node can map each other's memory, and the P2P level allows it.
    fn is_within_reach(&self, a: usize, b: usize) -> bool {
        self.barrier(a, b).is_none() && self.level(a, b) <= self.settings.p2p_level
    }

    fn has_too_many_peers(&self, rank: usize) -> bool {
        let reached = (self.node_ranks(rank).iter())
            .filter(|&&peer| self.is_within_reach(rank, peer))
            .filter_map(|&peer| Some(self.access(rank, peer)?.device));
        (self.gpu(rank)).is_some_and(|gpu| gpu.peers.len() > MOST_PEERS)
            && reached.collect::<HashSet<_>>().len() > MOST_PEERS
    }

    /// Whether two ranks do without P2P over PCIe, since a connection beyond [`MOST_PEERS`] would fail in mid-run.
    fn exceeds_peers(&self, a: usize, b: usize) -> bool {
        (self.is_crowded[a] || self.is_crowded[b]) && self.level(a, b) > P2pLevel::Nvlink
    }

    /// Every two different ranks of one node, once.
    pub fn pairs_within_nodes(&self) -> impl Iterator<Item = [usize; 2]> {
        self.ranks_by_node.iter().flat_map(|ranks| pairs_of(ranks))
    }

    /// The path between two ranks, which is the same both ways; or between a rank and a
    /// [reducer](crate::Endpoint::reducer), where IB gives way to TCP if that reducer has no port that suits.
    pub fn path(&self, a: usize, b: usize) -> Path {
        if a.max(b) >= self.all.len() {
            return Path {
                transport: self.network().unwrap_or(Transport::Socket),
                is_within_process: false,
                is_coherent: true,
            };
        }
        let network = || match self.have_ports(a, b) {
            true => Transport::Ib,
            false => Transport::Socket,
        };
        let transport = match self.settings.transport {
            Some(forced) if forced.is_network() => forced,
            _ if self.nodes[a] != self.nodes[b] => network(),
            Some(forced) => forced,
            None if self.settings.allows_p2p
                && self.is_within_reach(a, b)
                && !self.exceeds_peers(a, b) =>
            {
                Transport::P2p
            }
            None if self.settings.allows_shm => Transport::Shm,
            None => network(),
        };
        let is_coherent = self.gpu(a).is_none()
            || transport.is_network()
            || transport == Transport::P2p && self.level(a, b) <= P2pLevel::Nvlink;
        Path {
            transport,
            is_within_process: self.all[a].process == self.all[b].process,
            is_coherent,
        }
    }

    /// Why two ranks of one node cannot map each other's memory, or `None` if they can.
    pub(super) fn barrier(&self, a: usize, b: usize) -> Option<Barrier> {
        let is_within_process = self.all[a].process == self.all[b].process;
        let Some((first, second)) = self.gpu(a).zip(self.gpu(b)) else {
            return (!is_within_process).then_some(Barrier::Processes);
        };
        if self.have_one_context(a, b) {
            return None;
        }
        let of_link = match self.access(a, b) {
            _ if first.device == second.device => is_within_process.then_some(Barrier::Contexts),
            Some(access) if access.can_map => None,
            _ if first.is_mig || second.is_mig => Some(Barrier::Mig),
            Some(_) => Some(Barrier::NoPeerAccess),
            None => Some(Barrier::Unseen),
        };
        (of_link.or((!first.has_pools || !second.has_pools).then_some(Barrier::NoPools))).or((self
            .all[a]
            .ipc
            != self.all[b].ipc)
            .then_some(Barrier::Containers))
    }
}

fn pairs_of(ranks: &[usize]) -> impl Iterator<Item = [usize; 2]> {
    (ranks.iter().enumerate())
        .flat_map(|(index, &a)| ranks[index + 1..].iter().map(move |&b| [a, b]))
}

#[cfg(test)]
mod tests;
