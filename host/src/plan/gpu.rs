//! Planning for GPUs: what they allow, and how many channels and threads a call can keep busy.

use roundel_device::geometry::{Blocks, Geometry, PACK};
use roundel_device::launch::rendezvous::MULTICAST_BLOCKS;
use roundel_device::launch::{FEW_RANKS, MAX_CHANNELS, MAX_LINE_THREADS};
use roundel_device::wire::SLOTS;
use roundel_dsl::Shape;

use super::profile::AlgorithmProfile;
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
    /// Whether all run PTX that can reduce fp8.
    pub has_fp8: bool,
    /// Whether they can hold a rendezvous: they are few, and every two have P2P within a GPU or over NVLink.
    pub can_meet: bool,
}

pub(super) const TORN_LINES: &str =
    "only NVLink between like GPUs is known to keep its 128-byte lines whole";
const MOST_FOR_NICS: u64 = 32;
const ENOUGH_FOR_PCIE: u64 = 4;
/// These bound the memory of an algorithm with many peers, under one protocol. It may always have the usual
/// connections, and over NVLink or InfiniBand as many more as fit.
const USUAL_CONNECTIONS: u64 = 64;
const MOST_CHOSEN_MEMORY: u64 = 256 << 20;
const WARP: u32 = 32;
/// The bytes of 16-bit elements that a warp of an epilogue takes at once.
const EPILOGUE_PER_WARP: u64 = 1024;

impl Gpus {
    /// Sends and receives run at once, so each kind has half the blocks.
    pub(crate) fn most_channels(self, collective: Collective) -> u32 {
        if collective == Collective::SendRecv {
            self.blocks / 2
        } else {
            self.blocks
        }
    }

    pub(crate) fn allows(self, protocol: Protocol) -> bool {
        protocol != Protocol::Ll128 || self.are_near && self.are_alike
    }

    /// Refuses what a call forces, if these GPUs cannot do it.
    pub(super) fn check(self, problem: &Problem) -> Result<()> {
        if problem.protocol.is_some_and(|forced| !self.allows(forced)) {
            return Err(Error::invalid(format!("cannot force LL128: {TORN_LINES}")));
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

    /// The most that are worth trying: each block still has work for a warp in every chunk.
    pub(super) fn useful_channels(
        self,
        profile: &AlgorithmProfile,
        protocol: Protocol,
        problem: &Problem,
    ) -> u64 {
        let (links, is_send) = (&problem.links, problem.collective == Collective::SendRecv);
        let (useful, is_wide) = match links.network {
            // Each channel has its own stream, or takes the next NIC, which one block may not fill.
            Some(network) if network.is_tcp() => {
                let balanced = network.balanced_channels(profile.shape == Shape::Tree);
                (
                    network
                        .stripes
                        .max(balanced)
                        .next_power_of_two()
                        .clamp(2, MOST_FOR_NICS),
                    false,
                )
            }
            Some(network) => {
                let for_each = if protocol == Protocol::Simple { 4 } else { 8 };
                (
                    (for_each * network.stripes)
                        .next_power_of_two()
                        .min(MOST_FOR_NICS),
                    false,
                )
            }
            None if self.are_near => (MAX_CHANNELS as u64, true),
            None => (ENOUGH_FOR_PCIE, false),
        };
        let is_over_ib = links.network.is_some_and(|network| !network.is_tcp());
        // A send seldom has a launch to itself, and the sends that share a block take turns.
        let warps = match (is_wide, is_send) {
            // A block that writes each piece to several peers has work enough with a shorter one.
            (false, _) if is_over_ib => (8 / profile.peers).max(1),
            (false, _) => 8,
            (true, true) => 4,
            // With one peer a warp has little to do, and on an H100 more than four blocks cost a call 0.3 µs.
            (true, false) => 1 + u64::from(profile.peers == 1),
        };
        let least_piece = match protocol {
            Protocol::Simple => 32 << 10,
            _ => warps * u64::from(per_warp(protocol)),
        };
        let peers = match is_send && is_wide {
            true => links.ranks.clamp(2, FEW_RANKS as usize) as u64 - 1,
            false => profile.peers,
        };
        let connections = match is_wide || is_over_ib {
            true => MOST_CHOSEN_MEMORY / (SLOTS * u64::from(links.slot_lens[protocol as usize])),
            false => 0,
        };
        let most = useful.min((connections.max(USUAL_CONNECTIONS) / peers).max(2));
        (problem.block_len / u64::from(profile.side_by_side) / least_piece).clamp(1, most)
    }
}

/// The bytes of a piece that a warp moves at once.
fn per_warp(protocol: Protocol) -> u32 {
    match protocol {
        Protocol::Ll => WARP * 8,
        Protocol::Ll128 => 8 * 120,
        _ => WARP * 4 * PACK,
    }
}

impl Plan {
    /// The most bytes of the result whose epilogue falls to one block of its kernel.
    pub(super) fn epilogue_len(&self) -> u64 {
        let Geometry {
            block_len,
            channel_len,
            ..
        } = self.geometry;
        match self.row_bytes {
            row @ 1.. if super::is_fused(block_len) => channel_len.max(row).min(block_len),
            _ => 0,
        }
    }

    /// In a block: for each role, a control warp and as many workers as move a slice in one sweep.
    pub(crate) fn threads(&self, roles: u32, most: u32) -> u32 {
        let Geometry {
            channel_len,
            slice_len,
            chunks,
            blocks,
            ..
        } = self.geometry;
        // A send may end up in the kernel that speaks every protocol.
        let has_lines = self.protocol != Protocol::Simple
            || self.algorithm.collective() == Collective::SendRecv;
        let most = if has_lines {
            most.min(MAX_LINE_THREADS)
        } else {
            most
        };
        let side_by_side = if blocks == Blocks::One { chunks } else { 1 };
        let piece = channel_len.div_ceil(side_by_side.into());
        // A rendezvous has no slices, and may leave all the data to a few blocks.
        let piece = match (self.has_rendezvous, self.multicasts) {
            (false, _) => piece.min(slice_len.into()),
            (true, false) => piece,
            (true, true) => piece * u64::from(self.channels.div_ceil(MULTICAST_BLOCKS)),
        };
        let piece = piece.min(1 << 20) as u32;
        let for_rows = self.epilogue_len().div_ceil(EPILOGUE_PER_WARP);
        (roles * (1 + piece.div_ceil(per_warp(self.protocol))))
            .max(for_rows.min(most.into()) as u32)
            .min(most / WARP)
            .max(2 * roles)
            * WARP
    }
}
