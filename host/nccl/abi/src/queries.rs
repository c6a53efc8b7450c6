//! Versions, errors and a communicator's shape.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};

use crate::comm::{Comm, Handle};
use crate::status::{Code, Result, entry, last_message, remember, required};

/// The last before NCCL's device API, which programs would otherwise use. `nccl.h` says the same.
const VERSION: c_int = 22700;

fn query<T>(name: &str, answer: Option<&mut T>, find: impl FnOnce() -> Result<T>) -> Code {
    entry(name, || {
        *required("the result", answer)? = find()?;
        Ok(Code::Success)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: Option<&mut c_int>) -> Code {
    match version {
        // PyTorch asks this of processes that never communicate, which should not open a log.
        Some(version) => {
            *version = VERSION;
            Code::Success
        }
        None => query("ncclGetVersion", None, || Ok(VERSION)),
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCount(handle: Handle, count: Option<&mut c_int>) -> Code {
    query("ncclCommCount", count, || {
        Ok(Comm::find(handle)?.shape()?.1 as c_int)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommUserRank(handle: Handle, rank: Option<&mut c_int>) -> Code {
    query("ncclCommUserRank", rank, || {
        Ok(Comm::find(handle)?.shape()?.0 as c_int)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCuDevice(handle: Handle, device: Option<&mut c_int>) -> Code {
    query(
        "ncclCommCuDevice",
        device,
        || Ok(Comm::find(handle)?.device),
    )
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(handle: Handle, code: Option<&mut c_int>) -> Code {
    query("ncclCommGetAsyncError", code, || {
        let comm = Comm::find(handle)?;
        // PyTorch never asks again of a blocking communicator that has once been in progress.
        if comm.state().background_jobs > 0 {
            return Ok(Code::InProgress as c_int);
        }
        Ok(comm.fault().map_or(Code::Success, |fault| {
            comm.state().is_reported = true;
            remember(&fault.message);
            fault.code
        }) as c_int)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(code: c_int) -> *const c_char {
    let texts = [
        c"no error",
        c"a CUDA call failed; ncclGetLastError has the cause",
        c"a system call failed; ncclGetLastError has the cause",
        c"internal error in Roundel; ncclGetLastError has the cause",
        c"invalid argument; ncclGetLastError has the cause",
        c"invalid usage; ncclGetLastError has the cause",
        c"a rank has exited, aborted or fallen silent; ncclGetLastError names it",
        c"still in progress",
        c"timed out",
    ];
    let known = usize::try_from(code).ok().and_then(|code| texts.get(code));
    known.unwrap_or(&c"unknown result code").as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(handle: Handle) -> *const c_char {
    thread_local! {
        static SHOWN: RefCell<CString> = RefCell::default();
    }
    let message = (Comm::find(handle).ok().and_then(|comm| comm.fault()))
        .map_or_else(last_message, |fault| fault.message);
    let text = CString::new(message.replace('\0', " ")).unwrap_or_default();
    let show = |shown: &RefCell<CString>| {
        // An equal text stays where it is, for callers that ask twice in one expression.
        if *shown.borrow() != text {
            shown.replace(text);
        }
        shown.borrow().as_ptr()
    };
    SHOWN.try_with(show).unwrap_or(c"".as_ptr())
}
