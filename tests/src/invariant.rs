//! What the manual promises of the invariant summation, on either backend.

use std::ops::Add;

use roundel::cuda::cudarc::driver::DeviceRepr;
use roundel::{Element, Op, Summation, bf16, invariant_sum};

use crate::arithmetic::sensitive_to_order;
use crate::{How, Ranks};

/// The balanced tree, as the manual defines it.
pub fn tree<T: Copy + Add<Output = T>>(terms: &[T]) -> T {
    match (0..)
        .map(|log| 1 << log)
        .take_while(|&power| power < terms.len())
        .last()
    {
        Some(left) => tree(&terms[..left]) + tree(&terms[left..]),
        None => terms[0],
    }
}

/// So many pieces of `len` elements, and their tree.
pub fn pieces<T: Copy + Add<Output = T>>(
    count: usize,
    len: usize,
    round: impl Fn(f32) -> T,
) -> (Vec<Vec<T>>, Vec<T>) {
    let piece =
        |number| Vec::from_iter((0..len).map(|index| round(sensitive_to_order(number, index))));
    let pieces = Vec::from_iter((0..count).map(piece));
    let sum = |index: usize| tree(&Vec::from_iter(pieces.iter().map(|piece| piece[index])));
    let sums = (0..len).map(sum).collect();
    (pieces, sums)
}

/// Each rank sums `each` consecutive pieces, and the ranks then sum those. `how` gives all but the summation.
fn sums_pieces<T: Element + DeviceRepr + Add<Output = T>>(
    ranks: &Ranks,
    how: How,
    each: usize,
    block: usize,
    round: impl Fn(f32) -> T,
) {
    let (pieces, expected) = pieces(each * ranks.count(), block * ranks.count(), round);
    let local = |own: &[Vec<T>]| {
        let mut sum = vec![T::zeroed(); expected.len()];
        invariant_sum(own, &mut sum).map(|()| sum).unwrap()
    };
    let (inputs, summation) = (
        Vec::from_iter(pieces.chunks(each).map(local)),
        Summation::Invariant,
    );
    ranks.assert_reduces(How { summation, ..how }, Op::Sum, &inputs, &expected);
}

/// In f32 and bf16, with blocks of so many elements. Up to 8 ranks that are a power of two share 8 pieces.
pub fn a_sum_is_the_tree_of_its_pieces(ranks: &Ranks, how: How, block: usize) {
    let each = if 8 % ranks.count() == 0 {
        8 / ranks.count()
    } else {
        1
    };
    sums_pieces(ranks, how, each, block, |value| value);
    sums_pieces(ranks, how, each, block, bf16::from_f32);
}

/// The same with a factor.
pub fn a_scaled_sum_is_the_tree_of_its_products(ranks: &Ranks, how: How, block: usize) {
    let (count, len, summation) = (ranks.count(), block * ranks.count(), Summation::Invariant);
    let ((inputs, _), (_, expected)) = (
        pieces(count, len, |value| value),
        pieces(count, len, |value| value * 0.3),
    );
    ranks.assert_reduces(
        How { summation, ..how },
        Op::PreMulSum(0.3),
        &inputs,
        &expected,
    );
}
