//! The memory behind a connection.

use std::os::fd::OwnedFd;
use std::ptr::NonNull;

use memmap2::{MmapOptions, MmapRaw};
use roundel_device::arch::cpu::Mapped;
use rustix::fs::{
    FallocateFlags, MemfdFlags, SealFlags, fallocate, fcntl_add_seals, fstat, memfd_create,
};
use rustix::io::retry_on_intr;

use crate::fault::{ErrorKind, Fault};

/// Zeroed pages, unmapped on drop.
#[derive(Debug)]
pub(crate) struct Region(MmapRaw);

impl Region {
    /// Memory for threads of this process.
    pub fn private(len: usize) -> Result<Self, Fault> {
        let map = MmapOptions::new().len(len).map_anon();
        map.map(|map| Self(map.into()))
            .map_err(|error| Fault::system(&format!("map {len} bytes"), error))
    }

    /// Memory that another process can map from the descriptor.
    ///
    /// It has no name, so nothing is left behind by a kill, and the size of `/dev/shm` does not limit it. Its
    /// pages are reserved now, so running out is an error here and never a SIGBUS later.
    pub fn shareable(len: usize) -> Result<(Self, OwnedFd), Fault> {
        let create = || {
            let file = memfd_create("roundel", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            retry_on_intr(|| fallocate(&file, FallocateFlags::empty(), 0, len as u64))?;
            fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW).map(|()| file)
        };
        let file = create().map_err(|error| {
            Fault::system(&format!("reserve {len} bytes of shared memory"), error)
        })?;
        Ok((Self::import(&file, len)?, file))
    }

    /// Maps a peer's [`Self::shareable`] memory.
    pub fn import(file: &OwnedFd, len: usize) -> Result<Self, Fault> {
        let size = fstat(file)
            .map_err(|error| Fault::system("measure shared memory", error))?
            .st_size;
        if size as u64 != len as u64 {
            return Err(Fault::new(
                ErrorKind::Mismatch,
                format!("a peer's connection has {size} bytes, not {len}"),
            ));
        }
        let map = MmapOptions::new().len(len).map_raw(file);
        map.map(Self)
            .map_err(|error| Fault::system(&format!("map {len} bytes of shared memory"), error))
    }

    /// # Safety
    ///
    /// The view is used only while this region lives, and only as one end of its connection.
    pub unsafe fn view(&self) -> Mapped {
        // SAFETY: a mapping is page-aligned and never null; the caller vouches for the rest.
        unsafe { Mapped::new(NonNull::new_unchecked(self.0.as_mut_ptr()), self.0.len()) }
    }
}
