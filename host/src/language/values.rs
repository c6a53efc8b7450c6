//! Chunks, peers, ranges and integers.

use std::ops;

use super::outside_a_body;

signatures! {
    /// One chunk, `chunk(i)`, or several that move as one transfer: `chunk(a..b)` or `chunk((a..b).step_by(n))`.
    ///
    /// Indices wrap, and an empty range does nothing.
    fn chunk(indices: impl Into<Chunk>) -> Chunk;
    /// Another connection to the same peers, for when two roles need them. The peers must name it so too.
    fn second(peers: impl Into<Peers>) -> Peers;
}

/// What [`chunk`] gives.
pub struct Chunk(());

/// A rank, `[a, b]`, `a..b`, a fact that gives peers, or a hub. Ranks wrap.
///
/// A list that turns out empty drops that side of a primitive.
#[derive(Clone, Copy)]
pub struct Peers(());

/// `a..b` or `a..=b`.
pub struct Range(());

impl Range {
    signatures! {
        /// The same values from last to first, for a loop.
        fn rev(&self) -> Range;
        /// The first value and every `step`th after it, for a loop or for [`chunk`]. The step is at least 1.
        fn step_by(&self, step: i32) -> Range;
    }
}

impl IntoIterator for Range {
    type Item = i32;
    type IntoIter = ops::Range<i32>;

    fn into_iter(self) -> Self::IntoIter {
        outside_a_body()
    }
}

/// The methods of an `i32` in a body. Unlike Rust's, they take and give no other type of integer.
pub struct Integer(());

impl Integer {
    signatures! {
        /// The smaller of the two.
        fn min(&self, other: i32) -> i32;
        /// The larger of the two.
        fn max(&self, other: i32) -> i32;
        /// The absolute value.
        fn abs(&self) -> i32;
        /// This number to a power that is not negative.
        fn pow(&self, exponent: i32) -> i32;
        /// The square root, rounded down, of a number that is not negative.
        fn isqrt(&self) -> i32;
        /// The base-2 logarithm, rounded down, of a positive number.
        fn ilog2(&self) -> i32;
        /// Whether this number is 1, 2, 4 and so on.
        fn is_power_of_two(&self) -> bool;
        /// The least power of two that is at least this number.
        fn next_power_of_two(&self) -> i32;
        /// The number of zero bits below the lowest bit that is set.
        fn trailing_zeros(&self) -> i32;
        /// The number of bits that are set.
        fn count_ones(&self) -> i32;
        /// The Euclidean quotient, which `/` gives too.
        fn div_euclid(&self, divisor: i32) -> i32;
        /// The Euclidean remainder, which `%` gives too. It is never negative.
        fn rem_euclid(&self, divisor: i32) -> i32;
        /// The quotient by a positive divisor, rounded up.
        fn div_ceil(&self, divisor: i32) -> i32;
        /// The lowest `count` bits in reverse order, where `count` is from 0 to 31.
        fn reverse_low_bits(&self, count: i32) -> i32;
    }
}

macro_rules! written_as {
    ($kind:ty: $($form:ty),*) => {$(
        impl From<$form> for $kind {
            fn from(_: $form) -> Self {
                Self(())
            }
        }
    )*};
}

written_as!(Chunk: i32, ops::Range<i32>, ops::RangeInclusive<i32>, Range);
written_as!(Peers: i32, ops::Range<i32>, ops::RangeInclusive<i32>);
written_as!(Range: ops::Range<i32>, ops::RangeInclusive<i32>);

impl<const N: usize> From<[i32; N]> for Peers {
    fn from(_: [i32; N]) -> Self {
        Self(())
    }
}
