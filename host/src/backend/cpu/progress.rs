//! Runs queued tasks to their end, or to an error that says why they cannot end.

use std::time::Duration;

use roundel_device::arch::cpu::Turn;
use roundel_transports::{Fault, Lane, Moment, Relayed, Stall};

use super::Cpu;
use super::backoff::Backoff;
use crate::{Error, Result};

/// The terms on which tasks run while their program may yet start others.
pub(crate) struct BackgroundRun<'a> {
    /// Whether a wait in a lane can time out, or lose its peer.
    pub is_needed: &'a dyn Fn(Lane) -> bool,
    pub is_interrupted: &'a dyn Fn() -> bool,
}

impl Cpu {
    /// Moves data until a task ends, none runs, or it is interrupted. An error ends them all.
    ///
    /// # Safety
    ///
    /// The buffers of the running tasks stay as good as borrowed until those end or are cancelled.
    pub(crate) unsafe fn advance(&mut self, background: &BackgroundRun<'_>) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { run(&mut [&mut *self], Some(background)) }.map_err(|(_, fault)| {
            self.cancel();
            Error::from_fault(self.endpoint.handle().fail(fault))
        })
    }
}

/// Runs the tasks that these ranks have started.
///
/// # Safety
///
/// The calls that they came from are still alive, so their buffers are borrowed.
#[inline(always)]
pub(super) unsafe fn finish(ranks: &mut [&mut Cpu]) -> Result<()> {
    let started = Started(ranks);
    // SAFETY: passed on from the caller; `started` cancels what is left before the borrows can end.
    unsafe { run(started.0, None) }.map_err(|(origin, fault)| started.fail(origin, fault))
}

/// Ranks whose tasks may have registered their buffers with peers. Dropping it revokes that, in a panic too.
struct Started<'a, 'b>(&'a mut [&'b mut Cpu]);

impl Started<'_, '_> {
    /// A rank that stops in mid-call can never rejoin its peers, so every unfinished one fails.
    #[cold]
    fn fail(&self, origin: usize, fault: Fault) -> Error {
        let origin = self.0[origin].endpoint.handle();
        let cause = origin.fail(fault);
        for cpu in self.0.iter().filter(|cpu| !cpu.queue.is_idle()) {
            let (handle, rank) = (cpu.endpoint.handle(), cpu.endpoint.handle().rank());
            handle.fail(match handle.is_same_job(origin) {
                true => cause.clone(),
                // Its numbers are those of other ranks here.
                false => Fault::new(cause.kind, format!("rank {rank} had a call in one group with another communicator, where {cause}")),
            });
        }
        Error::from_fault(cause)
    }
}

impl Drop for Started<'_, '_> {
    #[inline(always)]
    fn drop(&mut self) {
        for cpu in self.0.iter_mut().filter(|cpu| !cpu.queue.is_idle()) {
            cpu.cancel();
        }
    }
}

/// Gives each rank's tasks turns. A fault comes with the index of the rank that met it.
///
/// # Safety
///
/// As for [`finish`].
#[inline(always)]
unsafe fn run(
    ranks: &mut [&mut Cpu],
    background: Option<&BackgroundRun<'_>>,
) -> Result<(), (usize, Fault)> {
    // The stalls are by rank, once the wait is long.
    let (mut backoff, mut stalls) = (Backoff::default(), Vec::new());
    let may_spin = ranks.len() == 1 && background.is_none();
    loop {
        let mut turn = Turn::new(if may_spin { backoff.spins() } else { 0 });
        let mut are_idle = true;
        for (index, cpu) in ranks.iter_mut().enumerate() {
            let running = cpu.queue.running().len();
            // SAFETY: passed on from the caller.
            if let Err(failure) = unsafe {
                cpu.queue
                    .advance(&mut cpu.kernels, &cpu.endpoint, &mut turn)
            } {
                return Err((index, cpu.explain(&failure)));
            }
            if background.is_some() && cpu.queue.running().len() < running {
                return Ok(());
            }
            if !cpu.queue.is_idle() {
                are_idle = false;
                if let Some(fault) = cpu.endpoint.handle().fault() {
                    return Err((index, fault.clone()));
                }
            }
        }
        if are_idle || background.is_some_and(|background| (background.is_interrupted)()) {
            return Ok(());
        }
        if turn.progress > 0 {
            backoff = Backoff::default();
            stalls.clear();
        } else if backoff.pause(turn.spins, |longest| sleep(ranks, longest)) {
            inquire(ranks, &mut stalls, background)?;
        }
    }
}

/// Looks for a reason why a long wait will never end.
#[cold]
fn inquire(
    ranks: &mut [&mut Cpu],
    stalls: &mut Vec<Stall>,
    background: Option<&BackgroundRun<'_>>,
) -> Result<(), (usize, Fault)> {
    let unstalled = &ranks[stalls.len()..];
    stalls.extend(
        unstalled
            .iter()
            .map(|cpu| cpu.endpoint.stall(Moment::now())),
    );
    for (index, (cpu, stall)) in ranks.iter_mut().zip(stalls).enumerate() {
        let mut waits = cpu.waits();
        if let Some(BackgroundRun { is_needed, .. }) = background {
            waits.retain(|wait| wait.call.is_some_and(|call| is_needed(call.lane)));
        }
        // In the background, the program may yet start what a peer waits for, so no cycle is final.
        (stall.inquire(&waits, background.is_none())).map_err(|fault| (index, fault))?;
    }
    Ok(())
}

/// Sleeps until a socket of these ranks' running tasks has news, or at most so long.
fn sleep(ranks: &[&mut Cpu], longest: Duration) {
    let relays = ranks.iter().flat_map(|cpu| {
        let kernels = cpu.queue.running().filter_map(|task| task.kernel);
        kernels.flat_map(|kernel| &cpu.kernels.all[kernel].relays)
    });
    // Data that no slice wants yet would end every sleep at once.
    for relay in relays.clone() {
        if Relayed::pump(std::slice::from_ref(relay), true).has_moved {
            return;
        }
    }
    Relayed::sleep(relays, longest);
}
