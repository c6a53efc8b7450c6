//! Records what a generated schedule does at one place, for [`Cursor`](super::Cursor)s to replay.
//!
//! A body cannot depend on the pass or the data, so one recording serves every call. Replaying it lets one
//! thread advance many roles, channels and ranks without a stack or a future for each.

use std::ops::Range;

use crate::integer::wrap;
use crate::mean::Weight;
use crate::schedule::{
    Buffer, Chunks, Inbound, Outbound, Peer, Peers, Place, Primitive, Primitives, Schedule,
};
use crate::wire::SLOTS;

/// One primitive with its arguments worked out.
#[derive(Clone, Debug)]
pub(super) struct Step {
    pub primitive: Primitive,
    pub chunks: Box<[u32]>,
    /// [`Peer`] numbers when recorded, and indices into [`Links`](super::Links) once bound.
    pub from: Box<[usize]>,
    pub to: Box<[usize]>,
    /// How many peers are folded before the local operand.
    pub local_place: usize,
    /// Whether it reads or writes the accumulator.
    pub accumulates: bool,
    /// Whether it sends to the network.
    pub asks_fold: bool,
    /// Its [weights](crate::mean), once its role has been weighed.
    pub weights: Box<[Weight]>,
}

impl Step {
    /// The counts or weights that each of its chunks has.
    pub(super) fn operands(&self) -> usize {
        1 + self.from.len() + usize::from(self.primitive.folds_target())
    }

    /// The place among those of each operand of its fold, in the fold's order.
    pub(super) fn fold_order(&self) -> impl Iterator<Item = usize> {
        let local = self.primitive.source.map(|_| 0);
        (1..=self.local_place)
            .chain(local)
            .chain(self.local_place + 1..self.operands())
    }
}

/// One pass of one role.
#[derive(Clone, Debug, Default)]
pub struct Role {
    pub(super) steps: Vec<Step>,
    /// The steps of each loop that only sends or only receives.
    loops: Vec<Range<usize>>,
    /// The links on which this rank offers its buffers for reading.
    pub(super) readers: Vec<usize>,
    /// The links on which peers write this rank's output.
    pub(super) writers: Vec<usize>,
    /// Whether each primitive moves one chunk, with at most one peer on each side, and none is a `reduce`.
    pub(super) is_narrow: bool,
}

/// Which way a connection goes, seen from this rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// From the peer.
    In,
    /// To the peer.
    Out,
}

impl Role {
    /// The roles that a rank has, in a pass of `chunks` chunks.
    pub fn record<S: Schedule>(at: &impl Place, chunks: u32) -> Vec<Self> {
        (0..)
            .zip(S::shares(at))
            .filter(|&(_, share)| share > 0)
            .map(|(role, _)| Self::of(at, chunks, |recorder| S::pass(role, at, recorder)))
            .collect()
    }

    /// The role whose primitives `pass` issues.
    pub fn of(at: &impl Place, chunks: u32, pass: impl FnOnce(&mut Recorder)) -> Self {
        let mut recorder = Recorder {
            rank: at.rank(),
            ranks: at.len(),
            chunks: chunks as i32,
            steps: Vec::new(),
            loops: Vec::new(),
        };
        pass(&mut recorder);
        let is_narrow = |step: &Step| {
            step.chunks.len().max(step.from.len()).max(step.to.len()) == 1
                && !step.primitive.folds_target()
        };
        Self {
            is_narrow: recorder.steps.iter().all(is_narrow),
            steps: recorder.steps,
            loops: recorder.loops,
            ..Self::default()
        }
    }

    /// Replaces each peer's number by the index of the link to it.
    pub fn bind<E>(
        &mut self,
        mut link: impl FnMut(Direction, usize) -> Result<usize, E>,
    ) -> Result<(), E> {
        for step in &mut self.steps {
            for peer in &mut step.from {
                *peer = link(Direction::In, *peer)?;
            }
            for peer in &mut step.to {
                *peer = link(Direction::Out, *peer)?;
            }
            if step.primitive.inbound == Some(Inbound::Written) {
                self.writers.extend(&step.from);
            }
            if step.primitive.outbound == Some(Outbound::Offer) {
                self.readers.extend(&step.to);
            }
        }
        for links in [&mut self.readers, &mut self.writers] {
            links.sort_unstable();
            links.dedup();
        }
        Ok(())
    }

    /// Whether the turns of each loop that only sends, or only receives, can be issued together, where each
    /// transfer takes one slot.
    ///
    /// That makes a turn wait for the credit or the data of later ones. It is harmless if the turns have different
    /// connections and none of those goes round its FIFO in a pass: all credit is then for earlier passes.
    pub fn may_batch(&self) -> bool {
        let ends = |steps: &'_ [Step]| {
            let mut ends = Vec::new();
            for step in steps {
                ends.extend(step.from.iter().map(|&peer| (false, peer)));
                ends.extend(step.to.iter().map(|&peer| (true, peer)));
            }
            ends.sort_unstable();
            ends
        };
        let all = ends(&self.steps);
        let uses =
            |end| all.partition_point(|own| *own <= end) - all.partition_point(|own| *own < end);
        self.loops.iter().all(|turns| {
            let ends = ends(&self.steps[turns.clone()]);
            ends.windows(2).all(|pair| pair[0] != pair[1])
                && (ends.iter()).all(|&end| uses(end) as u64 <= SLOTS)
        })
    }

    /// Whether it offers peers anything, and whether they write its output.
    pub fn lends(&self) -> [bool; 2] {
        let offers =
            |step: &Step| step.primitive.outbound == Some(Outbound::Offer) && !step.to.is_empty();
        let is_written = |step: &Step| step.primitive.inbound == Some(Inbound::Written);
        [
            self.steps.iter().any(offers),
            self.steps.iter().any(is_written),
        ]
    }

    /// Whether it has no primitive.
    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    /// Works out its [weights](crate::mean), from how many inputs each operand holds, in the same order. `weight`
    /// gets an operand's count, and that of those before it. Returns `None` if the counts are for other primitives.
    pub fn weigh(&mut self, mut counts: &[u16], weight: impl Fn(u32, u32) -> Weight) -> Option<()> {
        for step in &mut self.steps {
            let counts = counts.split_off(..step.chunks.len() * step.operands())?;
            let (mut weights, order) = (
                vec![Weight::default(); counts.len()],
                Vec::from_iter(step.fold_order()),
            );
            let chunks = counts.chunks(step.operands());
            for (counts, weights) in chunks.zip(weights.chunks_mut(step.operands())) {
                let mut before = 0;
                for &operand in &order {
                    weights[operand] = weight(counts[operand].into(), before);
                    before += u32::from(counts[operand]);
                }
                if let [first, second, ..] = order[..] {
                    weights[first] = weights[second].mirrored();
                }
            }
            step.weights = weights.into();
        }
        counts.is_empty().then_some(())
    }

    /// The weights of each primitive.
    pub(crate) fn weights(&self) -> impl ExactSizeIterator<Item = &[Weight]> {
        self.steps.iter().map(|step| &*step.weights)
    }

    /// The most peers that one primitive receives from.
    pub fn widest_fan_in(&self) -> usize {
        self.steps
            .iter()
            .map(|step| step.from.len())
            .max()
            .unwrap_or(0)
    }
}

/// Keeps the primitives that it is given.
#[derive(Debug)]
pub struct Recorder {
    rank: i32,
    ranks: i32,
    chunks: i32,
    steps: Vec<Step>,
    loops: Vec<Range<usize>>,
}

impl Recorder {
    fn numbers(&self, peers: impl Peers) -> Box<[usize]> {
        let peer = |index| peers.peer(index, |rank| wrap(rank, self.ranks));
        (0..peers.count())
            .map(|index| peer(index).number(self.ranks) as usize)
            .collect()
    }
}

impl Primitives for Recorder {
    fn each(
        &mut self,
        primitive: Primitive,
        start: i32,
        end: i32,
        turn: impl Fn(i32) -> (i32, i32),
    ) {
        let first = self.steps.len();
        self.one_by_one(primitive, start, end, turn);
        self.loops.push(first..self.steps.len());
    }

    fn transfer<From: Peers, To: Peers>(
        &mut self,
        primitive: Primitive,
        chunks: Chunks,
        from: From,
        to: To,
    ) {
        let (from, to) = (self.numbers(from), self.numbers(to));
        let chunks = (0..chunks.count)
            .map(|index| wrap(chunks.first + index * chunks.stride, self.chunks) as u32)
            .collect();
        let resumes = primitive.source == Some(Buffer::Accumulator);
        let local_place = from
            .iter()
            .position(|&peer| resumes || Peer::numbered(peer as i32, self.ranks).follows(self.rank))
            .unwrap_or(from.len());
        self.steps.push(Step {
            asks_fold: *to == [Peer::Network.number(self.ranks) as usize],
            primitive,
            chunks,
            from,
            to,
            local_place,
            weights: Box::default(),
            accumulates: resumes || primitive.target == Some(Buffer::Accumulator),
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SEND: Primitive = Primitive {
        inbound: None,
        source: Some(Buffer::Input),
        target: None,
        outbound: Some(Outbound::Fifo),
        wide: false,
    };

    /// For a rank that runs one loop of sends to each list of peers.
    fn may_batch(loops: &[&[i32]]) -> bool {
        let mut recorder = Recorder {
            rank: 0,
            ranks: 4,
            chunks: 1,
            steps: Vec::new(),
            loops: Vec::new(),
        };
        for peers in loops {
            recorder.each(SEND, 0, peers.len() as i32, |turn| {
                (0, peers[turn as usize])
            });
        }
        let role = Role {
            steps: recorder.steps,
            loops: recorder.loops,
            ..Role::default()
        };
        role.may_batch()
    }

    #[test]
    fn a_batch_needs_a_connection_for_each_turn() {
        assert!(may_batch(&[&[1, 2, 3], &[3, 2, 1]]));
        assert!(!may_batch(&[&[1, 2, 3], &[1, 2, 1]]));
        // Ranks wrap round.
        assert!(!may_batch(&[&[1, 5]]));
    }

    #[test]
    fn a_batch_needs_connections_that_do_not_go_round_in_a_pass() {
        assert!(may_batch(&[&[1, 2][..]; SLOTS as usize]));
        assert!(!may_batch(&[&[1, 2][..]; SLOTS as usize + 1]));
    }
}
