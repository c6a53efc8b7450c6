//! A thread that reads a device's events. All its connections share one completion channel, so that a rank's
//! descriptors do not grow with its peers. The thread passes each event on to whoever sleeps on that connection.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Instant;
use std::{io, ptr};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use super::bindings::*;
use super::cannot;
use super::device::Device;
use crate::os::{lock, warn_once};

/// A descriptor that is readable from when it is rung until it is reset.
#[derive(Debug)]
pub(super) struct Doorbell {
    pub file: OwnedFd,
    has_rung: AtomicBool,
}

impl Doorbell {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            file: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            has_rung: AtomicBool::new(false),
        })
    }

    pub(super) fn ring(&self) {
        // It fails only if its count is full, and so readable already.
        let _ = rustix::io::write(&self.file, &1_u64.to_ne_bytes());
        self.has_rung.store(true, SeqCst);
    }

    pub(super) fn reset(&self) {
        if self.has_rung.swap(false, SeqCst) {
            // It fails only if an earlier reset has taken this ring too.
            let _ = rustix::io::read(&self.file, &mut [0; 8]);
        }
    }
}

/// Where one end's events go. Its queues have this as their context.
#[derive(Debug, Default)]
pub(super) struct Listener {
    /// That of the thread which last slept on the end.
    pub doorbell: Mutex<Option<Arc<Doorbell>>>,
    /// The event that has broken one of its queues.
    pub breakage: OnceLock<String>,
}

impl Listener {
    fn wake(&self) {
        lock(&self.doorbell).iter().for_each(|bell| bell.ring());
    }
}

#[derive(Debug)]
pub(super) struct Events {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Debug)]
struct Shared {
    channel: Owned<CompChannel>,
    context: Arc<Owned<Context>>,
    api: &'static Api,
    name: String,
    stop: Doorbell,
    /// The event that has broken the whole device.
    breakage: OnceLock<String>,
    /// The last event of each type on each port. It is locked while events are read.
    of_ports: Mutex<BTreeMap<(u8, String), Instant>>,
}

impl Events {
    pub(super) fn start(device: &Device) -> io::Result<Self> {
        let (api, context) = (device.api, Arc::clone(&device.context));
        // SAFETY: the channel is new, and comes with its destructor.
        let channel = unsafe {
            Owned::new(
                (api.ibv_create_comp_channel)(context.get()),
                api.ibv_destroy_comp_channel,
            )
        };
        let shared = Arc::new(Shared {
            channel: channel.map_err(cannot("make a completion channel"))?,
            context,
            api,
            name: device.name.clone(),
            stop: Doorbell::new()?,
            breakage: OnceLock::new(),
            of_ports: Mutex::default(),
        });
        for file in shared.files() {
            rustix::io::ioctl_fionbio(file, true)?;
        }
        let own = Arc::clone(&shared);
        let thread = thread::Builder::new().name("roundel-rdma".into());
        Ok(Self {
            thread: Some(thread.spawn(move || own.run())?),
            shared,
        })
    }

    pub(super) fn channel(&self) -> *mut CompChannel {
        self.shared.channel.get()
    }

    pub(super) fn breakage(&self) -> Option<&String> {
        self.shared.breakage.get()
    }

    /// What has befallen a port since some time. Events that the thread has yet to read are read first.
    pub(super) fn since(&self, port: u8, start: Instant) -> Vec<String> {
        self.shared.read_asynchronous();
        let of_ports = lock(&self.shared.of_ports);
        let own =
            (of_ports.iter()).filter(|((number, _), when)| *number == port && **when >= start);
        let describe = |((_, what), when): (&(u8, String), &Instant)| {
            format!("{what}, {:.1?} ago", when.elapsed())
        };
        own.map(describe).collect()
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.shared.stop.ring();
        drop(self.thread.take().map(JoinHandle::join));
    }
}

impl Shared {
    fn files(&self) -> [BorrowedFd<'_>; 2] {
        // SAFETY: the channel and the context keep their descriptors open.
        [self.channel.fd, self.context.async_fd].map(|file| unsafe { BorrowedFd::borrow_raw(file) })
    }

    fn run(&self) {
        let [completions, others] = self.files();
        let mut watched = [
            completions,
            others,
            std::os::fd::AsFd::as_fd(&self.stop.file),
        ]
        .map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN));
        while watched[2].revents().is_empty() {
            // An interruption only makes for an idle turn.
            let _ = poll(&mut watched, None);
            self.read_completions();
            self.read_asynchronous();
            // A device that has been removed would keep its descriptors ready for ever.
            if watched
                .iter()
                .any(|file| file.revents().intersects(PollFlags::ERR | PollFlags::HUP))
            {
                self.breakage.get_or_init(|| "the device has gone".into());
                return;
            }
        }
    }

    fn read_completions(&self) {
        let (mut queue, mut listener) = (ptr::null_mut(), ptr::null());
        // SAFETY: the channel is alive. A queue cannot be destroyed until its events are acknowledged, and its
        // listener outlives it.
        unsafe {
            while (self.api.ibv_get_cq_event)(self.channel.get(), &mut queue, &mut listener) == 0 {
                (*listener.cast::<Listener>()).wake();
                (self.api.ibv_ack_cq_events)(queue, 1);
            }
        }
    }

    fn read_asynchronous(&self) {
        let (mut of_ports, mut event) = (lock(&self.of_ports), AsyncEvent::default());
        // SAFETY: the context is alive. What an event names cannot be destroyed until that is acknowledged, a
        // listener outlives its queues, and every type of event has a static name.
        unsafe {
            while (self.api.ibv_get_async_event)(self.context.get(), &mut event) == 0 {
                let what = CStr::from_ptr((self.api.ibv_event_type_str)(event.event_type));
                let what = what.to_string_lossy().into_owned();
                tracing::debug!(device = self.name, what, "an asynchronous event");
                let tell = |listener: *const c_void| {
                    let listener = &*listener.cast::<Listener>();
                    listener.breakage.get_or_init(|| what.clone());
                    listener.wake();
                };
                match event.event_type {
                    EVENT_CQ_ERR => tell((*event.element.cast::<Cq>()).cq_context),
                    EVENT_QP_FATAL | EVENT_QP_REQ_ERR | EVENT_QP_ACCESS_ERR => {
                        tell((*event.element.cast::<Qp>()).qp_context)
                    }
                    EVENT_DEVICE_FATAL => _ = self.breakage.set(what),
                    kind @ (EVENT_PORT_ERR | EVENT_PORT_ACTIVE | EVENT_LID_CHANGE
                    | EVENT_PKEY_CHANGE | EVENT_GID_CHANGE) => {
                        let port = (&raw const event.element).cast::<i32>().read() as u8;
                        if kind == EVENT_PORT_ERR {
                            warn_once(&format!("the RDMA port {}:{port} has gone down", self.name));
                        }
                        of_ports.insert((port, what), Instant::now());
                    }
                    _ => {}
                }
                (self.api.ibv_ack_async_event)(&mut event);
            }
        }
    }
}
