//! What each collective promises.

use std::fmt;

use crate::ir::{Buffer, Collective};

impl Collective {
    /// Every collective.
    pub const ALL: [Self; 6] = [
        Self::AllReduce,
        Self::AllGather,
        Self::ReduceScatter,
        Self::Broadcast,
        Self::Reduce,
        Self::SendRecv,
    ];

    /// Its name in snake case, such as `all_reduce`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all_reduce",
            Self::AllGather => "all_gather",
            Self::ReduceScatter => "reduce_scatter",
            Self::Broadcast => "broadcast",
            Self::Reduce => "reduce",
            Self::SendRecv => "send_recv",
        }
    }

    /// Whether it combines inputs, rather than only moving them.
    pub const fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter | Self::Reduce)
    }

    /// Whether a call names a root.
    pub const fn is_rooted(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce)
    }

    /// Why a rank's buffer lacks a chunk, if it does.
    pub(crate) fn lack(
        self,
        buffer: Buffer,
        rank: usize,
        chunk: usize,
        root: usize,
    ) -> Option<&'static str> {
        Some(match (self, buffer) {
            (Self::AllGather, Buffer::Input) if chunk != rank => {
                "an all-gather's input holds only the rank's own chunk"
            }
            (Self::ReduceScatter, Buffer::Output) if chunk != rank => {
                "a reduce-scatter's output holds only the rank's own chunk"
            }
            (Self::Broadcast, Buffer::Input) if rank != root => "only the root has an input",
            (Self::Reduce, Buffer::Output) if rank != root => "only the root has an output",
            (Self::SendRecv, Buffer::Input) if rank != 0 => "the receiver has no input",
            (Self::SendRecv, Buffer::Output) if rank != 1 => "the sender has no output",
            _ => return None,
        })
    }

    /// The one rank whose input belongs in a chunk of the output; none where every rank's does.
    pub(crate) fn origin(self, chunk: usize, root: usize) -> Option<usize> {
        match self {
            Self::AllReduce | Self::ReduceScatter | Self::Reduce => None,
            Self::AllGather => Some(chunk),
            Self::Broadcast => Some(root),
            Self::SendRecv => Some(0),
        }
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
