//! One request, ready to run.

use std::panic::{AssertUnwindSafe, catch_unwind};

use roundel_device::arch::cpu::reduce::Mode;
use roundel_device::arch::cpu::{Move, Stop, Task, Turn, Work};
use roundel_device::wire;
use roundel_transports::{Lease, Record, Relayed};

use super::kernels::{Kernel, Kernels};

#[derive(Clone, Copy)]
pub(super) struct Job {
    /// None where the input only has to reach this rank's output.
    pub kernel: Option<usize>,
    /// Until the job starts, its digest is the bare hash of the signature.
    pub work: Work,
    pub record: Record,
    /// Whether it calls a user's function.
    pub may_panic: bool,
    /// The short way to do all that its one task would.
    pub only_move: Option<Move>,
}

impl Job {
    #[inline]
    pub fn start(&mut self, sequence: u64, kernels: &mut Kernels) {
        self.record.sequence = sequence;
        self.work.digest = wire::digest(self.work.digest, sequence);
        let Some(kernel) = self.kernel else { return };
        for part in &mut kernels.all[kernel].parts {
            part.task = Some(Task::start(
                &part.role,
                &self.work,
                &kernels.links,
                part.channel,
                part.scratch,
            ));
        }
    }

    /// Moves what it can, counting that in `turn`, and returns whether the job has ended.
    ///
    /// # Safety
    ///
    /// The job has started and not ended. Its call's buffers stay borrowed until it ends or is cancelled.
    #[inline]
    pub unsafe fn advance(&self, kernels: &mut Kernels, turn: &mut Turn) -> Result<bool, Stop> {
        // SAFETY: passed on from the caller.
        unsafe {
            if self.may_panic {
                self.advance_guarded(kernels, turn)
            } else {
                self.advance_freely(kernels, turn)
            }
        }
    }

    /// A panic leaves its slice unpublished, and ends the communicator, so nothing half done is ever seen.
    #[cold]
    unsafe fn advance_guarded(&self, kernels: &mut Kernels, turn: &mut Turn) -> Result<bool, Stop> {
        // SAFETY: as for `advance`.
        let advance = AssertUnwindSafe(|| unsafe { self.advance_freely(kernels, turn) });
        catch_unwind(advance).unwrap_or(Err(Stop::Panicked))
    }

    #[inline(always)]
    unsafe fn advance_freely(&self, kernels: &mut Kernels, turn: &mut Turn) -> Result<bool, Stop> {
        let Work {
            input,
            output,
            arithmetic,
            reducer,
            ..
        } = &self.work;
        let Some(kernel) = self.kernel else {
            // SAFETY: the buffers are borrowed and equally long, and either coincide or are disjoint.
            unsafe {
                if arithmetic.scaled {
                    reducer.scale(
                        input.start(),
                        output.start(),
                        output.size(),
                        arithmetic.scale,
                    );
                } else if input != output && output.size() > 0 {
                    let mode = Mode {
                        wide: false,
                        streamed: self.work.streams.into(),
                        looks_ahead: self.work.looks_ahead,
                    };
                    reducer.fold(&[input.start()], &[output.start()], output.size(), mode);
                }
            }
            return Ok(true);
        };
        let Kernel {
            parts,
            relays,
            unflushed,
            ..
        } = &mut kernels.all[kernel];
        if let Some(only_move) = &self.only_move {
            // SAFETY: as for a task, below; and a key decides the lengths of the buffers.
            return match unsafe { only_move.run(&self.work, &mut kernels.links, turn.spins) } {
                Ok(()) => {
                    parts[0].task = None;
                    Ok(true)
                }
                Err(Stop::Waiting) => Ok(false),
                Err(stop) => Err(stop),
            };
        }
        let mut has_ended = true;
        if parts.len() > 1 || !relays.is_empty() {
            turn.spins = 0;
        }
        for part in parts {
            let Some(task) = &mut part.task else { continue };
            // SAFETY: the role is that of a checked algorithm, bound to these links; the buffers are borrowed,
            // and only this job uses the kernel's scratch.
            let outcome = unsafe {
                match &mut kernels.tape {
                    None => task.advance(&part.role, &self.work, &mut kernels.links, turn),
                    Some(tape) => {
                        let track = (self.record.lane, part.channel, part.number);
                        tape.advance(
                            (task, &part.role),
                            track,
                            &self.work,
                            &mut kernels.links,
                            turn,
                        )
                    }
                }
            };
            match outcome {
                Ok(()) => part.task = None,
                Err(Stop::Waiting) => has_ended = false,
                Err(stop) => return Err(stop),
            }
        }
        if !relays.is_empty() {
            // Slices that read for themselves are read ahead for only while they cannot send.
            let reads_ahead = !self.work.drives_streams || unflushed.is_some();
            let pumped = Relayed::pump(relays, reads_ahead && !has_ended);
            turn.progress += u64::from(pumped.has_moved);
            // Once the call has returned, nothing would send the rest.
            *unflushed = pumped.unflushed;
            has_ended &= unflushed.is_none();
        }
        if has_ended && arithmetic.divisor > 1 {
            // SAFETY: the output is borrowed, and every grant on it is closed.
            unsafe { reducer.divide(output.start(), output.size(), arithmetic.divisor) };
        }
        Ok(has_ended)
    }

    /// Stops a job that has started. On return, no peer can touch its buffers.
    pub fn cancel(&self, kernels: &mut Kernels) {
        let Some(kernel) = self.kernel else { return };
        let mut is_exposed = false;
        for part in &mut kernels.all[kernel].parts {
            is_exposed |=
                part.task.take().is_some() && Task::revoke(&part.role, &self.work, &kernels.links);
        }
        if is_exposed {
            // SAFETY: the output is still borrowed, and this process's grants on it are closed.
            unsafe { Lease::withdraw(self.work.output) };
        }
    }
}
