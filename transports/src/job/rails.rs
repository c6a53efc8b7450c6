//! Which of their NICs two ranks use on a channel, so that each of a node's NICs carries its part.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::member::Member;
use super::members::Members;
use crate::config::Transport;
use crate::topology::{Distance, TcpNic, nics};

/// How a rank shares its nearest NICs with the others of its node that have the same.
#[derive(Clone, Copy, Debug)]
pub struct NicShare {
    /// The number of those NICs, and at least 1.
    pub nics: usize,
    /// The number of those ranks.
    pub sharers: usize,
    /// This rank's place among them.
    pub place: usize,
}

impl NicShare {
    /// Which of the NICs the rank takes for a channel, if its node has `node_len` ranks.
    pub fn turn(self, node_len: usize, channel: u32, is_send: bool) -> usize {
        if is_send {
            return (self.place + channel as usize) % self.nics;
        }
        // Rings and trees leave a node by each of its ranks in turn, so a rank's next NIC is due on the next lap.
        let lap = channel as usize / node_len;
        let round = (1..self.nics).find(|laps| (laps * self.sharers).is_multiple_of(self.nics));
        let round = round.unwrap_or(self.nics);
        // Laps also alternate between the two trees, and each NIC should get both.
        let skipped = if round.is_multiple_of(2) {
            lap / round
        } else {
            0
        };
        (self.place + self.sharers * (lap + skipped)) % self.nics
    }
}

/// How the ranks of each node share its NICs of one kind.
#[derive(Debug)]
pub(super) struct Rails {
    /// By rank.
    shares: Vec<NicShare>,
    /// The fewest nearest NICs that a rank has, and that a node's ranks have together.
    counts: [usize; 2],
}

impl Rails {
    /// Of the RDMA ports, and of the interfaces.
    pub(super) fn of(all: &[Member], nodes: &[Vec<usize>]) -> [Self; 2] {
        let ports = |rank: usize| {
            let nics = all[rank].nics().iter();
            Vec::from_iter(nics.map(|nic| (nic.distance, (&*nic.port.device, nic.port.number))))
        };
        let interfaces = |rank: usize| {
            Vec::from_iter((all[rank].interfaces.iter()).map(|nic| (nic.distance, (&*nic.name, 0))))
        };
        [Self::new(nodes, ports), Self::new(nodes, interfaces)]
    }

    fn new<'a>(
        nodes: &[Vec<usize>],
        nics: impl Fn(usize) -> Vec<(Distance, (&'a str, u8))>,
    ) -> Self {
        let (mut shares, mut counts) = (BTreeMap::new(), [usize::MAX; 2]);
        for node in nodes {
            let mut groups = HashMap::<_, Vec<usize>>::new();
            for &rank in node {
                let own = nics(rank);
                let least = own.iter().map(|(distance, _)| *distance).min();
                let nearest = own
                    .into_iter()
                    .filter(|(distance, _)| Some(*distance) == least);
                groups
                    .entry(Vec::from_iter(nearest.map(|(_, name)| name)))
                    .or_default()
                    .push(rank);
            }
            for (nearest, group) in &groups {
                counts[0] = counts[0].min(nearest.len());
                let (nics, sharers) = (nearest.len().max(1), group.len());
                for (place, &rank) in group.iter().enumerate() {
                    shares.insert(
                        rank,
                        NicShare {
                            nics,
                            sharers,
                            place,
                        },
                    );
                }
            }
            counts[1] = counts[1].min(groups.keys().flatten().collect::<HashSet<_>>().len());
        }
        Self {
            shares: shares.into_values().collect(),
            counts: counts.map(|count| count.max(1)),
        }
    }
}

impl Members {
    fn turns(&self, rails: &Rails, ends: [usize; 2], channel: u32, is_send: bool) -> [usize; 2] {
        ends.map(|rank| rails.shares[rank].turn(self.node_ranks(rank).len(), channel, is_send))
    }

    pub(super) fn have_ports(&self, a: usize, b: usize) -> bool {
        nics::can_meet(
            [a, b].map(|rank| self.all()[rank].nics()),
            self.settings().cross_nic,
        )
    }

    /// The sender's and the receiver's RDMA ports for a channel.
    pub(crate) fn ports(
        &self,
        ends: [usize; 2],
        channel: u32,
        is_send: bool,
    ) -> Option<[usize; 2]> {
        let turns = self.turns(&self.rails[0], ends, channel, is_send);
        nics::choose(
            ends.map(|rank| self.all()[rank].nics()),
            self.settings().cross_nic,
            turns,
        )
    }

    /// The interfaces for a channel's stream, if both ranks have several and some suit each other.
    pub(crate) fn interfaces(
        &self,
        ends: [usize; 2],
        channel: u32,
        is_send: bool,
    ) -> Option<[&TcpNic; 2]> {
        let turns = self.turns(&self.rails[1], ends, channel, is_send);
        nics::choose_interfaces(ends.map(|rank| &self.all()[rank].interfaces[..]), turns)
    }

    /// The most NICs of a network over which every rank can spread its channels, and over which every node can.
    pub fn nic_counts(&self, network: Transport) -> [usize; 2] {
        self.rails[usize::from(network != Transport::Ib)].counts
    }
}
