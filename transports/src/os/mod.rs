//! What every layer needs of the operating system: a clock, warnings, and care over forks and the floating-point mode.

pub(crate) mod affinity;
pub(crate) mod clock;
mod float_mode;
mod fork;
pub(crate) mod interrupt;
mod warning;

use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use rustix::process::{Resource, getrlimit, setrlimit};

pub use self::clock::Moment;
pub use self::float_mode::DefaultFloatMode;
pub(crate) use self::fork::Uninherited;
pub(crate) use self::warning::Warnings;
pub use self::warning::{warn, warn_once};

/// No update under the project's locks can be left half done, so poison means nothing.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A communicator holds a few descriptors, and over TCP one for each peer, where a shell's soft limit is often 1,024.
/// NCCL raises it too, so programs that run on clusters expect that.
pub(crate) fn raise_descriptor_limit() {
    static RAISED: Once = Once::new();
    RAISED.call_once(|| {
        let mut limit = getrlimit(Resource::Nofile);
        limit.current = limit.maximum;
        if let Err(error) = setrlimit(Resource::Nofile, limit) {
            tracing::debug!(%error, "cannot raise the limit on descriptors");
        }
    });
}
