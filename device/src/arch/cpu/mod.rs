//! The CPU's protocols and reductions.
