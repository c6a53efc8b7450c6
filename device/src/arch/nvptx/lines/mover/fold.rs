//! Folding what every peer sends with the local operand, if there is one.

use core::hint::select_unpredictable as select;

use super::{Local, Mover};
use crate::arch::nvptx::form::Form;
use crate::arch::nvptx::lines::ends::End;
use crate::arch::nvptx::lines::fan::Tending;
use crate::arch::nvptx::lines::format::{Lines, SECOND, Words};
use crate::arch::nvptx::lines::local;
use crate::arch::nvptx::lines::unit::OnWire;
use crate::arch::nvptx::mean::{self, Weights};
use crate::arch::nvptx::pairwise::{self, OneByOne};
use crate::arch::nvptx::reduction::{Reduction, Total};
use crate::arch::nvptx::work::Fields;
use crate::arch::nvptx::{Uses, ptx};

impl<S: Uses, L: Lines, R: Reduction, F: Fields> Mover<S, L, R, F> {
    /// Folds the local operand with what the target holds. `piece` counts within the slice.
    #[inline(always)]
    pub(super) unsafe fn fold_target(&self, mut own: Words, piece: u32) -> Words {
        let (reduction, work) = (self.reduction, self.here.work);
        // SAFETY: the primitive has a target, and in an average the weights of two operands.
        unsafe {
            let held = self.load_from(self.target)[0];
            if mean::is_weighed::<R>(work) {
                core::hint::cold_path();
                let weight = Weights::find(work, self.role.index, self.shape.form, piece, 1).get(1);
                unroll!(
                    word < L::WORDS,
                    own[word] = own[word].blend(reduction, held[word], weight)
                );
            } else {
                own = self.add(own, held, L::WORDS);
            }
        }
        own
    }

    /// Folds the first `count` words.
    #[inline(always)]
    fn add(&self, mut left: Words, right: Words, count: usize) -> Words {
        unroll!(
            word < L::WORDS,
            left[word] = if word < count {
                self.reduction.fold(left[word], right[word])
            } else {
                0
            }
        );
        left
    }

    /// Polls one peer after another, and folds their words and the local operand as a tree: `width` words, of the
    /// second half if it `is_second`.
    #[inline(always)]
    unsafe fn fold_pairwise(
        &self,
        on_wire: OnWire<L, F>,
        from: End,
        own: Words,
        (width, is_second): (usize, bool),
    ) -> Words {
        let (fan, has_source) = (self.shape.from, self.has_source());
        let place = select(has_source, self.shape.place, u32::MAX);
        let (count, mut tree, mut index) =
            (fan.count + u32::from(has_source), OneByOne::new([0; 4]), 0);
        loop {
            let mut words = own;
            if index != place {
                let peer = index - u32::from(index > place);
                // SAFETY: the ends are open.
                let [a, b, c, d] = unsafe { on_wire.receive(fan, from, peer, |_| [0; 4])[0] };
                words = [select(is_second, c, a), select(is_second, d, b), c, d];
            }
            words = tree.push(
                index,
                count,
                words,
                #[inline(always)]
                |left, right| self.add(left, right, width),
            );
            index += 1;
            if index == count {
                return words;
            }
        }
    }

    /// Whether four words have too many totals for the registers, in a wide or a pairwise fold. A loop over
    /// a range takes the few that a tree would need.
    pub(super) const IS_CRAMPED: bool = L::WORDS > 1 && (!R::IS_INLINE || S::PAIRWISE && S::RANGES);

    /// Folds all the thread's words. A kernel that [is cramped](Self::IS_CRAMPED) reads the lines twice.
    #[inline(always)]
    pub(super) unsafe fn fold_sparingly<T: Total>(
        &self,
        on_wire: OnWire<L, F>,
        from: End,
        own: Words,
        piece: u32,
    ) -> Words {
        // SAFETY: the caller's promise.
        unsafe {
            if !Self::IS_CRAMPED {
                return self.fold::<T>(on_wire, from, || own, piece, None);
            }
            // The half that is next comes first, and its result goes last.
            let (mut words, mut half) = (own, 0);
            while half < 2 {
                let folded = self.fold::<T>(on_wire, from, || words, piece, Some(half == 1));
                (words, half) = (
                    [words[2], words[3], folded[0], folded[1]],
                    ptx::afresh(half + 1),
                );
            }
            words
        }
    }

    /// Folds all the thread's words or, if it is told whether it `is_second`, one half. That half is then the first two
    /// words, of both `own` and the result. `piece` counts within the slice.
    #[inline(always)]
    pub(super) unsafe fn fold<T: Total>(
        &self,
        on_wire: OnWire<L, F>,
        from: End,
        own: impl Fn() -> Words,
        piece: u32,
        is_second: Option<bool>,
    ) -> Words {
        let (reduction, shape) = (self.reduction, self.shape);
        let count = if is_second.is_some() { 2 } else { L::WORDS };
        let is_second = is_second == Some(true);
        macro_rules! for_words {
            ($word:ident, $body:expr) => {
                unroll!(
                    $word < L::WORDS,
                    if $word < count {
                        $body
                    }
                )
            };
        }
        let in_room = #[inline(always)]
        |room: Local, word: usize| {
            let at = self.at() + select(is_second, SECOND, 0);
            let (offset, left) = local::locate::<L>(word, room.len.wrapping_sub(at) as i32);
            (
                (left > 0) & (!is_second | L::has_second()),
                room.address,
                at + offset,
            )
        };
        let (mut totals, mut has_begun) = (const { [T::ZERO; 4] }, false);
        // SAFETY: the ends are open, and the accumulator has room for the piece.
        unsafe {
            if T::IS_WIDE && S::ACCUMULATOR && shape.form.has(Form::RESUMES) {
                has_begun = true;
                for_words!(word, {
                    let (wanted, room, at) = in_room(self.source, word);
                    totals[word] = T::resume(reduction, wanted, room, at);
                });
            }
            // An operand's number matters only to an average, which is never inlined.
            let mut add = #[inline(always)]
            |words: Words, operand: u32| {
                if !(core::mem::replace(&mut has_begun, true) && R::FOLDS) {
                    for_words!(word, totals[word] = T::start(reduction, words[word]));
                } else if !shape.is_inlined() && mean::is_weighed::<R>(self.here.work) {
                    core::hint::cold_path();
                    let (work, form) = (self.here.work, shape.form.afresh());
                    let weight =
                        Weights::find(work, self.role.index, form, piece, shape.from.count)
                            .get(operand);
                    for_words!(
                        word,
                        totals[word] = totals[word].blend(reduction, words[word], weight)
                    );
                } else {
                    for_words!(
                        word,
                        totals[word] = totals[word].add(reduction, words[word])
                    );
                }
            };
            if shape.from.width > 1 {
                // The places that are left get a value that changes no sum.
                let (absent, mut base) = (const { [R::NEGATIVE_ZEROS; 4] }, 0);
                let own = own();
                add(absent, 0);
                loop {
                    let own_place = shape.place.wrapping_sub(base);
                    let stand_in = #[inline(always)]
                    |index: usize| {
                        let mut words = absent;
                        for_words!(
                            word,
                            words[word] =
                                select(own_place == index as u32, own[word], absent[word])
                        );
                        words
                    };
                    let got = on_wire.receive(shape.from, from, base, stand_in);
                    if S::PAIRWISE {
                        // There are at most two groups, and the first of two has four places.
                        let is_taken = |place| place < shape.from.width as usize;
                        add(
                            pairwise::at_once(
                                got,
                                is_taken,
                                #[inline(always)]
                                |left, right| self.add(left, right, count),
                            ),
                            0,
                        );
                    } else {
                        unroll!(
                            index < L::WIDTH,
                            if index < shape.from.width as usize {
                                add(got[index], 0);
                            }
                        );
                    }
                    if !shape.from.goes_beyond(base) {
                        break;
                    }
                    base += shape.from.width;
                }
            } else if const { !T::IS_WIDE } && (!S::FANS || shape.from.tending == Tending::Uniform)
            {
                // There is one peer. Its poll comes first, so that it does not wait for the local operand.
                let got = on_wire.receive(shape.from, from, 0, |_| [0; 4])[0];
                if self.has_source() {
                    add(own(), 0);
                }
                add(got, 1);
            } else if S::PAIRWISE {
                return self.fold_pairwise(on_wire, from, own(), (count, is_second));
            } else {
                let (own, mut index) = (own(), 0);
                loop {
                    if self.has_source() && index == shape.place {
                        add(own, 0);
                    }
                    if index == shape.from.count {
                        break;
                    }
                    let [a, b, c, d] = on_wire.receive(shape.from, from, index, |_| [0; 4])[0];
                    index += 1;
                    add(
                        [select(is_second, c, a), select(is_second, d, b), c, d],
                        index,
                    );
                    if shape.from.tending == Tending::Uniform {
                        break;
                    }
                }
            }
            let mut words = [0; 4];
            if T::IS_WIDE && S::ACCUMULATOR && shape.form.has(Form::SUSPENDS) {
                for_words!(word, {
                    let (wanted, room, at) = in_room(self.target, word);
                    totals[word].suspend(reduction, wanted, room, at);
                });
            } else {
                for_words!(word, words[word] = totals[word].finish(reduction));
            }
            words
        }
    }
}
