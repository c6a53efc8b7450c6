//! Folds of up to eight operands as a balanced tree, in which the left part of each fold holds a power of two.

use super::reduction::Reduction;
use crate::schedule::MAX_PAIRWISE;

const _: () = assert!(MAX_PAIRWISE == 8);

/// Up to this many operands, the tree is the fold from left to right.
pub const IN_ORDER: u32 = 3;

#[inline(always)]
pub fn add<const N: usize>(
    reduction: impl Reduction,
    mut left: [u64; N],
    right: [u64; N],
) -> [u64; N] {
    unroll!(
        word < N,
        left[word] = reduction.fold(left[word], right[word])
    );
    left
}

/// The tree over operands that are all in registers. They are those of the first places that `is_taken`.
#[inline(always)]
pub fn at_once<T: Copy, const N: usize>(
    mut operands: [T; N],
    is_taken: impl Fn(usize) -> bool,
    add: impl Fn(T, T) -> T,
) -> T {
    unroll!(
        level < 3,
        unroll!(right < N, {
            let span = 1 << level;
            if right % (2 * span) == span && is_taken(right) {
                operands[right - span] = add(operands[right - span], operands[right]);
            }
        })
    );
    operands[0]
}

/// The tree over operands that come one by one. Each level holds the fold that waits for its right part.
pub struct OneByOne<T>([T; 3]);

impl<T: Copy> OneByOne<T> {
    #[inline(always)]
    pub fn new(zero: T) -> Self {
        Self([zero, zero, zero])
    }

    /// Takes the operand with an index. For the last of `count`, it gives the result.
    #[inline(always)]
    pub fn push(&mut self, index: u32, count: u32, mut operand: T, add: impl Fn(T, T) -> T) -> T {
        let mut rises = true;
        unroll!(
            level < 3,
            if rises && index >> level & 1 == 1 {
                operand = add(self.0[level], operand);
            } else if rises && index + 1 < count {
                (self.0[level], rises) = (operand, false);
            }
        );
        operand
    }
}
