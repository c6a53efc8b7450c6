//! The interface between a generated schedule and the machine that runs it.

#[cfg(not(target_arch = "nvptx64"))]
mod names;
mod peers;
mod primitive;

#[cfg(not(target_arch = "nvptx64"))]
pub use self::names::{COPY, NAMED, RELAY};
pub use self::peers::*;
pub use self::primitive::{Buffer, Inbound, Outbound, Primitive};
use crate::integer::wrap;

/// The most peers that one primitive receives from, or sends to.
pub const MAX_FAN: usize = 32;
/// The most operands of one fold, in a schedule that folds pairwise.
pub const MAX_PAIRWISE: usize = 8;
/// The most concurrent roles.
pub const MAX_ROLES: usize = 4;

/// A collective's body, as generated from the language.
pub trait Schedule {
    /// The most roles that any rank has.
    const ROLES: usize;

    /// The weight of each of this rank's roles; 0 for a role that it lacks.
    fn shares(at: &impl Place) -> [u32; MAX_ROLES];

    /// Issues the primitives of one role for one pass of the outer loop.
    fn pass(role: u32, at: &impl Place, run: &mut impl Primitives);
}

/// The chunks of one transfer: `count` of them, from `first` on and `stride` apart. They have yet to be wrapped.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the sentence above gives each")]
pub struct Chunks {
    pub first: i32,
    pub count: i32,
    pub stride: i32,
}

impl Chunks {
    /// A single chunk.
    #[inline(always)]
    pub fn one(first: i32) -> Self {
        Self {
            first,
            count: 1,
            stride: 1,
        }
    }

    /// Those of `(first..end).step_by(stride)`, which is not empty.
    #[inline(always)]
    pub fn between(first: i32, end: i32, stride: i32) -> Self {
        let count = ((end - first - 1) as u32)
            .checked_div(stride as u32)
            .unwrap_or(0) as i32
            + 1;
        Self {
            first,
            count,
            stride,
        }
    }
}

/// Carries out, or records, the primitives of one role.
pub trait Primitives {
    /// One primitive on at least one chunk. Its peers have yet to be wrapped, and with none on a side it simply lacks
    /// that side.
    fn transfer<From: Peers, To: Peers>(
        &mut self,
        primitive: Primitive,
        chunks: Chunks,
        from: From,
        to: To,
    );

    /// A loop over `start..end` of a primitive that only sends or only receives. `turn` gives its one chunk and its
    /// one rank. A machine may issue several turns together where it has checked that this changes nothing.
    #[inline(always)]
    fn each(
        &mut self,
        primitive: Primitive,
        start: i32,
        end: i32,
        turn: impl Fn(i32) -> (i32, i32),
    ) {
        self.one_by_one(primitive, start, end, turn);
    }

    /// [`Self::each`], in order.
    #[inline(always)]
    fn one_by_one(
        &mut self,
        primitive: Primitive,
        start: i32,
        end: i32,
        turn: impl Fn(i32) -> (i32, i32),
    ) {
        for index in start..end {
            let (chunk, peer) = turn(index);
            match primitive.inbound {
                Some(_) => self.transfer(primitive, Chunks::one(chunk), [peer], [0; 0]),
                None => self.transfer(primitive, Chunks::one(chunk), [0; 0], [peer]),
            }
        }
    }
}

/// What a rank knows of its place on one channel. Arguments are in range.
#[allow(
    missing_docs,
    clippy::len_without_is_empty,
    reason = "these are the language's facts"
)]
pub trait Place {
    fn rank(&self) -> i32;
    fn len(&self) -> i32;
    fn root(&self) -> i32;
    fn node(&self) -> i32;
    fn nodes(&self) -> i32;
    fn local_rank(&self) -> i32;
    fn even_nodes(&self) -> bool;
    fn packed(&self) -> bool;
    fn index(&self) -> i32;
    fn next(&self) -> i32;
    fn prev(&self) -> i32;
    /// Negative at the tree's root.
    fn parent(&self) -> i32;
    fn child_count(&self) -> i32;
    fn child(&self, index: i32) -> i32;
    fn ring_rank(&self, position: i32) -> i32;
    fn ring_position(&self, rank: i32) -> i32;
    fn node_len(&self, node: i32) -> i32;
    fn node_rank(&self, node: i32, local_rank: i32) -> i32;

    #[inline(always)]
    fn local_len(&self) -> i32 {
        self.node_len(self.node())
    }

    #[inline(always)]
    fn has_parent(&self) -> bool {
        self.parent() >= 0
    }

    #[inline(always)]
    fn has_children(&self) -> bool {
        self.child_count() > 0
    }

    /// [`Self::ring_rank`] of a position that wraps.
    #[inline(always)]
    fn rank_at(&self, position: i32) -> i32 {
        self.ring_rank(wrap(position, self.len()))
    }

    /// [`Self::ring_position`] of a rank that wraps.
    #[inline(always)]
    fn index_of(&self, rank: i32) -> i32 {
        self.ring_position(wrap(rank, self.len()))
    }

    /// [`Self::node_rank`] of a node and place that wrap.
    #[inline(always)]
    fn rank_of(&self, node: i32, local_rank: i32) -> i32 {
        let node = wrap(node, self.nodes());
        self.node_rank(node, wrap(local_rank, self.node_len(node)))
    }
}
