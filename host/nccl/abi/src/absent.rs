//! Functions that prebuilt programs link to, and that Roundel does not implement. `docs/nccl.md` lists them.

use crate::status::{Code, Error, entry, misuse};

fn absent() -> Error {
    misuse("Roundel does not implement this function")
}

/// C's callers clean up their own arguments, so these need not declare any.
macro_rules! absent {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> Code {
            entry(stringify!($name), || Err(absent()))
        }
    )*};
}

absent! {
    ncclCommGetUniqueId ncclCommGrow ncclCommRevoke
    ncclCommMemStats ncclCommResume ncclCommSuspend
    ncclPutSignal ncclSignal ncclWaitSignal
    ncclCommQueryProperties ncclDevCommCreate ncclDevCommDestroy
    ncclGetLsaMultimemDevicePointer ncclGetMultimemDeviceLeInfo ncclGetPeerDeviceLeInfo ncclGetPeerDevicePointer
    ncclSetEncryption
}
