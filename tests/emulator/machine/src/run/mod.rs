//! Runs blocks.

mod access;
mod barrier;
mod block;
mod meeting;
mod turn;
mod warp;

pub use block::{Block, Launch, Progress};

use crate::FaultKind;

/// A fault, before its block has put it into words.
struct Misstep {
    kind: FaultKind,
    /// The thread's number in its block.
    thread: u32,
    pc: u32,
    why: String,
}

type Stepped<T = ()> = Result<T, Box<Misstep>>;
