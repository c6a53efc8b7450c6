//! Runs queued jobs to their end, or to an error that says why they cannot end.

use std::ops::DerefMut;
use std::time::Duration;

use roundel_device::arch::cpu::{Stop, Turn};
use roundel_transports::{ErrorKind, Fault, Record, Relayed};

use super::Engine;
use super::queue::Failure;
use super::wait::Wait;
use crate::signature::{describe, disagreement};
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
        // A peer may do its part and leave between a poll and an inquiry, so a verdict stands only if it is
        // reached again after one more poll.
        let mut verdict = None;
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
                (wait, verdict) = (Wait::default(), None);
            } else if let Some((first, idle)) = verdict.take() {
                match self.inquire(idle) {
                    Some(second) if second == first => return Err(first),
                    _ => {}
                }
            } else if let Some(idle) = wait.pause(turn.spins, |longest| self.sleep(longest)) {
                verdict = self.inquire(idle).map(|fault| (fault, idle));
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

    fn inquire(&self, idle: Duration) -> Option<Fault> {
        self.0.iter().find_map(|engine| engine.inquire(idle).err())
    }
}

impl Engine {
    /// Fails if the peer is gone, or has made other calls.
    fn compare(&self, peer: usize, call: &Record, waited: Duration) -> Result<(), Fault> {
        let Some([own, theirs]) = self
            .endpoint
            .compare(peer, call.lane, Some(*call), waited)?
        else {
            return Ok(());
        };
        let difference = disagreement([(self.caller.rank, own), (peer, theirs)], &|hash| {
            self.registry.name_of(hash)
        });
        difference.map_or(Ok(()), |message| {
            Err(Fault::new(ErrorKind::Mismatch, message))
        })
    }

    /// Looks for a reason why a long wait will never end.
    #[cold]
    fn inquire(&self, idle: Duration) -> Result<(), Fault> {
        let mut waits = Vec::new();
        for job in self.queue.running() {
            let mut peers: Vec<_> = job.awaited(&self.kernels).collect();
            peers.sort_unstable();
            peers.dedup();
            waits.extend(peers.into_iter().map(|peer| (peer, job.record)));
        }
        waits
            .iter()
            .try_for_each(|(peer, call)| self.compare(*peer, call, idle))?;
        match waits.first() {
            Some((peer, call)) if idle >= self.endpoint.timeout() => {
                let (rank, timeout) = (self.caller.rank, self.endpoint.timeout());
                Err(Fault::new(
                    ErrorKind::Timeout,
                    format!(
                        "rank {rank} waited {timeout:?} for rank {peer} in {}",
                        describe(call)
                    ),
                ))
            }
            _ => Ok(()),
        }
    }

    #[cold]
    fn explain(&self, Failure { call, stop }: &Failure) -> Fault {
        let (rank, described) = (self.caller.rank, describe(call));
        let Stop::Mismatch { peer } = *stop else {
            return Fault::new(
                ErrorKind::Internal,
                format!("rank {rank} was about to leave a buffer in {described}"),
            );
        };
        self.compare(peer, call, Duration::MAX).err().filter(|fault| fault.kind == ErrorKind::Mismatch).unwrap_or_else(|| {
            Fault::new(ErrorKind::Mismatch, format!("rank {rank} is in {described}, but rank {peer} sent it data of a different call"))
        })
    }
}
