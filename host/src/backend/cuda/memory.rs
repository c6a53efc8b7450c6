//! Where a GPU rank's connections lie: in its arenas, a peer's, or pinned host memory.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use cudarc::driver::{CudaContext, sys};
use roundel_transports::{
    Allocation, Borrower, ErrorKind, Export, Fault, Memory, PoolRequest, Registrable, Settings,
    Ticket,
};
use rustc_hash::FxHashMap;
use rustix::pipe::{PipeFlags, pipe_with};

use super::arena::{Arena, Piece, Source, upload};
use super::bindings::ExportData;
use super::driver::{Attempt, Current, Handle, output};
use super::pool::ExportedPool;
use super::retire::{Deferred, lock};
use super::windows::Windows;
use super::{Device, bindings, pool, retire};
use crate::Protocol;

/// On a GPU without pools, ranks that share a context start with room for this many connections of each protocol.
const RESERVED_CONNECTIONS: usize = 8;

/// Other processes' slabs, by arena and export data. This process's ranks share one import of each, since some drivers
/// do not count repeated imports, and unmap a slab at its first free.
static MAPPED: Mutex<BTreeMap<(u64, ExportData), Weak<Mapping>>> = Mutex::new(BTreeMap::new());

struct Mapping {
    address: u64,
    /// The context that imported it, whose rank may leave first.
    _context: Arc<CudaContext>,
}

#[derive(Debug)]
pub(super) struct DeviceMemory {
    /// For this process.
    private: Mutex<Arena>,
    /// For other processes, once one has asked.
    exports: OnceLock<Result<Exports, Fault>>,
    /// For NICs. The context's ranks share it, so that they keep one reserve between them.
    registrable: Arc<Mutex<Arena>>,
    /// Peers' arenas, by id.
    imports: Mutex<FxHashMap<u64, Import>>,
    pub windows: Windows,
    device: Arc<Device>,
}

#[derive(Debug)]
struct Exports {
    id: u64,
    arena: Mutex<Arena>,
    pool: Arc<ExportedPool>,
    /// The end of a pipe that importers hold. No slab is freed while it is open anywhere.
    allocation: Arc<OwnedFd>,
}

#[derive(Debug)]
struct Import {
    allocation: Arc<OwnedFd>,
    slabs: FxHashMap<ExportData, Allocation>,
}

/// What a ticket's handle holds.
struct SlabName {
    pool: u64,
    arena: u64,
    export: ExportData,
}

impl SlabName {
    fn encode(&self) -> Vec<u8> {
        [
            &self.pool.to_le_bytes()[..],
            &self.arena.to_le_bytes(),
            &self.export,
        ]
        .concat()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (pool, rest) = bytes.split_first_chunk()?;
        let (arena, export) = rest.split_first_chunk()?;
        Some(Self {
            pool: u64::from_le_bytes(*pool),
            arena: u64::from_le_bytes(*arena),
            export: export.try_into().ok()?,
        })
    }
}

impl Exports {
    fn new(device: &Device) -> Result<Self, Fault> {
        let (watched, allocation) = pipe_with(PipeFlags::CLOEXEC).map_err(|error| {
            Fault::new(ErrorKind::System, format!("cannot open a pipe: {error}"))
        })?;
        let pool = device.pools.exported()?;
        Ok(Self {
            id: pool::unique_id(),
            arena: Mutex::new(Arena::new(Source::Exported(
                Arc::clone(&pool.pool),
                Arc::new(watched),
            ))),
            pool,
            allocation: Arc::new(allocation),
        })
    }

    fn export(&self, piece: &Piece) -> Export {
        let name = SlabName {
            pool: self.pool.id,
            arena: self.id,
            export: piece.slab.export,
        };
        Export {
            allocation: piece.allocation(),
            ticket: Ticket {
                handle: name.encode(),
                offset: piece.offset as u64,
            },
            file: Arc::clone(&self.allocation),
        }
    }
}

impl DeviceMemory {
    pub(super) fn new(device: &Arc<Device>) -> Self {
        let pool = device.pools.private.clone();
        Self {
            private: Mutex::new(Arena::new(pool.map_or(Source::Driver, Source::Pool))),
            exports: OnceLock::new(),
            registrable: device.pools.registrable(),
            imports: Mutex::default(),
            windows: Windows::new(&device.context),
            device: Arc::clone(device),
        }
    }

    /// Without pools, allocating waits for the context's kernels, and those may be waiting for a rank that shares it.
    /// No other rank has connections in such a GPU's memory.
    pub(super) fn reserve_for_sharing(&self, settings: &Settings) -> Result<(), Fault> {
        if self.device.pools.private.is_some() {
            return Ok(());
        }
        let lens = Protocol::ALL
            .iter()
            .map(|&protocol| settings.fifo(protocol).size());
        let len = (RESERVED_CONNECTIONS * lens.sum::<usize>()).min(128 << 20);
        (self.device).between_kernels(|| lock(&self.private).reserve(&self.device, len))
    }

    fn exports_so_far(&self) -> Option<&Exports> {
        self.exports.get()?.as_ref().ok()
    }

    fn fill(&self, piece: &Piece, len: usize, initial: &[u8]) -> Result<(), Fault> {
        let (address, initial) = (
            piece.allocation().address,
            &initial[..initial.len().min(len)],
        );
        if initial.is_empty() {
            return Ok(());
        }
        // SAFETY: the bytes fit the piece, and stay until the upkeep has ended.
        (self.device).upkeep(|stream| unsafe { upload(address, initial, stream) })
    }

    fn import_slab(
        &self,
        mut name: SlabName,
        allocation: Arc<OwnedFd>,
        ask: PoolRequest<'_>,
    ) -> Result<Allocation, Fault> {
        let pool = self.device.pools.imported(name.pool, ask)?;
        let (_current, key) = (
            Current::for_upkeep(&self.device.context)?,
            (name.arena, name.export),
        );
        let mut mapped = lock(&MAPPED);
        let mapping = match mapped.get(&key).and_then(Weak::upgrade) {
            Some(mapping) => mapping,
            None => {
                // SAFETY: the pool is alive, and it writes the address.
                let address = unsafe {
                    output(|address| {
                        bindings::cuMemPoolImportPointer(
                            address,
                            pool.handle.0,
                            &raw mut name.export,
                        )
                    })
                };
                let mapping = Arc::new(Mapping {
                    address: address.trying_to(pool::MAP)?,
                    _context: Arc::clone(&self.device.context),
                });
                mapped.insert(key, Arc::downgrade(&mapping));
                mapping
            }
        };
        let address = mapping.address;
        let owner = Arc::new(Deferred::new(&self.device.context, None, move || {
            let (_until_freed, mut mapped) = ((pool, allocation), lock(&MAPPED));
            Arc::into_inner(mapping).map_or(sys::CUresult::CUDA_SUCCESS, |_last| {
                mapped.remove(&key);
                // SAFETY: whoever used the mapping held it.
                unsafe { sys::cuMemFree_v2(address) }
            })
        }));
        Ok(Allocation { address, owner })
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // Another rank may keep the arena. One that has it locked is about to grow it, and the next to leave sheds.
        if let Ok(mut arena) = self.registrable.try_lock() {
            arena.shed();
        }
    }
}

impl Memory for DeviceMemory {
    fn allocate(&self, len: usize, initial: &[u8]) -> Result<Allocation, Fault> {
        let take = || lock(&self.private).take(&self.device, len);
        let at_hand = lock(&self.private).take_at_once(len);
        let piece = match at_hand {
            Some(piece) => piece,
            None if self.device.pools.private.is_some() => take()?,
            None => self.device.between_kernels(take)?,
        };
        self.fill(&piece, len, initial).map(|()| piece.allocation())
    }

    fn export(&self, len: usize, initial: &[u8]) -> Result<Export, Fault> {
        let exports = self.exports.get_or_init(|| Exports::new(&self.device));
        let exports = exports.as_ref().map_err(Fault::clone)?;
        let piece = lock(&exports.arena).take(&self.device, len)?;
        self.fill(&piece, len, initial)
            .map(|()| exports.export(&piece))
    }

    fn export_at_once(&self, len: usize) -> Option<Export> {
        let exports = self.exports_so_far()?;
        let piece = exports.arena.try_lock().ok()?.take_at_once(len)?;
        Some(exports.export(&piece))
    }

    fn pool(&self) -> Option<Arc<OwnedFd>> {
        Some(Arc::clone(&self.exports_so_far()?.pool.file))
    }

    fn import(
        &self,
        ticket: &Ticket,
        file: OwnedFd,
        _: usize,
        pool: PoolRequest<'_>,
    ) -> Result<Allocation, Fault> {
        let name = SlabName::decode(&ticket.handle)
            .ok_or_else(|| Fault::new(ErrorKind::Internal, "a peer's IPC handle is damaged"))?;
        let mut imports = lock(&self.imports);
        let Import { allocation, slabs } = imports.entry(name.arena).or_insert_with(|| Import {
            allocation: Arc::new(file),
            slabs: FxHashMap::default(),
        });
        let mut allocation = match slabs.entry(name.export) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => new
                .insert(self.import_slab(name, Arc::clone(allocation), pool)?)
                .clone(),
        };
        allocation.address += ticket.offset;
        Ok(allocation)
    }

    fn borrower(&self) -> Option<&dyn Borrower> {
        Some(&self.windows)
    }

    fn reserve_for_rdma(&self, len: usize) -> Result<(), Fault> {
        let lack = len.saturating_sub(lock(&self.registrable).shed());
        if lack > 0 {
            // Allocating can wait for a kernel whose peer needs a connection from this arena, so it is not locked.
            let mut more = Arena::new(Source::Registrable);
            (self.device).between_kernels(|| more.reserve(&self.device, lack))?;
            lock(&self.registrable).absorb(more);
        }
        Ok(())
    }

    fn allocate_for_rdma(&self, len: usize, patience: Duration) -> Result<Registrable, Fault> {
        if let Some(piece) = lock(&self.registrable).take_at_once(len) {
            return Ok(piece.registrable());
        }
        let _no_launch = retire::await_idle(&self.device.context, patience).ok_or_else(|| {
            let message = format!("the GPU's kernels have not paused for {patience:?}, so no more of its memory could be allocated");
            Fault::new(ErrorKind::System, message)
        })?;
        Ok(lock(&self.registrable)
            .take(&self.device, len)?
            .registrable())
    }

    fn adopt(&self, host: Allocation, len: usize) -> Result<Allocation, Fault> {
        let _current = Current::for_upkeep(&self.device.context)?;
        let start = Handle(std::ptr::with_exposed_provenance_mut(host.address as usize));
        let flags = sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the memory stays mapped until it has been unregistered.
        let register = || unsafe { sys::cuMemHostRegister_v2(start.get(), len, flags) };
        (self.device.between_kernels(register))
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

#[cfg(test)]
mod tests {
    use gpu_emulator::testing::Emulator;

    use super::*;
    use crate::Config;

    #[test]
    #[cfg_attr(not(roundel_has_ptx), ignore = "needs PTX")]
    fn memory_for_a_nic_never_waits_in_the_driver_for_a_spinning_kernel() {
        const LEN: usize = 2 << 20;
        Emulator::new().devices(2).run(|| {
            let contexts = [0, 1].map(|ordinal| crate::backend::cuda::context(ordinal).unwrap());
            let comms = Config::new().init_all_cuda(&contexts).unwrap();
            let memory = DeviceMemory::new(&Device::of(&contexts[0]).unwrap());
            let barrier = |rank: usize| {
                comms[rank]
                    .barrier(&contexts[rank].default_stream())
                    .unwrap()
            };
            memory.reserve_for_rdma(LEN).unwrap();

            barrier(0);
            let briefly = Duration::from_millis(20);
            // Another communicator of the context finds the reserve made, and so does not wait either.
            let other = DeviceMemory::new(&Device::of(&contexts[0]).unwrap());
            other.reserve_for_rdma(LEN).unwrap();
            let halves =
                [&memory, &other].map(|own| own.allocate_for_rdma(LEN / 2, briefly).unwrap());
            assert_eq!(
                halves.map(|(_, dma_buf)| dma_buf.unwrap().offset),
                [0, LEN as u64 / 2]
            );
            let fault = memory.allocate_for_rdma(LEN, briefly).unwrap_err();
            assert!(fault.message.contains("have not paused"), "{fault}");
            barrier(1);
            assert!(
                memory
                    .allocate_for_rdma(LEN, Duration::from_secs(100))
                    .is_ok()
            );
        });
    }
}
