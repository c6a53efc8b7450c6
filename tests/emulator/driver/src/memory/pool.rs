//! The stream-ordered allocator's pools: who may reach them, and their passage between processes.

use std::fs::File;
use std::os::fd::IntoRawFd;

use super::allocation::Kind;
use super::calls::AccessDescription;
use super::directory::Directory;
use super::object::by_descriptor;
use super::shareable::{Content, Descriptor, Label, is_shareable};
use crate::abi::{Handle, In, Out};
use crate::driver::Driver;
use crate::error::{Result, bail, ensure, error, no_flags};
use crate::settings::Link;

/// A device's default pool has this handle plus its ordinal.
const FIRST_POOL: Handle = 0x100;
const READ_AND_WRITE: u32 = 3;
/// `CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL`.
const DEVICE_OF_POINTER: u32 = 9;
/// `CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE`.
const POOL_OF_POINTER: u32 = 17;

/// `CUmemPoolProps`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct PoolProperties {
    allocation_type: u32,
    handle_types: u32,
    location: [i32; 2],
    /// Windows attributes, a size limit, a usage and reserved bytes.
    rest: [u64; 9],
}

pub(super) enum Pool {
    Private {
        device: usize,
    },
    Shareable {
        device: usize,
        label: Label,
        file: File,
        /// The bytes that have been freed. The manual says that such a pool does not give them back.
        kept: usize,
    },
    Imported {
        physical: u32,
        label: Label,
    },
}

impl Pool {
    pub(super) fn label(&self) -> Option<Label> {
        match *self {
            Self::Private { .. } => None,
            Self::Shareable { label, .. } | Self::Imported { label, .. } => Some(label),
        }
    }
}

impl Directory {
    /// The freed bytes that a pool keeps, if it is of that kind.
    pub(super) fn kept_by(&mut self, pool: Option<Handle>) -> Option<&mut usize> {
        match self.pools.get_mut(&pool?)? {
            Pool::Shareable { kept, .. } => Some(kept),
            _ => None,
        }
    }

    pub(super) fn kept_on(&self, wanted: usize) -> usize {
        let kept = |pool: &Pool| match *pool {
            Pool::Shareable { device, kept, .. } if device == wanted => kept,
            _ => 0,
        };
        self.pools.values().map(kept).sum()
    }
}

impl Driver {
    pub(crate) fn default_pool(&self, ordinal: i32) -> Result<Handle> {
        ensure!(
            self.settings.has_pools,
            NOT_SUPPORTED,
            "this machine has no memory pools"
        );
        Ok(FIRST_POOL + self.device(ordinal)?)
    }

    pub(crate) fn current_pool(&self, ordinal: i32) -> Result<Handle> {
        let chosen = Directory::read()
            .current_pools
            .get(&self.device(ordinal)?)
            .copied();
        chosen.map_or_else(|| self.default_pool(ordinal), Ok)
    }

    pub(crate) fn set_current_pool(&self, ordinal: i32, pool: Handle) -> Result {
        let (device, _) = self.pool_to_allocate_from(pool)?;
        ensure!(
            device == self.device(ordinal)?,
            INVALID_VALUE,
            "the pool is device {device}'s"
        );
        Directory::write().current_pools.insert(device, pool);
        Ok(())
    }

    fn inspect_pool<T>(&self, pool: Handle, look: impl FnOnce(&Pool) -> Result<T>) -> Result<T> {
        let device = pool.wrapping_sub(FIRST_POOL);
        if device < self.settings.visible.len() {
            return look(&Pool::Private { device });
        }
        let missing = || error!(INVALID_VALUE, "{pool:#x} is not a memory pool");
        look(Directory::read().pools.get(&pool).ok_or_else(missing)?)
    }

    /// A pool's device, and whether it can be shared.
    pub(super) fn pool_to_allocate_from(&self, pool: Handle) -> Result<(usize, bool)> {
        self.inspect_pool(pool, |pool| match *pool {
            Pool::Private { device } => Ok((device, false)),
            Pool::Shareable { device, .. } => Ok((device, true)),
            Pool::Imported { .. } => bail!(INVALID_VALUE, "an imported pool cannot allocate"),
        })
    }

    pub(super) fn imported_pool(&self, pool: Handle) -> Result<Label> {
        self.inspect_pool(pool, |found| match *found {
            Pool::Imported { label, .. } => Ok(label),
            _ => bail!(INVALID_VALUE, "{pool:#x} is not an imported pool"),
        })
    }

    /// The physical device that holds a pool's memory.
    fn pool_owner(&self, pool: Handle) -> Result<u32> {
        self.inspect_pool(pool, |pool| match *pool {
            Pool::Private { device } | Pool::Shareable { device, .. } => {
                Ok(self.settings.visible[device])
            }
            Pool::Imported { physical, .. } => Ok(physical),
        })
    }

    fn add_pool(&mut self, pool: Pool) -> Handle {
        let handle = self.new_handle();
        Directory::write().pools.insert(handle, pool);
        handle
    }

    pub(crate) fn create_pool(&mut self, properties: PoolProperties) -> Result<Handle> {
        ensure!(
            properties.allocation_type == 1,
            INVALID_VALUE,
            "the type must be CU_MEM_ALLOCATION_TYPE_PINNED"
        );
        ensure!(
            properties.rest == [0; 9],
            NOT_SUPPORTED,
            "the emulator's pools have no size limit or usage"
        );
        let device = self.located(properties.location)?;
        self.default_pool(device as i32)?;
        if !is_shareable(properties.handle_types.into())? {
            return Ok(self.add_pool(Pool::Private { device }));
        }
        let physical = self.settings.visible[device];
        let label = Label::new(Content::Pool { physical }, 0, true);
        let file = label.create_file()?;
        Ok(self.add_pool(Pool::Shareable {
            device,
            label,
            file,
            kept: 0,
        }))
    }

    /// Its allocations live on, and keep their access.
    pub(crate) fn destroy_pool(&self, pool: Handle) -> Result {
        let mut directory = Directory::write();
        ensure!(
            directory.pools.remove(&pool).is_some(),
            INVALID_VALUE,
            "{pool:#x} is not a pool that was created or imported"
        );
        directory
            .current_pools
            .retain(|_, current| *current != pool);
        Ok(())
    }

    /// Gives the caller a descriptor to close.
    pub(crate) fn export_pool(
        &self,
        out: Out<i32>,
        pool: Handle,
        handle_type: u32,
        flags: u64,
    ) -> Result {
        no_flags(flags)?;
        by_descriptor(handle_type)?;
        out.set(-1)?;
        self.inspect_pool(pool, |found| match found {
            Pool::Shareable { file, .. } => out.set(Descriptor::of(file).open()?.into_raw_fd()),
            _ => bail!(
                INVALID_VALUE,
                "{pool:#x} was not created with that handle type"
            ),
        })
    }

    /// The descriptor travels in a pointer's place, and stays the caller's.
    pub(crate) fn import_pool(
        &mut self,
        number: usize,
        handle_type: u32,
        flags: u64,
    ) -> Result<Handle> {
        no_flags(flags)?;
        by_descriptor(handle_type)?;
        match Descriptor::own(i32::try_from(number).unwrap_or(-1)).label() {
            Some(
                label @ Label {
                    content: Content::Pool { physical },
                    ..
                },
            ) => {
                self.settings.check_permitted(physical)?;
                Ok(self.add_pool(Pool::Imported { physical, label }))
            }
            _ => bail!(
                INVALID_VALUE,
                "{number} is not a descriptor from cuMemPoolExportToShareableHandle"
            ),
        }
    }

    pub(crate) fn set_pool_access(
        &self,
        pool: Handle,
        descriptions: In<AccessDescription>,
        count: usize,
    ) -> Result {
        let owner = self.pool_owner(pool)?;
        for index in 0..count {
            let AccessDescription { location, flags } = descriptions.at(index)?;
            let device = self.located(location)?;
            let is_own = self.settings.visible[device] == owner;
            match flags {
                READ_AND_WRITE if is_own => {}
                _ if is_own => bail!(INVALID_DEVICE, "a pool's own device always has full access"),
                0 => drop(Directory::write().pool_access.remove(&(device, pool))),
                READ_AND_WRITE => {
                    ensure!(
                        self.settings.link != Link::None,
                        INVALID_DEVICE,
                        "device {device} has no peer access to GPU {owner}"
                    );
                    Directory::write().pool_access.insert((device, pool));
                }
                _ => bail!(
                    INVALID_VALUE,
                    "a pool's access is none or read-write, not {flags}"
                ),
            }
        }
        Ok(())
    }

    pub(crate) fn pool_access(&self, pool: Handle, location: [i32; 2]) -> Result<u32> {
        let (owner, device) = (self.pool_owner(pool)?, self.located(location)?);
        let is_open = self.settings.visible[device] == owner
            || Directory::read().pool_access.contains(&(device, pool));
        Ok(if is_open { READ_AND_WRITE } else { 0 })
    }

    /// A graph's allocation has the access that its pool had at its capture. This gives a handle that stands for that.
    pub(super) fn copy_pool_access(&mut self, pool: Handle) -> Handle {
        let (copy, access) = (self.new_handle(), &mut Directory::write().pool_access);
        let devices = Vec::from_iter(access.iter().filter(|it| it.1 == pool).map(|it| it.0));
        access.extend(devices.into_iter().map(|device| (device, copy)));
        copy
    }

    pub(crate) fn pointer_attribute(
        &self,
        out: Out<Handle>,
        attribute: u32,
        address: u64,
    ) -> Result {
        let directory = Directory::read();
        let allocation = directory.on_device(address).map(|(found, _)| found);
        ensure!(
            allocation.is_some() || directory.window(address).is_some(),
            INVALID_VALUE,
            "{}",
            directory.explain(address)
        );
        let kind = allocation.as_ref().map(|allocation| allocation.kind);
        match (attribute, kind, kind.and_then(Kind::device)) {
            // A graph owns its allocations, so they have no pool.
            (POOL_OF_POINTER, Some(Kind::Pool { of_graph: true, .. }), _) => out.set(0),
            (POOL_OF_POINTER, ..) => out.set(allocation.and_then(|it| it.pool).unwrap_or(0)),
            (DEVICE_OF_POINTER, _, Some(device)) => out.cast().set(device as i32),
            _ => bail!(
                NOT_SUPPORTED,
                "the emulator does not know attribute {attribute} of such a pointer"
            ),
        }
    }
}
