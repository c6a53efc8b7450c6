//! Multicast objects: a team of devices, and the memory that each has bound.

use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{process, thread};

use super::physical::{GRANULARITY, Physical, granular_size, whole_granules};
use super::shareable::{Content, Descriptor, Label, Registry, is_shareable};
use super::team::{Binding, Change, Team};
use crate::abi::Handle;
use crate::device::MEMORY;
use crate::driver::{Call, Driver};
use crate::error::{Result, bail, ensure, error, no_flags};

/// Far above the minimum, so that a caller who confuses the two notices.
pub(super) const RECOMMENDED_GRANULARITY: usize = 512 << 20;

static OPEN: Registry<Multicast> = Registry::new();

/// `CUmulticastObjectProp`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct MulticastProperties {
    devices: u32,
    len: usize,
    handle_types: u64,
    flags: u64,
}

/// The bound memory that this process has open: its own, and the peers' that its kernels have used.
type Held = Vec<Arc<Physical>>;

pub(crate) struct Multicast {
    pub(super) label: Label,
    devices: usize,
    descriptor: Descriptor,
    state: Mutex<(Team, Held)>,
}

/// A stretch of an object in which no device's binding changes.
pub(super) struct Stretch {
    pub range: Range<usize>,
    /// Each device's memory, and where the stretch starts in it.
    pub copies: Vec<(Arc<Physical>, usize)>,
}

impl Multicast {
    fn new(label: Label, devices: usize, file: File) -> Result<Self> {
        Ok(Self {
            label,
            devices,
            descriptor: Descriptor::of(&file),
            state: Mutex::new((Team::new(devices, file)?, Held::new())),
        })
    }

    pub(super) fn open(label: Label, devices: usize, descriptor: Descriptor) -> Result<Arc<Self>> {
        OPEN.find_or(label, || Self::new(label, devices, descriptor.open()?))
    }

    pub(super) fn descriptor(&self) -> Descriptor {
        self.descriptor
    }

    fn with_team<T>(&self, act: impl FnOnce(&mut Team, &mut Held) -> Result<T>) -> Result<T> {
        let (team, held) = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        team.catch_up()?;
        let result = act(team, held);
        held.retain(|memory| team.bindings.iter().any(|it| it.memory == memory.label));
        result
    }

    fn change(&self, change: &Change) -> Result {
        self.with_team(|team, _| team.change(change))
    }

    pub(super) fn check_member(&self, physical: u32) -> Result {
        ensure!(
            self.with_team(|team, _| Ok(team.members.contains(&physical)))?,
            INVALID_DEVICE,
            "GPU {physical} has not been added to the multicast object"
        );
        Ok(())
    }

    pub(super) fn stretch_at(&self, offset: usize) -> Result<Stretch> {
        self.with_team(|team, held| {
            let (mut range, mut found) = (0..self.label.len, Vec::new());
            for &member in &team.members {
                let covers = |it: &&Binding| it.physical == member && it.range.contains(&offset);
                let Some(binding) = team.bindings.iter().find(covers) else {
                    bail!(
                        ILLEGAL_ADDRESS,
                        "GPU {member} has no memory bound at offset {offset:#x} of the multicast object"
                    );
                };
                range = range.start.max(binding.range.start)..range.end.min(binding.range.end);
                let memory = Physical::open(binding.memory, member, binding.binder)?;
                if !held.iter().any(|other| Arc::ptr_eq(other, &memory)) {
                    held.push(memory.clone());
                }
                found.push((memory, binding));
            }
            let copy = |(memory, it): (_, &Binding)| {
                (memory, it.memory_offset + (range.start - it.range.start))
            };
            let copies = found.into_iter().map(copy).collect();
            Ok(Stretch { range, copies })
        })
    }
}

impl Drop for Multicast {
    /// A process that lets go of the object takes its memory with it.
    fn drop(&mut self) {
        let process = process::id();
        let _ = self.change(&Change::Leave { process });
    }
}

fn fitting(offset: usize, len: usize, label: Label, what: &str) -> Result<Range<usize>> {
    whole_granules("offset", offset)?;
    ensure!(
        len <= label.len.saturating_sub(offset),
        INVALID_VALUE,
        "{len} bytes from offset {offset} overrun the {what}'s {}",
        label.len
    );
    Ok(offset..offset + len)
}

impl Driver {
    pub(super) fn require_multicast(&self) -> Result {
        ensure!(
            self.settings.has_multicast(),
            NOT_SUPPORTED,
            "this machine has no multicast"
        );
        Ok(())
    }

    /// Whether the object may be shared. The size is not checked, since callers round it to the granularity.
    fn check_multicast(&self, properties: MulticastProperties) -> Result<bool> {
        self.require_multicast()?;
        no_flags(properties.flags)?;
        let (devices, most) = (properties.devices, self.settings.devices);
        ensure!(
            (2..=most).contains(&devices),
            INVALID_VALUE,
            "a team has from 2 to {most} devices, not {devices}"
        );
        is_shareable(properties.handle_types)
    }

    pub(crate) fn multicast_granularity(
        &self,
        properties: MulticastProperties,
        option: u32,
    ) -> Result<usize> {
        self.check_multicast(properties)?;
        let granularity = [GRANULARITY, RECOMMENDED_GRANULARITY].get(option as usize);
        granularity
            .copied()
            .ok_or_else(|| error!(INVALID_VALUE, "unknown option {option}"))
    }

    pub(crate) fn create_multicast(
        &self,
        properties: MulticastProperties,
    ) -> Result<Arc<Multicast>> {
        let is_shareable = self.check_multicast(properties)?;
        let (devices, len) = (properties.devices as usize, properties.len);
        granular_size(len)?;
        ensure!(len <= MEMORY, OUT_OF_MEMORY, "no device has {len} bytes");
        let label = Label::new(Content::Multicast { devices }, len, is_shareable);
        OPEN.find_or(label, || {
            Multicast::new(label, devices, label.create_file()?)
        })
    }

    pub(crate) fn add_to_multicast(&self, handle: Handle, ordinal: i32) -> Result {
        let (object, physical) = (self.multicast(handle)?, self.physical(ordinal)?);
        object.change(&Change::Add { physical })
    }

    pub(crate) fn unbind(&self, handle: Handle, ordinal: i32, offset: usize, len: usize) -> Result {
        let (object, physical) = (self.multicast(handle)?, self.physical(ordinal)?);
        let range = fitting(offset, len, object.label, "multicast object")?;
        object.change(&Change::Unbind { physical, range })
    }
}

impl Call {
    /// Waits until every device is added. Where a real driver would hang, this runs out of patience.
    pub(super) fn await_team(&mut self, object: &Multicast) -> Result {
        let (start, patience) = (Instant::now(), self.settings.patience);
        loop {
            let added = object.with_team(|team, _| Ok(team.members.len()))?;
            if added == object.devices {
                return Ok(());
            }
            ensure!(
                start.elapsed() < patience,
                ILLEGAL_STATE,
                "deadlock: this call waits for the multicast object's {} devices, and it has only {added}",
                object.devices
            );
            self.unlocked(|| thread::sleep(Duration::from_millis(1)))?;
        }
    }

    /// The object and the memory each come with an offset.
    pub(crate) fn bind(
        &mut self,
        (object, offset): (Handle, usize),
        (memory, memory_offset): (Handle, usize),
        len: usize,
        flags: u64,
    ) -> Result {
        no_flags(flags)?;
        let (object, memory) = (self.multicast(object)?, self.memory(memory)?);
        granular_size(len)?;
        let range = fitting(offset, len, object.label, "multicast object")?;
        fitting(memory_offset, len, memory.label, "memory")?;
        ensure!(
            memory.label.is_shareable || !object.label.is_shareable,
            INVALID_VALUE,
            "a shareable multicast object binds only shareable memory"
        );
        self.await_team(&object)?;
        let physical = memory.physical;
        object.check_member(physical)?;
        object.with_team(|team, held| {
            team.change(&Change::Bind(Binding {
                physical,
                range,
                memory: memory.label,
                memory_offset,
                binder: memory.descriptor(),
            }))?;
            held.push(memory);
            Ok(())
        })
    }
}
