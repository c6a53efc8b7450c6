//! Allocation and registration. Data always passes through FIFOs, so registering a buffer changes nothing.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::Mutex;

use roundel::cuda::cudarc::driver::result;
use roundel_foreign::gpu;

use crate::comm::{Comm, Handle};
use crate::lock;
use crate::status::{Code, Error, Result, entry, invalid, misuse, required};

/// What a window must be aligned to.
const PAGE: usize = 4096;

enum Allocation {
    Host(Layout),
    Gpu(usize),
}

static ALLOCATIONS: Mutex<BTreeMap<usize, Allocation>> = Mutex::new(BTreeMap::new());

fn allocate(len: usize) -> Result<(usize, Allocation)> {
    if gpu::is_present() {
        let ordinal = gpu::current()?;
        // SAFETY: it only allocates.
        let address = gpu::within(ordinal, || unsafe { result::malloc_sync(len) })?;
        return Ok((address as usize, Allocation::Gpu(ordinal)));
    }
    // SAFETY: the length is not zero.
    let made =
        Layout::from_size_align(len, PAGE).map(|layout| (unsafe { alloc::alloc(layout) }, layout));
    match made {
        Ok((start, layout)) if !start.is_null() => {
            Ok((start.expose_provenance(), Allocation::Host(layout)))
        }
        _ => Err(Error {
            code: Code::SystemError,
            message: format!("cannot allocate {len} bytes"),
        }),
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclMemAlloc(start: Option<&mut usize>, len: usize) -> Code {
    entry("ncclMemAlloc", || {
        let start = required("ptr", start)?;
        *start = 0;
        if len > 0 {
            let (address, allocation) = allocate(len)?;
            lock(&ALLOCATIONS).insert(address, allocation);
            *start = address;
        }
        Ok(Code::Success)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclMemFree(start: *mut u8) -> Code {
    entry("ncclMemFree", || {
        let allocation = lock(&ALLOCATIONS).remove(&start.addr());
        match allocation {
            // SAFETY: it was allocated so, and the C caller has finished with it.
            Some(Allocation::Host(layout)) => unsafe { alloc::dealloc(start, layout) },
            // SAFETY: the same.
            Some(Allocation::Gpu(ordinal)) => gpu::within(ordinal, || unsafe {
                result::free_sync(start.addr() as u64)
            })?,
            None if start.is_null() => {}
            None => {
                return Err(invalid(format!(
                    "{start:p} is not from ncclMemAlloc, or has been freed"
                )));
            }
        }
        Ok(Code::Success)
    })
}

fn register(comm: Handle, buffer: *mut c_void, len: usize, slot: Option<&mut Handle>) -> Result {
    let (slot, comm) = (required("the handle", slot)?, Comm::find(comm)?);
    required("buff", (!buffer.is_null() || len == 0).then_some(()))?;
    *slot = Handle::new();
    comm.state().registrations.insert(*slot);
    Ok(Code::Success)
}

fn deregister(comm: Handle, registration: Handle) -> Result {
    match Comm::find(comm)?
        .state()
        .registrations
        .remove(&registration)
        || registration == Handle::NULL
    {
        true => Ok(Code::Success),
        false => Err(misuse(
            "the handle is not registered with this communicator",
        )),
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommRegister(
    comm: Handle,
    buffer: *mut c_void,
    len: usize,
    slot: Option<&mut Handle>,
) -> Code {
    entry("ncclCommRegister", || register(comm, buffer, len, slot))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDeregister(comm: Handle, registration: Handle) -> Code {
    entry("ncclCommDeregister", || deregister(comm, registration))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommWindowRegister(
    comm: Handle,
    buffer: *mut c_void,
    len: usize,
    slot: Option<&mut Handle>,
    _flags: c_int,
) -> Code {
    entry("ncclCommWindowRegister", || {
        register(comm, buffer, len, slot)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommWindowDeregister(comm: Handle, window: Handle) -> Code {
    entry("ncclCommWindowDeregister", || deregister(comm, window))
}
