//! How fast a machine is. The planner's estimates and the simulator share these figures, and the cost of a slice.
//!
//! Their names are those of a cluster file. A GB/s is a byte per nanosecond.

use std::ops::{Index, IndexMut};

use roundel_device::wire::Format;
use roundel_dsl::Load;
use serde::{Deserialize, Serialize};

use super::BackendKind;
use super::Plan;
use super::stored::by_name;
use crate::{Protocol, Transport};

/// In nanoseconds.
pub(crate) const MICROSECOND: f64 = 1e3;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ByProtocol<T = f64> {
    pub simple: T,
    pub ll: T,
    pub ll128: T,
}

impl<T> From<[T; 3]> for ByProtocol<T> {
    fn from([simple, ll, ll128]: [T; 3]) -> Self {
        Self { simple, ll, ll128 }
    }
}

impl<T> Index<Protocol> for ByProtocol<T> {
    type Output = T;

    #[inline]
    fn index(&self, protocol: Protocol) -> &T {
        [&self.simple, &self.ll, &self.ll128][protocol as usize]
    }
}

impl<T> IndexMut<Protocol> for ByProtocol<T> {
    fn index_mut(&mut self, protocol: Protocol) -> &mut T {
        match protocol {
            Protocol::Ll => &mut self.ll,
            Protocol::Ll128 => &mut self.ll128,
            _ => &mut self.simple,
        }
    }
}

/// What runs a channel: a GPU's block, or the one thread of a rank on the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Worker {
    /// To start a call or a group.
    pub call_us: f64,
    /// For a slice, however short. The CPU pays it for each peer, where a GPU tends them all at once.
    pub slice_us: ByProtocol,
    /// Payload written to a FIFO, or read from one.
    pub fifo_gb_per_s: ByProtocol,
    /// Reads and writes of the rank's own buffers.
    pub own_gb_per_s: f64,
    /// Reads and writes where links are direct, in a peer's buffers or the rank's own.
    pub direct_gb_per_s: f64,
    /// To open, enter and close a call's registrations.
    pub direct_call_us: f64,
}

/// The links within a node.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Local {
    #[serde(with = "by_name")]
    pub transport: Transport,
    /// Whether ranks may touch each other's buffers, as threads of one process may.
    pub direct: bool,
    /// Whether it keeps 128-byte lines whole, which LL128 needs.
    pub coherent: bool,
    /// Whether a rank has one link, to a switch, and not one to each peer.
    pub switched: bool,
    /// Whether that switch reduces and multicasts.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub multicast: bool,
    /// Each way. It is infinite where only the workers set the pace.
    pub gb_per_s: f64,
    pub latency_us: ByProtocol,
}

/// The links between nodes: NICs, on a switch that never blocks.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Wire {
    #[serde(with = "by_name")]
    pub transport: Transport,
    /// Of a node.
    pub nics: usize,
    /// Of each NIC, each way.
    pub gb_per_s: f64,
    /// What passes at once after a rest, as through a token bucket.
    pub burst_bytes: f64,
    pub latency_us: ByProtocol,
    /// What each end's worker spends on a message, in system calls or on a queue pair.
    pub message_us: f64,
    /// How fast a worker hands bytes to the system, or takes them. It is infinite where something else does.
    pub host_gb_per_s: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rates {
    pub backend: BackendKind,
    pub worker: Worker,
    pub local: Local,
    pub network: Wire,
}

/// The bytes of lines for each byte of payload.
pub(crate) fn inflation(protocol: Protocol) -> f64 {
    let format = Format::of(protocol);
    f64::from(format.line) / f64::from(format.payload)
}

impl Rates {
    /// Those of a machine that nobody has measured.
    ///
    /// The CPU's were fitted to two ranks on two cores, and its networks' are estimates for 25 Gbit/s Ethernet and
    /// 100 Gbit/s InfiniBand. A GPU is given 400 Gbit/s, since too many channels do less harm than too few. Its
    /// worker is fitted to a ring on one H100, and NVLink to the emulator's clock. Its other latencies are those that NCCL assumes.
    pub(crate) fn assumed(backend: BackendKind, is_coherent: bool, network: Transport) -> Self {
        let (is_gpu, is_ib) = (backend == BackendKind::Cuda, network == Transport::Ib);
        // Four blocks fill PCIe.
        let block = match is_coherent {
            true => [70.0, 5.0, 22.0],
            false => [10.0, 5.0, 9.375],
        };
        let worker = match backend {
            BackendKind::Cpu => Worker {
                call_us: 0.02,
                slice_us: [0.03; 3].into(),
                fifo_gb_per_s: [14.3, 1.8, 7.1].into(),
                own_gb_per_s: 200.0,
                direct_gb_per_s: 33.0,
                direct_call_us: 0.4,
            },
            BackendKind::Cuda => Worker {
                call_us: 1.2,
                slice_us: [2.9, 0.1, 0.35].into(),
                fifo_gb_per_s: block.into(),
                own_gb_per_s: 76.0,
                direct_gb_per_s: 70.0,
                direct_call_us: 17.0,
            },
        };
        let (gb_per_s, latency_us) = match (is_gpu, is_coherent) {
            (false, _) => (f64::INFINITY, [0.265, 0.2, 0.24]),
            (true, true) => (370.0, [1.5, 0.7, 0.8]),
            (true, false) => (12.0, [4.7, 0.8, 2.3]),
        };
        let local = Local {
            transport: Transport::P2p,
            direct: false,
            coherent: is_coherent,
            switched: true,
            multicast: false,
            gb_per_s,
            latency_us: latency_us.into(),
        };
        let (latency_us, message_us, host_gb_per_s) = match (is_gpu, is_ib) {
            (false, false) => ([4.265, 4.2, 4.24], 3.0, 4.0),
            (false, true) => ([3.265, 3.2, 3.24], 0.3, f64::INFINITY),
            // Each end is charged half of the fence that hands a slot to the proxy.
            (true, false) => ([22.0, 11.5, 12.8], 0.5, f64::INFINITY),
            (true, true) => ([12.0, 1.5, 2.8], 0.5, f64::INFINITY),
        };
        let network = Wire {
            transport: network,
            nics: 1,
            gb_per_s: match (is_ib, is_gpu) {
                (true, true) => 50.0,
                (true, false) => 12.5,
                (false, _) => 3.125,
            },
            burst_bytes: 0.0,
            latency_us: latency_us.into(),
            message_us,
            host_gb_per_s,
        };
        Self {
            backend,
            worker,
            local,
            network,
        }
    }

    pub(crate) fn is_gpu(&self) -> bool {
        self.backend == BackendKind::Cuda
    }

    /// The nanoseconds for which one slice of some steps keeps a worker busy, with `len` bytes in each piece. A role
    /// on a GPU has only a `share` of the block's threads.
    #[inline]
    pub(crate) fn work(
        &self,
        load: &Load,
        len: f64,
        protocol: Protocol,
        is_direct: bool,
        share: f64,
    ) -> f64 {
        let (worker, network) = (&self.worker, &self.network);
        let (turns, share) = match (self.is_gpu(), protocol) {
            (true, Protocol::Simple) => (load.steps, share),
            (true, _) => (load.steps - load.batched_steps, share),
            (false, _) => (load.messages, 1.0),
        };
        let per_byte = if is_direct && load.far_messages == 0 {
            load.direct_touches as f64 / worker.direct_gb_per_s
        } else {
            load.traffic as f64 / worker.fifo_gb_per_s[protocol]
                + (load.touches - load.traffic) as f64 / worker.own_gb_per_s
                + load.far_traffic as f64 * inflation(protocol) / network.host_gb_per_s
        };
        let fixed = turns as f64 * worker.slice_us[protocol]
            + load.far_messages as f64 * network.message_us;
        fixed * MICROSECOND + per_byte * len / share
    }

    /// The nanoseconds that a plan's epilogue adds, if it is like the built-in RMSNorm of bf16.
    pub(crate) fn epilogue(&self, plan: &Plan) -> f64 {
        /// Of the collective's result: for one block on the emulator's clock, for one core, and for a GPU whose memory it crosses four times.
        const GB_PER_S: [f64; 3] = [10.0, 5.0, 750.0];
        /// On that clock: for any epilogue, and for blocks that share a row to count themselves.
        const FIXED_US: [f64; 2] = [0.7, 0.5];
        let shares_rows = f64::from(plan.geometry.channel_len < plan.row_bytes);
        match (plan.row_bytes, self.is_gpu()) {
            (0, _) => 0.0,
            (_, true) if plan.epilogue_len() == 0 => {
                self.start(false)
                    + FIXED_US[0] * MICROSECOND
                    + plan.geometry.block_len as f64 / GB_PER_S[2]
            }
            (_, true) => {
                (FIXED_US[0] + shares_rows * FIXED_US[1]) * MICROSECOND
                    + plan.epilogue_len() as f64 / GB_PER_S[0]
            }
            (_, false) => plan.geometry.block_len as f64 / GB_PER_S[1],
        }
    }

    /// The nanoseconds before a call's first slice.
    pub(crate) fn start(&self, is_direct: bool) -> f64 {
        (self.worker.call_us
            + if is_direct {
                self.worker.direct_call_us
            } else {
                0.0
            })
            * MICROSECOND
    }
}
