//! The jobs of one rank in one group. Those of a lane run in order, and lanes run side by side.

use roundel_device::arch::cpu::{Stop, Turn};
use roundel_device::wire::SLOTS;
use roundel_transports::{Endpoint, Record};

use super::job::Job;
use super::kernels::Kernels;
use crate::Result;
use crate::request::{End, check_own_pairs};

#[derive(Clone, Copy, Default)]
struct LaneState {
    /// The number of the next job to start.
    sequence: u64,
    /// The last job queued in this group.
    last: Option<usize>,
}

/// Where a job stands in the queue.
struct Place {
    lane: usize,
    next: Option<usize>,
}

/// Its vectors keep their room, so a call allocates nothing once its like has run.
pub(super) struct Queue {
    rank: usize,
    lanes: Vec<LaneState>,
    jobs: Vec<Job>,
    /// By job.
    places: Vec<Place>,
    /// The first unfinished job of each lane.
    heads: Vec<usize>,
    /// Sends to this rank itself, and receives from it, which have yet to be paired.
    own_sends: Vec<Job>,
    own_receives: Vec<Job>,
}

/// Why a job cannot go on.
pub(super) struct Failure {
    pub call: Record,
    pub stop: Stop,
}

impl Queue {
    pub fn new(rank: usize, ranks: usize) -> Self {
        let lanes = vec![LaneState::default(); 1 + 2 * ranks];
        Self {
            rank,
            lanes,
            jobs: Vec::new(),
            places: Vec::new(),
            heads: Vec::new(),
            own_sends: Vec::new(),
            own_receives: Vec::new(),
        }
    }

    #[inline]
    pub fn clear(&mut self) {
        for place in &self.places {
            self.lanes[place.lane].last = None;
        }
        self.places.clear();
        self.jobs.clear();
        self.heads.clear();
        self.own_sends.clear();
        self.own_receives.clear();
    }

    /// Queues a copy of a job, and returns it for the caller to give it buffers. `end` says which end of a send
    /// it is, if the caller asked for just one.
    #[inline(always)]
    pub fn push(&mut self, job: &Job, end: Option<End>) -> &mut Job {
        let lane = match (job.record.lane.pair(), end) {
            (Some([sender, receiver]), Some(End::Send)) if sender == receiver => {
                return self.own_sends.push_mut(*job);
            }
            (Some([sender, receiver]), Some(End::Recv)) if sender == receiver => {
                return self.own_receives.push_mut(*job);
            }
            _ => job.record.lane.index(self.rank),
        };
        let index = self.jobs.len();
        match self.lanes[lane].last.replace(index) {
            Some(previous) => self.places[previous].next = Some(index),
            None => self.heads.push(index),
        }
        self.places.push(Place { lane, next: None });
        // Unlike `push`, this copies it only once.
        self.jobs.extend_from_slice(std::slice::from_ref(job));
        &mut self.jobs[index]
    }

    /// Makes a copy of each send to this rank itself and its receive.
    #[inline]
    pub fn pair_own(&mut self) -> Result<()> {
        if self.own_sends.is_empty() && self.own_receives.is_empty() {
            return Ok(());
        }
        let shape = |job: &Job| {
            (
                job.work.arithmetic.data_type,
                job.work.input.size() + job.work.output.size(),
            )
        };
        check_own_pairs(
            self.rank,
            self.own_sends.iter().map(shape),
            self.own_receives.iter().map(shape),
        )?;
        for index in 0..self.own_sends.len() {
            let (send, receive) = (self.own_sends[index], self.own_receives[index]);
            self.push(&send, None).work.output = receive.work.output;
        }
        Ok(())
    }

    #[inline(always)]
    fn start_job(&mut self, index: usize, kernels: &mut Kernels, endpoint: &Endpoint) {
        let job = &mut self.jobs[index];
        let sequence = &mut self.lanes[self.places[index].lane].sequence;
        job.start(*sequence, kernels);
        *sequence += 1;
        endpoint.record(&job.record);
    }

    /// Starts the job that was pushed last, beside those that run.
    pub fn start_last(&mut self, kernels: &mut Kernels, endpoint: &Endpoint) {
        if let Some(tape) = &mut kernels.tape {
            tape.start(self.jobs.last().map(|job| job.record.lane).into_iter());
        }
        self.start_job(self.jobs.len() - 1, kernels, endpoint);
    }

    /// Forgets all but the running jobs.
    pub fn keep_running(&mut self) {
        let running = Vec::from_iter(self.running().copied());
        self.clear();
        running.iter().for_each(|job| _ = self.push(job, None));
    }

    /// Numbers a collective that starts outside the queue.
    #[inline(always)]
    pub fn take_collective_number(&mut self) -> u64 {
        let sequence = &mut self.lanes[0].sequence;
        std::mem::replace(sequence, *sequence + 1)
    }

    /// Starts the first job of each lane.
    #[inline]
    pub fn start(&mut self, kernels: &mut Kernels, endpoint: &Endpoint) {
        if let Some(tape) = &mut kernels.tape {
            tape.start(self.running().map(|job| job.record.lane));
        }
        for head in 0..self.heads.len() {
            self.start_job(self.heads[head], kernels, endpoint);
        }
    }

    /// Gives each running job a turn, and starts the next in its lane if it ends.
    ///
    /// # Safety
    ///
    /// The queue has started, and its calls' buffers stay borrowed until it is idle or cancelled.
    #[inline]
    pub unsafe fn advance(
        &mut self,
        kernels: &mut Kernels,
        endpoint: &Endpoint,
        turn: &mut Turn,
    ) -> Result<(), Failure> {
        if self.heads.len() > 1 {
            turn.spins = 0;
            // A send whose peer keeps up would otherwise run to its end, at the slower end's pace, before a receive began.
            turn.most_slices = SLOTS;
        }
        let mut head = 0;
        while let Some(&index) = self.heads.get(head) {
            let job = &self.jobs[index];
            // SAFETY: heads have started and not ended; the caller vouches for the buffers.
            let has_ended = match unsafe { job.advance(kernels, turn) } {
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
                        call: job.record,
                        stop,
                    });
                }
            };
            if !has_ended {
                head += 1;
                continue;
            }
            turn.progress += 1;
            if let Some(tape) = &mut kernels.tape {
                tape.end(&job.record);
            }
            if let Some(next) = self.places[index].next {
                self.heads[head] = next;
                self.start_job(next, kernels, endpoint);
            } else {
                self.heads.swap_remove(head);
            }
        }
        Ok(())
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.heads.is_empty()
    }

    /// The jobs that have started and not ended.
    pub fn running(&self) -> impl Iterator<Item = &Job> + Clone {
        self.heads.iter().map(|&index| &self.jobs[index])
    }

    pub fn cancel(&mut self, kernels: &mut Kernels) {
        self.running().for_each(|job| job.cancel(kernels));
        self.clear();
    }
}
