//! Allocation and registration, by which the ranks of a node come to read and write each other's buffers.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::{Mutex, Once};

use roundel::cuda::Registration;
use roundel::raw::{SHORTEST_SHARED_BLOCK, SharedAllocation, SharedMemory};
use roundel_foreign::gpu;

use crate::comm::{Comm, Handle};
use crate::lock;
use crate::status::{Code, Error, Result, entry, invalid, misuse, required};

/// What a window must be aligned to.
const PAGE: usize = 4096;

enum Allocation {
    Host(Layout),
    Shared(SharedAllocation),
    Gpu(SharedMemory),
}

static ALLOCATIONS: Mutex<BTreeMap<usize, Allocation>> = Mutex::new(BTreeMap::new());

fn allocate(len: usize) -> Result<(usize, Allocation)> {
    if gpu::is_present() {
        let memory = gpu::allocate(len)?;
        return Ok((memory.address() as usize, Allocation::Gpu(memory)));
    }
    // Where sharing is refused, as under a tight `ulimit -v`, the heap serves as well, only more slowly.
    if len as u64 >= SHORTEST_SHARED_BLOCK
        && let Ok(pages) = SharedAllocation::inherited(len)
    {
        return Ok((pages.start().expose_provenance(), Allocation::Shared(pages)));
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
            Some(Allocation::Shared(pages)) => drop(pages),
            Some(Allocation::Gpu(memory)) => memory.free(),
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

/// What a registration's or a window's handle stands for.
pub(crate) struct Registered {
    start: usize,
    /// `None` if the buffer cannot be shared.
    _loan: Option<Registration>,
}

/// Lends a buffer to the communicator's peers, if it can be shared.
fn lend(comm: &Comm, buffer: *mut c_void, len: usize) -> Result<Option<Registration>> {
    required("buff", (!buffer.is_null() || len == 0).then_some(()))?;
    if !gpu::is_present() {
        return Ok(None);
    }
    if comm.ready().is_err() {
        static WARNING: Once = Once::new();
        WARNING.call_once(|| {
            tracing::warn!(
                "a buffer is not registered, since its communicator is busy or has failed"
            )
        });
        return Ok(None);
    }
    let registration =
        comm.with_rank(|rank| Ok(rank.register_buffer(buffer.addr() as u64, len)?))?;
    Ok(Some(registration).filter(Registration::is_shared))
}

fn keep(comm: &Comm, buffer: *mut c_void, loan: Option<Registration>) -> Handle {
    let (handle, start) = (Handle::new(), buffer.addr());
    comm.state()
        .registrations
        .insert(handle, Registered { start, _loan: loan });
    handle
}

fn unregistered() -> Error {
    misuse("the handle is not registered with this communicator")
}

fn deregister(comm: Handle, registration: Handle) -> Result {
    // Dropping it talks to the peers, so the state is unlocked first.
    let removed = Comm::find(comm)?
        .state()
        .registrations
        .remove(&registration);
    match removed.is_some() || registration == Handle::NULL {
        true => Ok(Code::Success),
        false => Err(unregistered()),
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommRegister(
    comm: Handle,
    buffer: *mut c_void,
    len: usize,
    slot: Option<&mut Handle>,
) -> Code {
    entry("ncclCommRegister", || {
        let (slot, comm) = (required("the handle", slot)?, Comm::find(comm)?);
        *slot = keep(&comm, buffer, lend(&comm, buffer, len)?);
        Ok(Code::Success)
    })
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
        let (slot, comm) = (required("the handle", slot)?, Comm::find(comm)?);
        *slot = Handle::NULL;
        if let Some(loan) = lend(&comm, buffer, len)? {
            *slot = keep(&comm, buffer, Some(loan));
        }
        Ok(Code::Success)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommWindowDeregister(comm: Handle, window: Handle) -> Code {
    entry("ncclCommWindowDeregister", || deregister(comm, window))
}

#[unsafe(no_mangle)]
extern "C" fn ncclWinGetUserPtr(comm: Handle, window: Handle, start: Option<&mut usize>) -> Code {
    entry("ncclWinGetUserPtr", || {
        let (start, comm) = (required("outUserPtr", start)?, Comm::find(comm)?);
        *start = match window {
            Handle::NULL => 0,
            _ => {
                comm.state()
                    .registrations
                    .get(&window)
                    .ok_or_else(unregistered)?
                    .start
            }
        };
        Ok(Code::Success)
    })
}
