//! Shapes and their facts.

use super::{Peers, Range};

/// All pairs of ranks, with no default peers. Every other shape has these facts too.
///
/// The arguments of facts wrap. A helper's `Mesh` parameter takes any shape.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Mesh {
    /// This rank.
    pub rank: i32,
    /// The number of ranks.
    pub len: i32,
    /// The call's root, in a `Broadcast` or a `Reduce`.
    pub root: i32,
    /// This rank's node.
    pub node: i32,
    /// The number of nodes.
    pub nodes: i32,
    /// This rank's place on its node.
    pub local_rank: i32,
    /// The number of ranks on this node.
    pub local_len: i32,
    /// Whether all nodes hold equally many ranks.
    pub even_nodes: bool,
    /// Whether each node's ranks are consecutive.
    pub packed: bool,
    /// Every other rank, ascending.
    pub others: Peers,
    /// A hub that folds over the ranks at this rank's place on every node. Sending to it contributes, and all those
    /// ranks must receive the fold.
    pub network: Peers,
    /// The node's hub. Sending to it multicasts to the node, this rank included. Receiving from it gives the fold of
    /// what the node has contributed for this rank.
    pub switch: Peers,
}

impl Mesh {
    signatures! {
        /// The rank at a place on a node.
        fn rank_of(&self, node: i32, local_rank: i32) -> i32;
        /// Those ranks but this one, which must be among them. They do not wrap.
        fn others_in(&self, ranks: impl Into<Range>) -> Peers;
        /// The ranks at those places on this node.
        fn local(&self, places: impl Into<Range>) -> Peers;
        /// The ranks at this rank's place on those nodes.
        fn rail(&self, nodes: impl Into<Range>) -> Peers;
        /// The hub of a rank on this node. Sending to it contributes to that rank's fold, as the whole node must.
        /// Receiving from it gives what that rank has multicast.
        fn switch_of(&self, local_rank: i32) -> Peers;
    }
}

/// A cycle, in an order that the topology chooses. By default a primitive receives from `prev` and sends to `next`.
#[derive(Clone, Copy)]
pub struct Ring {
    /// This rank's position in the ring, which need not be its rank.
    pub index: i32,
    /// The rank after this one.
    pub next: i32,
    /// The rank before this one.
    pub prev: i32,
    mesh: Mesh,
}

impl Ring {
    signatures! {
        /// The rank at a position in the ring.
        fn rank_at(&self, position: i32) -> i32;
        /// The position of a rank in the ring.
        fn index_of(&self, rank: i32) -> i32;
    }
}

/// One tree of the double binary tree, with no default peers.
#[derive(Clone, Copy)]
pub struct Tree {
    /// The rank above. It is an error at the tree's root.
    pub parent: i32,
    /// The ranks below, of which there are at most three.
    pub children: Peers,
    /// Where this rank is in the tree. It can only be matched.
    pub position: TreePosition,
    mesh: Mesh,
}

/// Where a rank is in a [`Tree`].
#[derive(Clone, Copy)]
pub enum TreePosition {
    /// It has no parent.
    Root,
    /// It has a parent and children.
    Middle,
    /// It has a parent and no children.
    Leaf,
}

/// The two ranks of a `SendRecv`. By default a primitive receives from rank 0 and sends to rank 1.
#[derive(Clone, Copy)]
pub struct Pair {
    /// Which of the two this rank is. It can only be matched.
    pub position: PairPosition,
    mesh: Mesh,
}

/// Which rank of a [`Pair`] this is.
#[derive(Clone, Copy)]
pub enum PairPosition {
    /// Rank 0, which has the input.
    Sender,
    /// Rank 1, which has the output and cannot send.
    Receiver,
}

#[doc(no_inline)]
pub use {PairPosition::*, TreePosition::*};

macro_rules! have_the_facts_of_a_mesh {
    ($($shape:ty),*) => {$(
        impl std::ops::Deref for $shape {
            type Target = Mesh;

            fn deref(&self) -> &Mesh {
                &self.mesh
            }
        }

        impl From<$shape> for Mesh {
            fn from(shape: $shape) -> Self {
                shape.mesh
            }
        }
    )*};
}

have_the_facts_of_a_mesh!(Ring, Tree, Pair);
