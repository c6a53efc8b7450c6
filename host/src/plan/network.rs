//! What a network adds to a plan.

use roundel_device::wire::Format;
use roundel_transports::{Endpoint, Lane, Transport};

use super::cost::Traits;
use super::{Plan, Problem};

/// Below this, one stream or NIC carries a message as soon as several would.
const SHORTEST_STRIPED: u64 = 16 << 20;

#[derive(Clone, Copy, Debug)]
pub(super) struct Network {
    transport: Transport,
    /// The streams or NICs over which a large message is spread.
    stripes: u64,
}

impl Network {
    pub fn of_lane(lane: Lane, endpoint: &Endpoint) -> Option<Self> {
        let members = endpoint.members();
        let transport = match lane.pair() {
            Some([sender, receiver]) => {
                Some(members.path(sender, receiver).transport).filter(|own| own.is_network())
            }
            None => members.network(),
        }?;
        let stripes = match transport {
            Transport::Ib if lane == Lane::COLLECTIVES => members.ring_rails() as u64,
            Transport::Ib => members.rails() as u64,
            _ => endpoint.settings().streams.into(),
        };
        Some(Self { transport, stripes })
    }

    pub fn is_tcp(self) -> bool {
        self.transport == Transport::Socket
    }

    /// The channels that a call needs to use them all, if it is worth that.
    pub fn stripes(self, problem: &Problem) -> Option<u64> {
        (self.stripes > 1 && problem.block_len >= SHORTEST_STRIPED).then_some(self.stripes)
    }

    /// Adds to the time that the plan would take with no network.
    pub fn nanoseconds(self, traits: &Traits, plan: &Plan, without: f64) -> f64 {
        // A hop, a slot sent or received, and a byte sent or received. All are estimates, for loopback TCP and
        // for 100 Gbit/s; none has been fitted.
        let (per_hop, per_slot, per_byte) = match self.transport {
            Transport::Ib => (3000.0, 300.0, 0.04),
            _ => (4000.0, 3000.0, 0.25),
        };
        let format = Format::of(plan.protocol);
        let bytes = plan.geometry.block_len as f64 / f64::from(traits.side_by_side);
        let slices = (bytes / f64::from(plan.geometry.slice_len)).max(1.0);
        let on_wire = bytes * f64::from(format.line) / f64::from(format.payload);
        without
            + traits.depth * per_hop
            + traits.messages * slices * per_slot
            + (traits.traffic * traits.crossings + 2.0 * traits.idle_hops() / slices)
                * on_wire
                * per_byte
    }
}
