//! Published algorithms, written in Roundel's language.

mod hierarchical;
mod k_ary_tree;
mod pat;
// One primitive on each line reads best.
#[rustfmt::skip]
mod swing;
mod torus;
mod two_way_ring;

pub use hierarchical::*;
pub use k_ary_tree::*;
pub use pat::*;
pub use swing::*;
pub use torus::*;
pub use two_way_ring::*;
