//! Chooses the algorithm, protocol, channels and chunks of a call.
//!
//! A plan is a pure function of what all ranks share, so they agree on it without a message.

mod backend_kind;
mod binding;
mod candidates;
mod cost;
mod curve;
mod direct;
mod gpu;
mod hubs;
mod key;
mod network;
mod overrides;
mod profile;
mod promised;
pub(crate) mod rates;
mod registry;
pub(crate) mod signature;
pub(crate) mod stored;
#[cfg(test)]
mod tests;
pub(crate) mod topology;
pub(crate) mod tuning;
mod weights;

use roundel_device::element::Packing;
use roundel_device::geometry::{Blocks, Geometry, PACK, grain};
use roundel_device::launch::MAX_CHANNELS;
use roundel_device::wire::Format;
use roundel_dsl::ir::DEEP_CHUNK_SLOTS;
use roundel_transports::{Endpoint, Lane};

pub(crate) use self::backend_kind::{BackendKind, MOST_RANKS};
pub(crate) use self::binding::{Binding, second};
pub(crate) use self::candidates::{Candidate, candidates, winner};
pub(crate) use self::curve::Curve;
pub use self::direct::SHORTEST_SHARED_BLOCK;
pub(crate) use self::gpu::Gpus;
pub(crate) use self::hubs::{Folding, Hubs, SWITCH_CHANNELS, switch_slot_len};
pub(crate) use self::key::{Forced, Key};
pub(crate) use self::network::Network;
use self::profile::AlgorithmProfile;
pub(crate) use self::registry::Registry;
use crate::{Algorithm, Collective, Error, Protocol, Result, Summation};

/// For each channel.
const MOST_SCRATCH: u32 = 32 << 20;

/// How a call runs. Equal plans give equal bits, unless they [use the switch](Self::uses_switch).
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub(crate) algorithm: Algorithm,
    pub(crate) protocol: Protocol,
    pub(crate) channels: u32,
    pub(crate) direct: bool,
    /// Whether direct primitives also skip the FIFO between processes, where buffers are shared.
    pub(crate) uses_shared_buffers: bool,
    /// Whether they then go through the switch, if all the ranks' buffers lie alike.
    pub(crate) multicasts: bool,
    /// Whether they skip it by a rendezvous of GPUs, and not by a registration on each link.
    pub(crate) has_rendezvous: bool,
    /// The most that any rank has.
    pub(crate) roles: u32,
    uses_scratch: bool,
    uses_accumulator: bool,
    pub(crate) geometry: Geometry,
    pub(crate) packing: Packing,
    /// Of an epilogue's row, or zero for none. If that [is fused](is_fused), a share is whole rows, or a row is a power of two of shares.
    pub(crate) row_bytes: u64,
}

impl Plan {
    /// The algorithm.
    pub fn algorithm(&self) -> Algorithm {
        self.algorithm
    }

    /// The protocol.
    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    /// The channels that carry data.
    pub fn channels(&self) -> usize {
        self.channels as usize
    }

    /// Whether the algorithm has direct primitives, and they skip the FIFO on P2P links.
    pub fn is_direct(&self) -> bool {
        self.direct
    }

    /// Whether they skip it where the buffers are shared or registered, between processes too.
    pub fn is_direct_if_shared(&self) -> bool {
        self.direct || self.uses_shared_buffers
    }

    /// Whether the NVLink switch does its work: always in an `nvls` algorithm, and in any other if the buffers are shared.
    pub fn uses_switch(&self) -> bool {
        self.multicasts || self.algorithm.0.needs.switch
    }

    /// What it comes to, for a report, when all the ranks' buffers are shared or none is.
    pub(crate) fn as_run(self, is_shared: bool) -> Self {
        Self {
            direct: self.direct || self.uses_shared_buffers && is_shared,
            multicasts: self.multicasts && is_shared,
            ..self
        }
    }

    /// Whether two plans for one call are the same.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        self.binding(Lane::COLLECTIVES, 0) == other.binding(Lane::COLLECTIVES, 0)
    }

    /// The bytes of scratch that each channel needs.
    pub(crate) fn scratch_len(&self) -> usize {
        usize::from(self.uses_scratch) * self.geometry.scratch_len() as usize
    }

    /// The bytes of accumulator that each channel needs.
    pub(crate) fn accumulator_len(&self) -> usize {
        usize::from(self.uses_accumulator) * self.geometry.accumulator_len() as usize
    }
}

/// How many of a call's links can be direct.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    NoLink,
    /// None always, but any where the buffers are shared.
    SharedBuffers,
    SomeLinks,
    AllLinks,
}

/// What a call runs on.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Machine {
    Cpu,
    Gpus(Gpus),
}

/// What the planner must know of the links of one lane, on a real communicator or a simulated one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LinkProperties {
    pub ranks: usize,
    /// By protocol.
    pub slot_lens: [u32; 3],
    /// By protocol, the most that may be chosen for the sake of memory.
    pub most_channels: [u32; 3],
    pub machine: Machine,
    /// `None` if no link crosses one.
    pub network: Option<Network>,
    pub reach: Reach,
    pub hubs: Hubs,
}

impl LinkProperties {
    pub(crate) fn of(lane: Lane, endpoint: &Endpoint, machine: Machine, reach: Reach) -> Self {
        let settings = endpoint.settings();
        let limits = lane.pair().map(|ends| endpoint.members().send_limits(ends));
        Self {
            ranks: settings.ranks,
            slot_lens: limits.map_or(settings.slot_lens, |limits| limits.slot_lens),
            most_channels: limits.map_or([u32::MAX; 3], |limits| limits.channels),
            machine,
            network: Network::of_lane(lane, endpoint),
            reach: if settings.direct {
                reach
            } else {
                Reach::NoLink
            },
            hubs: Hubs {
                reducers: settings.reducers.count,
                has_switch: false,
            },
        }
    }
}

/// What the planner is asked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    pub collective: Collective,
    pub root: usize,
    pub block_len: u64,
    /// As it is in effect.
    pub summation: Summation,
    pub folding: Folding,
    /// Whether each rank's input has a factor.
    pub is_scaled: bool,
    pub packing: Packing,
    /// Of an epilogue's row, or zero for none.
    pub row_bytes: u64,
    pub links: LinkProperties,
    /// A forced algorithm, by its place in the registry.
    pub algorithm: Option<usize>,
    pub protocol: Option<Protocol>,
    pub channels: Option<usize>,
}

fn check_channels(channels: Option<usize>) -> Result<()> {
    match channels {
        Some(channels) if !(1..=MAX_CHANNELS).contains(&channels) => Err(Error::invalid(format!(
            "a call can have 1 to {MAX_CHANNELS} channels, not {channels}"
        ))),
        _ => Ok(()),
    }
}

/// The best plan that does what is forced, or why there is none.
fn choose(registry: &mut Registry, problem: &Problem) -> Result<Plan> {
    winner(&candidates(registry, problem)?, registry, problem)
}

/// Sizes the slices, chunks and shares of a plan that uses the FIFOs; `None` if the widest range cannot fit a slot.
fn lay_out(
    algorithm: Algorithm,
    profile: &AlgorithmProfile,
    protocol: Protocol,
    channels: u64,
    problem: &Problem,
) -> Option<Plan> {
    let (format, links) = (Format::of(protocol), &problem.links);
    let slot_len = match links.slot_lens[protocol as usize] {
        len if algorithm.0.needs.switch => switch_slot_len(len),
        len => len,
    };
    let most_in_pass = if profile.uses_scratch {
        MOST_SCRATCH
    } else {
        i32::MAX as u32
    };
    // Several slots to a chunk keep a link busy while a peer works on the last one. An algorithm with a single
    // chunk, or with several roles, gets that overlap from its passes, which flow sooner when they are short.
    // Among a node's GPUs, lines flow within a slot, and a link would idle while all blocks read long chunks. But
    // chunks side by side order a sum, so theirs are as on the CPU.
    let flows = matches!((links.machine, links.network), (Machine::Gpus(_), None))
        && protocol != Protocol::Simple
        && profile.side_by_side == 1;
    let slots = if profile.deep_chunks && profile.chunks > 1 && profile.roles == 1 && !flows {
        // A socket's slots are twice as long on the CPU, and a whole chunk waits in the system's buffers, out of the cache.
        let is_halved =
            matches!(links.machine, Machine::Cpu) && links.network.is_some_and(Network::is_tcp);
        DEEP_CHUNK_SLOTS as u32 >> u32::from(is_halved)
    } else {
        1
    };
    let (in_slot, packing) = (
        slot_len / format.line / profile.widest_range * format.payload,
        problem.packing,
    );
    // A codec that shrinks its values leaves part of a slot unused, since longer slices would flow later.
    let room = in_slot
        .min((in_slot / u32::from(packing.len)).saturating_mul(1 << packing.shift))
        .min(most_in_pass / profile.chunks / slots);
    let unit = PACK.max(1 << packing.shift);
    let slice_len = room / unit * unit;
    if slice_len == 0 {
        return None;
    }
    let share = problem.block_len.div_ceil(channels).max(1);
    let channel_len = match problem.row_bytes {
        row @ 1.. if is_fused(problem.block_len) => share_of_rows(share, row),
        _ => share.next_multiple_of(grain(share).into()),
    };
    let blocks = blocks_of(problem.collective);
    Some(Plan {
        algorithm,
        protocol,
        channels: problem.block_len.div_ceil(channel_len).max(1) as u32,
        direct: false,
        uses_shared_buffers: false,
        multicasts: false,
        has_rendezvous: false,
        roles: profile.roles,
        uses_scratch: profile.uses_scratch,
        uses_accumulator: profile.uses_accumulator,
        packing,
        row_bytes: problem.row_bytes,
        geometry: Geometry {
            block_len: problem.block_len,
            channel_len,
            chunk_len: slice_len * slots,
            slice_len,
            chunks: profile.chunks,
            blocks,
        },
    })
}

/// Whether GPUs run an epilogue on a result of so many bytes in the collective's own kernel. A longer one gains more from
/// a second launch, which has every SM and leaves the collective free to use shared buffers.
pub(crate) fn is_fused(block_len: u64) -> bool {
    block_len <= 2 << 20
}

/// The shortest share from `least` on that ends on a pack, and is whole rows or a row halved some times.
fn share_of_rows(least: u64, row: u64) -> u64 {
    match row.trailing_zeros().checked_sub(PACK.ilog2()) {
        Some(halvings) if least <= row => row >> halvings.min((row / least).ilog2()),
        Some(_) => least.next_multiple_of(row),
        None => least.next_multiple_of((row >> row.trailing_zeros()) * u64::from(PACK)),
    }
}

/// Where a collective's chunks lie.
pub(crate) fn blocks_of(collective: Collective) -> Blocks {
    Blocks::of(collective.divided_buffers())
}
