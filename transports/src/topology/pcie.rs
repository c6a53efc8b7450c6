//! Places in the PCIe tree, and the distances between them.

use serde::{Deserialize, Serialize};

use super::Distance;

/// A domain, bus, device and function. sysfs, CUDA and `nvidia-smi` each spell these differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct BusId([u32; 4]);

impl BusId {
    pub(super) fn first_on_bus(self) -> Self {
        Self([self.0[0], self.0[1], 0, 0])
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        let (rest, function) = text.split_once('.')?;
        let parts = rest.split(':').chain([function]);
        let numbers = parts.map(|part| u32::from_str_radix(part, 16).ok());
        Some(Self(numbers.collect::<Option<Vec<_>>>()?.try_into().ok()?))
    }
}

/// Whether sysfs would give this name, such as `pci0000:3a`, to a host bridge.
pub(super) fn is_host_bridge(name: &str) -> bool {
    let numbers = name.strip_prefix("pci");
    numbers.is_some_and(|numbers| BusId::parse(&format!("{numbers}:0.0")).is_some())
}

/// Where a device is plugged in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Slot {
    /// A host bridge, the ports below it, and the device, joined by slashes.
    pub path: String,
    pub numa_node: Option<u32>,
    /// Of the slowest link on the path.
    pub pcie_gbit_per_s: Option<f64>,
}

impl Slot {
    pub(super) fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    pub(super) fn bus_id(&self) -> Option<BusId> {
        BusId::parse(self.name())
    }

    pub(super) fn is_well_formed(&self) -> bool {
        let mut steps = self.path.split('/');
        steps.next().is_some_and(is_host_bridge)
            && steps.all(|step| is_host_bridge(step) || BusId::parse(step).is_some())
            && self.bus_id().is_some()
    }

    pub(super) fn location(&self, has_numa: bool) -> Location {
        let number = |step: &str| {
            let bridge = || BusId::parse(&format!("{}:ff.f", step.strip_prefix("pci")?));
            let BusId([domain, bus, device, function]) = BusId::parse(step).or_else(bridge)?;
            Some(u64::from(domain) << 20 | u64::from(bus << 12 | device << 4 | function))
        };
        Location {
            processor: if has_numa { self.numa_node } else { Some(0) },
            steps: self.path.split('/').filter_map(number).collect(),
        }
    }
}

/// A device's place, in the few bytes that ranks tell each other. The default is far from everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Location {
    processor: Option<u32>,
    steps: Vec<u64>,
}

impl Location {
    pub(crate) fn is_known(&self) -> bool {
        !self.steps.is_empty()
    }

    /// To another on the same machine.
    pub(crate) fn distance(&self, other: &Self) -> Distance {
        let pairs = self.steps.iter().zip(&other.steps);
        let shared = pairs.take_while(|(a, b)| a == b).count();
        let below = self.steps.len().max(other.steps.len()) - shared;
        match shared {
            0 if self.processor.is_none() || self.processor != other.processor => Distance::System,
            // Above the root ports, only the processor joins them.
            0 | 1 => Distance::Bridge,
            // Under one switch, each has a downstream port and itself.
            _ if below <= 2 => Distance::Switch,
            _ => Distance::Switches,
        }
    }
}
