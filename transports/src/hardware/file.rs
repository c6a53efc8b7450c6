//! The hardware file, which stands in for sysfs.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::Serialize;
use serde_json::Value;

use super::Hardware;
use crate::fault::{ErrorKind, Fault};

/// Rises with any change that an older build would refuse or misread.
const FORMAT_VERSION: u64 = 1;
const VERSION_FIELD: &str = "format_version";
/// So that a wrong path, such as a device's, is an error and no endless read.
const MOST_BYTES: u64 = 4 << 20;

pub(super) fn read(path: &Path) -> Result<Hardware, Fault> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("it cannot be read: {error}"))
        .and_then(|_| parse(&bytes))
        .map_err(|why| {
            let message = format!("ROUNDEL_TOPOLOGY is `{}`, but {why}", path.display());
            Fault::new(ErrorKind::InvalidArgument, message)
        })
}

fn parse(bytes: &[u8]) -> Result<Hardware, String> {
    if bytes.len() as u64 > MOST_BYTES {
        return Err(format!("it is larger than {} MiB", MOST_BYTES >> 20));
    }
    if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
        return Err("it is UTF-16; save it as UTF-8".into());
    }
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let mut document: Value =
        serde_json::from_slice(bytes).map_err(|error| format!("it is not JSON: {error}"))?;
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
    let hardware = serde_path_to_error::deserialize(document)
        .map_err(|error| format!("at `{}`: {}", error.path(), error.inner()))?;
    check(&hardware).map(|()| hardware)
}

fn check(hardware: &Hardware) -> Result<(), String> {
    let nics = hardware.rdma_devices.iter().chain(&hardware.interfaces);
    for slot in (hardware.gpus.iter()).chain(nics.filter_map(|nic| nic.slot.as_ref())) {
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
