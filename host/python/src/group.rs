//! Runs calls, alone or as a group.

use std::cell::RefCell;

use pyo3::prelude::*;
use roundel::raw::Rank;
use smallvec::SmallVec;

use crate::blocking::blocking;
use crate::communicator::{Communicator, ended};
use crate::error::{invalid, raise};
use crate::request::Request;

/// The lists of a short group stay on the stack.
type Few<T> = SmallVec<[T; 4]>;

#[derive(Default)]
struct Open {
    /// Where each level of `with` began in the calls.
    starts: Vec<usize>,
    calls: Vec<(Py<Communicator>, Request)>,
}

thread_local! {
    static OPEN: RefCell<Open> = RefCell::default();
}

#[pyfunction(name = "is_grouped")]
pub fn is_open() -> bool {
    OPEN.with_borrow(|open| !open.starts.is_empty())
}

/// Runs or enqueues a call, now or at the end of the thread's group.
#[inline(always)]
pub fn submit(comm: &Bound<'_, Communicator>, request: Request) -> PyResult<()> {
    if is_open() {
        OPEN.with_borrow_mut(|open| open.calls.push((comm.clone().unbind(), request)));
        return Ok(());
    }
    let (python, comm) = (comm.py(), comm.get());
    comm.around(python, &request, |rank| {
        // SAFETY: the request outlives this, and on a GPU `around` keeps its arrays until the call has ended.
        unsafe { Rank::run_untyped(&[(rank, &request.call(rank.rank())?)]) }
    })
}

fn run(python: Python<'_>, calls: &[(Py<Communicator>, Request)]) -> PyResult<()> {
    // In one order, so that two threads cannot each hold what the other needs.
    let address = |comm: &Communicator| std::ptr::from_ref(comm).addr();
    let mut comms = Few::from_iter(calls.iter().map(|(comm, _)| comm.get()));
    comms.sort_by_key(|comm| address(comm));
    comms.dedup_by_key(|comm| address(comm));
    comms.iter().try_for_each(|comm| comm.take_turn(python))?;
    let on_gpus =
        || (calls.iter()).filter_map(|(comm, call)| Some((comm.get().gpu.as_ref()?, call)));
    let enqueued = blocking(python, || {
        let ranks = comms.iter().map(|comm| comm.lock_rank());
        let ranks = ranks.collect::<roundel::Result<Few<_>>>()?;
        let mut made = Few::with_capacity(calls.len());
        for (comm, request) in calls {
            let index = comms.partition_point(|other| address(other) < address(comm.get()));
            let rank = ranks[index].as_ref().ok_or_else(ended)?;
            // SAFETY: the requests outlive this, and on a GPU `keep` holds their arrays until the calls have ended.
            made.push((rank, unsafe { request.call(rank.rank()) }?));
        }
        on_gpus().try_for_each(|(gpu, request)| gpu.before(request))?;
        let placed = Few::from_iter(made.iter().map(|(rank, call)| (*rank, call)));
        // SAFETY: as above.
        unsafe { Rank::run_untyped(&placed) }
    });
    // Some may have been enqueued, whatever the outcome.
    let kept = on_gpus().map(|(gpu, request)| gpu.after(python, request));
    let kept = kept.fold(Ok(()), PyResult::and);
    enqueued?.map_err(raise).and(kept)
}

/// Within `with`, this thread's calls wait, and then progress together.
#[pyclass(frozen, module = "roundel")]
pub struct Group;

#[pymethods]
impl Group {
    #[new]
    fn new() -> Self {
        Self
    }

    fn __enter__(&self) {
        OPEN.with_borrow_mut(|open| open.starts.push(open.calls.len()));
    }

    fn __exit__(
        &self,
        class: &Bound<'_, PyAny>,
        _error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let calls = OPEN.with_borrow_mut(|open| {
            let start = open.starts.pop()?;
            let is_left = class.is_none() && !open.starts.is_empty();
            Some(
                open.calls
                    .split_off(if is_left { open.calls.len() } else { start }),
            )
        });
        let calls = calls.ok_or_else(|| invalid("no group is open on this thread"))?;
        match class.is_none() {
            true => run(class.py(), &calls),
            false => Ok(()),
        }
    }
}
