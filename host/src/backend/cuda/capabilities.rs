//! What a communicator's GPUs can do together. Every rank works it out alike, so their plans agree.

use roundel_device::launch::rendezvous::MAX_RANKS;
use roundel_transports::{Endpoint, Fault, Lane, Members, Path};
use rustc_hash::FxHashMap;

use super::Device;
use super::direct::DirectAccess;
use crate::plan::{Gpus, LinkProperties, Machine, Reach};
use crate::{ErrorKind, Transport};

/// A send and a receive.
const FEWEST_BLOCKS: u32 = 2;
const HOPPER: u32 = 90;

#[derive(Clone, Copy, Debug)]
pub(crate) struct GpuCapabilities {
    /// For collectives.
    pub all: Gpus,
    reach: Reach,
    pub(super) has_switch: bool,
    /// Whether another rank has this one's context.
    pub(super) shares_context: bool,
}

impl GpuCapabilities {
    pub(super) fn new(endpoint: &Endpoint) -> Result<Self, Fault> {
        let (members, settings) = (endpoint.members(), endpoint.settings());
        let gpus = Vec::from_iter((0..settings.ranks).filter_map(|rank| members.gpu(rank)));
        // A block spins until its peers' blocks run, so those of all the ranks on a GPU must fit it together.
        let mut blocks = settings.max_blocks.unwrap_or(u32::MAX);
        let mut by_device = FxHashMap::<_, u32>::default();
        gpus.iter()
            .for_each(|gpu| *by_device.entry(gpu.device).or_default() += 1);
        for (rank, gpu) in gpus.iter().enumerate() {
            let tenants = by_device[&gpu.device];
            blocks = blocks.min(gpu.resident_blocks / tenants);
            if blocks < FEWEST_BLOCKS {
                let message = format!(
                    "{tenants} ranks share rank {rank}'s GPU and each needs {FEWEST_BLOCKS} blocks, but it holds {} at once",
                    gpu.resident_blocks
                );
                return Err(Fault::new(ErrorKind::InvalidArgument, message));
            }
        }
        let best = Gpus {
            blocks,
            are_near: true,
            are_alike: true,
            can_meet: true,
            has_fp8: gpus.iter().all(|gpu| gpu.target >= HOPPER),
        };
        // Any two ranks of different nodes are linked alike, so rank 0's pairs stand for all of those.
        let across = (1..settings.ranks).map(|peer| [0, peer]);
        let (mut all, reach) = survey(members, members.pairs_within_nodes().chain(across), best);
        all.can_meet &= settings.ranks <= MAX_RANKS;
        let rank = endpoint.handle().rank();
        let sharers = (0..gpus.len())
            .filter(|&peer| members.have_one_context(rank, peer))
            .count();
        check_queues(sharers)?;
        Ok(Self {
            all,
            reach,
            has_switch: super::switch::is_usable(endpoint),
            shares_context: sharers > 1,
        })
    }

    /// Lets a rank's kernels reach the other GPUs of this process that it has P2P with.
    pub(super) fn reach_neighbours(
        device: &Device,
        endpoint: &Endpoint,
    ) -> Result<DirectAccess, Fault> {
        let mut direct = DirectAccess::default();
        for peer in 0..endpoint.settings().ranks {
            let path = endpoint.path(peer);
            let settings = endpoint.settings();
            let is_direct =
                settings.direct && !settings.has_foreign_buffers && path.allows_direct();
            if path.is_within_process
                && path.transport == Transport::P2p
                && let Some(gpu) = endpoint.members().gpu(peer)
                && let Some(peer) = device.reach(gpu, is_direct)?
                && is_direct
            {
                direct.add_peer(peer);
            }
        }
        Ok(direct)
    }

    pub(crate) fn links(&self, lane: Lane, endpoint: &Endpoint) -> LinkProperties {
        let (gpus, reach) = lane.pair().map_or((self.all, self.reach), |pair| {
            survey(endpoint.members(), [pair].into_iter(), self.all)
        });
        let mut links = LinkProperties::of(lane, endpoint, Machine::Gpus(gpus), reach);
        links.hubs.has_switch = self.has_switch;
        links
    }
}

/// Streams beyond a context's hardware queues share one, and would wait behind a spinning kernel.
fn check_queues(ranks: usize) -> Result<(), Fault> {
    let set = std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").ok();
    let queues = set
        .and_then(|text| text.trim().parse().ok())
        .unwrap_or(8)
        .min(32);
    if ranks == 1 || ranks < queues {
        return Ok(());
    }
    let message = format!(
        "{ranks} ranks in one CUDA context need {} hardware queues, and it has {queues}; CUDA_DEVICE_MAX_CONNECTIONS gives up to 32",
        ranks + 1
    );
    Err(Fault::new(ErrorKind::InvalidArgument, message))
}

/// Whether two ranks can map each other's buffers, and gain by that.
pub(super) fn can_meet(path: Path) -> bool {
    path.transport == Transport::P2p && path.is_coherent
}

/// What holds of the links between these pairs.
fn survey(
    members: &Members,
    pairs: impl Iterator<Item = [usize; 2]>,
    mut gpus: Gpus,
) -> (Gpus, Reach) {
    (gpus.are_near, gpus.are_alike, gpus.can_meet) = (true, true, true);
    let (mut any_direct, mut all_direct) = (false, true);
    for [a, b] in pairs {
        let path = members.path(a, b);
        let [first, second] =
            [a, b].map(|rank| members.gpu(rank).map(|gpu| gpu.capability.min(HOPPER)));
        gpus.are_near &= path.is_coherent;
        gpus.are_alike &= first == second;
        gpus.can_meet &= can_meet(path);
        let is_direct = path.allows_direct() && !members.settings().has_foreign_buffers;
        any_direct |= is_direct;
        all_direct &= is_direct;
    }
    let reach = match (any_direct, all_direct) {
        (false, _) if gpus.can_meet => Reach::SharedBuffers,
        (false, _) => Reach::NoLink,
        (true, false) => Reach::SomeLinks,
        (true, true) => Reach::AllLinks,
    };
    (gpus, reach)
}
