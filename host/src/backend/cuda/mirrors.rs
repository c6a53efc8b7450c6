//! Runs calls that name host memory on a GPU, by way of copies of that memory there.

use std::cell::{OnceCell, RefCell};
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, result, sys};
use roundel_device::arch::cpu::registration::Span;
use roundel_transports::Fault;

use super::driver::{Attempt, Current, Handle};
use super::retire::Deferred;
use super::{SharedMemory, device_span};
use crate::{Call, Error, ErrorKind, Result};

/// The driver's alignment. A copy lies as far from a multiple of this as its original.
const ALIGNMENT: usize = 256;
const PAGE: usize = 4096;
/// Room in the shared memory for the spaces between a few copies.
const SHARED_SLACK: usize = 16 * PAGE;

pub(crate) struct Mirrors {
    mirrors: RefCell<Vec<Mirror>>,
    /// Where the copies lie that peers can reach, and its bytes.
    shared: OnceCell<(SharedMemory, usize)>,
    stream: Arc<CudaStream>,
    _stream: Deferred,
}

struct Mirror {
    host: Range<usize>,
    address: u64,
    /// `None` for a copy in the shared memory.
    allocation: Option<u64>,
}

impl Mirrors {
    pub(crate) fn new(context: &Arc<CudaContext>) -> Result<Self> {
        // Not cudarc's `new_stream`, which can wait for the kernel of a rank that shares the context.
        let stream = Current::for_upkeep(context).and_then(|_current| {
            result::stream::create(result::stream::StreamKind::NonBlocking)
                .trying_to("create a stream")
        });
        let stream = Handle(stream.map_err(Error::from_fault)?);
        // SAFETY: the stream is the context's, and is destroyed only after this value.
        unsafe {
            Ok(Self {
                mirrors: RefCell::default(),
                shared: OnceCell::new(),
                stream: context.wrap_borrowed_stream(stream.0),
                _stream: Deferred::new(context, None, move || {
                    sys::cuStreamDestroy_v2(stream.get())
                }),
            })
        }
    }

    pub(super) fn context(&self) -> &Arc<CudaContext> {
        self.stream.context()
    }

    pub(super) fn stream(&self) -> sys::CUstream {
        self.stream.cu_stream()
    }

    /// Enqueues work on the stream, and waits for it.
    fn perform<T>(&self, work: impl FnOnce(sys::CUstream) -> Result<T, Fault>) -> Result<T> {
        let stream = self.stream.cu_stream();
        let outcome = Current::enter(self.context()).and_then(|_current| {
            let outcome = work(stream);
            // SAFETY: the stream is alive.
            unsafe { sys::cuStreamSynchronize(stream) }.trying_to("finish the work on the GPU")?;
            outcome
        });
        outcome.map_err(Error::from_fault)
    }

    pub(crate) fn mirror(&self, memory: &[u8]) -> Result<()> {
        let (start, is_ordered) = (memory.as_ptr().addr(), self.context().has_async_alloc());
        let len = (start % ALIGNMENT + memory.len()).max(1);
        let allocation = self.perform(|stream| {
            // SAFETY: the stream is alive, and the memory is written before it is read.
            unsafe {
                if is_ordered {
                    result::malloc_async(stream, len)
                } else {
                    result::malloc_sync(len)
                }
            }
            .trying_to(&format!("allocate {len} bytes on the GPU"))
        })?;
        let host = start..start + memory.len();
        let address = allocation + (start % ALIGNMENT) as u64;
        self.mirrors.borrow_mut().push(Mirror {
            host,
            address,
            allocation: Some(allocation),
        });
        Ok(())
    }

    /// Makes room for [`Self::mirror_shared`], unless it has some, and gives its address.
    pub(crate) fn reserve_shared(&self, len: usize) -> Result<u64> {
        let len = len + SHARED_SLACK;
        let (memory, _) = match self.shared.get() {
            Some(shared) => shared,
            None => {
                let memory = SharedMemory::new(self.context(), len)?;
                self.shared.get_or_init(|| (memory, len))
            }
        };
        Ok(memory.address())
    }

    /// [`Self::mirror`] in the shared memory, if that has room. Ranks that mirror equally long buffers put the byte
    /// `anchor`, which is in the first page, at one offset; unless they leave different `gap`s.
    pub(crate) fn mirror_shared(&self, memory: &[u8], anchor: usize, gap: usize) -> Result<()> {
        let (start, mut mirrors) = (memory.as_ptr().addr(), self.mirrors.borrow_mut());
        let earlier = mirrors.iter().filter(|mirror| mirror.allocation.is_none());
        let used: usize = earlier
            .map(|mirror| mirror.host.len().next_multiple_of(PAGE) + 3 * PAGE)
            .sum();
        let offset = used + PAGE + gap % PAGE + (start + anchor) % 16 - anchor;
        match self.shared.get() {
            Some((shared, len)) if offset + memory.len() <= *len => {
                let (host, address) = (
                    start..start + memory.len(),
                    shared.address() + offset as u64,
                );
                mirrors.push(Mirror {
                    host,
                    address,
                    allocation: None,
                });
                Ok(())
            }
            _ => {
                drop(mirrors);
                self.mirror(memory)
            }
        }
    }

    pub(crate) fn mirror_count(&self) -> usize {
        self.mirrors.borrow().len()
    }

    /// Frees all the copies but the first `kept`. No call that has failed may still hold the stream.
    pub(crate) fn forget(&self, kept: usize) -> Result<()> {
        let context = self.context();
        self.perform(|stream| {
            let forgotten = self.mirrors.borrow_mut().split_off(kept);
            for allocation in forgotten.into_iter().filter_map(|mirror| mirror.allocation) {
                // SAFETY: only this stream has used it, and it is now idle or frees it in order.
                unsafe {
                    if context.has_async_alloc() {
                        sys::cuMemFreeAsync(allocation, stream).trying_to("free GPU memory")?;
                    } else {
                        sys::cuStreamSynchronize(stream).trying_to("free GPU memory")?;
                        drop(Deferred::new(context, None, move || {
                            sys::cuMemFree_v2(allocation)
                        }));
                    }
                }
            }
            Ok(())
        })
    }

    fn locate(&self, start: *const u8, len: usize) -> Result<u64> {
        let (start, mirrors) = (start.addr(), self.mirrors.borrow());
        match mirrors
            .iter()
            .find(|mirror| mirror.host.start <= start && start + len <= mirror.host.end)
        {
            Some(Mirror { host, address, .. }) => Ok(address + (start - host.start) as u64),
            None if len == 0 => Ok(0),
            None => Err(Error::new(
                ErrorKind::Internal,
                "a buffer has no copy on the GPU",
            )),
        }
    }

    pub(crate) fn upload(&self, bytes: &[u8]) -> Result<()> {
        let copy = self.locate(bytes.as_ptr(), bytes.len())?;
        self.perform(|stream| {
            // SAFETY: both hold this many bytes until the copy has ended.
            unsafe { result::memcpy_htod_async(copy, bytes, stream) }.trying_to("copy to the GPU")
        })
    }

    pub(crate) fn download(&self, bytes: &mut [u8]) -> Result<()> {
        let copy = self.locate(bytes.as_ptr(), bytes.len())?;
        self.perform(|stream| {
            // SAFETY: as for `upload`.
            unsafe { result::memcpy_dtoh_async(bytes, copy, stream) }.trying_to("copy from the GPU")
        })
    }

    /// The same call, on the copies of its buffers.
    pub(crate) fn call<'b>(&self, mut call: Call<'b>) -> Result<Call<'b>> {
        let copy = |span: Span| {
            Ok::<_, Error>(device_span(
                self.locate(span.start(), span.size())?,
                span.size(),
            ))
        };
        (call.buffers.input, call.buffers.output) =
            (copy(call.buffers.input)?, copy(call.buffers.output)?);
        for buffer in (call.attached.iter_mut()).flat_map(|attached| attached.operands.buffers()) {
            buffer.address = self.locate(buffer.bytes().cast(), buffer.len)? as usize;
        }
        call.stream.handle = self.stream() as usize;
        Ok(call)
    }
}

/// Device memory that is made and freed in the order of a stream.
pub(crate) struct StreamMemory {
    context: Arc<CudaContext>,
    stream: sys::CUstream,
    pub address: u64,
}

impl StreamMemory {
    /// # Safety
    ///
    /// The stream is the context's, and outlives the memory. It waits for every use before the memory is dropped.
    pub(crate) unsafe fn new(
        context: &Arc<CudaContext>,
        stream: usize,
        len: usize,
    ) -> Result<Self> {
        let stream = stream as sys::CUstream;
        let address = Current::enter(context).and_then(|_current| {
            // SAFETY: the caller's promise.
            unsafe { result::malloc_async(stream, len) }.trying_to(&format!(
                "take {len} bytes from a memory pool, to copy the input of a call in place"
            ))
        });
        Ok(Self {
            context: Arc::clone(context),
            stream,
            address: address.map_err(Error::from_fault)?,
        })
    }
}

impl Drop for StreamMemory {
    fn drop(&mut self) {
        let freed = Current::enter(&self.context).and_then(|_current| {
            // SAFETY: promised to `new`.
            unsafe { result::free_async(self.address, self.stream) }.trying_to("free GPU memory")
        });
        if let Err(fault) = freed {
            tracing::warn!(%fault);
        }
    }
}
