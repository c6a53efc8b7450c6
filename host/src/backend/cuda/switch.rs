//! A node's FIFOs through its switch. On each channel every rank owns two: one that folds, and one that multicasts.

use std::sync::Arc;

use cudarc::driver::sys;
use roundel_device::launch::Side;
use roundel_device::schedule::{MAX_FAN, Peer};
use roundel_device::wire::{self, Format, HEAD, Protocol, TAIL};
use roundel_transports::{Endpoint, ErrorKind, Fault};

use super::Device;
use super::driver::Attempt;
use super::multicast::{Multicast, Team};
use super::windows::WINDOW_LEN;
use crate::plan::{SWITCH_CHANNELS, switch_slot_len};

#[derive(Debug)]
pub(super) struct Switch {
    /// The ranks of the node.
    ranks: Vec<usize>,
    rank: usize,
    pub slot_len: u32,
    channels: usize,
    /// This rank's copy, and all ranks'.
    own: u64,
    all: u64,
    multicast: Multicast,
}

/// Whether every node has a switch that the job may use. All ranks work it out alike.
pub(super) fn is_usable(endpoint: &Endpoint) -> bool {
    let (members, settings) = (endpoint.members(), endpoint.settings());
    let suits = |rank: usize| {
        let (Some(gpu), node) = (members.gpu(rank), node_of(endpoint, rank)) else {
            return false;
        };
        let is_apart = |&peer: &usize| {
            peer == rank
                || members
                    .gpu(peer)
                    .is_some_and(|other| other.device != gpu.device)
        };
        gpu.has_multicast
            && gpu.target >= 90
            && (2..=MAX_FAN).contains(&node.len())
            && node.iter().all(is_apart)
    };
    settings.nvls
        && !settings.transport.is_some_and(|forced| forced.is_network())
        && (0..settings.ranks).all(suits)
}

fn node_of(endpoint: &Endpoint, rank: usize) -> Vec<usize> {
    let nodes = endpoint.members().nodes();
    Vec::from_iter((0..nodes.len()).filter(|&peer| nodes[peer] == nodes[rank]))
}

impl Switch {
    /// One for each of these ranks of a job, if it has switches. They take each step before any takes the next, so
    /// one thread can bring several. A fault ends the job.
    pub(super) fn set_up(
        own_ranks: &[(&Arc<Device>, &Endpoint)],
    ) -> Result<Vec<Option<Self>>, Fault> {
        if !is_usable(own_ranks[0].1) {
            return Ok(own_ranks.iter().map(|_| None).collect());
        }
        let switches =
            Self::take_steps(own_ranks).map_err(|fault| own_ranks[0].1.handle().fail(fault))?;
        Ok(switches.into_iter().map(Some).collect())
    }

    fn take_steps(own_ranks: &[(&Arc<Device>, &Endpoint)]) -> Result<Vec<Self>, Fault> {
        let endpoints = Vec::from_iter(own_ranks.iter().map(|&(_, endpoint)| endpoint));
        // A node's first rank comes before its others here too, if this thread has it.
        let switches = own_ranks
            .iter()
            .map(|(device, endpoint)| Self::open(device, endpoint, &endpoints));
        let mut switches = switches.collect::<Result<Vec<_>, _>>()?;
        let meet = |switches: &[Self]| {
            own_ranks
                .iter()
                .for_each(|(_, endpoint)| endpoint.step(None));
            switches
                .iter()
                .zip(own_ranks)
                .try_for_each(|(switch, (_, endpoint))| {
                    let mut peers = switch.ranks.iter().filter(|&&peer| peer != switch.rank);
                    peers.try_for_each(|&peer| endpoint.meet(peer, &endpoints).map(drop))
                })
        };
        // Binding would wait in the driver for every GPU to join, where no timeout reaches.
        meet(&switches)?;
        for (switch, (device, endpoint)) in switches.iter_mut().zip(own_ranks) {
            endpoint.close_file();
            [switch.own, switch.all] = switch.multicast.bind()?;
            switch.clear(device, endpoint.settings().first_step)?;
        }
        meet(&switches).map(|()| switches)
    }

    fn open(device: &Device, endpoint: &Endpoint, held_up: &[&Endpoint]) -> Result<Self, Fault> {
        let (rank, settings) = (endpoint.handle().rank(), endpoint.settings());
        let (ranks, slot_len) = (
            node_of(endpoint, rank),
            switch_slot_len(settings.fifo(Protocol::Simple).slot_len),
        );
        let channels = settings.max_blocks.unwrap_or(u32::MAX).min(SWITCH_CHANNELS) as usize;
        let len = channels * 2 * ranks.len() * Format::connection_len(slot_len);
        // Only a job of one node has a rendezvous of all its ranks.
        let lens = [
            len,
            if ranks.len() == settings.ranks && settings.direct {
                WINDOW_LEN as usize
            } else {
                0
            },
        ];
        let multicast = if rank == ranks[0] {
            let made = Multicast::new(&device.context, ranks.len(), lens, None)?;
            endpoint.step(Some(made.export()?));
            made
        } else {
            endpoint.step(None);
            let lack = || {
                Fault::new(
                    ErrorKind::System,
                    format!(
                        "rank {rank} got no switch from rank {}; is it out of file descriptors?",
                        ranks[0]
                    ),
                )
            };
            Multicast::new(
                &device.context,
                ranks.len(),
                lens,
                Some(endpoint.meet(ranks[0], held_up)?.ok_or_else(lack)?),
            )?
        };
        multicast.join()?;
        Ok(Self {
            ranks,
            rank,
            slot_len,
            channels,
            own: 0,
            all: 0,
            multicast,
        })
    }

    /// Zeroes this rank's copy, and sets its counters.
    fn clear(&self, device: &Device, first_step: u64) -> Result<(), Fault> {
        let tagged = wire::switch::counter(first_step, self.rank as u32);
        // The members publish the tail of a fold, and the head of a multicast.
        let counters = [(true, [first_step, tagged]), (false, [tagged, first_step])].map(
            |(folds, [head, tail])| {
                let mut words = [0; TAIL / 8 + 1];
                (words[HEAD / 8], words[TAIL / 8]) = (head, tail);
                (folds, words)
            },
        );
        // SAFETY: all these bytes are in the copy, which no kernel uses yet, and `counters` outlives the upkeep.
        device.upkeep(|stream| unsafe {
            sys::cuMemsetD8Async(self.own, 0, self.multicast.len(), stream)
                .trying_to("zero GPU memory")?;
            for index in 0..self.channels * self.ranks.len() {
                for (folds, words) in &counters {
                    let start = self.own
                        + self.offset(index / self.ranks.len(), index % self.ranks.len(), *folds);
                    sys::cuMemcpyHtoDAsync_v2(
                        start,
                        words.as_ptr().cast(),
                        size_of_val(words),
                        stream,
                    )
                    .trying_to("copy to the GPU")?;
                }
            }
            Ok(())
        })
    }

    /// The multicast address of the ranks' windows.
    pub(super) fn window(&self) -> u64 {
        self.all + self.multicast.len() as u64
    }

    pub(super) fn team(&self) -> Team {
        self.multicast.team()
    }

    fn offset(&self, channel: usize, owner: usize, folds: bool) -> u64 {
        (((channel * self.ranks.len() + owner) * 2 + usize::from(folds))
            * Format::connection_len(self.slot_len)) as u64
    }

    /// Where one end of a connection starts, and the rank that owns it.
    pub(super) fn locate(&self, channel: u32, peer: Peer, side: Side) -> Option<(u64, usize)> {
        let (base, owner, folds) = match peer {
            Peer::Switch => (
                self.all,
                self.ranks.binary_search(&self.rank).ok()?,
                side == Side::Receiver,
            ),
            Peer::SwitchOf(owner) => (self.own, owner as usize, side == Side::Sender),
            _ => return None,
        };
        let rank = *self
            .ranks
            .get(owner)
            .filter(|_| (channel as usize) < self.channels)?;
        Some((base + self.offset(channel as usize, owner, folds), rank))
    }
}
