//! What tests, times, tunes, explains and simulates collectives. Running one needs none of it.

pub mod conformance;
mod explain;
mod harness;
mod oracle;
pub mod perf;
mod recording;
pub mod sim;
mod tensors;
pub mod topo;
pub mod tune;

pub use self::explain::{Explanation, PeerInfo};
