//! What a pass costs, for the planner.

use crate::error::{CheckError, Fault};
use crate::ir::{Buffer, Inbound, Outbound, Program, SLOTS};
use crate::layout::Layout;
use crate::pass::Pass;
use crate::trace::{Case, Step, Trace};

/// The size of one pass of a program on a layout.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    /// The chunks in a pass.
    pub chunks: usize,
    /// The most chunks that one primitive moves.
    pub widest_range: usize,
    /// Whether any rank uses the scratch buffer.
    pub uses_scratch: bool,
    /// Whether any rank uses the accumulator.
    pub uses_accumulator: bool,
    /// The messages on the longest chain of dependencies.
    pub depth: usize,
    /// Each rank's work.
    pub ranks: Vec<Load>,
}

/// One rank's work in a pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    /// Its sends and receives, counted per peer.
    pub messages: usize,
    /// The chunks in those messages.
    pub traffic: usize,
    /// The chunks that it reads and writes when everything goes through FIFOs.
    pub touches: usize,
    /// The chunks that it reads and writes when every link is direct.
    pub direct_touches: usize,
}

/// Measures one pass, without checking what it computes. `root` matters only to a rooted collective.
pub fn profile(program: &Program, layout: &Layout, root: usize) -> Result<Profile, CheckError> {
    Case {
        program,
        layout,
        root,
    }
    .analyse(measure)
}

fn measure(case: Case<'_>) -> Result<Profile, Fault> {
    let trace = Trace::of(case)?;
    let pass = Pass::connect(&trace)?;
    let mut profile = Profile {
        chunks: trace.chunks,
        widest_range: 1,
        uses_scratch: false,
        uses_accumulator: false,
        depth: 0,
        ranks: vec![Load::default(); case.layout.ranks()],
    };
    let mut depths = pass.table(0);
    for event in pass.order(SLOTS)? {
        let step = pass.step(event);
        let mut depth = depths[event.strand][event.index.saturating_sub(1)];
        for place in 0..step.from.len() {
            let sender = pass.sender(event, place);
            depth = depth.max(depths[sender.strand][sender.index] + 1);
        }
        depths[event.strand][event.index] = depth;
        profile.depth = profile.depth.max(depth);
        profile.widest_range = profile.widest_range.max(step.chunks.count);
        profile.uses_scratch |= step.primitive.uses(Buffer::Scratch);
        profile.uses_accumulator |= step.primitive.uses(Buffer::Accumulator);
        profile.ranks[pass.rank(event)].add(step);
    }
    Ok(profile)
}

impl Load {
    fn add(&mut self, step: &Step) {
        let primitive = step.primitive;
        let peers = step.from.len() + step.to.len();
        let touches = peers
            + usize::from(primitive.source.is_some())
            + usize::from(primitive.target.is_some());
        let direct_touches = match (primitive.inbound, primitive.outbound) {
            (_, Some(Outbound::Offer)) => 0,
            (Some(Inbound::Written), _) => usize::from(!step.to.is_empty()) + step.to.len(),
            _ => touches,
        };
        self.messages += peers;
        self.traffic += peers * step.chunks.count;
        self.touches += touches * step.chunks.count;
        self.direct_touches += direct_touches * step.chunks.count;
    }
}
