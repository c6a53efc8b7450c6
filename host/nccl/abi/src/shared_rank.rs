//! A call's way to its rank.
//!
//! An atomic read-modify-write waits for the thread's earlier stores, and a call's last ones are to lines that a peer's
//! core holds. So a call makes just one, to lock the rank before it starts.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use roundel::raw::Rank;
use spin::mutex::{SpinMutex, SpinMutexGuard};

use crate::comm::{Comm, Handle, ended};
use crate::status::Result;

/// How many communicators a thread finds with no lock.
const MOST_RECENT: usize = 16;

/// A thread that asks for errors holds a rank for about so many spins.
const SPINS: usize = 1000;

/// A longer wait is that of a thread that ends a communicator, or that breaks NCCL's rule of one caller at a time.
pub(crate) struct Doze;

impl spin::RelaxStrategy for Doze {
    fn relax() {
        std::thread::sleep(Duration::from_micros(50));
    }
}

/// The part of a communicator that calls need. It holds nothing once that has been dropped, so threads may keep it.
pub(crate) struct SharedRank {
    pub handle: Handle,
    /// Locked for as long as a call runs, so all else is kept apart from it.
    pub rank: SpinMutex<Option<Rank>, Doze>,
    /// The rank and their number, or 0 if it can take no call.
    shape: AtomicU64,
}

/// A shared rank with a count of references that is the thread's own.
pub(crate) type Held = Rc<Arc<SharedRank>>;

thread_local! {
    static RECENT: RefCell<Vec<Held>> = const { RefCell::new(Vec::new()) };
}

impl SharedRank {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self {
            handle: Handle::new(),
            rank: SpinMutex::new(None),
            shape: AtomicU64::new(0),
        })
    }

    pub(crate) fn set_shape(&self, shape: Option<(usize, usize)>) {
        let (rank, ranks) = shape.unwrap_or_default();
        (self.shape).store((ranks as u64) << 32 | rank as u64, Relaxed);
    }

    /// A communicator's rank and shape, if it can take a call.
    #[inline(always)]
    pub(crate) fn find_ready(handle: Handle) -> Result<(Held, (usize, usize))> {
        let look = |recent: &RefCell<Vec<Held>>| {
            let recent = recent.borrow();
            let shared = recent.iter().find(|shared| shared.handle == handle)?;
            let shape = shared.shape.load(Relaxed);
            let parts = (shape as u32 as usize, (shape >> 32) as usize);
            (shape != 0).then(|| (Rc::clone(shared), parts))
        };
        // The list is gone if a destructor of the program's calls in.
        (RECENT.try_with(look).ok().flatten()).map_or_else(|| Self::find_afresh(handle), Ok)
    }

    #[cold]
    fn find_afresh(handle: Handle) -> Result<(Held, (usize, usize))> {
        let comm = Comm::find(handle)?;
        let (shared, shape) = (Rc::new(Arc::clone(&comm.shared)), comm.ready()?);
        let _ = RECENT.try_with(|recent| {
            let mut recent = recent.borrow_mut();
            recent.truncate(MOST_RECENT - 1);
            recent.insert(0, Rc::clone(&shared));
        });
        Ok((shared, shape))
    }

    #[inline]
    pub(crate) fn lock(&self) -> SpinMutexGuard<'_, Option<Rank>> {
        for _ in 0..SPINS {
            if let Some(rank) = self.rank.try_lock() {
                return rank;
            }
            std::hint::spin_loop();
        }
        self.rank.lock()
    }

    #[inline]
    pub(crate) fn with_rank<T>(&self, work: impl FnOnce(&mut Rank) -> Result<T>) -> Result<T> {
        work(self.lock().as_mut().ok_or_else(ended)?)
    }

    /// Notes that the program is about to hear of the rank's fault, if it has one.
    #[cold]
    pub(crate) fn note_report(&self, rank: &Rank) {
        if let (Some(_), Ok(comm)) = (rank.error(), Comm::find(self.handle)) {
            comm.state().is_reported = true;
        }
    }
}
