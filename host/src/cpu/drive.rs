//! Runs queued jobs to their end, or to an error that says why they cannot end.

use std::ops::DerefMut;
use std::time::{Duration, Instant};

use roundel_device::arch::cpu::Turn;
use roundel_transports::{Fault, Relayed, Stall};

use super::Engine;
use super::wait::Wait;
use crate::{Error, Result};

/// Runs the jobs that were prepared on these ranks since [`Engine::begin`].
///
/// # Safety
///
/// The calls that they were prepared from are still alive, so their buffers are borrowed.
#[inline]
pub(crate) unsafe fn drive<E: DerefMut<Target = Engine>>(engines: &mut [E]) -> Result<()> {
    engines
        .iter_mut()
        .try_for_each(|engine| engine.queue.pair_own())?;
    for engine in &mut *engines {
        let Engine {
            queue,
            kernels,
            endpoint,
            ..
        } = &mut **engine;
        queue.start(kernels, endpoint);
    }
    // SAFETY: passed on from the caller.
    unsafe { finish(engines) }
}

/// Runs jobs that have started.
///
/// # Safety
///
/// As for [`drive`].
pub(crate) unsafe fn finish<E: DerefMut<Target = Engine>>(engines: &mut [E]) -> Result<()> {
    let mut started = Started(engines);
    // SAFETY: passed on from the caller; `started` cancels what is left before the borrows can end.
    unsafe { started.run() }.map_err(|fault| {
        // A rank that stops in mid-call can never rejoin its peers, so every unfinished one fails.
        let unfinished = started.0.iter().filter(|engine| !engine.queue.is_idle());
        let causes: Vec<_> = unfinished
            .map(|engine| engine.endpoint.handle().fail(fault.clone()))
            .collect();
        Error::from_fault(causes.into_iter().next().unwrap_or(fault))
    })
}

/// Ranks whose jobs may have granted their buffers to peers. Dropping it revokes the grants, in a panic too.
struct Started<'a, E: DerefMut<Target = Engine>>(&'a mut [E]);

impl<E: DerefMut<Target = Engine>> Drop for Started<'_, E> {
    #[inline]
    fn drop(&mut self) {
        for engine in self.0.iter_mut().filter(|engine| !engine.queue.is_idle()) {
            let Engine { queue, kernels, .. } = &mut **engine;
            queue.cancel(kernels);
        }
    }
}

impl<E: DerefMut<Target = Engine>> Started<'_, E> {
    /// # Safety
    ///
    /// As for [`drive`].
    #[inline]
    unsafe fn run(&mut self) -> Result<(), Fault> {
        let mut wait = Wait::default();
        // By engine, once the wait is long.
        let mut stalls = Vec::new();
        loop {
            let spins = if self.0.len() == 1 { wait.spins() } else { 0 };
            let (mut turn, mut is_idle) = (Turn { spins, progress: 0 }, true);
            for engine in &mut *self.0 {
                let Engine {
                    queue,
                    kernels,
                    endpoint,
                    ..
                } = &mut **engine;
                // SAFETY: passed on from the caller.
                if let Err(failure) = unsafe { queue.advance(kernels, endpoint, &mut turn) } {
                    return Err(engine.explain(&failure));
                }
                if !queue.is_idle() {
                    is_idle = false;
                    endpoint
                        .handle()
                        .fault()
                        .map_or(Ok(()), |fault| Err(fault.clone()))?;
                }
            }
            if is_idle {
                return Ok(());
            }
            if turn.progress > 0 {
                wait = Wait::default();
                stalls.clear();
            } else if let Some(since) = wait.pause(turn.spins, |longest| self.sleep(longest)) {
                self.inquire(&mut stalls, since)?;
            }
        }
    }

    fn sleep(&self, longest: Duration) {
        let relays = self.0.iter().flat_map(|engine| {
            let kernels = engine.queue.running().filter_map(|job| job.kernel);
            kernels.flat_map(|kernel| &engine.kernels.all[kernel].relays)
        });
        // Data that no slice wants yet would end every sleep at once.
        for relay in relays.clone() {
            if Relayed::pump(std::slice::from_ref(relay), true).has_moved {
                return;
            }
        }
        Relayed::sleep(relays, longest);
    }

    /// Looks for a reason why a long wait will never end.
    #[cold]
    fn inquire(&mut self, stalls: &mut Vec<Stall>, since: Instant) -> Result<(), Fault> {
        let unstalled = &self.0[stalls.len()..];
        stalls.extend(unstalled.iter().map(|engine| engine.endpoint.stall(since)));
        let mut pairs = self.0.iter_mut().zip(stalls);
        pairs.try_for_each(|(engine, stall)| stall.inquire(&engine.waits(), true))
    }
}
