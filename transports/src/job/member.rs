//! What a rank tells the others of itself.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::topology::{Distance, Location, Nic, TcpNic};

/// Equal for two ranks exactly when they share an address space.
pub(crate) type ProcessToken = u128;

/// What a rank tells the others of its GPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    /// Names the device in every process.
    pub device: u64,
    /// Its model.
    pub name: String,
    /// Its PCI address, such as `0000:3b:00.0`.
    pub bus_id: String,
    /// Names the context within its process.
    pub context: u64,
    /// The compute capability, such as 90.
    pub capability: u32,
    /// The architecture of the PTX that it runs.
    pub target: u32,
    /// The blocks that it is sure to hold at once.
    pub resident_blocks: u32,
    /// The other devices that its process knows of, from CUDA or from NVML.
    pub peers: Vec<PeerAccess>,
    /// Whether it has memory pools that other processes can import. No other memory can be made and shared without
    /// waiting for running kernels.
    pub has_pools: bool,
    /// Why NVML did not answer, if it did not. Without it no link counts as NVLink, and hidden devices are unknown.
    pub nvml_failure: Option<String>,
    /// Whether it has an NVLink up, to whatever device.
    pub has_nvlink: bool,
    /// Whether it is a MIG instance.
    pub is_mig: bool,
    /// Whether it can join a multicast object of the NVLink switch.
    pub has_multicast: bool,
}

/// How a GPU reaches another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerAccess {
    /// The other's [`Gpu::device`].
    pub device: u64,
    /// Whether it can map the other's memory.
    pub can_map: bool,
    /// Whether NVLink joins them.
    pub nvlink: Nvlink,
    /// How far apart NVML says that they are on PCIe.
    pub distance: Distance,
}

/// The NVLink between two GPUs. Where their processes disagree, the lesser holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Nvlink {
    /// They have none.
    Absent,
    /// They have one, but it carries no traffic.
    Down,
    /// The driver reports atomics, as it would for NVLink, but NVML did not answer.
    Unconfirmed,
    /// It works.
    Up,
}

impl Gpu {
    pub(super) fn access_to(&self, other: &Self) -> Option<&PeerAccess> {
        self.peers.iter().find(|peer| peer.device == other.device)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub process: ProcessToken,
    /// Equal for two ranks that can pass each other descriptors, and so share memory.
    pub machine: u128,
    /// Equal for two ranks of one machine between which CUDA can share a GPU's memory.
    pub ipc: u64,
    /// The host's name, or `ROUNDEL_NODE`.
    pub name: String,
    /// Ranks of one machine with different labels count as different nodes.
    pub is_labelled: bool,
    /// The number in the name of its socket on that machine: its rank, or its old one after shrinking.
    pub socket: usize,
    /// Where it listens, if the job uses a network.
    pub address: Option<SocketAddr>,
    /// The interfaces that its streams may take, if the user has named several.
    pub interfaces: Vec<TcpNic>,
    /// Its RDMA ports, or why it has none.
    pub nics: Result<Vec<Nic>, String>,
    pub gpu: Option<Gpu>,
    /// Its GPU's.
    pub location: Location,
}

impl Member {
    /// Where another must call it, unless they are on one machine.
    pub(crate) fn address_from(&self, other: &Self) -> Option<SocketAddr> {
        self.address.filter(|_| self.machine != other.machine)
    }

    pub(super) fn nics(&self) -> &[Nic] {
        self.nics.as_deref().unwrap_or_default()
    }
}
