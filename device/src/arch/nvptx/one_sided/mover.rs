//! Folds some ranges of memory, and stores the result in others.

use core::hint::select_unpredictable;

use crate::arch::nvptx::mean::Weights;
use crate::arch::nvptx::pairwise::{self, OneByOne};
use crate::arch::nvptx::ptx::{self, WARP};
use crate::arch::nvptx::reduction::{Reduction, Total};
use crate::arch::nvptx::word::{self, WORD, from_lane};
use crate::arch::nvptx::work::{self, Fields, InShared, field};
use crate::arch::nvptx::{Uses, multimem};
use crate::geometry::PACK;

/// The bytes that a warp moves in one instruction.
const ROW: u32 = WARP * PACK;
/// The packs that a thread asks for together.
pub const GROUP: usize = 8;

/// Some words, of which lane `i` holds the `i`th.
#[derive(Clone, Copy)]
pub struct Lanes {
    pub count: u32,
    pub word: u64,
}

impl Lanes {
    /// With one more, at a place among them.
    #[inline(always)]
    pub fn with(self, place: u32, word: u64) -> Self {
        let lane = ptx::lane();
        let moved = from_lane(self.word, lane - u32::from(lane > place));
        Self {
            count: self.count + 1,
            word: if lane == place { word } else { moved },
        }
    }
}

/// How one operand joins a fold.
#[derive(Clone, Copy)]
enum Term {
    Plain,
    Scaled(u64),
    Weighed(Weights),
}

impl Term {
    /// That of the operand with an index, from the `terms` of [`fold_and_copy`]. The whole warp calls it.
    #[inline(always)]
    fn of<R: Reduction, const HAS_TERMS: bool>((scaled, words): (u32, u64), index: u32) -> Self {
        if !HAS_TERMS {
            return Self::Plain;
        }
        let word = from_lane(words, index);
        match scaled {
            0 if R::MOST_PAIRS > 0 => Self::Weighed(Weights(word)),
            _ if scaled >> index & 1 == 1 => Self::Scaled(word),
            _ => Self::Plain,
        }
    }

    #[inline(always)]
    fn scale(self, reduction: impl Reduction, word: u64) -> u64 {
        match self {
            Self::Scaled(factor) => reduction.multiply(word, factor),
            _ => word,
        }
    }

    /// Brings a word of the operand into a total, or starts one if it `is_first`.
    #[inline(always)]
    unsafe fn join<T: Total>(
        self,
        reduction: impl Reduction,
        total: T,
        word: u64,
        is_first: bool,
    ) -> T {
        let word = self.scale(reduction, word);
        match self {
            _ if is_first => T::start(reduction, word),
            // SAFETY: the caller vouches for the weight's address.
            Self::Weighed(weights) => total.blend(reduction, word, unsafe { weights.get(0) }),
            _ => total.add(reduction, word),
        }
    }
}

/// Does this thread's part, which has the same offsets in every call with as many `blocks`, however many `ROWS` of each
/// operand it holds at once. So one call may read what another has written. The whole warp calls it.
///
/// `sources` and `targets` are [`Lanes`], aligned to packs and valid for `len` bytes. `pull` and `cast` are the
/// multicast addresses that stand for all of each, or zeros.
///
/// If it `HAS_TERMS`, `terms` has a bit for each source that is scaled, and that source's factor in its lane. With no bit,
/// the lanes hold the addresses of the sources' weights.
#[inline(never)]
pub unsafe fn fold_and_copy<
    S: Uses,
    R: Reduction,
    T: Total,
    const ROWS: usize,
    const HAS_TERMS: bool,
>(
    sources: (u32, u64),
    targets: (u32, u64),
    (pull, cast): (u64, u64),
    terms: (u32, u64),
    len: u64,
    blocks: u32,
) {
    let reduction = R::new();
    let term = #[inline(always)]
    |index| Term::of::<R, HAS_TERMS>(terms, index);
    // Neighbouring rows go to different blocks, so that a short chunk uses them all.
    let warp = ptx::shuffle(ptx::thread() / WARP, 0) * blocks + work::channel(InShared);
    let (stride, packed) = (
        ptx::threads() / WARP * blocks * ROW,
        len - len % u64::from(PACK),
    );
    // This comes first, while the links are still free.
    if warp == 0 && packed < len {
        core::hint::cold_path();
        // SAFETY: the caller's promise.
        unsafe { tail::<S, R, T>(sources, targets, term, packed, (len - packed) as i32) };
    }
    // Each rank turns first to the one after it, or they would all queue for one link.
    let rank = field!(InShared, work.routes.rank) as u32;
    let mut start = u64::from(warp * ROW);
    let turn = ROWS as u32 * stride;
    while start < packed {
        let at = start + u64::from(ptx::lane() * PACK);
        let left = (packed - start).min(turn.into()) as i32 - (ptx::lane() * PACK) as i32;
        let has = #[inline(always)]
        |row: usize| left > (row as u32 * stride) as i32;
        let in_row = #[inline(always)]
        |address: u64, row: usize| address + at + u64::from(row as u32 * stride);

        let mut packs = [[0; 2]; ROWS];
        if cfg!(sm_90) && R::FOLDS && pull != 0 {
            // SAFETY: the pack lies within the range.
            unroll!(
                row < ROWS,
                packs[row] = unsafe { multimem::pull_pack_if::<R>(has(row), in_row(pull, row)) }
            );
        } else {
            let load = #[inline(always)]
            |index: u32| {
                let (address, mut packs) = (from_lane(sources.1, index), [[0; 2]; ROWS]);
                // SAFETY: as above, of an operand that there is.
                unroll!(
                    row < ROWS,
                    packs[row] = unsafe {
                        ptx::load_pair_if(has(row) & (index < sources.0), in_row(address, row))
                    }
                );
                packs
            };
            packs = if const { R::FOLDS } {
                // SAFETY: the caller's promise.
                unsafe {
                    fold::<S, R, T, ROWS, HAS_TERMS>(reduction, sources.0, rank + 1, load, term)
                }
            } else {
                load(0)
            };
        }

        if cfg!(sm_90) && cast != 0 {
            // SAFETY: the pack lies within the range.
            unroll!(row < ROWS, unsafe {
                multimem::cast_pack_if(has(row), in_row(cast, row), packs[row])
            });
        } else {
            let mut index = rank;
            for _ in 0..targets.0 {
                index = if index < targets.0 { index } else { 0 };
                let address = from_lane(targets.1, index);
                index += 1;
                // SAFETY: as above.
                unroll!(row < ROWS, unsafe {
                    ptx::store_pair_if(has(row), in_row(address, row), packs[row])
                });
            }
        }
        start += u64::from(turn);
    }
}

/// The fold, in order, of so many operands' packs. It may ask for the `earliest` first.
#[inline(always)]
unsafe fn fold<S: Uses, R: Reduction, T: Total, const ROWS: usize, const HAS_TERMS: bool>(
    reduction: R,
    count: u32,
    earliest: u32,
    load: impl Fn(u32) -> [[u64; 2]; ROWS],
    term: impl Fn(u32) -> Term,
) -> [[u64; 2]; ROWS] {
    // An operand takes much more code to join in some kernels, and more registers with more rows.
    let is_plain = !HAS_TERMS && R::IS_INLINE;
    let width = if is_plain { GROUP / ROWS } else { GROUP / 2 };
    let skew = if is_plain { earliest } else { 0 };
    // Outside `const`, a repeat would be a loop, and put the array on the stack.
    let (mut totals, mut first) = (const { [[T::ZERO; 2]; ROWS] }, 0);
    let mut tree = const { [[0; 2]; ROWS] };
    while first < count {
        let mut group = const { [[[0; 2]; ROWS]; GROUP] };
        unroll!(
            index < GROUP,
            if index < width {
                group[index] = load(first + (index as u32 + skew) % width as u32)
            }
        );
        group = rotated(group, width, skew);
        if S::PAIRWISE {
            let is_taken = |place: usize| place < width && first + (place as u32) < count;
            unroll!(
                place < GROUP,
                if HAS_TERMS && place < width {
                    let term = term(first + place as u32);
                    group[place] = each(
                        group[place],
                        #[inline(always)]
                        |word, _, _| term.scale(reduction, word),
                    );
                }
            );
            let add = #[inline(always)]
            |left, right: [[u64; 2]; ROWS]| {
                each(
                    left,
                    #[inline(always)]
                    |word, row, half| reduction.fold(word, right[row][half]),
                )
            };
            // There are at most two groups, and the first of two has four operands.
            let part = pairwise::at_once(group, is_taken, add);
            tree = if first == 0 { part } else { add(tree, part) };
            first += width as u32;
            continue;
        }
        unroll!(
            index < GROUP,
            if index < width && first + (index as u32) < count {
                let term = term(first + index as u32);
                unroll!(
                    row < ROWS,
                    unroll!(half < 2, {
                        let (total, word) = (totals[row][half], group[index][row][half]);
                        // SAFETY: the caller's promise.
                        totals[row][half] =
                            unsafe { term.join(reduction, total, word, index == 0 && first == 0) };
                    })
                );
            }
        );
        first += width as u32;
    }
    if S::PAIRWISE {
        return tree;
    }
    each(
        tree,
        #[inline(always)]
        |_, row, half| totals[row][half].finish(reduction),
    )
}

/// Replaces each word of some packs, given its row and its half.
#[inline(always)]
fn each<const ROWS: usize>(
    mut packs: [[u64; 2]; ROWS],
    word: impl Fn(u64, usize, usize) -> u64,
) -> [[u64; 2]; ROWS] {
    unroll!(
        row < ROWS,
        unroll!(
            half < 2,
            packs[row][half] = word(packs[row][half], row, half)
        )
    );
    packs
}

/// With each of the first `width` operands so many places further on. Registers have no index, so it takes a step for each bit of that.
#[inline(always)]
fn rotated<const ROWS: usize>(
    mut group: [[[u64; 2]; ROWS]; GROUP],
    width: usize,
    places: u32,
) -> [[[u64; 2]; ROWS]; GROUP] {
    unroll!(bit < 3, {
        let (before, moves) = (group, (places % width as u32) >> bit & 1 == 1);
        unroll!(
            index < GROUP,
            unroll!(
                row < ROWS,
                unroll!(half < 2, {
                    let moved = before[(index + GROUP - (1 << bit)) % width][row][half];
                    group[index][row][half] =
                        select_unpredictable(moves, moved, before[index][row][half]);
                })
            )
        );
    });
    group
}

/// Moves the `len` bytes from `start`, which are less than a pack.
#[inline(always)]
unsafe fn tail<S: Uses, R: Reduction, T: Total>(
    sources: (u32, u64),
    targets: (u32, u64),
    term: impl Fn(u32) -> Term,
    start: u64,
    len: i32,
) {
    let (reduction, skip) = (R::new(), ptx::lane() * WORD);
    let (at, left) = (start + u64::from(skip), len - skip as i32);
    let (mut total, mut tree) = (T::ZERO, OneByOne::new(0));
    // SAFETY: the ranges have `left` more bytes.
    unsafe {
        // Each lane fetches its own source's two words, so that the round trips overlap.
        let own = if ptx::lane() < sources.0 { len } else { 0 };
        let first = word::load(sources.1 + start, own);
        let second = word::load(sources.1 + start + u64::from(WORD), own - WORD as i32);
        for index in 0..sources.0 {
            let words = [from_lane(first, index), from_lane(second, index)];
            let word = if skip == 0 { words[0] } else { words[1] };
            total = if S::PAIRWISE {
                let add = #[inline(always)]
                |left, right| reduction.fold(left, right);
                T::start(
                    reduction,
                    tree.push(index, sources.0, term(index).scale(reduction, word), add),
                )
            } else {
                term(index).join(reduction, total, word, index == 0)
            };
        }
        let word = total.finish(reduction);
        for index in 0..targets.0 {
            word::store(from_lane(targets.1, index) + at, left, word);
        }
    }
}
