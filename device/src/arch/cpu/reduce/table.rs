//! Which loop serves each element type, operation and count of operands.

use super::format::{Bf16, F8E4M3, F8E5M2, F16, Format};
use super::kernel::ANY;
use super::number::{Integer, Max, Min, Operation, Prod, Sum};
use super::simd::Simd;
use super::{LoadedFold, Mode, Widening};
use crate::element::Fold;

type FoldKernel = unsafe fn(&[*const u8], &[*mut u8], usize, Mode);
type WideKernel = unsafe fn(&[*const u8], &[*mut u8], usize, Widening<'_>);

/// One instruction set's kernels, by the numbers of the element type and the operation.
pub(super) type Table = [[Kernels; 4]; 12];

/// The loops of one element type and operation.
#[derive(Clone, Copy, Debug)]
pub(super) struct Kernels {
    /// For one, two and more sources; for one, two and more targets.
    folds: [[FoldKernel; 3]; 3],
    /// Only for the floats narrower than `f32`.
    pub fold_wide: Option<WideKernel>,
    pub scale: unsafe fn(*const u8, *mut u8, usize, u64),
    pub divide: Option<unsafe fn(*mut u8, usize, u32)>,
    pub element_size: usize,
    /// A plugin's loop, which takes the place of those with several sources.
    pub loaded: Option<LoadedFold>,
    /// Whether the loops with several sources are a user's, which know only plain stores.
    pub is_custom: bool,
}

impl Kernels {
    #[inline]
    pub(super) fn fold(&self, sources: usize, targets: usize) -> FoldKernel {
        self.folds[sources.wrapping_sub(1).min(2)][targets.wrapping_sub(1).min(2)]
    }
}

pub(super) const fn build<S: Simd>() -> Table {
    [
        integer::<S, i8, u8>(),
        integer::<S, u8, u8>(),
        with_fast_sums::<S, u32>(integer::<S, i32, u32>()),
        with_fast_sums::<S, u32>(integer::<S, u32, u32>()),
        with_fast_sums::<S, u64>(integer::<S, i64, u64>()),
        with_fast_sums::<S, u64>(integer::<S, u64, u64>()),
        with_fast_sums::<S, F16>(narrow_float::<S, F16>()),
        with_fast_sums::<S, f32>(row::<S, f32, f32>()),
        with_fast_sums::<S, f64>(row::<S, f64, f64>()),
        with_fast_sums::<S, Bf16>(narrow_float::<S, Bf16>()),
        narrow_float::<S, F8E4M3>(),
        narrow_float::<S, F8E5M2>(),
    ]
}

/// `Wrapping` adds and multiplies to the same bits as `F`, so signed and unsigned types share those loops.
const fn row<S: Simd, F: Format, Wrapping: Format>() -> [Kernels; 4] {
    [
        general::<S, Wrapping, Sum, Wrapping>(),
        general::<S, Wrapping, Prod, Wrapping>(),
        general::<S, F, Max, Wrapping>(),
        general::<S, F, Min, Wrapping>(),
    ]
}

const fn general<S: Simd, F: Format, O: Operation, Scaled: Format>() -> Kernels {
    let copies = [
        S::fold::<u8, Sum, 1, 1> as FoldKernel,
        S::fold::<u8, Sum, 1, 2>,
        S::fold::<u8, Sum, 1, ANY>,
    ];
    let folds = [S::fold::<F, O, ANY, ANY> as FoldKernel; 3];
    Kernels {
        folds: [copies, folds, folds],
        fold_wide: None,
        scale: S::scale::<Scaled>,
        divide: None,
        element_size: F::SIZE,
        loaded: None,
        is_custom: false,
    }
}

/// Those of a user's reduction.
pub(super) const fn custom<S: Simd>(fold: FoldKernel, element_size: usize) -> Kernels {
    let mut kernels = general::<S, u8, Sum, u8>();
    kernels.folds = [kernels.folds[0], [fold; 3], [fold; 3]];
    kernels.element_size = element_size;
    kernels.is_custom = true;
    kernels
}

/// Those of a plugin's reduction.
pub(super) const fn loaded<S: Simd>(fold: LoadedFold, element_size: usize) -> Kernels {
    Kernels {
        loaded: Some(fold),
        is_custom: true,
        element_size,
        ..general::<S, u8, Sum, u8>()
    }
}

const fn integer<S: Simd, N: Format + Integer, Wrapping: Format>() -> [Kernels; 4] {
    let mut row = row::<S, N, Wrapping>();
    let mut index = 0;
    while index < row.len() {
        row[index].divide = Some(S::divide::<N>);
        index += 1;
    }
    row
}

const fn narrow_float<S: Simd, F: Format>() -> [Kernels; 4] {
    let mut row = row::<S, F, F>();
    row[Fold::Sum as usize].fold_wide = Some(S::fold_wide::<F, Sum>);
    row[Fold::Prod as usize].fold_wide = Some(S::fold_wide::<F, Prod>);
    row[Fold::Max as usize].fold_wide = Some(S::fold_wide::<F, Max>);
    row[Fold::Min as usize].fold_wide = Some(S::fold_wide::<F, Min>);
    row
}

const fn with_fast_sums<S: Simd, F: Format>(mut row: [Kernels; 4]) -> [Kernels; 4] {
    let [_, two_sources, more_sources] = &mut row[Fold::Sum as usize].folds;
    two_sources[0] = S::fold::<F, Sum, 2, 1>;
    two_sources[1] = S::fold::<F, Sum, 2, 2>;
    more_sources[0] = S::fold::<F, Sum, ANY, 1>;
    row
}
