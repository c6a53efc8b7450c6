//! Lets a language's runtime end a thread's long wait, as Python must for Ctrl-C.

use std::cell::Cell;

thread_local! {
    static HOOK: Cell<Option<fn() -> bool>> = const { Cell::new(None) };
}

/// Runs `work`, whose long waits on this thread call `is_interrupted` now and then. If that says so, their rank aborts.
#[inline]
pub fn interruptible<T>(is_interrupted: fn() -> bool, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<fn() -> bool>);

    impl Drop for Restore {
        fn drop(&mut self) {
            HOOK.set(self.0);
        }
    }

    let _outer = Restore(HOOK.replace(Some(is_interrupted)));
    work()
}

/// Whether this thread must keep out of waits that it cannot leave.
pub fn is_interruptible() -> bool {
    HOOK.get().is_some()
}

/// Whether this thread must leave its long wait.
pub fn is_interrupted() -> bool {
    HOOK.get().is_some_and(|hook| hook())
}
