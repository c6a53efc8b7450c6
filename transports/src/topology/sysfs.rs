//! Discovery from sysfs. Containers and virtual machines hide parts of it, so whatever is missing is left out.

use std::fs;
use std::path::{Path, PathBuf};

use super::pcie::{BusId, Slot, is_host_bridge};
use super::{Adapter, Hardware, NumaNode};

const NVIDIA: &str = "0x10de";
/// Display controllers. NVIDIA's audio functions and NVSwitches have other classes.
pub(super) const DISPLAY: &str = "0x03";
/// Far above any kernel's limit, so that a damaged list cannot exhaust memory.
const MOST_CORES: usize = 1 << 16;

pub(super) fn discover(root: &Path) -> Hardware {
    let mut numa_nodes =
        Vec::from_iter(entries(&root.join("devices/system/node")).filter_map(numa_node));
    numa_nodes.sort_by_key(|node| node.id);
    let nics = |class: &str, speed: fn(&Path) -> Option<f64>| {
        let nic = |(name, path): (String, PathBuf)| {
            let slot = slot(&path);
            // A host of containers has hundreds of virtual interfaces, and each request takes a kernel lock.
            let gbit_per_s = slot.as_ref().and_then(|_| speed(&path));
            Adapter {
                name,
                gbit_per_s,
                slot,
            }
        };
        // The class of interfaces also holds a plain file, which lists bonds.
        let devices = entries(&root.join(class)).filter(|(_, path)| path.is_dir());
        devices.map(nic).collect()
    };
    Hardware {
        numa_nodes,
        gpus: entries(&root.join("bus/pci/devices"))
            .filter(|(_, path)| is_gpu(path))
            .filter_map(|(_, path)| slot(&path))
            .collect(),
        rdma_devices: nics("class/infiniband", rdma_speed),
        interfaces: nics("class/net", interface_speed),
    }
}

/// Names and paths, sorted.
fn entries(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let found = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut all = Vec::from_iter(
        found.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path()))),
    );
    all.sort();
    all.into_iter()
}

fn text(folder: &Path, name: &str) -> Option<String> {
    Some(
        fs::read_to_string(folder.join(name))
            .ok()?
            .trim()
            .to_owned(),
    )
}

/// The number that starts a file such as `16.0 GT/s PCIe`. Drivers write 0 or -1 for one that they do not know.
fn quantity(folder: &Path, name: &str) -> Option<f64> {
    let number: f64 = text(folder, name)?.split(' ').next()?.parse().ok()?;
    (number > 0.0 && number.is_finite()).then_some(number)
}

fn numa_node((name, path): (String, PathBuf)) -> Option<NumaNode> {
    let id = name.strip_prefix("node")?.parse().ok()?;
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok().filter(|&last| last < MOST_CORES)?)
    };
    let list = text(&path, "cpulist").unwrap_or_default();
    let cores = list.split(',').filter_map(range).flatten().collect();
    Some(NumaNode { id, cores })
}

fn is_gpu(device: &Path) -> bool {
    text(device, "vendor").is_some_and(|vendor| vendor == NVIDIA)
        && text(device, "class").is_some_and(|class| class.starts_with(DISPLAY))
}

/// The slot of the PCIe device that an entry is, or belongs to.
fn slot(entry: &Path) -> Option<Slot> {
    let real = fs::canonicalize(entry).ok()?;
    let named =
        (real.ancestors()).filter_map(|folder| Some((folder.file_name()?.to_str()?, folder)));
    let mut steps = Vec::from_iter(
        named.filter(|(name, _)| is_host_bridge(name) || BusId::parse(name).is_some()),
    );
    let &(_, device) = steps.first()?;
    steps.reverse();
    let slot = Slot {
        path: Vec::from_iter(steps.iter().map(|step| step.0)).join("/"),
        numa_node: text(device, "numa_node").and_then(|node| node.parse().ok()),
        pcie_gbit_per_s: (steps.iter().filter_map(|step| link_speed(step.1))).reduce(f64::min),
    };
    slot.is_well_formed().then_some(slot)
}

/// The greatest rate, since an idle GPU slows its link down.
fn link_speed(device: &Path) -> Option<f64> {
    let transfers = quantity(device, "max_link_speed")?;
    // The kernel gives 255 for an unknown width.
    let lanes = quantity(device, "max_link_width").filter(|&lanes| lanes <= 32.0)?;
    let coding = if transfers < 8.0 {
        8.0 / 10.0
    } else {
        128.0 / 130.0
    };
    Some((transfers * lanes * coding).round())
}

fn rdma_speed(device: &Path) -> Option<f64> {
    let rates = entries(&device.join("ports")).filter_map(|(_, port)| quantity(&port, "rate"));
    rates.reduce(f64::max)
}

pub(super) fn interface_speed(interface: &Path) -> Option<f64> {
    quantity(interface, "speed").map(|mbit_per_s| mbit_per_s / 1000.0)
}
