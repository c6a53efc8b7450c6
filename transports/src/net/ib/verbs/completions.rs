//! An end's completion queue, and how to sleep on it.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use roundel_device::wire::SLOTS;
use rustix::event::{PollFd, PollFlags};

use super::bindings::*;
use super::device::Device;
use super::events::{Doorbell, Events, Listener};
use super::{cannot, check};
use crate::os::lock;

thread_local! {
    /// What this thread sleeps on, for all its ends.
    static DOORBELL: RefCell<Option<(u32, Arc<Doorbell>)>> = const { RefCell::new(None) };
}

/// A forked child would share its parent's, so each is kept with its process.
fn own_doorbell(process: u32) -> Option<Arc<Doorbell>> {
    let find = |own: &RefCell<Option<(u32, Arc<Doorbell>)>>| {
        let mut own = own.borrow_mut();
        if own.as_ref().is_none_or(|(maker, _)| *maker != process) {
            *own = Some((process, Arc::new(Doorbell::new().ok()?)));
        }
        own.as_ref().map(|(_, bell)| Arc::clone(bell))
    };
    DOORBELL.try_with(find).ok()?
}

/// Room for all that an end can have in flight, three requests a slot and a flush, when an error ends it all.
const DEPTH: i32 = 4 * SLOTS as i32;

/// What a work request is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// To carry a slot, or to hear that it has come.
    Data,
    /// To send a clear-to-send, or to hear one.
    Clearance,
    Flush,
}

/// Names a work request.
#[derive(Clone, Copy, Debug)]
pub(super) struct Work {
    pub purpose: Purpose,
    pub step: u64,
}

impl Work {
    pub(super) fn id(self) -> u64 {
        self.step << 2 | self.purpose as u64
    }

    fn from_id(id: u64) -> Self {
        let purpose = match id & 3 {
            0 => Purpose::Data,
            1 => Purpose::Clearance,
            _ => Purpose::Flush,
        };
        Self {
            purpose,
            step: id >> 2,
        }
    }
}

/// A work request that has ended, well or badly.
#[derive(Clone, Copy, Debug)]
pub(super) struct Completion {
    pub work: Work,
    /// Meaningful only for a receive.
    pub immediate: u32,
    status: u32,
    vendor_code: u32,
}

impl Completion {
    pub(super) fn outcome(&self) -> io::Result<()> {
        use io::ErrorKind::{ConnectionAborted, ConnectionReset, Other, TimedOut};
        let (kind, why) = match self.status {
            WC_SUCCESS => return Ok(()),
            WC_RETRY_EXC_ERR => (
                TimedOut,
                "the peer does not answer: it has gone, or no route joins the two ports",
            ),
            WC_RNR_RETRY_EXC_ERR => (TimedOut, "the peer was not ready to receive"),
            WC_REM_ACCESS_ERR => (ConnectionReset, "the peer refused access to its memory"),
            WC_REM_INV_REQ_ERR | WC_REM_OP_ERR => {
                (ConnectionReset, "the peer's NIC refused the request")
            }
            WC_WR_FLUSH_ERR => (ConnectionAborted, "the queue pair has broken"),
            WC_LOC_PROT_ERR | WC_LOC_ACCESS_ERR => (Other, "the NIC cannot reach the slots"),
            _ => (Other, "the NIC reported an error"),
        };
        let what = match self.work.purpose {
            Purpose::Data => "write",
            Purpose::Clearance => "clear-to-send",
            Purpose::Flush => "flush",
        };
        let message = format!(
            "the {what} of step {} failed, as {why} (status {}, vendor code {:#x})",
            self.work.step, self.status, self.vendor_code
        );
        Err(io::Error::new(kind, message))
    }
}

/// Its fields are in the order in which they must go.
#[derive(Debug)]
pub(super) struct Completions {
    pub queue: Owned<Cq>,
    listener: Arc<Listener>,
    events: Arc<Events>,
    device: Arc<Device>,
    made: Instant,
    /// Found while getting ready to sleep.
    held: Cell<Option<Completion>>,
    /// Whether a thread has got ready to sleep since the last look.
    is_armed: Cell<bool>,
}

impl Completions {
    pub(super) fn new(device: &Arc<Device>) -> io::Result<Self> {
        let (api, events, listener) = (device.api, device.events()?, Arc::<Listener>::default());
        // SAFETY: the queue is new, and its context, channel and listener are kept beside it.
        let queue = unsafe {
            let listener = Arc::as_ptr(&listener).cast();
            let made =
                (api.ibv_create_cq)(device.context.get(), DEPTH, listener, events.channel(), 0);
            Owned::new(made, api.ibv_destroy_cq)
        };
        Ok(Self {
            queue: queue.map_err(cannot("make a completion queue; see `ulimit -l`"))?,
            listener,
            events,
            device: Arc::clone(device),
            made: Instant::now(),
            held: Cell::new(None),
            is_armed: Cell::new(false),
        })
    }

    /// The context for the end's queue pairs, which must go before this does.
    pub(super) fn listener(&self) -> *const c_void {
        Arc::as_ptr(&self.listener).cast()
    }

    pub(super) fn next(&self) -> io::Result<Option<Completion>> {
        // A thread looks at all its ends between two sleeps, so this loses no other end's ring.
        if self.is_armed.take() {
            lock(&self.listener.doorbell)
                .iter()
                .for_each(|bell| bell.reset());
        }
        self.poll()
    }

    fn poll(&self) -> io::Result<Option<Completion>> {
        if let Some(held) = self.held.take() {
            return Ok(Some(held));
        }
        let mut entry = Wc::default();
        // SAFETY: the queue is alive, and there is room for the one entry asked for.
        match unsafe { (self.device.context.poll_cq)(self.queue.get(), 1, &mut entry) } {
            ..0 => Err(io::Error::other("cannot poll the completion queue")),
            // A receiver that has no request in flight would otherwise never hear of it.
            0 if self.breakage().is_some() => Err(io::Error::new(
                io::ErrorKind::ConnectionAborted,
                "the connection has broken",
            )),
            0 => Ok(None),
            _ => Ok(Some(Completion {
                work: Work::from_id(entry.wr_id),
                immediate: u32::from_be(entry.imm_data),
                status: entry.status,
                vendor_code: entry.vendor_err,
            })),
        }
    }

    fn breakage(&self) -> Option<&String> {
        self.listener.breakage.get().or(self.events.breakage())
    }

    /// The asynchronous events that bear on this end, which uses that port.
    pub(super) fn reports(&self, port: u8) -> Vec<String> {
        let mut reports = self.events.since(port, self.made);
        reports.extend(self.breakage().cloned());
        reports
    }

    /// What is readable once there is a completion. Only a caller that means to sleep pays for an interrupt.
    pub(super) fn interest(&self) -> Option<PollFd<'_>> {
        let bell = own_doorbell(self.device.process)?;
        *lock(&self.listener.doorbell) = Some(Arc::clone(&bell));
        self.is_armed.set(true);
        // SAFETY: the queue is alive.
        let status = unsafe { (self.device.context.req_notify_cq)(self.queue.get(), 0) };
        // What completed before the queue was armed raises no event.
        match check("arm the completion queue", status).and_then(|()| self.poll()) {
            Ok(None) => {}
            // After an error the caller pumps instead of sleeping, and so meets whatever is wrong.
            found => {
                self.held.set(found.ok().flatten());
                bell.ring();
            }
        }
        // SAFETY: the listener keeps the descriptor open. Only another thread would replace it, and none can have
        // `self` while it is borrowed.
        let file = unsafe { BorrowedFd::borrow_raw(bell.file.as_raw_fd()) };
        Some(PollFd::from_borrowed_fd(file, PollFlags::IN))
    }
}
