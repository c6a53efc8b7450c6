//! Declarations, roles, `run` and modifiers.

use super::{Chunk, Peers};

signatures! {
    /// Limits the communicators on which the algorithm runs.
    ///
    /// It opens the body, and uses only `at.len`, `at.nodes`, `at.even_nodes` and `at.packed`.
    fn require(condition: bool);
    /// Sets the number of chunks in a pass.
    ///
    /// It opens the body, and uses only `at.len`, `at.nodes`, `at.even_nodes` and `at.packed`.
    fn chunks(count: i32);
    /// States a custom collective's result, as `promise(|block, from, input| condition)`.
    ///
    /// The condition says whether chunk `input` of rank `from`'s input belongs in chunk `block` of this rank's output.
    fn promise(condition: impl Fn(i32, i32, i32) -> bool);
    /// Issues the primitives of another collective, and takes [modifiers](Modifiers).
    ///
    /// That is one of the same module and file, or `ring_reduce_scatter`, `ring_all_gather` or `ring_all_reduce`.
    fn run(collective: fn() -> crate::Algorithm);
    /// Splits a rank into 2 to 4 roles, as `concurrently(a, b)`. Each is a primitive or a block, and runs its own
    /// outer loop.
    ///
    /// It is in no loop or role, and no primitive comes before or after it.
    fn concurrently<const N: usize>(roles: [(); N]);
    /// Sets a role's part of a GPU block's warps. The weight is a literal from 1 to 100, and is 1 by default.
    fn share(weight: i32, role: ());
}

/// What may follow a primitive or a [`run`], in any order and once each.
pub struct Modifiers(());

impl Modifiers {
    signatures! {
        /// The peers that a primitive receives from. Only one that reduces receives from several.
        fn from(&self, peers: impl Into<Peers>);
        /// The peers that a primitive sends to.
        fn to(&self, peers: impl Into<Peers>);
        /// The buffer of a primitive's local operand, or the one that stands for the input of a `run`. The default is
        /// `input`.
        fn reading(&self, buffer: Buffer);
        /// The buffer in which a primitive stores, or the one that stands for the output of a `run`. The default is
        /// `output`.
        fn writing(&self, buffer: Buffer);
        /// Makes a primitive fold floats narrower than `f32` in `f32`, and round once.
        fn accumulate(&self, precision: Precision);
        /// The ranks of a `run`: `over(node)`, `over(rail)` or `over(len, index, |member| rank)`. The default is all.
        fn over(&self, group: Group);
        /// The chunks of a `run`. Each of the other collective's is an equal part of them. The default is all.
        fn on(&self, chunks: Chunk);
        /// The member of the group that is the root, where a `run` broadcasts or reduces.
        fn root(&self, member: i32);
    }
}

/// What [`reading`](Modifiers::reading) and [`writing`](Modifiers::writing) take, by its bare name.
#[allow(non_camel_case_types)]
pub enum Buffer {
    /// The call's input. Reading it applies the rank's scale factor.
    input,
    /// The call's output.
    output,
    /// Room for every chunk, which lasts one pass.
    scratch,
    /// Carries one chunk of a wide fold from one primitive to the next, so that all its operands round once.
    accumulator,
}

/// What [`accumulate`](Modifiers::accumulate) takes, by its bare name.
#[allow(non_camel_case_types)]
pub enum Precision {
    /// Single precision.
    f32,
}

/// What [`over`](Modifiers::over) takes, by its bare name.
#[allow(non_camel_case_types)]
pub enum Group {
    /// The ranks on this rank's node.
    node,
    /// The ranks at this rank's place on every node.
    rail,
}

impl Group {
    /// The three arguments of `over(len, index, |member| rank)`.
    #[doc(hidden)]
    pub fn of<Rank: Into<Peers>>(_len: i32, _index: i32, _rank: impl Fn(i32) -> Rank) -> Self {
        super::outside_a_body()
    }
}
