//! Result codes, and the way from a Rust error to a C caller.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use roundel::ErrorKind;
use roundel_foreign::log::{self, Verbosity};

use crate::lock;

/// `ncclResult_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) enum Code {
    Success,
    UnhandledCudaError,
    SystemError,
    InternalError,
    InvalidArgument,
    InvalidUsage,
    RemoteError,
    InProgress,
}

#[derive(Clone, Debug)]
pub(crate) struct Error {
    pub code: Code,
    pub message: String,
}

pub(crate) type Result<T = Code> = std::result::Result<T, Error>;

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error {
        code: Code::InvalidArgument,
        message: message.into(),
    }
}

pub(crate) fn misuse(message: impl Into<String>) -> Error {
    Error {
        code: Code::InvalidUsage,
        message: message.into(),
    }
}

impl From<roundel::Error> for Error {
    fn from(error: roundel::Error) -> Self {
        let message = error.to_string();
        let code = match error.kind() {
            ErrorKind::InvalidArgument => Code::InvalidArgument,
            ErrorKind::Mismatch => Code::InvalidUsage,
            // `ncclTimeout` is newer than the version that is claimed, and some PyTorch releases cannot read it.
            ErrorKind::Aborted | ErrorKind::PeerLost | ErrorKind::Timeout => Code::RemoteError,
            ErrorKind::System if message.contains("CUDA_ERROR_") => Code::UnhandledCudaError,
            ErrorKind::System => Code::SystemError,
            _ => Code::InternalError,
        };
        Self { code, message }
    }
}

static LAST_OF_PROCESS: Mutex<String> = Mutex::new(String::new());

thread_local! {
    static LAST_OF_THREAD: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// This thread's last error, or else that of any.
pub(crate) fn last_message() -> String {
    let own = LAST_OF_THREAD.try_with(|own| own.borrow().clone());
    own.ok()
        .flatten()
        .unwrap_or_else(|| lock(&LAST_OF_PROCESS).clone())
}

pub(crate) fn remember(message: &str) {
    // The thread's own is gone if a destructor of the program's calls in.
    let _ = LAST_OF_THREAD.try_with(|own| own.replace(Some(message.into())));
    *lock(&LAST_OF_PROCESS) = message.into();
}

#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn without_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        let text = (payload.downcast_ref::<String>().map(String::as_str))
            .or_else(|| payload.downcast_ref::<&str>().copied());
        Err(Error {
            code: Code::InternalError,
            message: format!("Roundel panicked: {}", text.unwrap_or("it gave no reason")),
        })
    })
}

/// The body of an exported function.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn entry(name: &str, body: impl FnOnce() -> Result) -> Code {
    let verbosity = log::start();
    without_panic(body).unwrap_or_else(|error| report(name, error, verbosity))
}

#[cold]
fn report(name: &str, Error { code, message }: Error, verbosity: Verbosity) -> Code {
    let message = format!("{name}: {message}");
    if verbosity >= Verbosity::Warn {
        tracing::warn!("{message}");
    }
    remember(&message);
    code
}

/// Where a function's result goes. C passes it as a pointer.
pub(crate) fn required<T>(name: &str, pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| invalid(format!("`{name}` is a null pointer")))
}

/// A C integer that must be below a bound.
#[inline]
pub(crate) fn below(name: &str, value: i32, bound: usize) -> Result<usize> {
    let found = usize::try_from(value).ok().filter(|&value| value < bound);
    found.ok_or_else(|| invalid(format!("{name} {value} is out of range for {bound} ranks")))
}
