//! Calls that run on a thread of their own while the program computes.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use roundel_transports::lock;

use crate::{AbortHandle, Communicator, Error, ErrorKind, Result};

type Job = Box<dyn FnOnce(&Communicator) + Send>;

/// A CPU communicator on a thread of its own, which runs calls in the order that they were started.
///
/// A call owns its buffers until it is waited for, so nothing can read or free them early. Dropping this waits for the
/// calls that are left.
///
/// ```
/// use roundel::{Background, Communicator, Op};
///
/// let background = Background::new(Communicator::init_all(1)?.remove(0))?;
/// let pending = background.start(vec![0.5_f32; 1024], |comm, gradients| comm.all_reduce_in_place(gradients, Op::Sum));
/// // Compute the next layer's gradients here.
/// let (gradients, outcome) = pending.wait();
/// outcome?;
/// assert_eq!(gradients[0], 0.5);
/// background.into_inner().destroy()?;
/// # Ok::<(), roundel::Error>(())
/// ```
#[derive(Debug)]
pub struct Background {
    // The queue comes first, since the thread ends only once that has been dropped.
    jobs: Sender<Job>,
    worker: Worker,
    abort: AbortHandle,
}

#[derive(Debug)]
struct Worker(Option<JoinHandle<Communicator>>);

impl Drop for Worker {
    fn drop(&mut self) {
        // A call's closure may own the last reference to its own queue.
        let other = (self.0.take()).filter(|worker| worker.thread().id() != thread::current().id());
        drop(other.map(JoinHandle::join));
    }
}

impl Background {
    /// Starts the thread. It may run on the cores that the caller may, so give a rank at least two.
    pub fn new(comm: Communicator) -> Result<Self> {
        let ((jobs, queue), abort) = (mpsc::channel::<Job>(), comm.abort_handle());
        let serve = move || {
            queue.into_iter().for_each(|job| job(&comm));
            comm
        };
        let worker = (thread::Builder::new().name("roundel-calls".into()))
            .spawn(serve)
            .map_err(|why| {
                Error::new(ErrorKind::System, format!("cannot start a thread: {why}"))
            })?;
        Ok(Self {
            jobs,
            worker: Worker(Some(worker)),
            abort,
        })
    }

    /// Queues `calls`, which may make any calls and groups on the buffers, and returns at once.
    ///
    /// If it panics, the communicator is aborted, since the peers would wait for the calls that it skipped.
    pub fn start<T: Send + 'static>(
        &self,
        mut buffers: T,
        calls: impl FnOnce(&Communicator, &mut T) -> Result<()> + Send + 'static,
    ) -> Pending<T> {
        let ending = Arc::new((Mutex::new(None), Condvar::new()));
        let pending = Pending(Arc::clone(&ending));
        let job = move |comm: &Communicator| {
            let outcome = catch_unwind(AssertUnwindSafe(|| calls(comm, &mut buffers)));
            let outcome = outcome.unwrap_or_else(|_| {
                comm.abort_handle().abort();
                Err(Error::new(ErrorKind::Aborted, "a background call panicked"))
            });
            *lock(&ending.0) = Some((buffers, outcome));
            ending.1.notify_one();
            // If nobody waits, this runs the buffers' destructor, whose panic must not end the thread.
            drop(catch_unwind(AssertUnwindSafe(|| drop(ending))));
        };
        // The thread takes jobs for as long as `self` lives.
        drop(self.jobs.send(Box::new(job)));
        pending
    }

    /// Ends the running call and the queued ones, from any thread.
    pub fn abort_handle(&self) -> AbortHandle {
        self.abort.clone()
    }

    /// Waits for the calls that are left, and gives the communicator back.
    pub fn into_inner(self) -> Communicator {
        let Self {
            jobs, mut worker, ..
        } = self;
        drop(jobs);
        let worker = worker.0.take().expect("only dropping takes it");
        worker.join().unwrap_or_else(|panic| resume_unwind(panic))
    }
}

/// Calls that [`Background::start`] has queued. Dropping it leaves them to run.
#[derive(Debug)]
#[must_use = "only `wait` gives the buffers back, and tells whether the calls failed"]
pub struct Pending<T>(Arc<Ending<T>>);

type Ending<T> = (Mutex<Option<(T, Result<()>)>>, Condvar);

impl<T> Pending<T> {
    /// Whether [`Self::wait`] would return at once.
    pub fn is_done(&self) -> bool {
        lock(&self.0.0).is_some()
    }

    /// Waits for the calls to end. The buffers come back whether or not they failed.
    pub fn wait(self) -> (T, Result<()>) {
        let (slot, changed) = &*self.0;
        let mut slot = lock(slot);
        loop {
            if let Some(ending) = slot.take() {
                return ending;
            }
            slot = changed.wait(slot).unwrap_or_else(PoisonError::into_inner);
        }
    }
}
