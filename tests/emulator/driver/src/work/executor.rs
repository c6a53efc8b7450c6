//! The one thread that runs every device's kernels, a block's turn at a time.

use std::fmt::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use std::{mem, process};

use fastrand::Rng;
use ptx_machine::{Block, Counters, FaultKind, Launch, Progress};

use super::queue::{Ready, TaskId};
use super::residency::Room;
use crate::driver::{self, Table};
use crate::error::{Code, Result, error, report};
use crate::settings::Settings;

/// The turns in a row that a busy block may have. Long runs spend little time on blocks that only poll.
const BURSTS: [u32; 4] = [1, 2, 16, 64];
/// The idle rounds between sleeps. Kernels count their polls, so too few would make them slow to notice an abort,
/// as would yielding on a busy machine.
const ROUNDS_AWAKE: u32 = 8;

static RUNG: AtomicBool = AtomicBool::new(false);

/// Tells the executor that a kernel is ready.
pub struct Doorbell(Thread);

impl Doorbell {
    pub(super) fn ring(&self) {
        RUNG.store(true, Ordering::Release);
        self.0.unpark();
    }
}

pub fn spawn(settings: &'static Settings) -> Result<Doorbell> {
    let executor = Executor {
        settings,
        random: settings
            .seed
            .map(|seed| Rng::with_seed(seed ^ u64::from(settings.visible[0]) << 32)),
        kernels: Vec::new(),
        sms: Table::default(),
        starved: None,
        counters: Counters::default(),
    };
    let thread = thread::Builder::new()
        .name("gpu-emulator".into())
        .spawn(move || {
            // Without this thread every wait would hang.
            let _ = catch_unwind(AssertUnwindSafe(|| executor.run()));
            report("the executor failed, which is a bug in the emulator");
            process::abort();
        });
    let thread =
        thread.map_err(|error| error!(OUT_OF_MEMORY, "the executor did not start: {error}"))?;
    Ok(Doorbell(thread.thread().clone()))
}

struct Resident {
    block: Block,
    index: u64,
    sm: usize,
}

struct Running {
    ready: Ready,
    launch: Arc<Launch>,
    /// How many blocks have had an SM.
    started: u64,
    backwards: bool,
    blocks: Vec<Resident>,
}

impl Running {
    fn waiting(&self) -> u64 {
        self.ready.grid.shape.blocks() - self.started
    }

    fn device(&self) -> usize {
        self.ready.grid.view.device
    }

    /// Starts the blocks for which there is room.
    fn admit(&mut self, sms: &mut [Room]) {
        let grid = self.ready.grid.clone();
        if grid.shape.cooperative
            && sms.iter().map(|sm| sm.holds(grid.block_room)).sum::<u64>() < self.waiting()
        {
            return;
        }
        for (sm, room) in sms.iter_mut().enumerate() {
            while self.waiting() > 0 && room.holds(grid.block_room) > 0 {
                room.take(grid.block_room);
                let index = if self.backwards {
                    self.waiting() - 1
                } else {
                    self.started
                };
                self.blocks.push(Resident {
                    block: Block::new(&self.launch, index),
                    index,
                    sm,
                });
                self.started += 1;
            }
            if self.waiting() == 0 {
                break;
            }
        }
    }
}

/// Who gets no turns, until the rounds run out or the others can go no further.
#[derive(Clone, Copy)]
struct Starved {
    victim: Victim,
    rounds: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Victim {
    Device(usize),
    Block(TaskId, u64),
}

struct Executor {
    settings: &'static Settings,
    random: Option<Rng>,
    kernels: Vec<Running>,
    /// The room in each SM, by context: a real device switches between contexts, so they do not crowd each other.
    sms: Table<Vec<Room>>,
    starved: Option<Starved>,
    /// What the driver's counters do not yet include.
    counters: Counters,
}

impl Executor {
    fn run(mut self) -> Result {
        let mut idle: Option<(Instant, u32)> = None;
        loop {
            if RUNG.swap(false, Ordering::Acquire) {
                self.take_ready()?;
                idle = None;
            }
            if self.kernels.is_empty() {
                self.sms.clear();
                thread::park();
                continue;
            }
            if self.round()? {
                idle = None;
                continue;
            }
            if self.starved.take().is_some() {
                self.let_other_processes_lead();
                continue;
            }
            let (since, rounds) = idle.get_or_insert_with(|| (Instant::now(), 0));
            *rounds = rounds.wrapping_add(1);
            let waited = since.elapsed();
            if waited > self.settings.patience {
                self.give_up()?;
            } else if rounds.is_multiple_of(ROUNDS_AWAKE) {
                // What they wait for may come from another process or from the host, and neither can ring.
                let longest = Duration::from_micros(if waited.as_secs() < 5 { 250 } else { 1000 });
                thread::park_timeout((waited / 16).min(longest));
            }
        }
    }

    fn take_ready(&mut self) -> Result {
        let arrivals = mem::take(&mut driver::lock()?.queue.ready);
        for ready in arrivals {
            let grid = &ready.grid;
            let launch = Arc::new(Launch {
                kernel: grid.kernel.clone(),
                parameters: grid.parameters.clone(),
                grid: grid.shape.grid,
                block: grid.shape.block,
                dynamic_shared: grid.shape.dynamic_shared,
                space: grid.view.clone(),
                hostility: self.random.as_mut().map(|random| random.u64(..)),
            });
            let backwards = self.random.as_mut().is_some_and(Rng::bool);
            self.kernels.push(Running {
                ready,
                launch,
                started: 0,
                backwards,
                blocks: Vec::new(),
            });
        }
        Ok(())
    }

    fn choose_victim(&mut self) {
        self.starved = self.starved.and_then(|Starved { victim, rounds }| {
            Some(Starved {
                victim,
                rounds: rounds.checked_sub(1)?,
            })
        });
        let Some(random) = &mut self.random else {
            return;
        };
        if self.starved.is_none() && random.u32(..8) == 0 {
            let kernel = &self.kernels[random.usize(..self.kernels.len())];
            let victim = match random.choice(&kernel.blocks) {
                Some(resident) if random.bool() => Victim::Block(kernel.ready.task, resident.index),
                _ => Victim::Device(kernel.device()),
            };
            self.starved = Some(Starved {
                victim,
                rounds: 1 << random.u32(..12),
            });
        }
    }

    /// A victim's peers may be in other processes, which get ahead only if time passes.
    fn let_other_processes_lead(&mut self) {
        if let Some(random) = &mut self.random
            && random.u32(..16) == 0
        {
            thread::park_timeout(Duration::from_micros(random.u64(..1000)));
        }
    }

    /// Gives each resident block its turns, and returns whether any did more than spin.
    fn round(&mut self) -> Result<bool> {
        let mut order = Vec::new();
        for (position, kernel) in self.kernels.iter_mut().enumerate() {
            if kernel.waiting() > 0 {
                let empty = || vec![Room::of_sm(self.settings.model); self.settings.sms as usize];
                kernel.admit(
                    self.sms
                        .entry(kernel.ready.grid.view.context)
                        .or_insert_with(empty),
                );
            }
            order.extend((0..kernel.blocks.len()).map(|block| (position, block)));
        }
        self.choose_victim();
        if let Some(random) = &mut self.random {
            random.shuffle(&mut order);
        }

        let mut worked = false;
        let mut done = Vec::new();
        for (kernel, block) in order {
            match self.turns(kernel, block)? {
                Progress::Spinning => {}
                Progress::Worked => worked = true,
                Progress::Done => done.push((kernel, block)),
            }
        }
        done.sort_unstable();
        for &(kernel, block) in done.iter().rev() {
            self.evict(kernel, block);
        }
        Ok(self.retire()? || worked || !done.is_empty())
    }

    fn turns(&mut self, kernel: usize, block: usize) -> Result<Progress> {
        let kernel = &mut self.kernels[kernel];
        let (device, health) = (kernel.device(), &kernel.ready.health);
        let resident = &mut kernel.blocks[block];
        let names = [
            Victim::Device(device),
            Victim::Block(kernel.ready.task, resident.index),
        ];
        if health.has_failed()
            || self
                .starved
                .is_some_and(|starved| names.contains(&starved.victim))
        {
            return Ok(Progress::Spinning);
        }
        let burst = self
            .random
            .as_mut()
            .and_then(|random| random.choice(BURSTS));
        let mut progress = Progress::Spinning;
        for _ in 0..burst.unwrap_or(BURSTS[3]) {
            match resident.block.run(&mut self.counters) {
                Ok(Progress::Worked) => progress = Progress::Worked,
                Ok(Progress::Spinning) => break,
                Ok(Progress::Done) => return Ok(Progress::Done),
                Err(fault) => {
                    let code = code_for(fault.kind);
                    report(format_args!(
                        "device {device}: CUDA_ERROR_{code:?}: {fault}"
                    ));
                    let _locked = driver::lock()?;
                    health.fail(code);
                    break;
                }
            }
        }
        Ok(progress)
    }

    fn evict(&mut self, kernel: usize, block: usize) {
        let kernel = &mut self.kernels[kernel];
        let resident = kernel.blocks.swap_remove(block);
        if let Some(sms) = self.sms.get_mut(&kernel.ready.grid.view.context) {
            sms[resident.sm].give_back(kernel.ready.grid.block_room);
        }
    }

    /// Ends the kernels that are done or whose context has failed, and returns whether there were any.
    fn retire(&mut self) -> Result<bool> {
        let is_over = |kernel: &Running| {
            kernel.ready.health.has_failed() || kernel.blocks.is_empty() && kernel.waiting() == 0
        };
        let mut any = false;
        while let Some(position) = self.kernels.iter().position(is_over) {
            for block in (0..self.kernels[position].blocks.len()).rev() {
                self.evict(position, block);
            }
            let task = self.kernels.remove(position).ready.task;
            let mut driver = driver::lock()?;
            driver.counters += mem::take(&mut self.counters);
            driver.queue.finish(task);
            any = true;
        }
        Ok(any)
    }

    fn give_up(&mut self) -> Result {
        let mut text = format!(
            "CUDA_ERROR_LAUNCH_TIMEOUT: deadlock: the kernels of process {} have only spun for {:?}",
            process::id(),
            self.settings.patience
        );
        for kernel in &mut self.kernels {
            let _ = write!(
                text,
                "\ndevice {}, kernel `{}`:",
                kernel.device(),
                kernel.launch.kernel.name()
            );
            kernel.blocks.sort_by_key(|resident| resident.index);
            for resident in &kernel.blocks {
                let _ = write!(text, "\n  block {}:", resident.index);
                for line in resident.block.whereabouts().lines() {
                    let _ = write!(text, "\n    {line}");
                }
            }
            if kernel.waiting() > 0 {
                let _ = write!(text, "\n  blocks that wait for an SM: {}", kernel.waiting());
            }
        }
        let driver = driver::lock()?;
        for call in &driver.blocked {
            let _ = write!(text, "\na host thread waits in {call}");
        }
        report(text);
        for kernel in &self.kernels {
            kernel.ready.health.fail(Code::LAUNCH_TIMEOUT);
        }
        Ok(())
    }
}

fn code_for(fault: FaultKind) -> Code {
    match fault {
        FaultKind::OutOfBounds => Code::ILLEGAL_ADDRESS,
        FaultKind::Misaligned => Code::MISALIGNED_ADDRESS,
        FaultKind::Deadlock => Code::LAUNCH_TIMEOUT,
        FaultKind::Illegal | FaultKind::BarrierMismatch => Code::ILLEGAL_INSTRUCTION,
        FaultKind::Uninitialised | FaultKind::Trap => Code::LAUNCH_FAILED,
    }
}
