//! The caller's GPUs, used without changing its thread's context.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use roundel::cuda::cudarc::driver::sys;
use roundel::cuda::cudarc::driver::{CudaContext, DriverError, result};
pub use roundel::cuda::is_present;
use roundel::raw::SharedMemory;
use roundel::{Error, ErrorKind};

fn failed(error: DriverError) -> Error {
    Error::new(
        ErrorKind::System,
        format!("the CUDA driver failed: {:?}", error.0),
    )
}

/// The GPU of this thread's context; or the first, as for CUDA's runtime, if it has none.
pub fn current() -> Result<usize, Error> {
    roundel::cuda::device_count()?;
    let Some(own) = result::ctx::get_current().map_err(failed)? else {
        return Ok(0);
    };
    let mut device = 0;
    // SAFETY: it writes one integer.
    unsafe { sys::cuCtxGetDevice(&raw mut device) }
        .result()
        .map_err(failed)?;
    if context(device as usize)?.cu_ctx() != own {
        return Err(Error::invalid(format!(
            "this thread's CUDA context is not the primary one of GPU {device}"
        )));
    }
    Ok(device as usize)
}

/// A GPU's primary context. It is kept for good, since releasing it changes the thread's.
pub fn context(ordinal: usize) -> Result<Arc<CudaContext>, Error> {
    static OPEN: Mutex<BTreeMap<usize, Arc<CudaContext>>> = Mutex::new(BTreeMap::new());
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(context) = open.get(&ordinal) {
        return Ok(Arc::clone(context));
    }
    roundel::cuda::device_count()?;
    let context = keeping_context(|| roundel::cuda::context(ordinal))?;
    open.insert(ordinal, Arc::clone(&context));
    Ok(context)
}

/// Memory on this thread's GPU, which ranks lend each other.
pub fn allocate(len: usize) -> Result<SharedMemory, Error> {
    SharedMemory::new(&context(current()?)?, len)
}

fn keeping_context<T>(work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    let own = result::ctx::get_current()
        .map_err(failed)?
        .unwrap_or(std::ptr::null_mut());
    let outcome = work();
    // SAFETY: it was current a moment ago; null makes none current.
    unsafe { result::ctx::set_current(own) }.map_err(failed)?;
    outcome
}
