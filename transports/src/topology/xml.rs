//! NCCL's topology file. A virtual machine hides the PCIe switches that its GPUs and NICs share, so clouds describe
//! them in this form. It moves the devices that it lists, and leaves the rest as sysfs has them.

use std::collections::BTreeSet;

use roxmltree::{Document, Node, ParsingOptions};

use super::file::MOST_OF_A_KIND;
use super::pcie::{BusId, Slot};
use super::{Adapter, Hardware, NumaNode};

/// Where NVIDIA's topology daemon leaves one.
pub(super) const PROVIDED: &str = "/var/run/nvidia-topologyd/virtualTopology.xml";
/// A real machine has a few levels of switches.
const DEEPEST: usize = 16;

pub(super) fn correct(mut hardware: Hardware, text: &str) -> Result<Hardware, String> {
    let options = ParsingOptions {
        nodes_limit: 4 * MOST_OF_A_KIND as u32,
        ..ParsingOptions::default()
    };
    let document = Document::parse_with_options(text, options)
        .map_err(|error| format!("it is not XML: {error}"))?;
    let system = document.root_element();
    if !system.has_tag_name("system") {
        return Err(format!(
            "it starts with `<{}>`, where NCCL's starts with `<system>`",
            system.tag_name().name()
        ));
    }
    let listed = BTreeSet::from_iter(
        system
            .descendants()
            .filter_map(|node| BusId::parse(node.attribute("busid")?.trim())),
    );
    for (index, cpu) in children(system, "cpu").enumerate() {
        // NCCL writes -1 for a machine without NUMA.
        let numa_node = cpu
            .attribute("numaid")
            .and_then(|id| id.trim().parse().ok());
        if let Some(id) = numa_node
            && hardware.numa_nodes.iter().all(|known| known.id != id)
        {
            let cores = cores(cpu.attribute("affinity").unwrap_or_default());
            hardware.numa_nodes.push(NumaNode { id, cores });
        }
        for device in children(cpu, "pci") {
            place(
                &mut hardware,
                &listed,
                device,
                &[format!("pciffff:{index:02x}")],
                numa_node,
            )?;
        }
    }
    hardware.numa_nodes.sort_by_key(|node| node.id);
    hardware.gpus.sort_by_key(Slot::bus_id);
    Ok(hardware)
}

fn children<'a, 'text>(
    node: Node<'a, 'text>,
    tag: &'static str,
) -> impl Iterator<Item = Node<'a, 'text>> {
    node.children().filter(move |child| child.has_tag_name(tag))
}

/// The bits of a mask such as `000000ff,ffff0000`.
fn cores(mask: &str) -> Vec<usize> {
    let digits = mask.chars().rev().filter_map(|digit| digit.to_digit(16));
    let bits = digits.flat_map(|digit| (0..4).map(move |bit| digit >> bit & 1 == 1));
    bits.enumerate()
        .filter_map(|(core, is_set)| is_set.then_some(core))
        .collect()
}

/// Puts a device, or all that is under a switch, below these steps.
fn place(
    hardware: &mut Hardware,
    listed: &BTreeSet<BusId>,
    node: Node<'_, '_>,
    above: &[String],
    numa_node: Option<u32>,
) -> Result<(), String> {
    let line = || node.document().text_pos_at(node.range().start).row;
    let name = node
        .attribute("busid")
        .unwrap_or_default()
        .trim()
        .to_lowercase();
    let Some(id) = BusId::parse(&name) else {
        return Err(format!(
            "the `<pci>` at line {} has no busid such as `0000:3b:00.0`",
            line()
        ));
    };
    if above.len() > 2 * DEEPEST {
        return Err(format!(
            "the `<pci>` at line {} is below more than {DEEPEST} switches",
            line()
        ));
    }
    let mut steps = [above, std::slice::from_ref(&name)].concat();
    let slot = Slot {
        path: steps.join("/"),
        numa_node,
        pcie_gbit_per_s: None,
    };
    // In sysfs a switch below another adds two steps, its upstream and downstream ports, and distances count on that.
    steps.extend((above.len() > 1).then_some(name));
    children(node, "pci")
        .try_for_each(|child| place(hardware, listed, child, &steps, numa_node))?;

    let nics = (hardware.rdma_devices.iter_mut()).chain(&mut hardware.interfaces);
    // What NCCL has dumped also names its NICs.
    let names = Vec::from_iter(
        children(node, "nic")
            .flat_map(|nic| children(nic, "net"))
            .filter_map(|net| net.attribute("name")),
    );
    let is_here = |nic: &&mut Adapter| match &nic.slot {
        _ if names.contains(&&*nic.name) => true,
        // NCCL lists a card's ports and virtual functions under its first function. But a NIC that the file lists
        // itself is only there, since a virtual machine may put unrelated devices on one bus.
        Some(known) => known
            .bus_id()
            .is_some_and(|own| own == id || !listed.contains(&own) && own.first_on_bus() == id),
        None => false,
    };
    let moved = |known: Option<&Slot>| match known {
        Some(known) => Slot {
            path: format!("{}/{}", above.join("/"), known.name()),
            numa_node,
            ..*known
        },
        None => slot.clone(),
    };
    nics.filter(is_here)
        .for_each(|nic| nic.slot = Some(moved(nic.slot.as_ref())));
    let is_gpu = node
        .attribute("class")
        .is_some_and(|class| class.trim().starts_with(super::sysfs::DISPLAY));
    match hardware
        .gpus
        .iter_mut()
        .find(|gpu| gpu.bus_id() == Some(id))
    {
        Some(gpu) => *gpu = moved(Some(gpu)),
        None => hardware.gpus.extend(is_gpu.then_some(slot)),
    }
    Ok(())
}
