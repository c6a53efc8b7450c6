//! The CPU's loops round a user's epilogue or codec, compiled for each width of vector.

use std::ops::Range;

use crate::stage::codec::{Code, CodedPiece};
use crate::stage::epilogue::{
    Arguments, Columns, Extent, MOST_FOLDS, RowFold, Rowwise, TILE, TOTALS, fold_of, passes,
};
use crate::stage::float::Float;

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
    let at = |column, stores_row| Column {
        arguments,
        row,
        column,
        stores_row,
    };
    // SAFETY: the caller's promise, and these columns exist.
    unsafe {
        if const { PASS == F::FOLDS.len() } {
            F::apply::<PASS, 1>(&at(0, true), earlier);
            for column in 0..len {
                F::apply::<PASS, 1>(&at(column, false), earlier);
            }
            return 0.0;
        }
        let (mut totals, mut tile) = ([RowFold::IDENTITY; TOTALS], [0.0; TILE]);
        for start in (0..len).step_by(TILE) {
            let (present, absent) = tile.split_at_mut(TILE.min(len - start));
            for (offset, operand) in present.iter_mut().enumerate() {
                [*operand] = F::apply::<PASS, 1>(&at(start + offset, false), earlier);
            }
            absent.fill(RowFold::IDENTITY);
            let total = &mut totals[start / TILE % TOTALS];
            let eighths = halve::<32>(fold, &halve::<64>(fold, &halve::<128>(fold, &tile)));
            *total = fold.of(*total, tree(fold, &eighths));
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

/// One column at a time, in a loop that the compiler vectorises.
struct Column<'a> {
    arguments: &'a Arguments,
    row: usize,
    column: usize,
    /// Whether it writes only the tensors with an element for each row, or else only the others.
    stores_row: bool,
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
        unsafe { std::ptr::with_exposed_provenance_mut::<E>(start).add(index) }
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
        if self.stores_row == (extent == Extent::PerRow) {
            // SAFETY: the caller's promise.
            unsafe { self.element::<E>(operand, extent).write(value) }
        }
    }
}
