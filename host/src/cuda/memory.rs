//! Where a GPU rank's connections lie: in its arena, a peer's, or pinned host memory.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys;
use roundel_transports::{Allocation, ErrorKind, Export, Fault, Memory, Settings, Ticket};
use rustc_hash::FxHashMap;

use super::Device;
use super::arena::{Arena, Slab};
use super::driver::{Attempt, Current, Handle, output};
use super::retire::{Deferred, lock};
use crate::Protocol;

/// A slab holds this many connections of each protocol.
const CONNECTIONS_PER_SLAB: usize = 8;

#[derive(Debug)]
pub(super) struct DeviceMemory {
    arena: Mutex<Arena>,
    /// Peers' slabs, by IPC handle.
    imports: Mutex<FxHashMap<Vec<u8>, Allocation>>,
    device: Arc<Device>,
}

impl DeviceMemory {
    pub fn new(device: &Arc<Device>, settings: &Settings) -> Result<Self, Fault> {
        let lens = Protocol::ALL
            .iter()
            .map(|&protocol| settings.connection_len(protocol));
        let connections = if settings.ranks > 1 {
            CONNECTIONS_PER_SLAB
        } else {
            0
        };
        let slab_len = (connections * lens.sum::<usize>()).clamp(1, 128 << 20);
        Ok(Self {
            arena: Mutex::new(Arena::new(device, slab_len)?),
            imports: Mutex::default(),
            device: Arc::clone(device),
        })
    }

    fn take(
        &self,
        len: usize,
        initial: &[u8],
        for_ipc: bool,
    ) -> Result<(Allocation, Arc<Slab>), Fault> {
        let (slab, offset) = lock(&self.arena).take(&self.device, len, for_ipc)?;
        let (address, initial) = (
            slab.address + offset as u64,
            &initial[..initial.len().min(len)],
        );
        if !initial.is_empty() {
            self.device.upkeep(|stream| {
                // SAFETY: the bytes fit the allocation, and stay until the stream has copied them.
                unsafe {
                    sys::cuMemcpyHtoDAsync_v2(
                        address,
                        initial.as_ptr().cast(),
                        initial.len(),
                        stream,
                    )
                }
                .trying_to("copy to the GPU")
            })?;
        }
        let owner = Arc::clone(&slab);
        Ok((Allocation { address, owner }, slab))
    }

    fn open(&self, handle: &[u8], lease: OwnedFd) -> Result<Allocation, Fault> {
        let reserved = bytemuck::try_pod_read_unaligned(handle)
            .map_err(|_| Fault::new(ErrorKind::Internal, "a peer's IPC handle is damaged"))?;
        let _current = Current::for_upkeep(&self.device.context)?;
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: it writes the address.
        let address = unsafe {
            output(|address| {
                sys::cuIpcOpenMemHandle_v2(address, sys::CUipcMemHandle { reserved }, flags)
            })
        }
        .trying_to("map a peer's GPU memory (forcing the SHM transport avoids this)")?;
        let owner = Arc::new(Deferred::new(&self.device.context, None, move || {
            let _until_closed = lease;
            // SAFETY: whoever used the mapping held this.
            unsafe { sys::cuIpcCloseMemHandle(address) }
        }));
        Ok(Allocation { address, owner })
    }
}

impl Memory for DeviceMemory {
    fn allocate(&self, len: usize, initial: &[u8]) -> Result<Allocation, Fault> {
        Ok(self.take(len, initial, false)?.0)
    }

    fn export(&self, len: usize, initial: &[u8]) -> Result<Export, Fault> {
        let (allocation, slab) = self.take(len, initial, true)?;
        let _current = Current::for_upkeep(&self.device.context)?;
        // SAFETY: it writes the handle.
        let handle = unsafe { output(|handle| sys::cuIpcGetMemHandle(handle, slab.address)) }
            .trying_to("share GPU memory with a peer (forcing the SHM transport avoids this)")?;
        Ok(Export {
            ticket: Ticket {
                handle: bytemuck::bytes_of(&handle.reserved).to_vec(),
                offset: allocation.address - slab.address,
            },
            allocation,
            file: (slab.lease.clone())
                .ok_or_else(|| Fault::new(ErrorKind::Internal, "a slab for IPC has no lease"))?,
        })
    }

    fn import(&self, ticket: &Ticket, file: OwnedFd, _: usize) -> Result<Allocation, Fault> {
        let mut imports = lock(&self.imports);
        let mut slab = match imports.get(&ticket.handle) {
            Some(slab) => slab.clone(),
            None => self.open(&ticket.handle, file)?,
        };
        imports.insert(ticket.handle.clone(), slab.clone());
        slab.address += ticket.offset;
        Ok(slab)
    }

    fn adopt(&self, host: Allocation, len: usize) -> Result<Allocation, Fault> {
        let _current = Current::for_upkeep(&self.device.context)?;
        let start = Handle(std::ptr::with_exposed_provenance_mut(host.address as usize));
        let flags = sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the memory stays mapped until it has been unregistered.
        unsafe { sys::cuMemHostRegister_v2(start.0, len, flags) }
            .trying_to(&format!("pin {len} bytes of host memory"))?;
        let owner = Arc::new(Deferred::new(&self.device.context, None, move || {
            let _until_unregistered = host;
            // SAFETY: whoever used the memory held this.
            unsafe { sys::cuMemHostUnregister(start.get()) }
        }));
        // SAFETY: it writes the address.
        let address =
            unsafe { output(|address| sys::cuMemHostGetDevicePointer_v2(address, start.0, 0)) }
                .trying_to("map host memory on the GPU")?;
        Ok(Allocation { address, owner })
    }
}
