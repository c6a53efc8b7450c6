//! What a machine holds, and how far apart its devices are.

mod file;
pub(crate) mod nics;
mod pcie;
mod report;
mod sysfs;
#[cfg(test)]
mod tests;
mod xml;

use std::path::Path;

use serde::{Deserialize, Serialize};

pub use self::nics::{Fabric, Port};
pub(crate) use self::nics::{Nic, TcpNic};
pub(crate) use self::pcie::Location;
use self::pcie::{BusId, Slot};
use crate::fault::Fault;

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

/// How far apart two GPUs may be to use P2P, the nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum P2pLevel {
    /// Only the ranks of one GPU.
    Local,
    /// GPUs that NVLink joins.
    Nvlink,
    /// Those too that are at most so far apart on PCIe.
    Pcie(Distance),
}

impl P2pLevel {
    /// Its name in NCCL.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Local => "LOC",
            Self::Nvlink => "NVL",
            Self::Pcie(distance) => distance.name(),
        }
    }
}

impl Default for P2pLevel {
    /// Through a host bridge, ACS or an IOMMU can block the peer access that the driver reports.
    fn default() -> Self {
        Self::Pcie(Distance::Switches)
    }
}

/// One machine. `docs/jobs.md` describes each field, as part of the file format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Hardware {
    numa_nodes: Vec<NumaNode>,
    gpus: Vec<Slot>,
    rdma_devices: Vec<Adapter>,
    interfaces: Vec<Adapter>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct NumaNode {
    id: u32,
    cores: Vec<usize>,
}

/// An RDMA device or a network interface.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Adapter {
    name: String,
    /// Of its fastest port.
    gbit_per_s: Option<f64>,
    /// `None` for one made in software.
    slot: Option<Slot>,
}

impl Hardware {
    /// From a hardware file if one is given, or else from sysfs, as NCCL's XML corrects that.
    pub fn find(file: Option<&Path>) -> Result<Self, Fault> {
        let discover = || sysfs::discover(Path::new("/sys"));
        let provided = Path::new(xml::PROVIDED);
        match file {
            Some(path) => file::read(path, discover),
            None if provided.exists() => {
                Ok(file::read(provided, discover).unwrap_or_else(|fault| {
                    crate::os::warn_once(&format!("{fault}; it is ignored"));
                    discover()
                }))
            }
            None => Ok(discover()),
        }
    }

    /// With these RDMA devices on no switch, as a virtual machine shows them, and then NCCL's XML.
    #[cfg(test)]
    pub(crate) fn in_cloud(nics: &[(String, String)], xml: &str) -> Self {
        let adapter = |(name, bus_id): &(String, String)| Adapter {
            name: name.clone(),
            gbit_per_s: None,
            slot: Some(Slot {
                path: format!("pci{}/{bus_id}", &bus_id[..7]),
                numa_node: None,
                pcie_gbit_per_s: None,
            }),
        };
        let shown = || Self {
            rdma_devices: nics.iter().map(adapter).collect(),
            ..Self::default()
        };
        file::parse(xml.as_bytes(), shown).unwrap()
    }

    pub(crate) fn has_rdma(&self) -> bool {
        !self.rdma_devices.is_empty()
    }

    /// That of an interface's link, if it is known. Discovery does not ask a bond or a VLAN, so this does.
    pub(crate) fn speed(&self, interface: &str) -> Option<f64> {
        let asked = || sysfs::interface_speed(&Path::new("/sys/class/net").join(interface));
        self.adapter(interface)?.gbit_per_s.or_else(asked)
    }

    pub(crate) fn is_placed(&self, nic: &str) -> bool {
        self.adapter(nic).is_some_and(|nic| nic.slot.is_some())
    }

    fn adapter(&self, name: &str) -> Option<&Adapter> {
        (self.rdma_devices.iter().chain(&self.interfaces)).find(|known| known.name == name)
    }

    /// Between an RDMA device or an interface, by its name, and a GPU, by its bus id, or else the cores that this
    /// thread may use.
    pub fn distance(&self, nic: &str, gpu: Option<&str>) -> Distance {
        let Some(nic) = self.adapter(nic).and_then(|nic| nic.slot.as_ref()) else {
            return Distance::System;
        };
        match gpu {
            Some(gpu) => (self.gpu(gpu)).map_or(Distance::System, |gpu| self.between(nic, gpu)),
            None => {
                let allowed = rustix::thread::sched_getaffinity(None).ok();
                self.to_cores(nic, |core| {
                    allowed.is_none_or(|set| {
                        core < rustix::thread::CpuSet::MAX_CPU && set.is_set(core)
                    })
                })
            }
        }
    }

    /// The number and the cores of a GPU's NUMA node, if the machine has several.
    pub fn numa_node(&self, gpu: &str) -> Option<(u32, Vec<usize>)> {
        let id = self.gpu(gpu)?.numa_node.filter(|_| self.has_numa())?;
        let node = self.nodes_with_cores().find(|node| node.id == id)?;
        Some((id, node.cores.clone()))
    }

    /// A GPU's place, for ranks that have not seen this machine. It is empty if the GPU is unknown.
    pub(crate) fn locate(&self, gpu: &str) -> Location {
        (self.gpu(gpu)).map_or_else(Location::default, |slot| slot.location(self.has_numa()))
    }

    /// The text of a file for `ROUNDEL_TOPOLOGY`.
    pub fn to_json(&self) -> String {
        file::write(self)
    }

    fn gpu(&self, bus_id: &str) -> Option<&Slot> {
        let wanted = BusId::parse(bus_id)?;
        self.gpus.iter().find(|gpu| gpu.bus_id() == Some(wanted))
    }

    /// The others are memory alone, such as a GPU's.
    fn nodes_with_cores(&self) -> impl Iterator<Item = &NumaNode> {
        self.numa_nodes.iter().filter(|node| !node.cores.is_empty())
    }

    fn has_numa(&self) -> bool {
        self.nodes_with_cores().count() > 1
    }

    fn between(&self, a: &Slot, b: &Slot) -> Distance {
        let has_numa = self.has_numa();
        a.location(has_numa).distance(&b.location(has_numa))
    }

    fn to_cores(&self, slot: &Slot, may_use: impl Fn(usize) -> bool) -> Distance {
        let mut others = (self.nodes_with_cores()).filter(|node| Some(node.id) != slot.numa_node);
        if self.has_numa() && others.any(|node| node.cores.iter().copied().any(&may_use)) {
            Distance::System
        } else {
            Distance::Bridge
        }
    }
}
