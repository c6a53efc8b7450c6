//! What both machines need to run an epilogue.
//!
//! The user writes what happens to one column. A machine runs that over the row once for each reduction, as far as
//! that one's operand, and once more to store the results. The compiler drops from each pass what that does not need.

use core::cell::Cell;

use super::float::Float;

/// The most reductions in one epilogue.
pub const MOST_FOLDS: usize = 4;
/// The most tensors and scalars, with the collective's result and the epilogue's output.
pub const MOST_OPERANDS: usize = 10;
/// A reduction takes so many consecutive columns as a balanced tree.
pub const TILE: usize = 256;
/// Tile `t` is then added to the total `t % TOTALS`, in order, and those totals are a balanced tree again.
pub const TOTALS: usize = 32;
/// Where the [`Arguments`] lie in a kernel's parameter: after a launch of one work.
pub const ARGUMENTS_AT: usize = 384;

/// One rank's tensors and scalars.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Arguments {
    /// Each parameter's address, or a scalar's bits. The first is the collective's result.
    pub operands: [u64; MOST_OPERANDS],
    /// The columns in a row, from 1 to 2^31.
    pub row_len: u64,
    /// The rows in each whole tensor.
    pub rows: u64,
    /// On a GPU, the consecutive rows that each block takes.
    pub block_rows: u64,
    /// On a GPU, nonzero if every row is a multiple of 8 columns, and every tensor starts on a pack.
    pub is_packed: u64,
    /// On a GPU, two to the power of this many consecutive blocks share each row of the collective, or zero.
    pub sharers_log: u64,
    /// If so, the address of a zeroed `u32` for each row, which counts them as they end.
    pub arrivals: u64,
}

/// What a tensor has an element for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// Each column of each row.
    Whole,
    /// Each column, whatever the row.
    PerColumn,
    /// Each row.
    PerRow,
}

/// How a reduction combines two operands. Either way their order changes no bit but a NaN's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowFold {
    /// In `f32`.
    Sum,
    /// Its operands' bits are integers that order as the floats did.
    Max,
}

impl RowFold {
    /// The operand that changes no other.
    pub const IDENTITY: f32 = -0.0;

    /// Combines two operands.
    #[inline(always)]
    pub fn of(self, left: f32, right: f32) -> f32 {
        match self {
            Self::Sum => left + right,
            Self::Max => f32::from_bits((left.to_bits() as i32).max(right.to_bits() as i32) as u32),
        }
    }
}

/// Turns a float into an integer that orders as it does, or back. No float gives the least, which has the bits of -0.
#[inline(always)]
fn reorder(value: f32) -> f32 {
    let bits = value.to_bits();
    f32::from_bits(bits ^ ((bits as i32 >> 31) as u32 >> 1))
}

/// The row that an epilogue's column belongs to.
///
/// The attribute numbers the reductions, so write `row.sum(x)` with no `PLACE`. Each takes a value from every column
/// that reaches it, and gives all of them the same total.
#[derive(Debug)]
pub struct Row {
    pass: usize,
    totals: [f32; MOST_FOLDS],
    operand: Cell<f32>,
    len: usize,
    column: usize,
}

#[allow(clippy::len_without_is_empty, reason = "no row is empty")]
impl Row {
    /// The number of columns.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// This column's number, from 0.
    #[inline(always)]
    pub fn column(&self) -> usize {
        self.column
    }

    /// Whether this pass has yet to know a reduction's total. The attribute has the function return if so.
    #[doc(hidden)]
    #[inline(always)]
    pub fn awaits(&self, place: usize) -> bool {
        place >= self.pass
    }

    /// The sum over the row, in an order that depends on its length alone.
    #[inline(always)]
    pub fn sum<const PLACE: usize>(&self, value: f32) -> f32 {
        if PLACE == self.pass {
            self.operand.set(value);
        }
        self.totals[PLACE]
    }

    /// The greatest value in the row, or NaN if any is.
    #[inline(always)]
    pub fn max<const PLACE: usize>(&self, value: f32) -> f32 {
        reorder(self.sum::<PLACE>(reorder(f32::narrow(value))))
    }

    /// The least value in the row, or NaN if any is.
    #[inline(always)]
    pub fn min<const PLACE: usize>(&self, value: f32) -> f32 {
        -self.max::<PLACE>(-value)
    }
}

/// Runs a column in a pass. It gives the column's result, and its operand of that pass's reduction.
#[inline(always)]
pub fn visit<const N: usize, Output>(
    (at, index): (&impl Columns<N>, usize),
    pass: usize,
    totals: [f32; MOST_FOLDS],
    function: impl FnOnce(&Row) -> Output,
) -> (Output, f32) {
    let row = Row {
        pass,
        totals,
        operand: Cell::new(RowFold::IDENTITY),
        len: at.arguments().row_len as usize,
        column: at.column(index),
    };
    (function(&row), row.operand.get())
}

/// `N` columns of one row, as a machine reaches them.
pub trait Columns<const N: usize> {
    /// Those of the call.
    fn arguments(&self) -> &Arguments;

    /// The number of one of them.
    fn column(&self, index: usize) -> usize;

    /// Reads their elements of an operand.
    ///
    /// # Safety
    ///
    /// The operand is a tensor of that extent and element, which is plain data.
    unsafe fn load<E: Copy>(&self, operand: usize, extent: Extent) -> [E; N];

    /// Writes them. A row's element is its first column's.
    ///
    /// # Safety
    ///
    /// As for [`Self::load`], and the tensor may be written.
    unsafe fn store<E: Copy>(&self, operand: usize, extent: Extent, values: [E; N]);
}

/// An epilogue for one element type, as the attribute writes it.
pub trait Rowwise {
    /// Its reductions, in the order that it needs them.
    const FOLDS: &[RowFold];
    /// What it reads for each column, which limits the columns that registers hold at once.
    const READ_BYTES: usize;

    /// Gives the columns' operands of the reduction `PASS`, from the totals of those before. The pass after the last
    /// reduction stores the results instead.
    ///
    /// # Safety
    ///
    /// The arguments suit its parameters, and no tensor that it writes overlaps another.
    unsafe fn apply<const PASS: usize, const N: usize>(
        at: &impl Columns<N>,
        totals: [f32; MOST_FOLDS],
    ) -> [f32; N];
}

/// The reduction of a pass. A pass that has none is never run.
pub(crate) const fn fold_of<F: Rowwise>(pass: usize) -> RowFold {
    if pass < F::FOLDS.len() {
        F::FOLDS[pass]
    } else {
        RowFold::Sum
    }
}

/// Expands `$body` for each pass of `$function` in turn, with its number as a constant.
macro_rules! passes {
    ($function:ident, $pass:ident => $body:expr) => {
        passes!($function, $pass => $body, 0 1 2 3 4)
    };
    ($function:ident, $pass:ident => $body:expr, $($number:literal)*) => {$(
        if const { $function::FOLDS.len() + 1 > $number } {
            const $pass: usize = $number;
            $body
        }
    )*};
}
pub(crate) use passes;

const _: () = assert!(MOST_FOLDS == 4);
