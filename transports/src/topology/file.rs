//! The hardware file, which stands in for sysfs.

use std::path::Path;

use roundel_settings::text;
use serde::Serialize;
use serde_json::Value;

use super::Hardware;
use crate::fault::{ErrorKind, Fault};

/// Rises with any change that an older build would refuse or misread.
const FORMAT_VERSION: u64 = 1;
const VERSION_FIELD: &str = "format_version";
const MOST_BYTES: u64 = 4 << 20;
/// NUMA nodes, GPUs or RDMA devices. Each is compared with every other.
pub(super) const MOST_OF_A_KIND: usize = 4096;
/// A NIC's name or a slot's path, whose steps travel in a rank's first message.
const LONGEST_NAME: usize = 1024;

/// Either kind of file. Only NCCL's needs what the machine itself shows.
pub(super) fn read(path: &Path, discover: impl FnOnce() -> Hardware) -> Result<Hardware, Fault> {
    text::read_at_most(path, MOST_BYTES)
        .and_then(|bytes| parse(&bytes, discover))
        .map_err(|why| {
            let message = format!("cannot use the topology file `{}`: {why}", path.display());
            Fault::new(ErrorKind::InvalidArgument, message)
        })
}

pub(super) fn parse(bytes: &[u8], discover: impl FnOnce() -> Hardware) -> Result<Hardware, String> {
    if bytes.len() as u64 > MOST_BYTES {
        return Err(format!("it is larger than {} MiB", MOST_BYTES >> 20));
    }
    let hardware = match &*text::decode(bytes)? {
        text if text.trim_start().starts_with('<') => super::xml::correct(discover(), text)?,
        text => from_json(text)?,
    };
    check(&hardware).map(|()| hardware)
}

fn from_json(text: &str) -> Result<Hardware, String> {
    let mut document: Value =
        serde_json::from_str(text).map_err(|error| format!("it is not JSON: {error}"))?;
    // The version comes first, since another's fields may mean anything.
    match (document.as_object_mut()).and_then(|fields| fields.remove(VERSION_FIELD)) {
        Some(version) if version == FORMAT_VERSION => {}
        Some(version) => {
            return Err(format!(
                "its {VERSION_FIELD} is {version}, and this build reads {FORMAT_VERSION}"
            ));
        }
        None => {
            return Err(format!(
                "it has no {VERSION_FIELD}; `roundel topo --save` writes such a file"
            ));
        }
    }
    let mut hardware: Hardware = serde_path_to_error::deserialize(document)
        .map_err(|error| format!("at `{}`: {}", error.path(), error.inner()))?;
    // With a stray space, a name would silently match no device.
    for nic in (hardware.rdma_devices.iter_mut()).chain(&mut hardware.interfaces) {
        nic.name = nic.name.trim().to_owned();
    }
    Ok(hardware)
}

fn check(hardware: &Hardware) -> Result<(), String> {
    for (field, len) in [
        ("numa_nodes", hardware.numa_nodes.len()),
        ("gpus", hardware.gpus.len()),
        ("rdma_devices", hardware.rdma_devices.len()),
    ] {
        if len > MOST_OF_A_KIND {
            return Err(format!(
                "`{field}` has {len} entries; the limit is {MOST_OF_A_KIND}"
            ));
        }
    }
    let nics = hardware.rdma_devices.iter().chain(&hardware.interfaces);
    let slots = (hardware.gpus.iter()).chain(nics.clone().filter_map(|nic| nic.slot.as_ref()));
    let mut names = (nics.map(|nic| &nic.name)).chain(slots.clone().map(|slot| &slot.path));
    if let Some(name) = names.find(|name| name.len() > LONGEST_NAME) {
        return Err(format!(
            "`{name:.40}...` has more than {LONGEST_NAME} bytes"
        ));
    }
    for slot in slots {
        if !slot.is_well_formed() {
            return Err(format!(
                "`{}` is not a PCIe path such as `pci0000:00/0000:00:01.0/0000:01:00.0`",
                slot.path
            ));
        }
        let is_listed = |id| hardware.numa_nodes.iter().any(|node| node.id == id);
        // A container may hide the nodes, and still show each device's.
        if let Some(id) =
            (slot.numa_node).filter(|&id| !hardware.numa_nodes.is_empty() && !is_listed(id))
        {
            return Err(format!(
                "{} is on NUMA node {id}, which is not listed",
                slot.name()
            ));
        }
    }
    Ok(())
}

pub(super) fn write(hardware: &Hardware) -> String {
    #[derive(Serialize)]
    struct Document<'a> {
        format_version: u64,
        #[serde(flatten)]
        hardware: &'a Hardware,
    }

    let document = Document {
        format_version: FORMAT_VERSION,
        hardware,
    };
    serde_json::to_string_pretty(&document).expect("every key is a string") + "\n"
}
