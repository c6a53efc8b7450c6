//! The innermost move: a team's workers fold one piece from its operands into its destinations.

mod ll;
mod ll128;
mod simple;

pub use ll::Ll;
pub use ll128::Ll128;
pub use simple::Simple;

use super::Uses;
use super::block::{Manifest, Port, manifest};
use super::form::Form;
use super::ptx::{WARP, afresh};
use super::reduction::{Reduction, Total, Wide};
use super::team::Team;
use super::wait::{Outcome, Stop};
use crate::wire::Protocol;

/// A protocol's way of moving data.
pub trait Carrier {
    const PROTOCOL: Protocol;

    /// Does this thread's part.
    ///
    /// A thread holds at most `WORDS` words of each operand at once: 2 or 8.
    ///
    /// # Safety
    ///
    /// Every address in the manifest is valid for the piece's length, as the protocol lays it out.
    unsafe fn carry<R: Reduction, T: Total, const WORDS: usize>(job: Job<R>) -> Outcome;
}

/// A worker's life: carries the piece of each manifest, until the keeper or a failure stops the team.
///
/// The keeper's manifests must meet the terms of [`Carrier::carry`].
#[inline(always)]
pub unsafe fn work<S: Uses, C: Carrier, R: Reduction>(team: Team) -> Outcome {
    let manifest = manifest(team.role);
    while !team.any(false) {
        let job = Job {
            role: team.role,
            worker: afresh(team.thread) - WARP,
            workers: afresh(team.threads) - WARP,
            reduction: R::new(),
            manifest,
            from_count: manifest.from_count.get(),
            to_count: manifest.to_count.get(),
            source: manifest.source.get(),
            target: manifest.target.get(),
            len: manifest.len.get(),
            place: if S::FANS { manifest.place.get() } else { 0 },
            scaled: R::FOLDS && manifest.form.get().is_scaled(),
            fans: S::FANS,
        };
        // SAFETY: the caller's promise.
        let outcome = unsafe {
            // With one operation there is one rounding either way.
            if const { S::WIDE_FOLDS && S::FANS && R::MOST_PAIRS > 0 }
                && manifest.form.get().has(Form::WIDE)
                && job.from_count + u32::from(job.source != 0) > 2
                && job.reduction.pairs() > 0
            {
                if const { R::IS_INLINE } {
                    C::carry::<R, Wide, 8>(job)
                } else {
                    C::carry::<R, Wide, 2>(job)
                }
            } else {
                C::carry::<R, u64, 8>(job)
            }
        };
        if team.any(outcome.is_err()) {
            return Err(Stop);
        }
    }
    Ok(())
}

/// One thread's copy of a manifest.
#[derive(Clone, Copy)]
pub struct Job<R> {
    role: u32,
    /// This thread's number among the workers' threads.
    worker: u32,
    workers: u32,
    reduction: R,
    manifest: &'static Manifest,
    from_count: u32,
    to_count: u32,
    source: u64,
    target: u64,
    len: u32,
    place: u32,
    scaled: bool,
    /// A constant: whether a side can have several peers.
    fans: bool,
}

impl<R: Reduction> Job<R> {
    /// Applies the rank's factor to words of the local operand, if it is due.
    #[inline(always)]
    fn scale<const N: usize>(&self, mut words: [u64; N]) -> [u64; N] {
        if self.scaled {
            let factor = self.reduction.factor();
            unroll!(
                word < N,
                words[word] = self.reduction.multiply(words[word], factor)
            );
        }
        words
    }

    /// Folds `N` words of every operand, in order.
    ///
    /// A `receive` that fails says so on the side: ptxas keeps the undefined words of an `Err` in registers for ever.
    #[inline(always)]
    fn fold<T: Total, const N: usize>(
        &self,
        local: impl Fn() -> [u64; N],
        mut receive: impl FnMut(&Port) -> [u64; N],
    ) -> [u64; N] {
        let reduction = self.reduction;
        // Every fold is commutative, so the second place is as good as the first.
        let local_leads = self.source != 0 && self.place < 2;
        let mut words = if local_leads { local() } else { [0; N] };
        // Outside `const`, the repeat would be a loop, and put the array on the stack.
        let mut totals = const { [T::ZERO; N] };
        unroll!(word < N, totals[word] = T::start(reduction, words[word]));
        let mut index = 0;
        while index < self.from_count {
            words = receive(self.manifest.from(index));
            if R::FOLDS && (local_leads || index > 0) {
                unroll!(
                    word < N,
                    totals[word] = totals[word].add(reduction, words[word])
                );
            } else {
                unroll!(word < N, totals[word] = T::start(reduction, words[word]));
            }
            if !self.fans || !R::FOLDS {
                break;
            }
            index += 1;
            if index == self.place && self.source != 0 && !local_leads {
                words = local();
                unroll!(
                    word < N,
                    totals[word] = totals[word].add(reduction, words[word])
                );
            }
        }
        unroll!(word < N, words[word] = totals[word].finish(reduction));
        words
    }

    /// Calls `send` for each peer that gets the result.
    #[inline(always)]
    fn send(&self, send: impl Fn(&Port)) {
        let mut index = 0;
        while index < self.to_count {
            send(self.manifest.to(index));
            if !self.fans {
                break;
            }
            index += 1;
        }
    }
}
