//! Connections between machines.

pub(crate) mod ib;
pub(crate) mod relay;
