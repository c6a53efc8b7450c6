//! What all ranks of a communicator must agree on.

use std::fmt;

use roundel_device::wire::Protocol;
use serde::{Deserialize, Serialize};

use super::FifoLayout;
use super::id::derived;
use crate::topology::P2pLevel;

/// How two ranks reach each other's FIFOs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Transport {
    /// The receiver's own memory: one address space on the CPU, and peer access or IPC on GPUs.
    P2p,
    /// Host memory that both ranks map.
    Shm,
    /// TCP, between FIFOs in each rank's host memory.
    Socket,
    /// InfiniBand or RoCE verbs.
    Ib,
}

impl Transport {
    /// Every transport.
    pub const ALL: &[Self] = &[Self::P2p, Self::Shm, Self::Socket, Self::Ib];

    /// Whether it reaches other machines.
    pub const fn is_network(self) -> bool {
        matches!(self, Self::Socket | Self::Ib)
    }

    /// Its name in NCCL.
    pub const fn name(self) -> &'static str {
        match self {
            Self::P2p => "P2P",
            Self::Shm => "SHM",
            Self::Socket => "Socket",
            Self::Ib => "IB",
        }
    }
}

/// What all ranks of a communicator must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    /// The number of ranks.
    pub ranks: usize,
    /// The most blocks in a launch; `None` on the CPU backend.
    pub max_blocks: Option<u32>,
    /// The transport of every link that it can serve, if forced.
    pub transport: Option<Transport>,
    /// Whether P2P may be chosen, where nothing is forced.
    pub allows_p2p: bool,
    /// The same for SHM.
    pub allows_shm: bool,
    /// How far apart two GPUs may be for P2P to be chosen.
    pub p2p_level: P2pLevel,
    /// Whether direct primitives may skip the FIFO.
    pub direct: bool,
    /// Whether a GPU's buffers may be of a kind that the other GPUs of its process cannot reach.
    pub has_foreign_buffers: bool,
    /// The bytes of lines in a slot, by protocol.
    pub slot_lens: [u32; 3],
    /// The same, should the job turn out to use a network.
    pub network_slot_lens: [u32; 3],
    /// Where step counters start. The conformance suite starts them just before their flags wrap.
    pub first_step: u64,
    /// The TCP streams to a peer over which a large message is spread.
    pub streams: u32,
    /// The fewest queue pairs that a connection's slots take in turn.
    pub queue_pairs: u8,
    /// Whether a connection's ends may use different NICs; by default only where that is nearer.
    pub cross_nic: Option<bool>,
    /// The reducers that calls may use.
    pub reducers: ServerList,
    /// Whether calls may use the NVLink switch.
    pub nvls: bool,
}

impl Settings {
    /// That of a collective's connections.
    pub fn fifo(&self, protocol: Protocol) -> FifoLayout {
        FifoLayout {
            protocol,
            slot_len: self.slot_lens[protocol as usize],
            first_step: self.first_step,
        }
    }

    /// The first setting that differs, with both values.
    pub(crate) fn difference(&self, other: &Self) -> Option<(&'static str, String, String)> {
        let shown = |settings: &Self| {
            [
                ("the number of ranks", settings.ranks.to_string()),
                (
                    "the backend",
                    settings.max_blocks.map_or("CPU", |_| "CUDA").to_owned(),
                ),
                ("max_blocks", settings.max_blocks.unwrap_or(0).to_string()),
                (
                    "the transport",
                    settings
                        .transport
                        .map_or("automatic", Transport::name)
                        .to_owned(),
                ),
                (
                    "ROUNDEL_P2P_DISABLE or NCCL_P2P_DISABLE",
                    (!settings.allows_p2p).to_string(),
                ),
                (
                    "ROUNDEL_SHM_DISABLE or NCCL_SHM_DISABLE",
                    (!settings.allows_shm).to_string(),
                ),
                (
                    "ROUNDEL_P2P_LEVEL or NCCL_P2P_LEVEL",
                    settings.p2p_level.name().to_owned(),
                ),
                ("direct mode", settings.direct.to_string()),
                (
                    "the interface",
                    if settings.has_foreign_buffers {
                        "C or Python"
                    } else {
                        "Rust"
                    }
                    .to_owned(),
                ),
                (
                    "the bytes in a slot (Simple, LL, LL128)",
                    format!("{:?}", settings.slot_lens),
                ),
                (
                    "the bytes in a slot with a network (Simple, LL, LL128)",
                    format!("{:?}", settings.network_slot_lens),
                ),
                ("the first step", settings.first_step.to_string()),
                (
                    "ROUNDEL_SOCKET_STREAMS, or the threads and sockets that give it",
                    settings.streams.to_string(),
                ),
                (
                    "ROUNDEL_IB_QPS_PER_CONNECTION or NCCL_IB_QPS_PER_CONNECTION",
                    settings.queue_pairs.to_string(),
                ),
                (
                    "ROUNDEL_CROSS_NIC or NCCL_CROSS_NIC",
                    settings
                        .cross_nic
                        .map_or("auto".into(), |cross| cross.to_string()),
                ),
                ("ROUNDEL_REDUCERS", settings.reducers.to_string()),
                ("ROUNDEL_NVLS", settings.nvls.to_string()),
            ]
        };
        let mut pairs = shown(self).into_iter().zip(shown(other));
        pairs
            .find(|(own, other)| own != other)
            .map(|((name, own), (_, other))| (name, own, other))
    }
}

/// A list of reducers, as far as ranks compare it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServerList {
    /// Its length.
    pub count: usize,
    hash: u64,
}

impl ServerList {
    /// That of [`Options::reducers`](super::Options::reducers).
    pub fn of(reducers: &[String]) -> Self {
        match reducers.len() {
            0 => Self::default(),
            count => Self {
                count,
                hash: derived(0, reducers.join(",").as_bytes()) as u64,
            },
        }
    }
}

impl fmt::Display for ServerList {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.count {
            0 => formatter.write_str("none"),
            count => write!(formatter, "a list of {count} (hash {:016x})", self.hash),
        }
    }
}
