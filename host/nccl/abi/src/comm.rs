//! What a `ncclComm_t` stands for.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use roundel::raw::Rank;
use roundel::{AbortHandle, Config, DataType};
use roundel_foreign::Place;

use crate::config::Settings;
use crate::lock;
use crate::memory::Registered;
use crate::operators::Operator;
use crate::shared_rank::SharedRank;
use crate::status::{Error, Result, invalid, misuse};

/// A pointer to C, but a number that is never reused, so that a stale one is an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub(crate) struct Handle(usize);

impl Handle {
    pub(crate) const NULL: Self = Self(0);

    pub(crate) fn new() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        Self(NEXT.fetch_add(16, Relaxed))
    }
}

static ALL: Mutex<BTreeMap<Handle, Arc<Comm>>> = Mutex::new(BTreeMap::new());

pub(crate) struct Comm {
    pub shared: Arc<SharedRank>,
    pub place: Place,
    /// What `ncclCommCuDevice` says.
    pub device: i32,
    pub settings: Settings,
    state: Mutex<State>,
    idle: Condvar,
}

#[derive(Default)]
pub(crate) struct State {
    pub abort: AbortHandle,
    /// The rank and their number, once it has started.
    pub shape: Option<(usize, usize)>,
    /// The unfinished jobs that make, split, shrink or finalize it.
    pub jobs: usize,
    /// Those of them that wait for `ncclGroupEnd`.
    pub deferred_jobs: usize,
    /// Those of them that no caller waits for.
    pub background_jobs: usize,
    /// While it is being made from another.
    pub parent: Option<AbortHandle>,
    /// What ended it, other than a fault of its rank's.
    pub failure: Option<Error>,
    /// Whether the program has been told that it failed.
    pub is_reported: bool,
    pub is_finalized: bool,
    /// Whether its handle is stale.
    is_removed: bool,
    pub operators: BTreeMap<i32, (DataType, Operator)>,
    pub registrations: BTreeMap<Handle, Registered>,
}

impl State {
    /// Waiting for its jobs could then be waiting for this very thread.
    pub(crate) fn is_in_open_group(&self) -> bool {
        self.deferred_jobs > 0
    }

    fn shape_if_ready(&self) -> Option<(usize, usize)> {
        let is_ended = self.failure.is_some() || self.is_finalized || self.is_removed;
        self.shape.filter(|_| !is_ended && self.jobs == 0)
    }
}

/// The locked state. Unlocking it tells the shared rank whether calls may run.
pub(crate) struct Locked<'a>(MutexGuard<'a, State>, &'a SharedRank);

impl Deref for Locked<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.0
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.0
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        self.1.set_shape(self.0.shape_if_ready());
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        let rank = self.shared.rank.lock().take();
        drop(rank);
    }
}

impl Comm {
    /// One that has yet to start.
    pub(crate) fn new(place: Place, device: i32, settings: Settings) -> Arc<Self> {
        let comm = Arc::new(Self {
            shared: SharedRank::new(),
            place,
            device,
            settings,
            state: Mutex::default(),
            idle: Condvar::new(),
        });
        lock(&ALL).insert(comm.shared.handle, Arc::clone(&comm));
        comm
    }

    pub(crate) fn find(handle: Handle) -> Result<Arc<Self>> {
        lock(&ALL)
            .get(&handle)
            .cloned()
            .ok_or_else(|| Self::unknown(handle))
    }

    /// Makes its handle stale.
    pub(crate) fn remove(handle: Handle) -> Result<Arc<Self>> {
        let comm = lock(&ALL).remove(&handle);
        let comm = comm.ok_or_else(|| Self::unknown(handle))?;
        comm.state().is_removed = true;
        Ok(comm)
    }

    fn unknown(handle: Handle) -> Error {
        invalid(match handle {
            Handle::NULL => "the communicator is null",
            _ => "the communicator has been destroyed, or never was one",
        })
    }

    pub(crate) fn state(&self) -> Locked<'_> {
        Locked(lock(&self.state), &self.shared)
    }

    /// The settings with which to start it, so that it can be aborted meanwhile.
    pub(crate) fn config(&self) -> Config {
        self.settings
            .config
            .clone()
            .abort_handle(&self.state().abort)
    }

    pub(crate) fn install(&self, rank: Rank) {
        let shape = (rank.rank(), rank.ranks());
        *self.shared.rank.lock() = Some(rank);
        self.state().shape = Some(shape);
    }

    pub(crate) fn shape(&self) -> Result<(usize, usize)> {
        let state = self.state();
        state
            .shape
            .ok_or_else(|| state.failure.clone().unwrap_or_else(in_progress))
    }

    /// Its shape, if it can take a call.
    pub(crate) fn ready(&self) -> Result<(usize, usize)> {
        let state = self.state();
        (state.shape_if_ready()).ok_or_else(|| match &state.failure {
            Some(failure) => failure.clone(),
            None if state.is_finalized => misuse("the communicator has been finalized"),
            None if state.is_removed => Self::unknown(self.shared.handle),
            None => in_progress(),
        })
    }

    pub(crate) fn with_rank<T>(&self, work: impl FnOnce(&mut Rank) -> Result<T>) -> Result<T> {
        self.shared.with_rank(work)
    }

    /// What has ended it, if anything has. This waits for no call. As in NCCL, a peer may exit without destroying its own.
    pub(crate) fn fault(&self) -> Option<Error> {
        let (failure, abort) = {
            let state = self.state();
            (state.failure.clone(), state.abort.clone())
        };
        failure.or_else(|| match self.shared.rank.try_lock().as_deref() {
            // Only this sees a kernel's fault at once.
            Some(Some(rank)) => rank.error().map(Error::from),
            _ => abort.error().map(Error::from),
        })
    }

    pub(crate) fn end_job(&self, is_blocking: bool) {
        let mut state = self.state();
        state.background_jobs -= usize::from(!is_blocking);
        (state.jobs, state.parent) = (state.jobs - 1, None);
        self.idle.notify_all();
    }

    /// Its rank, once no job or call uses it.
    pub(crate) fn take_rank(&self) -> Option<Rank> {
        drop(
            self.idle
                .wait_while(lock(&self.state), |state| state.jobs > 0)
                .unwrap_or_else(PoisonError::into_inner),
        );
        self.shared.rank.lock().take()
    }
}

fn in_progress() -> Error {
    invalid(
        "the communicator is still in progress; wait until ncclGroupEnd or ncclCommGetAsyncError reports success",
    )
}

pub(crate) fn ended() -> Error {
    misuse("the communicator has been aborted, destroyed or shrunk")
}
