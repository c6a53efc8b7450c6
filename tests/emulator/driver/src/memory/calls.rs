//! Allocating and freeing device memory.

use std::io;
use std::os::fd::IntoRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::{MemfdFlags, memfd_create};

use super::allocation::{Allocation, Kind};
use super::directory::Directory;
use super::pages::Pages;
use crate::abi::Handle;
use crate::context::Context;
use crate::device::MEMORY;
use crate::driver::{Call, Driver};
use crate::error::{Code, Result, bail, ensure, error};
use crate::work::Work;

/// `CUmemAccessDesc`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct AccessDescription {
    pub(super) location: [i32; 2],
    pub(super) flags: u32,
}

fn reserve(
    kind: Kind,
    device: usize,
    pool: Option<Handle>,
    len: usize,
    pages: fn(usize) -> io::Result<Pages>,
) -> Result<Arc<Allocation>> {
    let mut directory = Directory::write();
    directory.check_room(device, len)?;
    let pages = pages(Allocation::footprint(len))
        .map_err(|error| error!(OUT_OF_MEMORY, "the host refused: {error}"))?;
    let mut allocation = Allocation::on_device(kind, len, pages);
    allocation.pool = pool;
    Ok(directory.insert(allocation))
}

/// The device memory that starts at an address.
fn allocated_at(address: u64) -> Result<Arc<Allocation>> {
    match Directory::read().on_device(address) {
        Some((allocation, 0))
            if allocation.kind.device().is_some() || allocation.pool.is_some() =>
        {
            Ok(allocation)
        }
        _ => bail!(
            INVALID_VALUE,
            "{address:#x} is not the start of a live allocation of device memory"
        ),
    }
}

impl Allocation {
    /// Notes a call that frees it, now or later in a stream.
    pub(crate) fn disclaim(&self) -> Result {
        ensure!(
            self.claims.swap(0, SeqCst) > 0,
            INVALID_VALUE,
            "the memory at {:#x} is already freed",
            self.base
        );
        Ok(())
    }
}

impl Call {
    pub(crate) fn allocate(&mut self, len: usize) -> Result<u64> {
        self.current()?;
        ensure!(len > 0, INVALID_VALUE, "the size is zero");
        self.refuse_if_unsafe()?;
        let &mut Context {
            handle: context,
            device,
            ..
        } = self.drain_current()?;
        let allocation = reserve(
            Kind::Device { context, device },
            device,
            None,
            len,
            Pages::exportable,
        )?;
        allocation.activate();
        Ok(allocation.base)
    }

    pub(crate) fn free(&mut self, address: u64) -> Result {
        self.current()?;
        self.refuse_if_unsafe()?;
        if address == 0 {
            return Ok(());
        }
        let allocation = allocated_at(address)?;
        if let (Some(owner), None) = (allocation.kind.context(), allocation.pool) {
            self.drain(owner)?;
        }
        allocation.disclaim()?;
        allocation.release()
    }
}

impl Driver {
    pub(crate) fn allocate_async(
        &mut self,
        len: usize,
        pool: Option<Handle>,
        stream: Handle,
    ) -> Result<u64> {
        let stream = self.stream(stream)?;
        let own = self.context_of(stream)?.device;
        let mut pool = pool.map_or_else(|| self.current_pool(own as i32), Ok)?;
        let (device, is_shareable) = self.pool_to_allocate_from(pool)?;
        if len == 0 {
            return Ok(0);
        }
        let of_graph = self.is_capturing(stream);
        if of_graph {
            pool = self.copy_pool_access(pool);
        }
        let pages = if is_shareable {
            Pages::exportable
        } else {
            Pages::private
        };
        let allocation = reserve(
            Kind::Pool { device, of_graph },
            device,
            Some(pool),
            len,
            pages,
        )?;
        allocation.claims.store(u32::from(!of_graph), SeqCst);
        if let Err(error) = self.submit(stream, Work::Allocate(allocation.clone())) {
            Directory::write().remove(&allocation);
            return Err(error);
        }
        Ok(allocation.base)
    }

    pub(crate) fn free_async(&mut self, address: u64, stream: Handle) -> Result {
        let stream = self.stream(stream)?;
        if address == 0 {
            return Ok(());
        }
        let allocation = allocated_at(address)?;
        if self.is_capturing(stream) {
            let of_graph = matches!(allocation.kind, Kind::Pool { of_graph: true, .. });
            ensure!(
                of_graph,
                INVALID_VALUE,
                "a capture can free only what a graph allocates"
            );
        } else {
            self.refuse_implicit_capture(stream)?;
            allocation.disclaim()?;
        }
        self.submit(stream, Work::Free(allocation)).map(drop)
    }

    pub(crate) fn free_memory(&mut self) -> Result<usize> {
        Ok(MEMORY - Directory::read().used(self.current()?.device))
    }

    /// A descriptor that stands for a dma-buf. No real NIC would take it.
    pub(crate) fn dma_buf(
        &mut self,
        address: u64,
        len: usize,
        kind: u32,
        flags: u64,
    ) -> Result<i32> {
        const PAGE: u64 = 4096;
        let (base, whole) = self.address_range(address)?;
        ensure!(
            kind == 1 && flags == 0,
            INVALID_VALUE,
            "only a plain dma-buf is emulated"
        );
        ensure!(
            (address | len as u64).is_multiple_of(PAGE)
                && address - base + len as u64 <= whole as u64,
            INVALID_VALUE,
            "a dma-buf is whole pages of one allocation"
        );
        let file =
            memfd_create("dma-buf", MemfdFlags::CLOEXEC).map_err(super::shareable::host_refused)?;
        Ok(file.into_raw_fd())
    }

    pub(crate) fn address_range(&mut self, address: u64) -> Result<(u64, usize)> {
        self.current()?;
        if let Some(window) = Directory::read().window(address) {
            return Ok((window.base, window.len));
        }
        let (allocation, _) = Directory::read()
            .on_device(address)
            .ok_or(Code::NOT_FOUND)?;
        Ok((allocation.base, allocation.len))
    }
}
