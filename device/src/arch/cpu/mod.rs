//! The CPU's protocols and reductions.

pub mod reduce;
