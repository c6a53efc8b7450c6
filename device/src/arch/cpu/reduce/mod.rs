//! The innermost move: copying, folding, scaling and dividing bytes with the CPU's widest vectors.
//!
//! `docs/arithmetic.md` states the rounding, NaN and overflow rules.

mod custom;
mod format;
mod kernel;
mod number;
mod pairwise;
mod simd;
mod table;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::sync::LazyLock;

use super::cache::{copies_strings, copy_local};
use crate::element::{DataType, Fold};
use crate::mean::Weight;
pub use custom::{Combine, LoadedFold, Loops};
use simd::{BLOCK, Portable, STREAMED_PART};
use table::{Kernels, Table};

/// The most sources, and the most targets, of one fold.
const MAX_OPERANDS: usize = 33;

const _: () = assert!(BLOCK == crate::geometry::WIDENED_BLOCK as usize);

/// From this length on, stores that straddle cache lines cost more than an extra call to avoid them.
const ALIGN_FROM: usize = 2048;

/// How one fold rounds and stores.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mode {
    /// Fold f16, bf16 and fp8 in f32 and round once. No effect on other types.
    pub wide: bool,
    /// A bit for each target to write with non-temporal stores, before a fence. Ordinary stores are used on CPUs other
    /// than x86-64, if the first target is not aligned to its element, and for one that lies oddly beside the first.
    pub streamed: u32,
    /// Prefetch every source and target.
    pub looks_ahead: bool,
}

/// How a fold in `f32` starts, goes on and ends.
#[derive(Clone, Copy, Debug, Default)]
pub struct Widening<'a> {
    /// The first source is an accumulator.
    pub resumes: bool,
    /// The only target is an accumulator.
    pub suspends: bool,
    /// Whether it rounds to the element after every operand, and not only after the last.
    pub rounds_each_step: bool,
    /// In an average, the weight of each source after the first. Otherwise it is empty.
    pub weights: &'a [Weight],
}

/// The arithmetic of one element type and operation.
#[derive(Clone, Copy, Debug)]
pub struct Folds {
    kernels: &'static Kernels,
}

impl Folds {
    /// Looks up the code for this CPU's widest vectors.
    #[inline]
    pub fn new(data_type: DataType, fold: Fold) -> Self {
        static WIDEST: LazyLock<&Table> = LazyLock::new(|| {
            #[cfg(target_arch = "x86_64")]
            if let Some(table) = x86::avx512().or_else(x86::avx2) {
                return table;
            }
            portable()
        });
        Self::from_table(*WIDEST, data_type, fold)
    }

    #[inline]
    fn from_table(table: &'static Table, data_type: DataType, fold: Fold) -> Self {
        Self {
            kernels: &table[data_type as usize][fold as usize],
        }
    }

    /// Whether [`Self::fold`] of this many sources heeds [`Mode::streamed`].
    #[inline]
    pub fn can_stream(&self, sources: usize) -> bool {
        sources == 1 || !self.kernels.is_custom
    }

    /// Writes `(sources[0] op sources[1]) op sources[2] ...` to every target, in one pass over `len` bytes.
    ///
    /// One source is a bit-exact copy.
    ///
    /// # Safety
    ///
    /// There are 1 to 33 sources and 1 to 33 targets, each valid for `len` bytes, at any alignment. A target is
    /// exactly one of the sources, or overlaps nothing. With several sources, `len` is whole elements.
    #[inline]
    pub unsafe fn fold(&self, sources: &[*const u8], targets: &[*mut u8], len: usize, mode: Mode) {
        debug_assert!((1..=MAX_OPERANDS).contains(&sources.len()));
        debug_assert!((1..=MAX_OPERANDS).contains(&targets.len()));
        debug_assert!(sources.len() == 1 || len & (self.kernels.element_size - 1) == 0);
        // SAFETY: the caller's promise is the kernels', and only `fold_aligned` lets them stream.
        unsafe {
            if let (Some(fold), 2..) = (self.kernels.loaded, sources.len()) {
                custom::fold_loaded(fold, self.kernels.element_size, sources, targets, len);
            } else if let ([source], [target], ALIGN_FROM.., 0, false) =
                (sources, targets, len, mode.streamed, mode.looks_ahead)
                && copies_strings(len)
            {
                copy_local(*source, *target, len);
            } else if mode.streamed != 0 || len >= ALIGN_FROM {
                self.fold_aligned(sources, targets, len, mode);
            } else {
                self.kernels.fold(sources.len(), targets.len())(sources, targets, len, mode);
            }
        }
    }

    /// [`Self::fold`] in `f32`: from or into an accumulator, or with weights. For other types than the narrow
    /// floats, an accumulator holds plain elements and the weights are ignored.
    ///
    /// # Safety
    ///
    /// As for [`Self::fold`]. An accumulator has 4 bytes for each of `len`, rounded up to a whole block.
    pub unsafe fn fold_wide(
        &self,
        sources: &[*const u8],
        targets: &[*mut u8],
        len: usize,
        widening: Widening<'_>,
    ) {
        // SAFETY: the caller's promise is the kernels'.
        unsafe {
            match self.kernels.fold_wide {
                Some(kernel) => kernel(sources, targets, len, widening),
                None => self.fold(sources, targets, len, Mode::default()),
            }
        }
    }

    /// Folds up to the first target's next cache line, then the rest.
    unsafe fn fold_aligned(
        &self,
        sources: &[*const u8],
        targets: &[*mut u8],
        len: usize,
        mode: Mode,
    ) {
        let kernel = self.kernels.fold(sources.len(), targets.len());
        let unstreamed = Mode {
            streamed: 0,
            ..mode
        };
        let is_beside_first =
            |target: &*mut u8| (target.addr() ^ targets[0].addr()).is_multiple_of(STREAMED_PART);
        let possible = (targets.iter().rev()).fold(0, |bits, target| {
            bits << 1 | u32::from(is_beside_first(target))
        });
        let mode = Mode {
            streamed: mode.streamed & possible,
            ..mode
        };
        let head = targets[0].addr().wrapping_neg() % BLOCK;
        let splits_element = sources.len() > 1 && head & (self.kernels.element_size - 1) != 0;
        // SAFETY: the calls cover `len` bytes once, in whole elements, and stream only to an aligned target.
        unsafe {
            if head == 0 {
                kernel(sources, targets, len, mode);
            } else if head >= len || splits_element {
                kernel(sources, targets, len, unstreamed);
            } else {
                kernel(sources, targets, head, unstreamed);
                let mut later_sources = [std::ptr::null(); MAX_OPERANDS];
                let mut later_targets = [std::ptr::null_mut(); MAX_OPERANDS];
                for (later, source) in later_sources.iter_mut().zip(sources) {
                    *later = source.add(head);
                }
                for (later, target) in later_targets.iter_mut().zip(targets) {
                    *later = target.add(head);
                }
                kernel(
                    &later_sources[..sources.len()],
                    &later_targets[..targets.len()],
                    len - head,
                    mode,
                );
            }
        }
        #[cfg(target_arch = "x86_64")]
        if mode.streamed != 0 {
            x86::fence_streamed_stores();
        }
    }

    /// Writes `source * scalar` to `target`, rounded to the element type. Integers wrap.
    ///
    /// The low bytes of `scalar` hold one element; the rest are ignored.
    ///
    /// # Safety
    ///
    /// Both pointers are valid for `len` bytes of whole elements, and are equal or do not overlap.
    #[inline]
    pub unsafe fn scale(&self, source: *const u8, target: *mut u8, len: usize, scalar: u64) {
        // SAFETY: the caller's promise is the kernel's.
        unsafe { (self.kernels.scale)(source, target, len, scalar) }
    }

    /// Divides integers in place, toward zero. Floats, and any data with a divisor below 2, stay as they are.
    ///
    /// # Safety
    ///
    /// `data` is valid for `len` bytes of whole elements.
    #[inline]
    pub unsafe fn divide(&self, data: *mut u8, len: usize, divisor: u32) {
        if let (Some(divide), 2..) = (self.kernels.divide, divisor) {
            // SAFETY: the caller's promise is the kernel's, and the divisor is not zero.
            unsafe { divide(data, len, divisor) }
        }
    }
}

fn portable() -> &'static Table {
    static TABLE: Table = table::build::<Portable>();
    &TABLE
}
