//! The unrolled form of a program: one pass of every rank, packed tightly enough for thousands of ranks. The checker,
//! the planner and the simulator all read it.

mod counts;
mod outline;
mod profile;
mod unroll;

use std::ops::Range;

pub use self::profile::{Load, Profile};
use crate::error::CheckError;
use crate::ir::{Primitive, Program, Site, Via};
use crate::layout::Layout;

/// What all ranks do in one pass on one channel.
#[derive(Clone, Debug, Default)]
pub struct Script {
    /// The number of ranks. Higher ones stand for the network: `ranks + rail`.
    pub ranks: usize,
    /// The chunks in a pass.
    pub chunks: usize,
    /// The sender and the receiver of each connection.
    pub connections: Vec<[usize; 2]>,
    /// Which way each connection goes. Through the switch, a rank has one to itself as well.
    pub vias: Vec<Via>,
    strands: Vec<Strand>,
    steps: Vec<Step>,
    /// The connections of each step in turn, the inbound first.
    legs: Vec<u32>,
    /// In an outline, how many turns of each long loop show its pace. It is `None` where every loop is unrolled.
    sampled_turns: Option<u16>,
}

/// One role of one rank.
#[derive(Clone, Debug)]
pub struct Strand {
    /// Its rank.
    pub rank: usize,
    share: u32,
    steps: Range<usize>,
}

/// One primitive, with its arguments known.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// What it does.
    pub primitive: Primitive,
    first: u16,
    /// How many chunks it moves.
    pub count: u16,
    stride: u16,
    /// How often it runs: once, unless it stands for a long loop's in an [outline](Script::outline).
    pub turns: u16,
    /// If it ends such a loop, the steps in one turn; and otherwise 0.
    body: u16,
    pub(crate) site: Site,
    /// Whether it only sends one chunk to one rank, or only receives one, as the step before did with another rank.
    is_batched: bool,
    first_leg: u32,
    inbound: u16,
    outbound: u16,
}

impl Step {
    /// Where its legs lie among the script's.
    #[inline]
    pub(crate) fn leg_range(&self) -> Range<usize> {
        let first = self.first_leg as usize;
        first..first + usize::from(self.inbound) + usize::from(self.outbound)
    }

    /// The chunks that it moves.
    #[inline]
    pub fn chunks(&self) -> Chunks {
        Chunks {
            first: self.first.into(),
            count: self.count.into(),
            stride: self.stride.into(),
        }
    }
}

/// Evenly spaced chunks, which may wrap past the last. A single one has a stride of 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunks {
    /// The first of them.
    pub first: usize,
    pub(crate) count: usize,
    stride: usize,
}

impl Chunks {
    /// The one at a place among them, in a pass of so many.
    #[inline]
    pub(crate) fn get(self, place: usize, chunks: usize) -> usize {
        (self.first + place * self.stride) % chunks
    }

    /// Each in turn, in a pass of so many.
    #[inline]
    pub fn each(self, chunks: usize) -> impl Iterator<Item = usize> {
        (0..self.count).map(move |place| self.get(place, chunks))
    }
}

impl std::fmt::Display for Chunks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self {
            first,
            count,
            stride,
        } = *self;
        let end = first + (count - 1) * stride + 1;
        match (count, stride) {
            (1, _) => write!(f, "chunk {first}"),
            (_, 1) => write!(f, "chunks {first}..{end}"),
            _ => write!(f, "chunks {first}..{end} by {stride}"),
        }
    }
}

impl Script {
    /// Unrolls a program, without checking what it computes. `root` matters only to a rooted collective.
    pub fn of(program: &Program, layout: &Layout, root: usize) -> Result<Self, CheckError> {
        program.case(layout, root).analyse(Self::unroll)
    }

    /// Who a rank is, for messages.
    pub(crate) fn name(&self, rank: usize) -> String {
        match rank < self.ranks {
            true => format!("rank {rank}"),
            false => "the network".to_owned(),
        }
    }

    /// The ranks from which a step receives.
    pub(crate) fn senders(&self, step: &Step) -> impl ExactSizeIterator<Item = usize> {
        (self.legs(step).0.iter()).map(|&leg| self.connections[leg as usize][0])
    }

    /// The ranks to which a step sends.
    pub(crate) fn receivers(&self, step: &Step) -> impl ExactSizeIterator<Item = usize> {
        (self.legs(step).1.iter()).map(|&leg| self.connections[leg as usize][1])
    }

    /// Every strand, in the order of their ranks. None is empty.
    pub fn strands(&self) -> &[Strand] {
        &self.strands
    }

    /// One rank's.
    pub fn strands_of(&self, rank: usize) -> &[Strand] {
        let start = |rank| self.strands.partition_point(|strand| strand.rank < rank);
        &self.strands[start(rank)..start(rank + 1)]
    }

    /// The network's: one for each rail that uses it.
    pub fn strands_of_network(&self) -> &[Strand] {
        &self.strands[self
            .strands
            .partition_point(|strand| strand.rank < self.ranks)..]
    }

    /// The fraction of a block's threads that a strand asks for.
    pub fn share(&self, strand: &Strand) -> f64 {
        let total: u32 = self
            .strands_of(strand.rank)
            .iter()
            .map(|role| role.share)
            .sum();
        f64::from(strand.share) / f64::from(total)
    }

    /// A strand's steps.
    pub fn steps(&self, strand: &Strand) -> &[Step] {
        &self.steps[strand.steps.clone()]
    }

    /// The connections from which a step receives, and those on which it sends.
    #[inline]
    pub fn legs(&self, step: &Step) -> (&[u32], &[u32]) {
        self.legs[step.leg_range()].split_at(step.inbound.into())
    }

    pub(crate) fn leg_count(&self) -> usize {
        self.legs.len()
    }
}
