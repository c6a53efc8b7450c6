//! Planning for GPUs: what they allow, and how many channels and how much time a plan takes.
//!
//! The latencies and thresholds are NCCL's. None has been fitted to these kernels on hardware.

use super::cost::Traits;
use super::{Plan, Problem};
use crate::{Collective, Error, Protocol, Result};

/// What the GPUs of a call have in common.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gpus {
    /// The most blocks in a launch.
    pub blocks: u32,
    /// Whether every link within a node is NVLink, or within one GPU.
    pub are_near: bool,
    /// Whether all have one compute capability, or all at least 9.0.
    pub are_alike: bool,
}

const MOST_CHOSEN_CHANNELS: u64 = 32;
/// For a send, which seldom has a launch to itself; and over PCIe, which this many fill.
const FEW_CHANNELS: u64 = 4;
/// Bounds the memory of an algorithm with many peers.
const MOST_CHOSEN_CONNECTIONS: u64 = 64;
/// Bytes per nanosecond.
const CHANNEL_RATE: f64 = 20.0;
const PCIE_RATE: f64 = 12.0;

impl Gpus {
    /// Sends and receives run at once, so each kind has half the blocks.
    pub fn most_channels(self, collective: Collective) -> u32 {
        if collective == Collective::SendRecv {
            self.blocks / 2
        } else {
            self.blocks
        }
    }

    pub fn allows(self, protocol: Protocol) -> bool {
        protocol != Protocol::Ll128 || self.are_near && self.are_alike
    }

    /// Refuses what a call forces, if these GPUs cannot do it.
    pub(super) fn check(self, problem: &Problem) -> Result<()> {
        if problem.protocol.is_some_and(|forced| !self.allows(forced)) {
            return Err(Error::invalid(
                "cannot force LL128: only NVLink between like GPUs is known to keep its 128-byte lines whole",
            ));
        }
        let (collective, most) = (problem.collective, self.most_channels(problem.collective));
        match problem.channels {
            Some(channels) if channels > most as usize => Err(Error::invalid(format!(
                "cannot force {channels} channels: with {} blocks for each rank, {collective} can have {most}",
                self.blocks
            ))),
            _ => Ok(()),
        }
    }

    /// As many as give each block a full sweep of its threads in every chunk.
    pub(super) fn channels(self, traits: &Traits, protocol: Protocol, problem: &Problem) -> u64 {
        let sweep = match protocol {
            Protocol::Ll => 4 << 10,
            Protocol::Ll128 => 8 << 10,
            _ => 32 << 10,
        };
        let useful = if problem.collective == Collective::SendRecv || !self.are_near {
            FEW_CHANNELS
        } else {
            MOST_CHOSEN_CHANNELS
        };
        // Each channel has its own stream, or takes the next NIC.
        let useful = match problem
            .network
            .map(|network| network.stripes(problem).unwrap_or(1))
        {
            Some(stripes) => stripes.next_power_of_two().max(2),
            None => useful,
        };
        let most = useful.min((MOST_CHOSEN_CONNECTIONS / traits.peers).max(2));
        let wanted = (problem.block_len / u64::from(traits.side_by_side) / sweep).clamp(1, most);
        // Few distinct counts mean few routes to upload.
        (1 << wanted.ilog2()).min(self.most_channels(problem.collective).into())
    }

    pub(super) fn nanoseconds(self, traits: &Traits, plan: &Plan) -> f64 {
        // The launch, a hop over NVLink and over PCIe, and the share of a link's rate that is payload.
        let (base, near_hop, far_hop, share) = match plan.protocol {
            Protocol::Ll => (6600.0, 600.0, 1000.0, 0.5),
            Protocol::Ll128 => (14000.0, 1900.0, 2500.0, 0.92),
            _ => (8400.0, 3400.0, 5700.0, 1.0),
        };
        let channels = f64::from(plan.channels);
        let (hop, rate) = if self.are_near {
            (near_hop, CHANNEL_RATE * channels)
        } else {
            (far_hop, PCIE_RATE)
        };
        let bytes = plan.geometry.block_len as f64 / f64::from(traits.side_by_side);
        let slice_len = f64::from(plan.geometry.slice_len) * channels;
        let slices = (bytes / slice_len).max(1.0);
        let sent = traits.traffic / 2.0 * bytes + traits.idle_hops() * bytes / slices;
        base + traits.depth * hop + sent / (rate * share)
    }
}
