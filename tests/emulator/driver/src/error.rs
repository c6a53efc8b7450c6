//! The driver's error codes, and what the emulator says about them.

use std::cell::Cell;
use std::ffi::{CStr, CString};
use std::fmt::Display;
use std::io::Write;

pub(crate) type Result<T = (), E = Error> = std::result::Result<T, E>;

macro_rules! codes {
    ($($name:ident = $number:literal, $text:literal;)*) => {
        /// The codes that the emulator can return, under the manual's names.
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Code {
            $($name = $number,)*
        }

        /// A result's name, with a final zero, and its description.
        pub(crate) fn describe(number: u32) -> Option<(&'static str, &'static CStr)> {
            match number {
                0 => Some(("CUDA_SUCCESS\0", c"no error")),
                $($number => Some((concat!("CUDA_ERROR_", stringify!($name), "\0"), $text)),)*
                _ => None,
            }
        }
    };
}

codes! {
    INVALID_VALUE = 1, c"an argument is invalid";
    OUT_OF_MEMORY = 2, c"out of memory";
    NOT_INITIALIZED = 3, c"the driver is not initialised";
    NO_DEVICE = 100, c"there is no CUDA device";
    INVALID_DEVICE = 101, c"there is no such device";
    INVALID_IMAGE = 200, c"the module's image is invalid";
    INVALID_CONTEXT = 201, c"the context is missing or invalid";
    MAP_FAILED = 205, c"the memory could not be mapped";
    NO_BINARY_FOR_GPU = 209, c"the image has no code for this device";
    UNSUPPORTED_LIMIT = 215, c"the device has no such limit";
    PEER_ACCESS_UNSUPPORTED = 217, c"these devices cannot reach each other";
    INVALID_PTX = 218, c"the PTX did not compile";
    UNSUPPORTED_PTX_VERSION = 222, c"the PTX is too new for the driver";
    FILE_NOT_FOUND = 301, c"the file was not found";
    INVALID_HANDLE = 400, c"a handle is invalid";
    ILLEGAL_STATE = 401, c"a resource is in the wrong state";
    NOT_FOUND = 500, c"the name or address was not found";
    NOT_READY = 600, c"the work has not finished";
    ILLEGAL_ADDRESS = 700, c"the device made an illegal memory access";
    LAUNCH_OUT_OF_RESOURCES = 701, c"a launch asked for too much";
    LAUNCH_TIMEOUT = 702, c"a kernel timed out and was ended";
    PEER_ACCESS_ALREADY_ENABLED = 704, c"peer access is already enabled";
    PEER_ACCESS_NOT_ENABLED = 705, c"peer access is not enabled";
    CONTEXT_IS_DESTROYED = 709, c"the context is destroyed";
    HOST_MEMORY_ALREADY_REGISTERED = 712, c"the host memory is already registered";
    HOST_MEMORY_NOT_REGISTERED = 713, c"the host memory is not registered";
    ILLEGAL_INSTRUCTION = 715, c"a kernel executed an illegal instruction";
    MISALIGNED_ADDRESS = 716, c"a kernel used a misaligned address";
    LAUNCH_FAILED = 719, c"a kernel failed";
    COOPERATIVE_LAUNCH_TOO_LARGE = 720, c"the cooperative launch has too many blocks";
    NOT_SUPPORTED = 801, c"the operation is not supported";
    STREAM_CAPTURE_UNSUPPORTED = 900, c"the operation is not permitted during capture";
    STREAM_CAPTURE_INVALIDATED = 901, c"an earlier error invalidated the capture";
    STREAM_CAPTURE_MERGE = 902, c"the operation would merge two captures";
    STREAM_CAPTURE_UNMATCHED = 903, c"the capture did not begin in this stream";
    STREAM_CAPTURE_UNJOINED = 904, c"the capture has a fork that was not joined";
    STREAM_CAPTURE_ISOLATION = 905, c"the dependency would cross the capture's boundary";
    STREAM_CAPTURE_IMPLICIT = 906, c"the legacy stream would depend on a capture";
    CAPTURED_EVENT = 907, c"the event was last recorded in a capture";
    STREAM_CAPTURE_WRONG_THREAD = 908, c"the capture began in another thread";
    UNKNOWN = 999, c"an internal error";
}

thread_local! {
    /// Why PTX was last refused on this thread. A launch has no log in which to say so.
    static PTX_REFUSAL: Cell<Option<&'static CStr>> = const { Cell::new(None) };
}

/// Has [`explain`] give this reason. The text is never freed, since a program may keep the driver's strings.
pub(crate) fn note_ptx_refusal(reason: &str) {
    let text = CString::new(format!("the PTX did not compile: {reason}")).ok();
    PTX_REFUSAL.set(text.map(|text| &*Box::leak(text.into_boxed_c_str())));
}

/// A result's description.
pub(crate) fn explain(number: u32) -> Option<&'static CStr> {
    let refusal = PTX_REFUSAL
        .get()
        .filter(|_| number == Code::INVALID_PTX as u32);
    refusal.or(describe(number).map(|(_, text)| text))
}

/// A refusal. Its reason goes to stderr; an answer that correct programs expect has none.
#[derive(Debug)]
pub(crate) struct Error {
    pub code: Code,
    pub reason: Option<String>,
}

impl From<Code> for Error {
    fn from(code: Code) -> Self {
        Self { code, reason: None }
    }
}

macro_rules! error {
    ($code:ident, $($reason:tt)+) => {
        $crate::error::Error { code: $crate::error::Code::$code, reason: Some(format!($($reason)+)) }
    };
}

macro_rules! bail {
    ($($error:tt)+) => { return Err($crate::error::error!($($error)+)) };
}

macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            $crate::error::bail!($($error)+);
        }
    };
}

pub(crate) use {bail, ensure, error};

pub(crate) fn known_flags(flags: u32, known: u32) -> Result {
    ensure!(
        flags & !known == 0,
        INVALID_VALUE,
        "unknown flags {:#x}",
        flags & !known
    );
    Ok(())
}

pub(crate) fn no_flags(flags: u64) -> Result {
    ensure!(flags == 0, INVALID_VALUE, "unknown flags {flags:#x}");
    Ok(())
}

/// Writes to stderr in one piece, since several processes may share it.
pub(crate) fn report(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("gpu-emulator: {message}\n").as_bytes());
}
