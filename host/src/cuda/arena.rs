//! A rank's zeroed device memory, which it takes from the driver in slabs and never reuses.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use cudarc::driver::{result, sys};
use roundel_transports::{ErrorKind, Fault};
use rustix::pipe::{PipeFlags, pipe_with};

use super::Device;
use super::driver::Attempt;
use super::retire::Deferred;

const ALIGNMENT: usize = 256;
/// IPC shares whole pages of this size, which should hold nothing else.
const PAGE: usize = 2 << 20;

#[derive(Debug)]
pub(super) struct Slab {
    pub address: u64,
    len: usize,
    /// Importers hold copies until they have closed the slab. Nothing if IPC cannot share it.
    pub lease: Option<Arc<OwnedFd>>,
    _memory: Deferred,
}

impl Slab {
    fn new(device: &Device, len: usize, for_ipc: bool) -> Result<Self, Fault> {
        let len = len.next_multiple_of(PAGE);
        let pipe = for_ipc.then(|| pipe_with(PipeFlags::CLOEXEC)).transpose();
        let pipe = pipe.map_err(|error| {
            Fault::new(ErrorKind::System, format!("cannot open a pipe: {error}"))
        })?;
        let (watched, lease) = pipe.unzip();
        device.upkeep(|stream| {
            // SAFETY: the stream is alive, and the memory is zeroed before any other use.
            let address = unsafe {
                // `cuMemAlloc` may wait for kernels, but IPC refuses the stream-ordered allocator's memory.
                if !for_ipc && device.context.has_async_alloc() {
                    result::malloc_async(stream, len)
                } else {
                    result::malloc_sync(len)
                }
            };
            let address = address.trying_to(&format!("allocate {len} bytes on the GPU"))?;
            // SAFETY: whoever uses the memory holds the slab.
            let memory = Deferred::new(&device.context, watched, move || unsafe {
                sys::cuMemFree_v2(address)
            });
            // SAFETY: these are the slab's bytes.
            unsafe { sys::cuMemsetD8Async(address, 0, len, stream) }
                .trying_to("zero GPU memory")?;
            Ok(Self {
                address,
                len,
                lease: lease.map(Arc::new),
                _memory: memory,
            })
        })
    }
}

#[derive(Debug)]
pub(super) struct Arena {
    slab_len: usize,
    /// Each with the bytes that it has given out.
    slabs: Vec<(Arc<Slab>, usize)>,
}

impl Arena {
    /// Its first slab serves every purpose, so that most communicators never allocate again.
    pub fn new(device: &Device, slab_len: usize) -> Result<Self, Fault> {
        let slabs = vec![(Arc::new(Slab::new(device, slab_len, true)?), 0)];
        Ok(Self { slab_len, slabs })
    }

    /// A slab, and the offset of `len` fresh bytes in it.
    pub fn take(
        &mut self,
        device: &Device,
        len: usize,
        for_ipc: bool,
    ) -> Result<(Arc<Slab>, usize), Fault> {
        let len = len.next_multiple_of(ALIGNMENT);
        let suits = |(slab, used): &(Arc<Slab>, usize)| {
            slab.len - used >= len && (slab.lease.is_some() || !for_ipc)
        };
        let (slab, used) = match self.slabs.iter().position(suits) {
            Some(index) => &mut self.slabs[index],
            None => {
                let slab = Slab::new(device, len.max(self.slab_len), for_ipc)?;
                self.slabs.push_mut((Arc::new(slab), 0))
            }
        };
        *used += len;
        Ok((Arc::clone(slab), *used - len))
    }
}
