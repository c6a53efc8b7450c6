//! What a call's network offers to its channels.

use roundel_dsl::Shape;
use roundel_transports::{Endpoint, Lane, Transport};

/// Below this, one stream or NIC carries the CPU's message as soon as several would.
const SHORTEST_STRIPED: u64 = 16 << 20;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Network {
    pub transport: Transport,
    /// The streams or NICs over which a large message is spread.
    pub stripes: u64,
    /// The NICs among which one rank's channels take turns, and those of all a node's ranks.
    pub rank_nics: usize,
    pub node_nics: usize,
}

impl Network {
    pub(crate) fn new(
        transport: Transport,
        lane: Lane,
        streams: u32,
        [rank_nics, node_nics]: [usize; 2],
    ) -> Self {
        let nics = if lane == Lane::COLLECTIVES {
            node_nics
        } else {
            rank_nics
        } as u64;
        let stripes = match transport {
            Transport::Ib => nics,
            _ => u64::from(streams).next_multiple_of(nics),
        };
        Self {
            transport,
            stripes,
            rank_nics,
            node_nics,
        }
    }

    pub(crate) fn of_lane(lane: Lane, endpoint: &Endpoint) -> Option<Self> {
        let members = endpoint.members();
        let transport = match lane.pair() {
            Some([sender, receiver]) => {
                Some(members.path(sender, receiver).transport).filter(|own| own.is_network())
            }
            None => members.network(),
        }?;
        let [rank_nics, node_nics] = members.nic_counts(transport);
        let nics = [
            rank_nics,
            if lane == Lane::COLLECTIVES {
                node_nics
            } else {
                rank_nics
            },
        ];
        Some(Self::new(
            transport,
            lane,
            endpoint.settings().streams,
            nics,
        ))
    }

    pub(crate) fn is_tcp(self) -> bool {
        self.transport == Transport::Socket
    }

    /// The channels that a call on the CPU needs to use them all, if it is worth that.
    pub(crate) fn stripes_for(self, block_len: u64) -> Option<u64> {
        (self.stripes > 1 && block_len >= SHORTEST_STRIPED).then_some(self.stripes)
    }

    /// The channels over which the CPU may spread a shorter call, and over which each NIC has its fair part of a long one.
    pub(crate) fn balanced_channels(self, has_two_trees: bool) -> u64 {
        self.node_nics as u64 * (1 + u64::from(has_two_trees))
    }

    /// Each channel leaves a node by another rank.
    pub(crate) fn nics_used(self, shape: Shape, channels: u32) -> f64 {
        let (nics, channels) = (self.node_nics as f64, f64::from(channels));
        match shape {
            Shape::Mesh => nics.min(channels * self.node_nics.div_ceil(self.rank_nics) as f64),
            Shape::Ring => nics.min(channels),
            // Until a NIC has both trees, an inner node's carries three chunks where the two average two.
            Shape::Tree => nics.min(channels * 2.0 / 3.0).max(1.0),
            Shape::Pair => channels.min(self.rank_nics as f64),
        }
    }
}
