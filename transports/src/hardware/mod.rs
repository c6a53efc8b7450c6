//! What a machine holds, and how far apart its devices are.

use serde::{Deserialize, Serialize};

use crate::fault::Fault;
use crate::options::Options;

/// What lies between two PCIe devices, the nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Distance {
    /// One switch.
    Switch,
    /// Several switches.
    Switches,
    /// One processor's host bridges.
    Bridge,
    /// The link between processors, or something unknown.
    System,
}

impl Distance {
    /// All of them.
    pub const ALL: [Self; 4] = [Self::Switch, Self::Switches, Self::Bridge, Self::System];

    /// Its name in NCCL.
    pub const fn name(self) -> &'static str {
        ["PIX", "PXB", "PHB", "SYS"][self as usize]
    }
}

/// One machine.
#[derive(Clone, Debug, Default)]
pub struct Hardware {}

impl Hardware {
    /// From the file that the options name, or else from sysfs.
    pub fn find(_options: &Options) -> Result<Self, Fault> {
        Ok(Self {})
    }

    /// Between an RDMA device, by its name, and a GPU, by its bus id, or else the cores that this thread may use.
    pub fn distance(&self, _nic: &str, _gpu: Option<&str>) -> Distance {
        Distance::System
    }

    /// The number and the cores of a GPU's NUMA node, if the machine has several.
    pub fn numa_node(&self, _gpu: &str) -> Option<(u32, Vec<usize>)> {
        None
    }
}
