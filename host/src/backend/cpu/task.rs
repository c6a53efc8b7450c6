//! A bound plan, and the request that it is running.

use std::panic::{AssertUnwindSafe, catch_unwind};

use roundel_device::arch::cpu::reduce::Mode;
use roundel_device::arch::cpu::{Cursor, FastPath, Stop, Turn, Work, bypasses_cache};
use roundel_device::wire;
use roundel_transports::{Record, Relayed, SharedAllocation};

use super::kernels::{Kernel, Kernels};
use crate::backend::Invocation;
use crate::call::element::Factor;

pub(super) struct Task {
    /// None where the input only has to reach this rank's output.
    pub(super) kernel: Option<usize>,
    pub(super) work: Work,
    pub(super) record: Record,
    /// Whether it calls a user's function.
    pub(super) may_panic: bool,
    /// Its epilogue, by its index among the rank's.
    pub(super) finisher: Option<u32>,
    /// Whether its output is written past the cache, unless a request's buffers rule that out.
    pub(super) may_bypass_cache: bool,
    /// What runs in place of its kernel's one cursor.
    pub(super) fast_path: Option<FastPath>,
    /// The fast path's next primitive, unless cursors run the request.
    pub(super) step: Option<usize>,
}

impl Task {
    /// Readies it for a request.
    ///
    /// # Safety
    ///
    /// A factor's address holds an element of the task's type.
    #[inline(always)]
    pub(super) unsafe fn invoke(&mut self, invocation: &Invocation, finisher: Option<u32>) {
        let (work, buffers) = (&mut self.work, [invocation.input, invocation.output]);
        (self.record, self.finisher) = (invocation.record, finisher);
        self.step = self.fast_path.as_ref().map(|_| 0);
        // In place, reading the input has already brought each line in.
        work.bypasses_cache = self.may_bypass_cache && !invocation.is_in_place;
        work.digest = wire::digest(invocation.signature_hash, invocation.record.sequence);
        [work.input, work.output] = buffers;
        if let Some(registrations) = &mut work.ipc_registrations {
            *registrations = buffers.map(SharedAllocation::locate);
            work.bypasses_cache &= registrations[1].size() == 0
                || bypasses_cache(buffers.map(|buffer| buffer.size()), false);
        }
        match invocation.factor {
            None => {}
            Some(Factor::Bits(bits)) => work.arithmetic.scale = bits,
            Some(Factor::At(address)) => {
                let (mut bytes, len) = ([0; 8], work.arithmetic.data_type.size());
                // SAFETY: the caller's promise.
                let element = unsafe {
                    std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address), len)
                };
                bytes[..len].copy_from_slice(element);
                work.arithmetic.scale = u64::from_le_bytes(bytes);
            }
        }
    }

    /// Lets a cursor go on from where the fast path has come. Only a cursor can say what it waits for.
    pub(super) fn leave_fast_path(&mut self, kernels: &mut Kernels) {
        if let (Some(step), Some(kernel)) = (self.step.take(), self.kernel) {
            kernels.all[kernel].roles[0].cursor = Some(Cursor::resume(&self.work, step));
        }
    }

    #[inline(always)]
    pub(super) fn start(&self, kernels: &mut Kernels) {
        let (Some(kernel), None) = (self.kernel, self.step) else {
            return;
        };
        for each in &mut kernels.all[kernel].roles {
            each.cursor = Some(Cursor::start(
                &each.role,
                &self.work,
                &kernels.links,
                each.channel,
                each.scratch,
            ));
        }
    }

    /// Moves what it can, counting that in `turn`, and returns whether the task has ended.
    ///
    /// # Safety
    ///
    /// The task has started and not ended. Its call's buffers stay borrowed until it ends or is cancelled.
    #[inline(always)]
    pub(super) unsafe fn advance(
        &mut self,
        kernels: &mut Kernels,
        turn: &mut Turn,
    ) -> Result<bool, Stop> {
        // SAFETY: passed on from the caller.
        unsafe {
            match self.finisher {
                None => self.advance_collective(kernels, turn),
                Some(index) => self.advance_with_epilogue(index as usize, kernels, turn),
            }
        }
    }

    #[inline(never)]
    unsafe fn advance_with_epilogue(
        &mut self,
        index: usize,
        kernels: &mut Kernels,
        turn: &mut Turn,
    ) -> Result<bool, Stop> {
        // A fast path has no cursors, and an integer average is divided only at its end.
        let passes =
            (self.kernel).filter(|_| self.step.is_none() && self.work.arithmetic.divisor == 1);
        turn.most_slices = turn.most_slices.min(wire::SLOTS);
        // SAFETY: as for `advance`. The finisher is this call's.
        let advance = AssertUnwindSafe(|| unsafe {
            let has_ended = self.advance_collective(kernels, turn)?;
            let finisher = &mut kernels.finishers[index];
            if has_ended {
                finisher.finish();
            } else if let Some(kernel) = passes {
                finisher.catch_up(&kernels.all[kernel], &self.work.geometry);
            }
            Ok(has_ended)
        });
        catch_unwind(advance).unwrap_or(Err(Stop::Panicked))
    }

    #[inline(always)]
    unsafe fn advance_collective(
        &mut self,
        kernels: &mut Kernels,
        turn: &mut Turn,
    ) -> Result<bool, Stop> {
        // SAFETY: passed on from the caller; and a key decides the lengths of a fast path's buffers.
        unsafe {
            match self.fast_path.as_ref().zip(self.step.as_mut()) {
                Some((fast_path, step)) => {
                    match fast_path.advance(step, &self.work, &mut kernels.links, turn) {
                        Err(Stop::Waiting) => Ok(false),
                        outcome => outcome.map(|()| true),
                    }
                }
                None if self.may_panic => self.advance_guarded(kernels, turn),
                None => self.advance_cursors(kernels, turn),
            }
        }
    }

    /// A panic leaves its slice unpublished, and ends the communicator, so nothing half done is ever seen.
    #[cold]
    unsafe fn advance_guarded(&self, kernels: &mut Kernels, turn: &mut Turn) -> Result<bool, Stop> {
        // SAFETY: as for `advance`.
        let advance = AssertUnwindSafe(|| unsafe { self.advance_cursors(kernels, turn) });
        catch_unwind(advance).unwrap_or(Err(Stop::Panicked))
    }

    #[inline(never)]
    unsafe fn advance_cursors(&self, kernels: &mut Kernels, turn: &mut Turn) -> Result<bool, Stop> {
        let Work {
            input,
            output,
            arithmetic,
            folds,
            ..
        } = &self.work;
        let Some(kernel) = self.kernel else {
            // SAFETY: the buffers are borrowed and equally long, and either coincide or are disjoint.
            unsafe {
                if arithmetic.scaled {
                    folds.scale(
                        input.start(),
                        output.start(),
                        output.size(),
                        arithmetic.scale,
                    );
                } else if input != output && output.size() > 0 {
                    let mode = Mode {
                        wide: false,
                        streamed: self.work.bypasses_cache.into(),
                        looks_ahead: self.work.looks_ahead,
                    };
                    folds.fold(&[input.start()], &[output.start()], output.size(), mode);
                }
            }
            return Ok(true);
        };
        let Kernel {
            roles,
            relays,
            unflushed,
            ..
        } = &mut kernels.all[kernel];
        let mut has_ended = true;
        if roles.len() > 1 || !relays.is_empty() {
            turn.spins = 0;
        }
        for each in roles {
            let Some(cursor) = &mut each.cursor else {
                continue;
            };
            // SAFETY: the role is that of a checked algorithm, bound to these links; the buffers are borrowed,
            // and only this task uses the kernel's scratch.
            let outcome = unsafe {
                match &mut kernels.profiler {
                    None => cursor.advance(&each.role, &self.work, &mut kernels.links, turn),
                    Some(profiler) => {
                        let track = (self.record.lane, each.channel, each.number);
                        profiler.advance(
                            (cursor, &each.role),
                            track,
                            &self.work,
                            &mut kernels.links,
                            turn,
                        )
                    }
                }
            };
            match outcome {
                Ok(()) => each.cursor = None,
                Err(Stop::Waiting) => has_ended = false,
                Err(stop) => return Err(stop),
            }
        }
        if !relays.is_empty() {
            // If slices read the socket directly, the relay reads ahead into slots only while a send is unflushed.
            let reads_ahead = !self.work.drives_sockets || unflushed.is_some();
            let pumped = Relayed::pump(relays, reads_ahead && !has_ended);
            turn.progress += u64::from(pumped.has_moved);
            // Once the call has returned, nothing would send the rest.
            *unflushed = pumped.unflushed;
            has_ended &= unflushed.is_none();
        }
        if has_ended && arithmetic.divisor > 1 {
            // SAFETY: the output is borrowed, and every registration on it is closed.
            unsafe { folds.divide(output.start(), output.size(), arithmetic.divisor) };
        }
        Ok(has_ended)
    }

    /// Stops a task that has started. On return, no peer can touch its buffers.
    pub(super) fn cancel(&self, kernels: &mut Kernels) {
        let Some(kernel) = self.kernel else { return };
        let mut is_exposed = false;
        for each in &mut kernels.all[kernel].roles {
            is_exposed |= each.cursor.take().is_some()
                && Cursor::revoke(&each.role, &self.work, &kernels.links);
        }
        if is_exposed {
            // SAFETY: the output is still borrowed, and this process's registrations on it are closed.
            unsafe { SharedAllocation::withdraw(self.work.output) };
        }
    }
}
