//! A thread that watches a rank's kernels, since the rank's own may be anywhere while they run.
//!
//! It passes an abort on to them, explains their faults, and asks the peers about a long wait. It never calls the
//! driver, so nothing that blocks there can hold it up.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, result, sys};
use roundel_device::launch::{Cause, Report, Status};
use roundel_transports::{Endpoint, Fault, Lane};
use rustc_hash::FxHashMap;

use super::driver::{Attempt, Current, Handle, output};
use super::retire::{Deferred, lock};
use crate::signature::disagreement;
use crate::{Algorithm, ErrorKind};

const TICK: Duration = Duration::from_millis(10);
const FIRST_INQUIRY: Duration = Duration::from_millis(20);
const BETWEEN_INQUIRIES: Duration = Duration::from_millis(100);
/// A wait that has not shown itself for so long is taken to have ended.
const FORGOTTEN: Duration = Duration::from_secs(2);
/// A kernel that was not running may not have seen what a peer sent before leaving. So a wait must show itself this
/// many more times, each after polling afresh, before the peer counts as lost.
const SIGHTINGS_TO_CONFIRM: u32 = 5;

/// A [`Status`] in mapped host memory.
#[derive(Debug)]
pub(super) struct Board {
    status: Handle<Status>,
    /// As kernels see it.
    pub address: u64,
    _memory: Deferred,
}

impl Board {
    pub fn new(context: &Arc<CudaContext>) -> Result<Self, Fault> {
        let _current = Current::for_upkeep(context)?;
        let (action, flags) = ("allocate pinned memory", sys::CU_MEMHOSTALLOC_DEVICEMAP);
        // SAFETY: the memory has room for a status, is zeroed before use, and is freed when nothing holds this.
        unsafe {
            let start = Handle(result::malloc_host(size_of::<Status>(), flags).trying_to(action)?);
            start.0.cast::<Status>().write_bytes(0, 1);
            let memory = Deferred::new(context, None, move || sys::cuMemFreeHost(start.get()));
            Ok(Self {
                status: Handle(start.0.cast()),
                address: output(|address| sys::cuMemHostGetDevicePointer_v2(address, start.0, 0))
                    .trying_to(action)?,
                _memory: memory,
            })
        }
    }

    fn status(&self) -> &Status {
        // SAFETY: it lives as long as `self`, and all its fields are atomic.
        unsafe { &*self.status.0 }
    }
}

/// What a rank shares with its watcher.
pub(super) struct Post {
    pub endpoint: Endpoint,
    pub board: Board,
    /// For their names.
    pub algorithms: Mutex<Vec<Algorithm>>,
    is_leaving: AtomicBool,
}

impl Post {
    /// What has ended the communicator, if anything has, on the host or in a kernel.
    #[inline]
    pub fn check(&self) -> Result<(), Fault> {
        let handle = self.endpoint.handle();
        match (handle.fault(), self.board.status().fault.load(Relaxed)) {
            (Some(fault), _) => Err(fault.clone()),
            (None, 0) => Ok(()),
            (None, word) => Err(handle.fail(self.explain(word))),
        }
    }

    #[cold]
    fn explain(&self, word: u64) -> Fault {
        let rank = self.endpoint.handle().rank();
        let report = Report::decode(word);
        let Some(Report {
            cause: cause @ (Cause::Mismatch | Cause::BadGrant),
            peer,
            ..
        }) = report
        else {
            return Fault::new(
                ErrorKind::Internal,
                format!("rank {rank}'s kernel stopped: {report:?}"),
            );
        };
        if cause == Cause::BadGrant {
            // The peer has failed, and its watcher is about to say why.
            thread::sleep(5 * TICK);
        }
        let found = self.compare(peer as usize, Duration::MAX).err();
        found
            .filter(|fault| fault.kind != ErrorKind::PeerLost)
            .unwrap_or_else(|| {
                let message = format!(
                    "rank {peer} is in a different call from rank {rank}, which refused its data"
                );
                Fault::new(ErrorKind::Mismatch, message)
            })
    }

    /// Fails if the peer is gone, or has made other calls.
    fn compare(&self, peer: usize, waited: Duration) -> Result<(), Fault> {
        let rank = self.endpoint.handle().rank();
        let name_of = |hash| {
            let algorithms = lock(&self.algorithms);
            algorithms
                .iter()
                .find(|known| known.0.hash == hash)
                .map(|known| known.name())
        };
        for lane in [
            Lane::COLLECTIVES,
            Lane::between(rank, peer),
            Lane::between(peer, rank),
        ] {
            if let Some([own, theirs]) = self.endpoint.compare(peer, lane, None, waited)?
                && let Some(message) = disagreement([(rank, own), (peer, theirs)], &name_of)
            {
                return Err(Fault::new(ErrorKind::Mismatch, message));
            }
        }
        Ok(())
    }

    fn watch(&self) {
        let mut waits = FxHashMap::<u64, Wait>::default();
        while !self.is_leaving.load(Acquire) {
            if let Err(fault) = self.check().and_then(|()| self.survey(&mut waits)) {
                self.board.status().abort.store(1, Relaxed);
                self.endpoint.handle().fail(fault);
                return;
            }
            thread::park_timeout(TICK);
        }
    }

    /// Looks for a reason why a long wait will never end. A kernel that still waits writes its word again.
    fn survey(&self, waits: &mut FxHashMap<u64, Wait>) -> Result<(), Fault> {
        let now = Instant::now();
        waits.retain(|_, wait| now - wait.last_seen < FORGOTTEN);
        let cells = self.board.status().waits.as_flattened().iter();
        let words = cells
            .filter(|cell| cell.load(Relaxed) != 0)
            .map(|cell| cell.swap(0, Relaxed));
        let mut answers = FxHashMap::default();
        for (word, report) in words.filter_map(|word| Some((word, Report::decode(word)?))) {
            let wait = waits.entry(word).or_insert_with(|| Wait::new(now));
            wait.last_seen = now;
            if let Some((fault, sightings)) = &mut wait.verdict {
                *sightings += 1;
                if *sightings == SIGHTINGS_TO_CONFIRM {
                    return Err(fault.clone());
                }
            } else if now >= wait.next_inquiry {
                wait.next_inquiry = now + BETWEEN_INQUIRIES;
                match answers
                    .entry(report.peer)
                    .or_insert_with(|| self.compare(report.peer as usize, now - wait.since))
                {
                    Err(fault) if fault.kind == ErrorKind::PeerLost => {
                        wait.verdict = Some((fault.clone(), 0))
                    }
                    Err(fault) => return Err(fault.clone()),
                    Ok(()) if now - wait.since >= self.endpoint.timeout() => {
                        return Err(self.timeout(report));
                    }
                    Ok(()) => {}
                }
            }
        }
        Ok(())
    }

    fn timeout(&self, report: Report) -> Fault {
        let Report {
            channel,
            peer,
            step,
            ..
        } = report;
        let deed = match report.cause {
            Cause::AwaitsCredit => "receive",
            Cause::AwaitsGrant => "open its buffers",
            _ => "send",
        };
        let (rank, timeout) = (self.endpoint.handle().rank(), self.endpoint.timeout());
        let message = format!(
            "rank {rank} waited {timeout:?} for rank {peer} to {deed}, at step {step} of channel {channel}"
        );
        Fault::new(ErrorKind::Timeout, message)
    }
}

struct Wait {
    since: Instant,
    last_seen: Instant,
    next_inquiry: Instant,
    /// That the peer is gone, and how often the wait has been seen since.
    verdict: Option<(Fault, u32)>,
}

impl Wait {
    fn new(now: Instant) -> Self {
        Self {
            since: now,
            last_seen: now,
            next_inquiry: now + FIRST_INQUIRY,
            verdict: None,
        }
    }
}

/// Watches until dropped.
pub(super) struct Watcher {
    pub post: Arc<Post>,
    thread: Option<JoinHandle<()>>,
}

impl Watcher {
    pub fn start(endpoint: Endpoint, board: Board) -> Result<Self, Fault> {
        let name = format!("roundel-gpu-{}", endpoint.handle().rank());
        let post = Arc::new(Post {
            endpoint,
            board,
            algorithms: Mutex::new(crate::collectives::all()),
            is_leaving: AtomicBool::new(false),
        });
        let shared = Arc::clone(&post);
        let thread = thread::Builder::new()
            .name(name)
            .spawn(move || shared.watch());
        let thread = thread.map_err(|error| {
            Fault::new(
                ErrorKind::System,
                format!("cannot start the watcher thread: {error}"),
            )
        })?;
        Ok(Self {
            post,
            thread: Some(thread),
        })
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.post.is_leaving.store(true, Release);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            drop(thread.join());
        }
    }
}
