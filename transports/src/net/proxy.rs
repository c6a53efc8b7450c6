//! The threads that pump a GPU rank's relays.
//!
//! A kernel cannot wake them, so they poll without a pause for as long as a launch is outstanding. They must not ask the
//! driver whether it is, since the driver may be waiting for that very kernel. A thread of its own asks for them.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use crate::connection::Relayed;
use crate::fault::Fault;
use crate::os::affinity::move_to;
use crate::os::lock;

/// How long nothing must move before the driver is asked, and before it is asked again.
const QUIET: Duration = Duration::from_micros(500);
/// A graph that was replayed this recently is likely to be replayed again.
const EXPECTANT: Duration = Duration::from_secs(1);
const SHORT_NAP: Duration = Duration::from_micros(20);
const LONG_NAP: Duration = Duration::from_millis(1);

/// What a rank has on its GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuState {
    /// A kernel that is running or queued.
    Busy,
    /// Nothing, but it has graphs, which can be launched at any moment, unseen.
    MayReplay,
    /// Nothing, until its next launch.
    Idle,
}

/// Pumps until dropped.
#[derive(Debug)]
pub struct Proxy {
    shared: Arc<Shared>,
    /// Those that pump, and then the one that asks.
    threads: Vec<JoinHandle<()>>,
}

#[derive(Debug)]
struct Shared {
    rank: usize,
    /// Counts launches and requests to flush.
    rung: AtomicU64,
    /// What `rung` was once the last launch had reached the driver.
    issued: AtomicU64,
    /// The driver's last answer, and what `issued` was before it was asked.
    answer: Mutex<(GpuState, u64)>,
    asker: OnceLock<Thread>,
    pumps: Vec<Pump>,
    is_leaving: AtomicBool,
}

/// How far one thread has come with its share of the relays.
#[derive(Debug)]
struct Pump {
    /// What `rung` was before the last round that left nothing to send.
    flushed: AtomicU64,
    /// The peer for which the last round left something, or else this rank.
    unflushed: AtomicUsize,
}

impl Proxy {
    pub(super) fn start(
        rank: usize,
        relays: &Arc<Mutex<Vec<Relayed>>>,
        cores: &[usize],
        threads: usize,
        ask_gpu: impl Fn() -> GpuState + Send + 'static,
    ) -> Result<Self, Fault> {
        let pump = |_| Pump {
            flushed: AtomicU64::new(0),
            unflushed: rank.into(),
        };
        let mut proxy = Self {
            shared: Arc::new(Shared {
                rank,
                rung: AtomicU64::new(0),
                issued: AtomicU64::new(0),
                answer: Mutex::new((GpuState::Idle, 0)),
                asker: OnceLock::new(),
                pumps: (0..threads).map(pump).collect(),
                is_leaving: AtomicBool::new(false),
            }),
            threads: Vec::new(),
        };
        for index in 0..threads {
            let (relays, cores) = (Arc::clone(relays), cores.to_vec());
            proxy.spawn("net", move |shared| {
                move_to(&cores);
                shared.pump(index, &relays);
            })?;
        }
        let asker = proxy.spawn("ask", move |shared| shared.ask(ask_gpu))?;
        proxy.shared.asker.get_or_init(|| asker);
        Ok(proxy)
    }

    fn spawn(
        &mut self,
        job: &str,
        run: impl FnOnce(&Shared) + Send + 'static,
    ) -> Result<Thread, Fault> {
        let shared = Arc::clone(&self.shared);
        let builder = thread::Builder::new().name(format!("roundel-{job}-{}", shared.rank));
        let thread = builder.spawn(move || run(&shared));
        let thread = thread.map_err(|error| Fault::system("start the proxy thread", error))?;
        Ok(self.threads.push_mut(thread).thread().clone())
    }

    /// Says that a kernel may run from now on. [`Self::note_issued`] must follow.
    #[inline]
    pub fn wake(&self) {
        self.shared.rung.fetch_add(1, Release);
        let pumps = &self.threads[..self.shared.pumps.len()];
        pumps.iter().for_each(|thread| thread.thread().unpark());
    }

    /// Says that the driver now knows of all that was launched.
    #[inline]
    pub fn note_issued(&self) {
        self.shared
            .issued
            .store(self.shared.rung.load(Acquire), Release);
    }

    /// Has the proxy send all that the rank's finished kernels have left for it. `wait` gets a function that names a
    /// peer for as long as anything is left.
    pub(crate) fn flush<T>(&self, wait: impl FnOnce(&dyn Fn() -> Option<usize>) -> T) -> T {
        self.wake();
        self.note_issued();
        let Shared { rung, pumps, .. } = &*self.shared;
        wait(&|| {
            let behind = pumps
                .iter()
                .find(|pump| pump.flushed.load(Acquire) < rung.load(Acquire));
            behind.map(|pump| pump.unflushed.load(Acquire))
        })
    }
}

impl Shared {
    fn ask(&self, ask_gpu: impl Fn() -> GpuState) {
        loop {
            thread::park();
            if self.is_leaving.load(Acquire) {
                return;
            }
            let issued = self.issued.load(Acquire);
            let state = ask_gpu();
            *lock(&self.answer) = (state, issued);
        }
    }

    fn pump(&self, index: usize, all: &Mutex<Vec<Relayed>>) {
        let (own, mut relays, mut seen, mut last_rung) = (&self.pumps[index], Vec::new(), 0, 0);
        let (mut last_busy, mut last_asked) = (Instant::now(), Instant::now());
        while !self.is_leaving.load(Acquire) {
            let rung = self.rung.load(Acquire);
            if rung != last_rung {
                // A kernel's connections are all made before it is launched. They come in pairs, out and in, and
                // a thread takes both so that each has as much of the dearer direction.
                let all = lock(all);
                let fresh = all.iter().enumerate().skip(seen);
                let is_own = |(place, _): &(usize, &Relayed)| place / 2 % self.pumps.len() == index;
                relays.extend(fresh.filter(is_own).map(|(_, relay)| relay.clone()));
                seen = all.len();
            }
            let pumped = Relayed::pump(&relays, true);
            own.unflushed
                .store(pumped.unflushed.unwrap_or(self.rank), Release);
            if pumped.unflushed.is_none() {
                own.flushed.store(rung, Release);
            }
            let now = Instant::now();
            if pumped.has_moved || rung != last_rung {
                (last_rung, last_busy) = (rung, now);
                continue;
            }
            let (idle, answer) = (now - last_busy, *lock(&self.answer));
            let state = match answer {
                (state, issued) if issued == rung && idle >= QUIET => state,
                _ => GpuState::Busy,
            };
            if state != GpuState::Idle && idle.min(now - last_asked) >= QUIET {
                last_asked = now;
                self.asker.get().into_iter().for_each(Thread::unpark);
            }
            match state {
                GpuState::Busy => thread::yield_now(),
                GpuState::Idle if pumped.unflushed.is_none() => thread::park(),
                _ => Relayed::sleep(
                    relays.iter(),
                    if idle < EXPECTANT {
                        SHORT_NAP
                    } else {
                        LONG_NAP
                    },
                ),
            }
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.is_leaving.store(true, Release);
        for thread in self.threads.drain(..) {
            thread.thread().unpark();
            drop(thread.join());
        }
    }
}
