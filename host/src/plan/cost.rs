//! Estimates a plan's time on the CPU from the algorithm's IR. No algorithm is known by name.

use roundel_dsl::ir::{Inbound, Program, Shape, Statement};
use roundel_dsl::{CheckError, Load, profile};

use super::{Plan, Reach};
use crate::topology::Topology;
use crate::{Collective, Protocol};

/// What one pass of an algorithm is like, for one communicator and root.
#[derive(Clone, Debug)]
pub(crate) struct Traits {
    pub chunks: u32,
    /// The chunks that follow one another in a block.
    pub side_by_side: u32,
    /// About how many ranks one rank receives from.
    pub peers: u64,
    /// About how many of a node's ranks send across its boundary. Rings and trees keep that to one.
    pub crossings: f64,
    pub widest_range: u32,
    pub uses_scratch: bool,
    pub uses_accumulator: bool,
    pub deep_chunks: bool,
    pub has_direct: bool,
    pub differs_by_channel: bool,
    /// The messages on the longest chain.
    pub depth: f64,
    /// These four are the busiest rank's, averaged over the two trees.
    pub messages: f64,
    pub traffic: f64,
    touches: f64,
    direct_touches: f64,
}

impl Traits {
    pub fn of(
        program: &Program,
        topology: &Topology,
        root: usize,
        deep_chunks: bool,
    ) -> Result<Self, CheckError> {
        let differs_by_channel = program.shape == Shape::Tree;
        let even = profile(program, topology.layout(0), root)?;
        let odd = differs_by_channel
            .then(|| profile(program, topology.layout(1), root))
            .transpose()?;
        let odd = odd.as_ref().unwrap_or(&even);
        let busiest = |of: fn(&Load) -> usize| {
            even.ranks
                .iter()
                .zip(&odd.ranks)
                .map(|(even, odd)| of(even) + of(odd))
                .max()
                .unwrap_or(0) as f64
                / 2.0
        };
        Ok(Self {
            chunks: even.chunks as u32,
            side_by_side: match program.collective {
                Collective::AllGather | Collective::ReduceScatter => 1,
                _ => even.chunks as u32,
            },
            peers: match program.shape {
                Shape::Mesh => topology.ranks() as u64 - 1,
                Shape::Tree => 3,
                _ => 1,
            },
            crossings: match (program.shape, topology.layout(0).nodes()) {
                (Shape::Mesh, nodes @ 2..) => topology.ranks().div_ceil(nodes) as f64,
                _ => 1.0,
            },
            widest_range: even.widest_range.max(odd.widest_range).max(1) as u32,
            uses_scratch: even.uses_scratch || odd.uses_scratch,
            uses_accumulator: even.uses_accumulator || odd.uses_accumulator,
            deep_chunks,
            has_direct: has_direct(&program.body),
            differs_by_channel,
            depth: even.depth.max(odd.depth) as f64,
            messages: busiest(|load| load.messages),
            traffic: busiest(|load| load.traffic),
            touches: busiest(|load| load.touches),
            direct_touches: busiest(|load| load.direct_touches),
        })
    }

    /// With one chunk, ranks down the chain idle until the first slice has passed each hop.
    pub fn idle_hops(&self) -> f64 {
        if self.chunks == 1 {
            (self.depth - 1.0).max(0.0)
        } else {
            0.0
        }
    }
}

fn has_direct(body: &[Statement]) -> bool {
    body.iter().any(|statement| match statement {
        Statement::Let { .. } => false,
        Statement::For { body, .. } => has_direct(body),
        Statement::If {
            then, otherwise, ..
        } => has_direct(then) || has_direct(otherwise),
        Statement::Concurrently { roles, .. } => roles.iter().any(|role| has_direct(&role.body)),
        Statement::Transfer(transfer) => matches!(
            transfer.primitive.inbound,
            Some(Inbound::Written | Inbound::Read)
        ),
    })
}

// Nanoseconds, fitted to two ranks on two cores. Only their ratios matter.
const PER_MESSAGE: f64 = 30.0;
/// For each byte that a rank reads or writes in its own buffers.
const PER_OWN_BYTE: f64 = 0.005;
/// For each byte read or written where links are direct, in a peer's buffers or the rank's own.
const PER_DIRECT_BYTE: f64 = 0.03;
/// Opening, entering and closing grants.
const PER_DIRECT_CALL: f64 = 400.0;

/// The time of one hop, and of each byte of payload that enters or leaves a FIFO.
fn rates(protocol: Protocol) -> (f64, f64) {
    match protocol {
        Protocol::Ll => (200.0, 0.55),
        Protocol::Ll128 => (240.0, 0.14),
        _ => (265.0, 0.07),
    }
}

pub(super) fn nanoseconds(traits: &Traits, plan: &Plan, reach: Reach) -> f64 {
    let (geometry, (per_hop, per_fifo_byte)) = (&plan.geometry, rates(plan.protocol));
    // What one chunk index amounts to over all passes.
    let bytes = geometry.block_len as f64 / f64::from(traits.side_by_side);
    let slices = (bytes / f64::from(geometry.slice_len)).max(1.0);
    let per_byte = if plan.direct && reach == Reach::AllLinks {
        traits.direct_touches * PER_DIRECT_BYTE
    } else {
        traits.traffic * per_fifo_byte + (traits.touches - traits.traffic) * PER_OWN_BYTE
    };
    let filling = traits.idle_hops() * per_fifo_byte * bytes / slices;
    let grants = if plan.direct { PER_DIRECT_CALL } else { 0.0 };
    traits.depth * per_hop
        + traits.messages * slices * PER_MESSAGE
        + per_byte * bytes
        + filling
        + grants
}
