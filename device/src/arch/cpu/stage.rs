//! The CPU's loops round a user's epilogue or codec, compiled for each width of vector.

use std::ops::Range;

use super::cache;
use crate::stage::codec::{Code, CodedPiece};
use crate::stage::epilogue::{
    Arguments, Columns, Extent, MOST_FOLDS, RowFold, Rowwise, TILE, TOTALS, fold_of, passes,
};
use crate::stage::float::Float;

/// The tiles whose trees are finished together.
const BATCH: usize = 16;

/// [`finish_rows`] for one epilogue.
pub type FinishRows = unsafe fn(&Arguments, Range<u64>);
/// [`move_coded`] for one codec and type.
pub type MoveCoded = unsafe fn(&CodedPiece);

/// Runs `work`, which must be inlined, with this CPU's widest vectors.
#[inline(always)]
fn vectorised(work: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
        fn avx512(work: impl FnOnce()) {
            work()
        }

        #[target_feature(enable = "avx2")]
        fn avx2(work: impl FnOnce()) {
            work()
        }

        if is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vl") {
            // SAFETY: the CPU has these, and they imply the foundation.
            return unsafe { avx512(work) };
        } else if is_x86_feature_detected!("avx2") {
            // SAFETY: the CPU has it.
            return unsafe { avx2(work) };
        }
    }
    work()
}

/// Moves all the blocks of a piece.
///
/// # Safety
///
/// As for [`CodedPiece::move_block`].
pub unsafe fn move_coded<C: Code<N>, T: Float, const N: usize>(piece: &CodedPiece) {
    let piece = *piece;
    vectorised(
        #[inline(always)]
        move || {
            for block in 0..piece.blocks::<T, N>() {
                // SAFETY: the caller's promise.
                unsafe { piece.move_block::<C, T, N>(block) }
            }
        },
    );
}

/// Runs an epilogue on some rows.
///
/// # Safety
///
/// As for [`Rowwise::apply`], and the tensors have these rows.
pub unsafe fn finish_rows<F: Rowwise>(arguments: &Arguments, rows: Range<u64>) {
    vectorised(
        #[inline(always)]
        move || {
            // No store to a tensor can change a copy, so the loops keep it in registers.
            let arguments = &{ *arguments };
            for row in rows {
                let mut totals = [0.0; MOST_FOLDS];
                passes!(F, PASS => {
                    // SAFETY: the caller's promise.
                    let total = unsafe { run_pass::<F, PASS>(arguments, row as usize, totals) };
                    if let Some(place) = totals.get_mut(PASS) {
                        *place = total;
                    }
                });
            }
        },
    );
}

/// Gives the pass's total, if it has a reduction.
#[inline(always)]
unsafe fn run_pass<F: Rowwise, const PASS: usize>(
    arguments: &Arguments,
    row: usize,
    earlier: [f32; MOST_FOLDS],
) -> f32 {
    let (len, fold) = (arguments.row_len as usize, const { fold_of::<F>(PASS) });
    let at = |column, visit| Column {
        arguments,
        row,
        column,
        visit,
    };
    // SAFETY: the caller's promise, and these columns exist.
    unsafe {
        if const { PASS == F::FOLDS.len() } {
            F::apply::<PASS, 1>(&at(0, Visit::Row), earlier);
            for start in (0..len).step_by(TILE) {
                F::apply::<PASS, 1>(&at(start, Visit::Prefetch), earlier);
                for column in start..len.min(start + TILE) {
                    F::apply::<PASS, 1>(&at(column, Visit::Column), earlier);
                }
            }
            return 0.0;
        }
        let (mut totals, mut tile) = ([RowFold::IDENTITY; TOTALS], [0.0; TILE]);
        // The top of one tile's tree is narrower than a vector, so a batch of tiles takes those levels together.
        let mut eighths = [[0.0; TILE / 8]; BATCH];
        for first in (0..len).step_by(BATCH * TILE) {
            let starts = (first..len).step_by(TILE).take(BATCH);
            for (start, eighths) in starts.clone().zip(&mut eighths) {
                let (present, absent) = tile.split_at_mut(TILE.min(len - start));
                for (offset, operand) in present.iter_mut().enumerate() {
                    [*operand] = F::apply::<PASS, 1>(&at(start + offset, Visit::Column), earlier);
                }
                absent.fill(RowFold::IDENTITY);
                *eighths = halve(fold, &halve::<64>(fold, &halve::<128>(fold, &tile)));
            }
            let quarters = halve::<128>(fold, &halve::<256>(fold, eighths.as_flattened()));
            let sums = halve::<BATCH>(fold, &halve::<32>(fold, &halve::<64>(fold, &quarters)));
            let totals = &mut totals[first / TILE % TOTALS..][..starts.len()];
            for (total, sum) in totals.iter_mut().zip(sums) {
                *total = fold.of(*total, sum);
            }
        }
        tree(fold, &totals)
    }
}

/// Combines neighbours.
#[inline(always)]
fn halve<const HALF: usize>(fold: RowFold, operands: &[f32]) -> [f32; HALF] {
    let mut halved = [0.0; HALF];
    for (result, [left, right]) in halved.iter_mut().zip(operands.as_chunks().0) {
        *result = fold.of(*left, *right);
    }
    halved
}

#[inline(always)]
fn tree(fold: RowFold, operands: &[f32; 32]) -> f32 {
    let four = halve::<4>(fold, &halve::<8>(fold, &halve::<16>(fold, operands)));
    fold.of(fold.of(four[0], four[1]), fold.of(four[2], four[3]))
}

/// What a run of the function on a column is for.
#[derive(Clone, Copy, PartialEq)]
enum Visit {
    /// It writes the tensors that have an element for the column.
    Column,
    /// It writes those with an element for the row.
    Row,
    /// It writes nothing, and asks for the next row's tile of each whole tensor. The last pass reads only what is
    /// already in the cache, so memory would otherwise lie idle.
    Prefetch,
}

/// One column at a time, in a loop that the compiler vectorises.
struct Column<'a> {
    arguments: &'a Arguments,
    row: usize,
    column: usize,
    visit: Visit,
}

impl Column<'_> {
    #[inline(always)]
    unsafe fn element<E>(&self, operand: usize, extent: Extent) -> *mut E {
        let start = self.arguments.operands[operand] as usize;
        let index = match extent {
            Extent::Whole => self.row * self.arguments.row_len as usize + self.column,
            Extent::PerColumn => self.column,
            Extent::PerRow => self.row,
        };
        // SAFETY: the operand is a tensor of that extent.
        let element = unsafe { std::ptr::with_exposed_provenance_mut::<E>(start).add(index) };
        if self.visit == Visit::Prefetch && extent == Extent::Whole {
            let next = element.wrapping_add(self.arguments.row_len as usize);
            cache::prefetch::<false>(next.cast(), TILE * size_of::<E>());
        }
        element
    }
}

impl Columns<1> for Column<'_> {
    #[inline(always)]
    fn arguments(&self) -> &Arguments {
        self.arguments
    }

    #[inline(always)]
    fn column(&self, _: usize) -> usize {
        self.column
    }

    #[inline(always)]
    unsafe fn load<E: Copy>(&self, operand: usize, extent: Extent) -> [E; 1] {
        // SAFETY: the caller's promise.
        [unsafe { self.element::<E>(operand, extent).read() }]
    }

    #[inline(always)]
    unsafe fn store<E: Copy>(&self, operand: usize, extent: Extent, [value]: [E; 1]) {
        let writer = match extent {
            Extent::PerRow => Visit::Row,
            _ => Visit::Column,
        };
        // SAFETY: the caller's promise.
        unsafe {
            let element = self.element::<E>(operand, extent);
            if self.visit == writer {
                element.write(value);
            }
        }
    }
}
