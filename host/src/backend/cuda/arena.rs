//! Zeroed device memory, which is taken from the driver in slabs and never reused.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use cudarc::driver::{result, sys};
use roundel_transports::{Allocation, DmaBuf, Fault, Registrable};

use super::bindings::ExportData;
use super::driver::{Attempt, descriptor, output};
use super::pool::Pool;
use super::retire::Deferred;
use super::{Device, bindings, pool};

const ALIGNMENT: usize = 256;
/// A GPU's large page.
const SHORTEST_SLAB: usize = 2 << 20;
const LONGEST_SLAB: usize = 64 << 20;
/// A new slab holds this many more of what is being taken, since connections come several at a time.
const TAKEN_TOGETHER: usize = 8;

/// Where an arena's slabs come from.
#[derive(Debug)]
pub(super) enum Source {
    /// `cuMemAlloc`, which can wait for running kernels. Only its memory suits every GPU.
    Driver,
    /// The same, which alone suits every NIC, with a dma-buf of each slab.
    Registrable,
    Pool(Arc<Pool>),
    /// A pool that peers import. They hold the other end of this pipe until they have unmapped the slabs.
    Exported(Arc<Pool>, Arc<OwnedFd>),
}

#[derive(Debug)]
pub(super) struct Slab {
    pub address: u64,
    len: usize,
    /// What another process imports it by. It is all zeros unless the slab's pool is exported.
    pub export: ExportData,
    /// Or why it has none. It is made with the slab, since no kernel is running then.
    dma_buf: Result<Arc<OwnedFd>, String>,
    _memory: Deferred,
}

impl Slab {
    fn new(device: &Device, source: &Source, len: usize) -> Result<Self, Fault> {
        let (pool, allocation) = match source {
            Source::Driver | Source::Registrable => (None, None),
            Source::Pool(pool) => (Some(Arc::clone(pool)), None),
            Source::Exported(pool, allocation) => {
                (Some(Arc::clone(pool)), Some(Arc::clone(allocation)))
            }
        };
        let (zeros, is_exported) = (vec![0; len], allocation.is_some());
        device.upkeep(|stream| {
            // SAFETY: the stream and the pool are alive, and the memory is zeroed before any other use.
            let address = unsafe {
                match &pool {
                    Some(pool) => output(|address| {
                        sys::cuMemAllocFromPoolAsync(address, len, pool.handle.0, stream)
                    }),
                    None => result::malloc_sync(len),
                }
            };
            let address = address.trying_to(&format!("allocate {len} bytes on the GPU"))?;
            let memory = Deferred::new(&device.context, allocation, move || {
                let _until_freed = pool;
                // SAFETY: whoever used the memory held the slab.
                unsafe { sys::cuMemFree_v2(address) }
            });
            // SAFETY: these are the slab's bytes, and the zeros outlive the upkeep.
            unsafe { upload(address, &zeros, stream) }?;
            let mut export = [0; _];
            if is_exported {
                // SAFETY: it writes the data.
                unsafe { bindings::cuMemPoolExportPointer(&raw mut export, address) }
                    .trying_to(pool::SHARE)?;
            }
            let dma_buf = match source {
                // SAFETY: the range is the slab's, and it writes a new descriptor, which is the caller's to close.
                Source::Registrable => unsafe {
                    descriptor("export it", |file| {
                        bindings::cuMemGetHandleForAddressRange(
                            file,
                            address,
                            len,
                            bindings::DMA_BUF,
                            0,
                        )
                    })
                }
                .map(Arc::new)
                .map_err(|fault| fault.message),
                _ => Err(String::new()),
            };
            Ok(Self {
                dma_buf,
                address,
                len,
                export,
                _memory: memory,
            })
        })
    }
}

/// Copies from the host. That is how memory is zeroed too, since a memset can keep later kernels from running beside
/// earlier ones.
///
/// # Safety
///
/// The stream's context is current, the memory at `address` is the caller's, and `bytes` stay until the copy has ended.
pub(super) unsafe fn upload(
    address: u64,
    bytes: &[u8],
    stream: sys::CUstream,
) -> Result<(), Fault> {
    // SAFETY: the caller's promise.
    unsafe { result::memcpy_htod_async(address, bytes, stream) }.trying_to("copy to the GPU")
}

/// Some bytes of a slab.
pub(super) struct Piece {
    pub slab: Arc<Slab>,
    pub offset: usize,
}

impl Piece {
    pub(super) fn allocation(&self) -> Allocation {
        Allocation {
            address: self.slab.address + self.offset as u64,
            owner: self.slab.clone(),
        }
    }

    pub(super) fn registrable(&self) -> Registrable {
        let offset = self.offset as u64;
        let dma_buf = self
            .slab
            .dma_buf
            .clone()
            .map(|file| DmaBuf { file, offset });
        (self.allocation(), dma_buf)
    }
}

#[derive(Debug)]
pub(super) struct Arena {
    source: Source,
    /// Each with the bytes that it has given out.
    slabs: Vec<(Arc<Slab>, usize)>,
}

impl Arena {
    pub(super) fn new(source: Source) -> Self {
        Self {
            source,
            slabs: Vec::new(),
        }
    }

    /// Adds a slab of at least `len` bytes.
    pub(super) fn reserve(&mut self, device: &Device, len: usize) -> Result<(), Fault> {
        let slab = Slab::new(
            device,
            &self.source,
            len.max(1).next_multiple_of(SHORTEST_SLAB),
        )?;
        self.slabs.push((Arc::new(slab), 0));
        Ok(())
    }

    /// Lets go of the slabs that have served and are no longer in use, and gives the bytes that are left to take. It is
    /// for an arena that outlives ranks, whose pieces keep their slabs.
    pub(super) fn shed(&mut self) -> usize {
        let mut is_first_spare = true;
        self.slabs.retain(|(slab, used)| {
            // One that is mostly free stays, so that the other ranks are not left without a reserve.
            let is_idle = Arc::strong_count(slab) == 1;
            !is_idle || *used == 0 || 2 * used <= slab.len && std::mem::take(&mut is_first_spare)
        });
        let rooms = self.slabs.iter().map(|(slab, used)| slab.len - used);
        rooms.filter(|&room| room >= SHORTEST_SLAB).sum()
    }

    pub(super) fn absorb(&mut self, other: Self) {
        self.slabs.extend(other.slabs);
    }

    /// Fresh bytes, or `None` if no slab has room for them. It makes no driver call.
    pub(super) fn take_at_once(&mut self, len: usize) -> Option<Piece> {
        let len = len.next_multiple_of(ALIGNMENT);
        let (slab, used) = (self.slabs.iter_mut()).find(|(slab, used)| slab.len - used >= len)?;
        *used += len;
        Some(Piece {
            slab: Arc::clone(slab),
            offset: *used - len,
        })
    }

    /// Fresh bytes. Each new slab doubles the arena, so that many small connections need few.
    pub(super) fn take(&mut self, device: &Device, len: usize) -> Result<Piece, Fault> {
        loop {
            if let Some(piece) = self.take_at_once(len) {
                return Ok(piece);
            }
            let so_far: usize = self.slabs.iter().map(|(slab, _)| slab.len).sum();
            self.reserve(
                device,
                so_far.max(TAKEN_TOGETHER * len).min(LONGEST_SLAB).max(len),
            )?;
        }
    }
}
