//! Happens-before, from program order and the edge from each send to its receive.

use super::pass::{Event, Pass};
use crate::ir::Outbound;

/// A vector clock for each strand: how many steps of every strand it knows to be over. There are none where each
/// rank's memory is touched by one strand alone, since they cost every transfer as much as there are ranks.
#[derive(Default)]
pub(super) struct Clocks {
    of_strand: Vec<Vec<u16>>,
    /// By strand and step: its clock, and how many receivers have yet to take it.
    sent: Vec<Vec<(Vec<u16>, usize)>>,
}

impl Clocks {
    pub(super) fn new(pass: &Pass<'_>) -> Self {
        let (script, strands) = (pass.script, pass.script.strands());
        let has_roles = strands.windows(2).any(|pair| pair[0].rank == pair[1].rank);
        let is_direct = script.has(|step| {
            matches!(
                step.primitive.outbound,
                Some(Outbound::Write | Outbound::Offer)
            )
        });
        if !has_roles && !is_direct {
            return Self::default();
        }
        Self {
            of_strand: vec![vec![0; strands.len()]; strands.len()],
            sent: pass.table((Vec::new(), 0)),
        }
    }

    /// If not, every access is ordered with every other to the same memory.
    pub(super) fn are_kept(&self) -> bool {
        !self.of_strand.is_empty()
    }

    /// Starts a step, after every step that it waits for.
    pub(super) fn start(&mut self, pass: &Pass<'_>, event: Event) {
        if !self.are_kept() {
            return;
        }
        let (from, to) = pass.script.legs(pass.step(event));
        let clock = self.of_strand[event.strand].as_mut_slice();
        // The limit on a pass keeps this within 16 bits.
        clock[event.strand] = event.index as u16 + 1;
        for place in 0..from.len() {
            let sender = pass.sender(event, place);
            let (sent, receivers) = &mut self.sent[sender.strand][sender.index];
            join(clock, sent);
            *receivers -= 1;
            if *receivers == 0 {
                *sent = Vec::new();
            }
        }
        if !to.is_empty() {
            self.sent[event.strand][event.index] = (clock.to_vec(), to.len());
        }
    }

    /// Whether `earlier` is, or happens before, `current`: the step that its strand started last.
    pub(super) fn ordered(&self, earlier: Event, current: Event) -> bool {
        let clock = self.of_strand.get(current.strand);
        clock.map_or(earlier.strand == current.strand, |clock| {
            earlier.index < usize::from(clock[earlier.strand])
        })
    }
}

fn join(clock: &mut [u16], other: &[u16]) {
    // The macro runs this unoptimised, where iterators cost several times as much.
    let mut strand = 0;
    while strand < clock.len() {
        if clock[strand] < other[strand] {
            clock[strand] = other[strand];
        }
        strand += 1;
    }
}
