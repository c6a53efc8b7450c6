//! How a reduction of floats may be ordered and rounded.

use std::fmt;

/// What a call asks of the order and precision in which floats are added or multiplied. All ranks must ask the same.
///
/// The built-in algorithms serve each for all-reduce, reduce-scatter and reduce, at any number of ranks. Integers, min and
/// max have one right answer, so nothing is asked of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Summation {
    /// Any order. The bits can change with the size, the plan and the placement of the ranks.
    #[default]
    Fastest,
    /// `((x0 + x1) + x2) + ...`, in rank order. The bits depend only on the inputs and the number of ranks.
    Reproducible,
    /// f16, bf16 and fp8 travel as they are, and are combined in f32 and rounded once. Wider types run as under
    /// [`Self::Fastest`].
    Wide,
    /// `(x0 + x1) + (x2 + x3)` and so on: a balanced tree over the ranks in order, parted at the largest power of two
    /// below their count. If each rank sums its own pieces by the same tree, the bits do not depend on how a power of
    /// two of pieces is shared among a power of two of ranks.
    Invariant,
}

impl Summation {
    /// Every summation.
    pub const ALL: &[Self] = &[
        Self::Fastest,
        Self::Reproducible,
        Self::Wide,
        Self::Invariant,
    ];

    /// Its name in lower case.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Fastest => "fastest",
            Self::Reproducible => "reproducible",
            Self::Wide => "wide",
            Self::Invariant => "invariant",
        }
    }
}

impl fmt::Display for Summation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}
