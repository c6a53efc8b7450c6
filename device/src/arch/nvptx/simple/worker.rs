//! A role's workers, which fold one piece from its operands into its destinations.

use core::hint::select_unpredictable as select;

use super::block::{Manifest, manifest};
use super::codec;
use super::copy::reduce_copy;
use crate::arch::nvptx::Uses;
use crate::arch::nvptx::form::Form;
use crate::arch::nvptx::mean;
use crate::arch::nvptx::pairwise;
use crate::arch::nvptx::ptx::{WARP, afresh};
use crate::arch::nvptx::reduction::{Reduction, Total, Wide};
use crate::arch::nvptx::role::Role;
use crate::arch::nvptx::work::InShared;

/// A worker's loop: moves the piece of each manifest, until the control warp or a failure stops the role.
///
/// The control warp's manifests must meet the terms of [`reduce_copy`].
#[inline(always)]
pub unsafe fn work<S: Uses, R: Reduction>(role: Role) {
    let manifest = manifest(role.index);
    while !role.any(false) {
        let operands = ReduceCopy {
            worker: afresh(role.thread()) - WARP,
            workers: afresh(role.threads) - WARP,
            reduction: R::new(),
            manifest,
            from_count: manifest.from_count.get(),
            to_count: manifest.to_count.get(),
            source: manifest.source.get(),
            target: manifest.target.get(),
            len: manifest.len.get(),
            place: if S::FANS { manifest.place.get() } else { 0 },
            scaled: R::FOLDS && manifest.form.get().is_scaled(InShared),
            is_mean: mean::is_weighed::<R>(InShared),
            fans: S::FANS,
            is_pairwise: false,
            pulls: S::SWITCH && R::FOLDS && manifest.form.get().has(Form::PULLS),
            casts: S::SWITCH && manifest.form.get().has(Form::CASTS),
            resumed: 0,
            suspended: 0,
        };
        // SAFETY: the caller's promise.
        unsafe {
            if const { R::IS_GENERAL } && codec::is_used() {
                codec::move_piece(manifest, operands.worker, operands.workers)
            } else if const { S::WIDE_FOLDS && R::MOST_PAIRS > 0 } && operands.is_wide::<S>() {
                if const { !R::IS_INLINE } {
                    reduce_copy::<R, Wide, 2>(operands.with_accumulator::<S>())
                } else if const { S::ACCUMULATOR } {
                    reduce_copy::<R, Wide, 4>(operands.with_accumulator::<S>())
                } else {
                    reduce_copy::<R, Wide, 8>(operands)
                }
            } else if S::PAIRWISE
                && operands.from_count + u32::from(operands.source != 0) > pairwise::IN_ORDER
            {
                let operands = ReduceCopy {
                    is_pairwise: true,
                    ..operands
                };
                if const { R::IS_INLINE } {
                    reduce_copy::<R, u64, 4>(operands)
                } else {
                    reduce_copy::<R, u64, 2>(operands)
                }
            } else {
                reduce_copy::<R, u64, 8>(operands)
            }
        };
        role.sync();
    }
}

/// One thread's copy of a manifest.
#[derive(Clone, Copy)]
pub struct ReduceCopy<R> {
    /// This thread's number among the workers' threads.
    pub worker: u32,
    pub workers: u32,
    reduction: R,
    pub manifest: &'static Manifest,
    from_count: u32,
    to_count: u32,
    pub source: u64,
    pub target: u64,
    pub len: u32,
    place: u32,
    scaled: bool,
    is_mean: bool,
    /// A constant: whether a side can have several peers.
    fans: bool,
    /// A constant: whether it folds at least four operands as a tree.
    is_pairwise: bool,
    /// Whether the inbound port has a multicast address, and the outbound.
    pub pulls: bool,
    pub casts: bool,
    /// The piece's room in the accumulator, where a wide fold reads that in place of a source; else zero.
    resumed: u64,
    /// The same for the target.
    suspended: u64,
}

impl<R: Reduction> ReduceCopy<R> {
    /// Whether it needs totals in `f32`. For other types, the accumulator is a buffer like the rest.
    #[inline(always)]
    fn is_wide<S: Uses>(&self) -> bool {
        let form = self.manifest.form.get();
        // With one operation there is one rounding either way.
        let folds = form.has(Form::WIDE) && self.from_count + u32::from(self.source != 0) >= 3;
        let accumulates = S::ACCUMULATOR && (form.has(Form::RESUMES) | form.has(Form::SUSPENDS));
        (folds | accumulates) && self.reduction.pairs() > 0
    }

    /// Takes the accumulator's addresses from the protocol, which moves only elements, and gives them to the fold.
    #[inline(always)]
    fn with_accumulator<S: Uses>(mut self) -> Self {
        let form = self.manifest.form.get();
        if S::ACCUMULATOR && form.has(Form::RESUMES) {
            (self.resumed, self.source) = (self.source, 0);
        }
        if S::ACCUMULATOR && form.has(Form::SUSPENDS) {
            (self.suspended, self.target) = (self.target, 0);
        }
        self
    }

    /// Applies the rank's factor to words of the local operand, if it is due.
    #[inline(always)]
    fn scale<const N: usize>(&self, mut words: [u64; N]) -> [u64; N] {
        if self.scaled {
            let factor = self.reduction.factor(InShared);
            unroll!(
                word < N,
                words[word] = self.reduction.multiply(words[word], factor)
            );
        }
        words
    }

    /// Folds `N` words of every operand, in order. `locate` tells whether a word starts within the piece, and where.
    #[inline(always)]
    pub fn fold<T: Total, const N: usize>(
        &self,
        locate: impl Fn(usize) -> (bool, u32),
        local: impl Fn() -> [u64; N],
        mut receive: impl FnMut(u64) -> [u64; N],
    ) -> [u64; N] {
        if self.is_pairwise {
            return self.fold_pairwise(receive);
        }
        let reduction = self.reduction;
        // Every fold is commutative, so the second place is as good as the first.
        let local_leads = self.source != 0 && self.place < 2;
        let own = if local_leads { local() } else { [0; N] };
        // Scaling waits for that load, even with no factor, so the first peer's is asked for before.
        let mut words = if self.from_count > 0 {
            receive(self.manifest.from(0).get())
        } else {
            [0; N]
        };
        let own = self.scale(own);
        // Outside `const`, the repeat would be a loop, and put the array on the stack.
        let mut totals = const { [T::ZERO; N] };
        unroll!(word < N, totals[word] = T::start(reduction, own[word]));
        let resumes = const { T::IS_WIDE } && self.resumed != 0;
        if const { T::IS_WIDE } && resumes {
            unroll!(word < N, {
                let (wanted, at) = locate(word);
                // SAFETY: the manifest gave this room for the piece.
                totals[word] = unsafe { T::resume(reduction, wanted, self.resumed, at) };
            });
        }
        let mut index = 0;
        while index < self.from_count {
            if R::FOLDS && (local_leads || resumes || index > 0) {
                self.add(&mut totals, words, 1 + index);
            } else {
                unroll!(word < N, totals[word] = T::start(reduction, words[word]));
            }
            if !self.fans || !R::FOLDS {
                break;
            }
            index += 1;
            if index == self.place && self.source != 0 && !local_leads {
                self.add(&mut totals, self.scale(local()), 0);
            }
            if index < self.from_count {
                words = receive(self.manifest.from(index).get());
            }
        }
        if const { T::IS_WIDE } && self.suspended != 0 {
            unroll!(word < N, {
                let (wanted, at) = locate(word);
                // SAFETY: the manifest gave this room for the piece.
                unsafe { totals[word].suspend(reduction, wanted, self.suspended, at) };
            });
            return [0; N];
        }
        unroll!(word < N, words[word] = totals[word].finish(reduction));
        words
    }

    /// Asks for four operands together. Only a primitive with a local operand has so many.
    #[inline(always)]
    fn fold_pairwise<const N: usize>(&self, mut load: impl FnMut(u64) -> [u64; N]) -> [u64; N] {
        let add = #[inline(always)]
        |left, right| pairwise::add(self.reduction, left, right);
        let (mut total, mut first) = (const { [0; N] }, 0);
        while first <= self.from_count {
            let mut four = const { [[0; N]; 4] };
            unroll!(place < 4, {
                // A place that is not taken reads the last operand again.
                let index = (first + place as u32).min(self.from_count);
                let peer = index.saturating_sub((index >= self.place).into());
                let slot = self.manifest.from(peer).get();
                four[place] = load(select(index == self.place, self.source, slot));
            });
            if self.scaled {
                core::hint::cold_path();
                unroll!(
                    place < 4,
                    if first + place as u32 == self.place {
                        four[place] = self.scale(four[place])
                    }
                );
            }
            let part =
                pairwise::at_once(four, |place| first + place as u32 <= self.from_count, add);
            total = if first == 0 { part } else { add(total, part) };
            first += 4;
        }
        total
    }

    /// Folds in the words of an operand: 0 for the local one, and then each peer's.
    #[inline(always)]
    fn add<T: Total, const N: usize>(&self, totals: &mut [T; N], words: [u64; N], operand: u32) {
        let reduction = self.reduction;
        if self.is_mean {
            core::hint::cold_path();
            // SAFETY: the control warp has found the piece's weights.
            let weight = unsafe { self.manifest.weights.get().get(operand) };
            unroll!(
                word < N,
                totals[word] = totals[word].blend(reduction, words[word], weight)
            );
        } else {
            unroll!(
                word < N,
                totals[word] = totals[word].add(reduction, words[word])
            );
        }
    }

    /// Calls `send` for each peer that gets the result.
    #[inline(always)]
    pub fn send(&self, send: impl Fn(u64)) {
        let mut index = 0;
        while index < self.to_count {
            send(self.manifest.to(index).get());
            if !self.fans {
                break;
            }
            index += 1;
        }
    }
}
