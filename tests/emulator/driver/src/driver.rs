//! The driver's state, its one lock, and how a call enters and waits.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};

use ptx_machine::Counters;
use rustc_hash::FxHashMap;

use crate::abi::Handle;
use crate::context::{Context, Health, Primary};
use crate::error::{Code, Result, error, known_flags, note_ptx_refusal, report};
use crate::memory::Object;
use crate::module::{Function, Images, Library, Module};
use crate::settings::{Clocking, Settings};
use crate::work::{
    Capture, Event, Executable, Graph, Mode, Queue, Stream, TaskId, executor, timed,
};

pub(crate) type Table<T> = FxHashMap<Handle, T>;

static DRIVER: OnceLock<Result<Mutex<Driver>, Code>> = OnceLock::new();

/// Signalled when queued work ends or a context fails.
pub(crate) static PROGRESS: Condvar = Condvar::new();

pub(crate) struct Driver {
    pub settings: &'static Settings,
    pub primaries: Vec<Primary>,
    pub contexts: Table<Context>,
    pub streams: Table<Stream>,
    pub events: Table<Event>,
    pub captures: Table<Capture>,
    pub graphs: Table<Graph>,
    pub executables: Table<Executable>,
    pub modules: Table<Module>,
    pub libraries: Table<Library>,
    pub functions: Table<Function>,
    /// Each with the references that its handle stands for.
    pub objects: Table<(Object, usize)>,
    pub images: Images,
    pub queue: Queue,
    pub counters: Counters,
    /// The calls in which host threads now wait, for a deadlock's report.
    pub blocked: Vec<&'static str>,
    threads: FxHashMap<u64, Thread>,
    last_handle: Handle,
}

/// What the driver keeps for each host thread.
#[derive(Default)]
pub(crate) struct Thread {
    pub contexts: Vec<Handle>,
    pub capture_mode: Mode,
}

/// A number for this thread. It has no destructor, so other thread-locals' destructors can still make calls.
pub(crate) fn thread_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    thread_local!(static NUMBER: Cell<u64> = const { Cell::new(0) });
    if NUMBER.get() == 0 {
        NUMBER.set(NEXT.fetch_add(1, Ordering::Relaxed));
    }
    NUMBER.get()
}

impl Driver {
    fn start() -> Result<Self> {
        let settings = &*Box::leak(Box::new(Settings::from_environment()?));
        let images = Images::new(settings)?;
        let mut driver = Self {
            settings,
            primaries: Vec::new(),
            contexts: Table::default(),
            streams: Table::default(),
            events: Table::default(),
            captures: Table::default(),
            graphs: Table::default(),
            executables: Table::default(),
            modules: Table::default(),
            libraries: Table::default(),
            functions: Table::default(),
            objects: Table::default(),
            images,
            queue: Queue::new(executor::spawn(settings)?, settings.clock != Clocking::Off),
            counters: Counters::default(),
            blocked: Vec::new(),
            threads: FxHashMap::default(),
            last_handle: 0x1_0000,
        };
        for _ in &settings.visible {
            let handle = driver.new_handle();
            driver.primaries.push(Primary {
                handle,
                references: 0,
            });
        }
        if settings.counts {
            atexit(print_counters);
        }
        if settings.clock == Clocking::Paths {
            atexit(timed::print_paths);
        }
        Ok(driver)
    }

    /// Handles are never reused, and no two kinds share one.
    pub(crate) fn new_handle(&mut self) -> Handle {
        self.last_handle += 16;
        self.last_handle
    }

    pub(crate) fn thread(&mut self) -> &mut Thread {
        self.threads.entry(thread_number()).or_default()
    }
}

pub(crate) fn find<'a, T>(
    table: &'a mut Table<T>,
    handle: Handle,
    kind: &str,
) -> Result<&'a mut T> {
    let missing = || error!(INVALID_HANDLE, "{handle:#x} is not a live {kind}");
    table.get_mut(&handle).ok_or_else(missing)
}

// SAFETY: this is the C library's signature, and any function may be registered.
unsafe extern "C" {
    safe fn atexit(function: extern "C" fn()) -> i32;
}

extern "C" fn print_counters() {
    let Ok(driver) = lock() else { return };
    let Counters {
        warp_instructions,
        thread_instructions,
        fences,
        barriers,
        loads,
        stores,
        multimem_loads,
        multimem_stores,
        atomics,
    } = driver.counters;
    report(format_args!(
        "counters of process {}\n  instructions: {warp_instructions} by warps, {thread_instructions} by threads\n  \
         fences: {} cta, {} gpu, {} sys\n  barriers: {barriers}\n  atomics: {atomics}\n  \
         global loads of 1, 2, 4, 8 and 16 bytes: {:?}\n  global stores of 1, 2, 4, 8 and 16 bytes: {:?}\n  \
         multimem loads among them: {:?}\n  multimem stores among them: {:?}",
        std::process::id(),
        fences.cta,
        fences.gpu,
        fences.sys,
        loads.0,
        stores.0,
        multimem_loads.0,
        multimem_stores.0,
    ));
}

pub(crate) fn init(flags: u32) -> Result {
    known_flags(flags, 0)?;
    let started = DRIVER.get_or_init(|| {
        Driver::start().map(Mutex::new).map_err(|error| {
            error.reason.inspect(|reason| report(reason));
            error.code
        })
    });
    started.as_ref().map(drop).map_err(|&code| code.into())
}

pub(crate) fn lock() -> Result<MutexGuard<'static, Driver>> {
    match DRIVER.get() {
        Some(Ok(driver)) => Ok(driver.lock().unwrap_or_else(PoisonError::into_inner)),
        _ => Err(Code::NOT_INITIALIZED.into()),
    }
}

/// Runs an exported function's body, and turns its outcome into a `CUresult`.
pub(crate) fn answer(name: &str, body: impl FnOnce() -> Result) -> u32 {
    let outcome = catch_unwind(AssertUnwindSafe(body));
    match outcome.unwrap_or_else(|_| Err(error!(UNKNOWN, "the emulator panicked"))) {
        Ok(()) => 0,
        Err(error) => {
            if let Some(reason) = error.reason {
                if error.code == Code::INVALID_PTX {
                    note_ptx_refusal(&reason);
                }
                report(format_args!(
                    "{name}: CUDA_ERROR_{:?}: {reason}",
                    error.code
                ));
            }
            error.code as u32
        }
    }
}

/// A call in progress. It holds the lock except while it waits, so after a wait it must look its handles up again.
pub(crate) struct Call {
    name: &'static str,
    guard: Option<MutexGuard<'static, Driver>>,
}

impl Call {
    pub(crate) fn enter(name: &'static str) -> Result<Self> {
        Ok(Self {
            name,
            guard: Some(lock()?),
        })
    }

    /// Waits until the tasks have ended, or until their context has failed and its kernels have stopped.
    pub(crate) fn wait(&mut self, mut tasks: Vec<TaskId>, health: &Health) -> Result {
        let name = self.name;
        loop {
            tasks.retain(|&task| self.queue.is_pending(task));
            if tasks.is_empty() || health.has_failed() && !self.queue.has_kernels_of(health) {
                return health.check();
            }
            self.queue.demand();
            self.blocked.push(name);
            let wait = |guard| PROGRESS.wait(guard).unwrap_or_else(PoisonError::into_inner);
            self.guard = self.guard.take().map(wait);
            if let Some(index) = self.blocked.iter().position(|&other| other == name) {
                self.blocked.swap_remove(index);
            }
        }
    }

    /// Does something slow while other threads make calls.
    pub(crate) fn unlocked<T>(&mut self, slow: impl FnOnce() -> T) -> Result<T> {
        self.guard = None;
        let result = slow();
        self.guard = Some(lock()?);
        Ok(result)
    }
}

impl Deref for Call {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        self.guard
            .as_ref()
            .expect("a call holds the lock unless it waits")
    }
}

impl DerefMut for Call {
    fn deref_mut(&mut self) -> &mut Driver {
        self.guard
            .as_mut()
            .expect("a call holds the lock unless it waits")
    }
}
