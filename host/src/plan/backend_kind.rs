//! The two backends, as files and limits name them.

use roundel_transports::Settings;

use crate::Protocol;

/// As many as one message can describe.
pub(crate) const MOST_RANKS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BackendKind {
    Cpu,
    Cuda,
}

impl BackendKind {
    pub(crate) const fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
        }
    }

    pub(crate) fn of(settings: &Settings) -> Self {
        settings.max_blocks.map_or(Self::Cpu, |_| Self::Cuda)
    }

    /// The default, for each connection.
    pub(crate) fn buffer_size(self, protocol: Protocol, ranks: usize, has_network: bool) -> usize {
        match (self, protocol) {
            // Within a node these have a connection to every peer on many channels, and short round trips.
            (Self::Cuda, Protocol::Ll) if !has_network => 128 << 10,
            (Self::Cuda, Protocol::Ll128) if !has_network => 512 << 10,
            (Self::Cuda, Protocol::Ll) => 512 << 10,
            // That is many round trips of what one block can send.
            (Self::Cuda, Protocol::Ll128) => 1 << 20,
            (Self::Cuda, _) => 4 << 20,
            // Small, so that FIFOs stay in the cache; more ranks have more of them.
            (Self::Cpu, Protocol::Ll) => 32 << 10,
            (Self::Cpu, Protocol::Ll128) => 64 << 10,
            // A slot over a network costs system calls at both ends, which outweigh the cache.
            (Self::Cpu, _) => match ranks {
                ..=2 if has_network => 4 << 20,
                ..=4 => 1 << 20 << usize::from(has_network),
                _ => 512 << 10 << usize::from(has_network),
            },
        }
    }
}
