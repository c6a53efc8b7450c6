//! The tasks of one rank in one group. Those of a lane run in order, and lanes run side by side.

use roundel_device::arch::cpu::{Stop, Turn};
use roundel_device::wire::SLOTS;
use roundel_transports::{Endpoint, Lane, Record};

use super::kernels::Kernels;
use super::task::Task;

/// Where a task stands in the queue.
struct Place {
    lane: usize,
    next: Option<usize>,
}

/// Its vectors keep their room, so a call allocates nothing once its like has run.
pub(super) struct Queue {
    rank: usize,
    /// By lane, the last task that was queued.
    tails: Vec<Option<usize>>,
    tasks: Vec<Task>,
    /// By task.
    places: Vec<Place>,
    /// The first unfinished task of each lane.
    heads: Vec<usize>,
    /// So many of the heads have started.
    started: usize,
}

/// Why a task cannot go on.
pub(super) struct Failure {
    pub call: Record,
    pub stop: Stop,
}

impl Queue {
    pub(super) fn new(rank: usize, ranks: usize) -> Self {
        Self {
            rank,
            tails: vec![None; 1 + 2 * ranks],
            tasks: Vec::new(),
            places: Vec::new(),
            heads: Vec::new(),
            started: 0,
        }
    }

    #[inline(always)]
    fn clear(&mut self) {
        for place in &self.places {
            self.tails[place.lane] = None;
        }
        self.places.clear();
        self.tasks.clear();
        self.heads.clear();
        self.started = 0;
    }

    /// Forgets all but the running tasks. Between groups there are none, unless they run in the background.
    #[inline(always)]
    pub(super) fn keep_running(&mut self) {
        match self.started {
            0 => self.clear(),
            _ => self.compact(),
        }
    }

    #[cold]
    fn compact(&mut self) {
        let running = Vec::from_iter(self.running().copied());
        self.clear();
        running
            .iter()
            .for_each(|task| _ = self.push(task, task.record.lane));
        self.started = running.len();
    }

    /// Queues a copy of a task, and returns it for the caller to fill in.
    #[inline(always)]
    pub(super) fn push(&mut self, task: &Task, lane: Lane) -> &mut Task {
        let (lane, index) = (lane.index(self.rank), self.tasks.len());
        match self.tails[lane].replace(index) {
            Some(previous) => self.places[previous].next = Some(index),
            None => self.heads.push(index),
        }
        self.places.push(Place { lane, next: None });
        // Unlike `push`, this copies it only once.
        self.tasks.extend_from_slice(std::slice::from_ref(task));
        &mut self.tasks[index]
    }

    pub(super) fn last(&mut self) -> Option<&mut Task> {
        self.tasks.last_mut()
    }

    #[inline(always)]
    fn start_task(&self, index: usize, kernels: &mut Kernels, endpoint: &Endpoint) {
        let task = &self.tasks[index];
        task.start(kernels);
        endpoint.record(&task.record);
    }

    /// Starts the first task of each lane where none runs.
    #[inline(always)]
    pub(super) fn start(&mut self, kernels: &mut Kernels, endpoint: &Endpoint) {
        let due = &self.heads[self.started..];
        if let Some(profiler) = &mut kernels.profiler {
            profiler.start(due.iter().map(|&index| self.tasks[index].record.lane));
        }
        for &index in due {
            self.start_task(index, kernels, endpoint);
        }
        self.started = self.heads.len();
    }

    pub(super) fn leave_fast_paths(&mut self, kernels: &mut Kernels) {
        for &index in &self.heads[..self.started] {
            self.tasks[index].leave_fast_path(kernels);
        }
    }

    /// Gives each running task a turn, and starts the next in its lane if it ends.
    ///
    /// # Safety
    ///
    /// The queue has started, and its calls' buffers stay borrowed until it is idle or cancelled.
    #[inline(always)]
    pub(super) unsafe fn advance(
        &mut self,
        kernels: &mut Kernels,
        endpoint: &Endpoint,
        turn: &mut Turn,
    ) -> Result<(), Failure> {
        if self.started > 1 {
            turn.spins = 0;
            // A send whose peer keeps up would otherwise run to its end, at the slower end's pace, before a receive began.
            turn.most_slices = SLOTS;
        }
        let mut head = 0;
        while head < self.started {
            let index = self.heads[head];
            let task = &mut self.tasks[index];
            // SAFETY: heads have started and not ended; the caller vouches for the buffers.
            let has_ended = match unsafe { task.advance(kernels, turn) } {
                Ok(has_ended) => has_ended,
                Err(Stop::Unmapped { peer }) => {
                    // The caller looks for a fault after every turn.
                    if let Err(fault) = kernels.open_window(peer, endpoint) {
                        endpoint.handle().fail(fault);
                    }
                    false
                }
                Err(stop) => {
                    return Err(Failure {
                        call: task.record,
                        stop,
                    });
                }
            };
            if !has_ended {
                head += 1;
                continue;
            }
            turn.progress += 1;
            if let Some(profiler) = &mut kernels.profiler {
                profiler.end(&task.record);
            }
            if let Some(next) = self.places[index].next {
                self.heads[head] = next;
                self.start_task(next, kernels, endpoint);
            } else {
                self.started -= 1;
                self.heads[head] = self.heads[self.started];
                self.heads.truncate(self.started);
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.started == 0
    }

    /// The tasks that have started and not ended.
    pub(super) fn running(&self) -> impl ExactSizeIterator<Item = &Task> + Clone {
        self.heads[..self.started]
            .iter()
            .map(|&index| &self.tasks[index])
    }

    pub(super) fn cancel(&mut self, kernels: &mut Kernels) {
        self.running().for_each(|task| task.cancel(kernels));
        self.clear();
    }
}
