//! Keeps a communicator's kernels in order, on whatever streams and in whatever graphs they run.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUevent_flags, CUstream};
use cudarc::driver::{CudaContext, result};
use roundel_transports::{Fault, GpuState, is_interruptible};

use super::capture::Capture;
use super::driver::{Attempt, Current, Handle};
use super::retire;
use super::retire::{Deferred, lock};

/// Nothing says when a capture has ended, so a rank remembers this many of the latest.
const REMEMBERED_CAPTURES: usize = 64;

#[derive(Debug)]
pub(super) struct Event {
    pub handle: Handle<sys::CUevent_st>,
    _event: Deferred,
}

impl Event {
    pub(super) fn new(context: &Arc<CudaContext>, flags: CUevent_flags) -> Result<Self, Fault> {
        let handle = result::event::create(flags);
        let handle = Handle(handle.trying_to("create an event")?);
        Ok(Self {
            handle,
            // SAFETY: nothing else holds the event.
            _event: Deferred::new(context, None, move || unsafe {
                sys::cuEventDestroy_v2(handle.get())
            }),
        })
    }

    pub(super) fn record(&self, stream: CUstream) -> Result<(), Fault> {
        // SAFETY: the event is alive, and the stream is that of a pending call.
        unsafe { sys::cuEventRecord(self.handle.0, stream) }.trying_to("record an event")
    }

    pub(super) fn hold(&self, stream: CUstream) -> Result<(), Fault> {
        // SAFETY: as for `record`.
        unsafe { sys::cuStreamWaitEvent(stream, self.handle.0, 0) }.trying_to("order two streams")
    }

    pub(super) fn is_done(&self, context: &CudaContext) -> bool {
        // After a kernel's fault every query gives that error, and nothing runs.
        let is_done = |_current| {
            // SAFETY: the event is alive.
            unsafe { sys::cuEventQuery(self.handle.0) != sys::CUresult::CUDA_ERROR_NOT_READY }
        };
        Current::for_upkeep(context).map_or(true, is_done)
    }
}

/// Shows other threads whether a rank has work on its GPU.
#[derive(Debug)]
pub(super) struct Activity {
    context: Arc<CudaContext>,
    /// Follows the last kernel, in a graph too.
    done: Event,
    /// A graph can be launched at any moment, unseen.
    has_graphs: AtomicBool,
    /// The thread that has last captured or synchronized, and so is the one that may launch them.
    user: Mutex<ThreadId>,
    /// Whether its kernels may need a launch by another rank of this process.
    has_neighbours: AtomicBool,
}

impl Activity {
    /// Whether it has no work, and can get none that would need this process to launch more. A thread that
    /// `is_parked` launches no graph.
    pub(super) fn is_idle(&self, is_parked: impl Fn(ThreadId) -> bool) -> bool {
        let may_stick = self.has_graphs.load(Relaxed) && self.has_neighbours.load(Relaxed);
        (!may_stick || is_parked(*lock(&self.user))) && self.is_done()
    }

    pub(super) fn state(&self) -> GpuState {
        match (self.is_done(), self.has_graphs.load(Relaxed)) {
            (false, _) => GpuState::Busy,
            (true, true) => GpuState::MayReplay,
            (true, false) => GpuState::Idle,
        }
    }

    pub(super) fn is_beside(&self, other: &Self) -> bool {
        self.context == other.context
    }

    pub(super) fn is_running_in(&self, context: &CudaContext) -> bool {
        *self.context == *context && !self.is_done()
    }

    pub(super) fn may_await_a_neighbour(&self) -> bool {
        self.has_neighbours.load(Relaxed) && !self.is_done()
    }

    /// Sets a byte of the GPU's to 1, between the rank's kernels so far and all later ones. It waits for none.
    /// Returns `false` if another thread may be launching one.
    pub(super) fn set_byte(&self, address: u64) -> Result<bool, Fault> {
        const ACTION: &str = "take a buffer from the graphs";
        let is_user = *lock(&self.user) == thread::current().id();
        let no_launch = is_user.then(|| retire::stop_launches(|| true, Duration::from_secs(10)));
        let Some(_no_launch) = no_launch.flatten() else {
            return Ok(false);
        };
        let _current = Current::for_upkeep(&self.context)?;
        let stream =
            result::stream::create(result::stream::StreamKind::NonBlocking).trying_to(ACTION)?;
        let set = self.done.hold(stream).and_then(|()| {
            // SAFETY: the byte lives until the rank is done.
            unsafe { result::memset_d8_async(address, 1, 1, stream) }.trying_to(ACTION)?;
            self.done.record(stream)
        });
        // SAFETY: nothing else has the stream, and its work goes on.
        unsafe { result::stream::destroy(stream) }.trying_to(ACTION)?;
        set.map(|()| true)
    }

    pub(super) fn is_done(&self) -> bool {
        self.done.is_done(&self.context)
    }
}

#[derive(Debug)]
pub(super) struct Order {
    activity: Arc<Activity>,
    /// The most recently used comes last.
    captures: Vec<Capture>,
    /// Carries order from one of a group's streams to another.
    joint: Event,
}

impl Order {
    pub(super) fn new(context: &Arc<CudaContext>) -> Result<Self, Fault> {
        let _current = Current::for_upkeep(context)?;
        let untimed = || Event::new(context, CUevent_flags::CU_EVENT_DISABLE_TIMING);
        let activity = Arc::new(Activity {
            context: Arc::clone(context),
            done: untimed()?,
            has_graphs: AtomicBool::new(false),
            user: Mutex::new(thread::current().id()),
            has_neighbours: AtomicBool::new(false),
        });
        retire::enrol(&activity);
        Ok(Self {
            activity,
            captures: Vec::new(),
            joint: untimed()?,
        })
    }

    /// Makes the first stream wait for the rank's earlier work, and for all that is in the others. The context is
    /// current, and the streams are all in `capture`, or all in none.
    pub(super) fn enter(
        &mut self,
        streams: &[Handle<sys::CUstream_st>],
        capture: Option<u64>,
    ) -> Result<(), Fault> {
        let [Handle(main), others @ ..] = streams else {
            return Ok(());
        };
        for other in others {
            self.joint.record(other.0)?;
            self.joint.hold(*main)?;
        }
        let Some(id) = capture else {
            return self.activity.done.hold(*main);
        };
        if let Some(index) = self.captures.iter().position(|known| known.id == id) {
            self.captures[index..].rotate_left(1);
            let capture = &self.captures[self.captures.len() - 1];
            return match capture.is_behind(*main) {
                true => Ok(()),
                false => capture.last.hold(*main),
            };
        }
        let last = match self.captures.len() {
            REMEMBERED_CAPTURES => self.captures.remove(0).last,
            _ => Event::new(
                &self.activity.context,
                CUevent_flags::CU_EVENT_DISABLE_TIMING,
            )?,
        };
        self.activity.has_graphs.store(true, Relaxed);
        self.claim();
        self.captures
            .push(Capture::begin(id, last, *main, &self.activity.done)?);
        Ok(())
    }

    /// Makes the other streams, and the rank's later work, wait for what the first has been given since. That is
    /// nothing if the group `is_empty`.
    pub(super) fn leave(
        &mut self,
        streams: &[Handle<sys::CUstream_st>],
        capture: Option<u64>,
        is_empty: bool,
    ) -> Result<(), Fault> {
        let [Handle(main), others @ ..] = streams else {
            return Ok(());
        };
        let done = &self.activity.done;
        let end = match (capture, self.captures.last_mut()) {
            (None, _) => done,
            (Some(id), Some(capture)) if capture.id == id => {
                if !is_empty {
                    capture.record_after(*main, done)?;
                }
                &capture.last
            }
            // Entering has failed, so nothing was captured.
            (Some(_), _) => return Ok(()),
        };
        end.record(*main)?;
        others.iter().try_for_each(|other| end.hold(other.0))
    }

    pub(super) fn activity(&self) -> Arc<Activity> {
        Arc::clone(&self.activity)
    }

    pub(super) fn has_graphs(&self) -> bool {
        self.activity.has_graphs.load(Relaxed)
    }

    pub(super) fn set_has_neighbours(&self, has_neighbours: bool) {
        self.activity.has_neighbours.store(has_neighbours, Relaxed);
    }

    /// Notes that this thread is the one that uses the rank.
    pub(super) fn claim(&self) {
        *lock(&self.activity.user) = thread::current().id();
    }

    pub(super) fn is_done(&self) -> bool {
        self.activity.is_done()
    }

    /// Waits for all the rank's kernels.
    pub(super) fn wait(&self, rank: &roundel_transports::Handle) -> Result<(), Fault> {
        // Nothing could end the driver's own wait.
        let started = Instant::now();
        while is_interruptible() && !self.is_done() {
            match started.elapsed() {
                waited if waited < Duration::from_millis(2) => thread::yield_now(),
                waited => {
                    rank.heed_interrupt();
                    thread::sleep((waited / 32).min(Duration::from_millis(1)));
                }
            }
        }
        let _current = Current::for_upkeep(&self.activity.context)?;
        // SAFETY: the event is alive.
        unsafe { sys::cuEventSynchronize(self.activity.done.handle.0) }
            .trying_to("finish the work on the GPU")
    }
}
