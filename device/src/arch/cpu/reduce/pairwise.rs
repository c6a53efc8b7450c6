//! A fold as a balanced tree, in which the left part of each fold holds a power of two.

use std::mem::MaybeUninit;

use arrayvec::ArrayVec;

use super::{Folds, MAX_OPERANDS, Mode};
use crate::schedule::MAX_PAIRWISE;

/// The bytes that are folded at a time, so that partial results stay in the first cache.
const PART: usize = 4096;

/// Room for one partial result.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Room(MaybeUninit<[u8; PART]>);

const EMPTY: Room = Room(MaybeUninit::uninit());

impl Folds {
    /// [`Self::fold`], as a tree over the sources.
    ///
    /// # Safety
    ///
    /// As for that, but there may be up to 2^32 sources.
    pub unsafe fn fold_pairwise(
        &self,
        sources: &[*const u8],
        targets: &[*mut u8],
        len: usize,
        mode: Mode,
    ) {
        let levels = sources.len().next_power_of_two().ilog2() as usize;
        let (mut few, mut many);
        let rooms: &mut [Room] = if sources.len() <= MAX_PAIRWISE {
            few = [EMPTY; 3];
            &mut few
        } else {
            many = vec![EMPTY; levels * (levels - 1) / 2];
            &mut many
        };
        for start in (0..len).step_by(PART) {
            let targets = ArrayVec::<_, MAX_OPERANDS>::from_iter(
                targets.iter().map(|target| target.wrapping_add(start)),
            );
            // SAFETY: each pointer has these bytes, which are read from every source before any target gets them.
            unsafe {
                self.fold_part(
                    sources,
                    &targets,
                    (start, PART.min(len - start)),
                    mode,
                    rooms,
                )
            };
        }
    }

    /// The tree is a fold from left to right of its first two sources, and then of the trees over the next 2, 4, 8 and so on.
    unsafe fn fold_part(
        &self,
        sources: &[*const u8],
        targets: &[*mut u8],
        (start, len): (usize, usize),
        mode: Mode,
        mut rooms: &mut [Room],
    ) {
        let mut operands = ArrayVec::<_, MAX_OPERANDS>::new();
        operands.push(sources[0].wrapping_add(start));
        let mut span = 1;
        // SAFETY: the caller's promise, and a room holds a part.
        unsafe {
            while span < sources.len() {
                operands.push(match &sources[span..sources.len().min(2 * span)] {
                    [only] => only.add(start),
                    right => {
                        let room = rooms
                            .split_off_first_mut()
                            .expect("each level has its rooms");
                        let room = room.0.as_mut_ptr().cast::<u8>();
                        self.fold_part(
                            right,
                            &[room],
                            (start, len),
                            Mode {
                                streamed: 0,
                                ..mode
                            },
                            rooms,
                        );
                        room.cast_const()
                    }
                });
                span *= 2;
            }
            self.fold(&operands, targets, len, mode);
        }
    }
}
