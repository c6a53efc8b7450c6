//! Waits without the GIL, in such a way that a signal's handler can still end the wait.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::error::invalid;

/// Taking the GIL may itself wait, so signals are looked for only this often.
pub const PAUSE: Duration = Duration::from_millis(50);

thread_local! {
    static IS_IN_HANDLER: Cell<bool> = const { Cell::new(false) };
    static LAST_LOOK: Cell<Option<Instant>> = const { Cell::new(None) };
    /// What a handler has raised during this thread's wait.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

fn is_interrupted() -> bool {
    if RAISED.with_borrow(Option::is_some) {
        return true;
    } else if LAST_LOOK.get().is_some_and(|last| last.elapsed() < PAUSE) {
        return false;
    }
    IS_IN_HANDLER.set(true);
    let raised = Python::try_attach(|python| python.check_signals().err()).flatten();
    IS_IN_HANDLER.set(false);
    LAST_LOOK.set(Some(Instant::now()));
    let has_raised = raised.is_some();
    RAISED.set(raised);
    has_raised
}

/// Runs `work` without the GIL. If a signal's handler raises during a long wait, the rank aborts, and that is the error.
#[inline]
pub fn blocking<T: Send>(python: Python<'_>, work: impl FnOnce() -> T + Send) -> PyResult<T> {
    // The call that it interrupted holds a communicator's lock.
    if IS_IN_HANDLER.get() {
        return Err(invalid(
            "a signal's handler that interrupts a call can only use `abort` and `check`",
        ));
    }
    let outcome = python.detach(|| roundel::raw::interruptible(is_interrupted, work));
    RAISED.take().map_or(Ok(outcome), Err)
}
