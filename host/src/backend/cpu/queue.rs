//! The tasks of one rank. Those of a lane run in order, and lanes run side by side.

use std::collections::VecDeque;

use roundel_device::arch::cpu::{Stop, Turn};
use roundel_device::wire::SLOTS;
use roundel_transports::{Endpoint, Lane, Record};

use super::kernels::Kernels;
use super::task::Task;
use crate::backend::Invocation;

/// A request behind the first of its lane.
struct Waiting {
    task: usize,
    invocation: Invocation,
    finisher: Option<u32>,
}

#[derive(Default)]
struct LaneQueue {
    /// The task of its first unfinished request.
    head: Option<usize>,
    waiting: VecDeque<Waiting>,
}

/// Its lists keep their room, so a call allocates nothing once its like has run.
pub(super) struct Queue {
    rank: usize,
    /// The tasks that are bound. Each belongs to one lane, so it serves one request at a time, and runs where it lies.
    tasks: Vec<Task>,
    lanes: Vec<LaneQueue>,
    /// The head of each lane that has one.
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
            tasks: Vec::new(),
            lanes: Vec::from_iter((0..1 + 2 * ranks).map(|_| LaneQueue::default())),
            heads: Vec::new(),
            started: 0,
        }
    }

    /// Keeps a task for later requests, and returns its index.
    pub(super) fn bind(&mut self, task: Task) -> usize {
        self.tasks.push(task);
        self.tasks.len() - 1
    }

    /// Forgets every task that is not running, and with that all indices.
    pub(super) fn unbind_all(&mut self) {
        self.keep_running();
        let mut bound = Vec::from_iter(std::mem::take(&mut self.tasks).into_iter().map(Some));
        for (index, head) in self.heads.iter_mut().enumerate() {
            self.tasks.extend(bound[*head].take());
            self.lanes[self.tasks[index].record.lane.index(self.rank)].head = Some(index);
            *head = index;
        }
    }

    /// Forgets all but the running requests. Between groups there are none, unless they run in the background.
    #[inline(always)]
    pub(super) fn keep_running(&mut self) {
        if !self.heads.is_empty() {
            self.keep_first(self.started);
        }
    }

    /// Forgets every request but so many of the heads.
    #[cold]
    fn keep_first(&mut self, kept: usize) {
        for (place, &head) in self.heads.iter().enumerate() {
            let lane = &mut self.lanes[self.tasks[head].record.lane.index(self.rank)];
            lane.head = lane.head.filter(|_| place < kept);
            lane.waiting.clear();
        }
        self.heads.truncate(kept);
        self.started = kept;
    }

    /// Queues a request for a bound task.
    ///
    /// # Safety
    ///
    /// As for [`Task::invoke`], until the request has started.
    #[inline(always)]
    pub(super) unsafe fn push(&mut self, task: usize, invocation: &Invocation) {
        let lane = &mut self.lanes[invocation.record.lane.index(self.rank)];
        if lane.head.is_some() {
            return lane.waiting.push_back(Waiting {
                task,
                invocation: *invocation,
                finisher: None,
            });
        }
        lane.head = Some(task);
        // SAFETY: passed on from the caller.
        unsafe { self.tasks[task].invoke(invocation, None) };
        self.heads.push(task);
    }

    /// Gives the last collective its epilogue.
    pub(super) fn push_finisher(&mut self, finisher: u32) {
        let lane = &mut self.lanes[Lane::COLLECTIVES.index(self.rank)];
        match (lane.waiting.back_mut(), lane.head) {
            (Some(last), _) => last.finisher = Some(finisher),
            (None, Some(head)) => self.tasks[head].finisher = Some(finisher),
            (None, None) => unreachable!("an epilogue follows its collective"),
        }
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
        debug_assert_eq!(self.started, self.heads.len());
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
            let lane = &mut self.lanes[task.record.lane.index(self.rank)];
            if let Some(next) = lane.waiting.pop_front() {
                (lane.head, self.heads[head]) = (Some(next.task), next.task);
                // SAFETY: promised to `push`.
                unsafe { self.tasks[next.task].invoke(&next.invocation, next.finisher) };
                self.start_task(next.task, kernels, endpoint);
            } else {
                lane.head = None;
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
        self.keep_first(0);
    }
}
