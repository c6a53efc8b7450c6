//! What is timed, and what it must give.

use std::ops::Range;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// Sums of two ranks' values stay exact in bf16.
const PERIOD: usize = 61;

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "snake_case")]
pub(crate) enum Kind {
    AllReduce,
    AllGather,
    ReduceScatter,
    Broadcast,
    Reduce,
    AllToAll,
    SendRecv,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
pub(crate) enum Type {
    F32,
    I32,
    F16,
    Bf16,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
pub(crate) enum Operator {
    Sum,
    Max,
}

/// One size of the sweep.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Point {
    pub bytes: usize,
    pub calls: usize,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Case {
    pub kind: Kind,
    pub ranks: usize,
    pub element: Type,
    pub op: Operator,
    pub is_in_place: bool,
}

fn name(choice: impl ValueEnum) -> String {
    let value = choice.to_possible_value();
    value.map_or_else(String::new, |value| value.get_name().to_owned())
}

impl Kind {
    pub(crate) fn name(self) -> String {
        name(self)
    }
}

/// A rank's input has the factor of its number plus one.
pub(crate) fn value(index: usize, factor: usize) -> f32 {
    (index % PERIOD * factor) as f32
}

impl Case {
    /// As the programs in `peers` take them.
    pub(crate) fn arguments(self, is_shared: bool) -> [String; 5] {
        let place = if self.is_in_place {
            "in_place"
        } else {
            "apart"
        };
        [
            self.kind.name(),
            self.ranks.to_string(),
            name(self.element),
            name(self.op),
            format!("{place}{}", if is_shared { "+shared" } else { "" }),
        ]
    }

    /// The elements that a rank gives, and those that it gets, in buffers of `count`.
    pub(crate) fn parts(self, count: usize, rank: usize, root: usize) -> [Range<usize>; 2] {
        let (whole, none, len) = (0..count, 0..0, count / self.ranks);
        let start = if self.is_in_place { rank * len } else { 0 };
        match self.kind {
            Kind::AllGather => [start..start + len, whole],
            Kind::ReduceScatter => [whole, start..start + len],
            Kind::Broadcast if rank == root => [whole, none],
            Kind::Broadcast => [none, whole],
            Kind::Reduce if rank != root => [whole, none],
            _ => [whole.clone(), whole],
        }
    }

    /// An element that a rank gets, with rank 0 as the root.
    pub(crate) fn expected(self, count: usize, rank: usize, index: usize) -> f32 {
        let (ranks, block) = (self.ranks, count / self.ranks);
        let all = match self.op {
            Operator::Sum => ranks * (ranks + 1) / 2,
            Operator::Max => ranks,
        };
        match self.kind {
            Kind::AllReduce | Kind::Reduce => value(index, all),
            Kind::AllGather => value(index % block, index / block + 1),
            Kind::ReduceScatter => value(rank * block + index, all),
            Kind::Broadcast => value(index, 1),
            Kind::AllToAll => value(rank * block + index % block, index / block + 1),
            Kind::SendRecv => value(index, (rank + ranks - 1) % ranks + 1),
        }
    }
}
