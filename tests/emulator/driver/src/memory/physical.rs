//! Memory from `cuMemCreate`, which has no address until it is mapped.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use super::allocation::{Allocation, Kind};
use super::directory::Directory;
use super::pages::Pages;
use super::shareable::{Content, Descriptor, Label, Registry, host_refused, is_shareable};
use crate::driver::Driver;
use crate::error::{Result, bail, ensure, no_flags};
use crate::settings::MOST_DEVICES;

/// The unit of physical memory, mappings and bindings.
pub(super) const GRANULARITY: usize = 2 << 20;

static OPEN: Registry<Physical> = Registry::new();
/// Outside the directory, since a last reference may go while that is locked.
static CREATED: [AtomicUsize; MOST_DEVICES] = [const { AtomicUsize::new(0) }; MOST_DEVICES];

/// `CUmemAllocationProp`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct MemoryProperties {
    allocation_type: u32,
    handle_types: u32,
    location: [i32; 2],
    windows_attributes: usize,
    /// Compression, RDMA and tile pools.
    flags: u64,
}

/// Handles, mappings and bindings each keep it alive.
pub(crate) struct Physical {
    pub(super) label: Label,
    pub(super) physical: u32,
    /// Its base is in no directory: it is the one name by which the memory model knows all the mappings.
    pub(super) allocation: Arc<Allocation>,
    file: File,
    /// The device that it counts against, in the process that made it.
    charged: Option<usize>,
}

pub(super) fn whole_granules(what: &str, bytes: usize) -> Result {
    ensure!(
        bytes.is_multiple_of(GRANULARITY),
        INVALID_VALUE,
        "the {what} {bytes:#x} is not a multiple of the granularity, {GRANULARITY:#x}"
    );
    Ok(())
}

pub(super) fn granular_size(len: usize) -> Result {
    ensure!(len > 0, INVALID_VALUE, "the size is zero");
    whole_granules("size", len)
}

impl Physical {
    fn new(label: Label, physical: u32, file: File, charged: Option<usize>) -> Result<Self> {
        let pages = Pages::imported(&file, 0, Allocation::footprint(label.len));
        let kind = Kind::Physical { physical };
        let allocation = Allocation::on_device(kind, label.len, pages.map_err(host_refused)?);
        if let Some(device) = charged {
            CREATED[device].fetch_add(label.len, SeqCst);
            allocation.activate();
        }
        Ok(Self {
            label,
            physical,
            allocation: Arc::new(allocation),
            file,
            charged,
        })
    }

    pub(super) fn open(label: Label, physical: u32, descriptor: Descriptor) -> Result<Arc<Self>> {
        OPEN.find_or(label, || {
            // A process's number, or a descriptor's, may have passed to another, even while it is being opened.
            let is_it = |descriptor: Descriptor| descriptor.label() == Some(label);
            let file = is_it(descriptor).then(|| descriptor.open()).transpose()?;
            let Some(file) = file.filter(|file| is_it(Descriptor::of(file))) else {
                let process = descriptor.process;
                bail!(
                    INVALID_VALUE,
                    "process {process} has ended or is out of reach"
                );
            };
            Self::new(label, physical, file, None)
        })
    }

    pub(super) fn descriptor(&self) -> Descriptor {
        Descriptor::of(&self.file)
    }

    /// The bytes that this process has created on a device, and still holds.
    pub(super) fn used(device: usize) -> usize {
        CREATED[device].load(SeqCst)
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        if let Some(device) = self.charged {
            CREATED[device].fetch_sub(self.label.len, SeqCst);
        }
    }
}

impl Driver {
    /// The device, and whether the memory may be shared.
    fn check_memory(&self, properties: MemoryProperties) -> Result<(usize, bool)> {
        ensure!(
            properties.allocation_type == 1 && properties.windows_attributes == 0,
            INVALID_VALUE,
            "the type must be CU_MEM_ALLOCATION_TYPE_PINNED, with no Windows attributes"
        );
        ensure!(
            properties.flags == 0,
            NOT_SUPPORTED,
            "the emulator has no compression, RDMA or tile pools"
        );
        let device = self.located(properties.location)?;
        Ok((device, is_shareable(properties.handle_types.into())?))
    }

    pub(crate) fn memory_granularity(
        &self,
        properties: MemoryProperties,
        option: u32,
    ) -> Result<usize> {
        self.check_memory(properties)?;
        ensure!(option <= 1, INVALID_VALUE, "unknown option {option}");
        Ok(GRANULARITY)
    }

    pub(crate) fn create_memory(
        &self,
        len: usize,
        properties: MemoryProperties,
        flags: u64,
    ) -> Result<Arc<Physical>> {
        no_flags(flags)?;
        let (device, is_shareable) = self.check_memory(properties)?;
        granular_size(len)?;
        Directory::read().check_room(device, len)?;
        let physical = self.settings.visible[device];
        let label = Label::new(Content::Memory { physical }, len, is_shareable);
        let file = label.create_file()?;
        file.set_len(Allocation::footprint(len) as u64)
            .map_err(host_refused)?;
        OPEN.find_or(label, || Physical::new(label, physical, file, Some(device)))
    }
}
