//! Roundel's language for collectives: its parser, IR and checker. This crate does no I/O.

pub mod ir;
