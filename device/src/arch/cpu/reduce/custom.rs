//! The loop that folds with a user's function.

use super::simd::Portable;
use super::table::{self, Kernels};
use super::{Folds, Mode};
use crate::custom;

/// A user's reduction.
///
/// # Safety
///
/// Its element has 1, 2, 4 or 8 bytes and no padding, and any bits are a value of it.
pub unsafe trait Combine {
    /// What it combines.
    type Element: Copy;

    /// The user's function.
    fn combine(left: Self::Element, right: Self::Element) -> Self::Element;
}

/// A plugin's loop. It takes two operands, a target that is one of those or apart from both, and a count of elements. It
/// returns false if the function panicked.
pub type LoadedFold = unsafe extern "C" fn(*const u8, *const u8, *mut u8, usize) -> bool;

/// The loops of a [`Combine`], or of a plugin's reduction.
#[derive(Debug)]
pub struct Loops(Kernels);

impl Loops {
    /// Those of `C`.
    pub const fn of<C: Combine>() -> Self {
        Self(table::custom::<Portable>(
            fold::<C>,
            size_of::<C::Element>(),
        ))
    }

    /// Those round a plugin's loop.
    ///
    /// # Safety
    ///
    /// The loop stays loaded, and folds elements of this size, 1, 2, 4 or 8, at any alignment and with any bits.
    pub const unsafe fn loaded(fold: LoadedFold, element_size: usize) -> Self {
        Self(table::loaded::<Portable>(fold, element_size))
    }

    /// They only fold and copy.
    pub fn folds(&'static self) -> Folds {
        Folds { kernels: &self.0 }
    }
}

/// # Safety
///
/// As for [`Folds::fold`], with several sources.
unsafe fn fold<C: Combine>(sources: &[*const u8], targets: &[*mut u8], len: usize, _: Mode) {
    let pair = |left: *const u8, right: *const u8, target: *mut u8, len: usize| {
        for index in 0..len / size_of::<C::Element>() {
            // SAFETY: each pointer has `len` bytes.
            unsafe {
                let read =
                    |source: *const u8| source.cast::<C::Element>().add(index).read_unaligned();
                let result = custom::fold(read(left), read(right), C::combine);
                target
                    .cast::<C::Element>()
                    .add(index)
                    .write_unaligned(result);
            }
        }
    };
    // SAFETY: the caller's promise.
    unsafe { fold_in_pairs(pair, sources, targets, len) }
}

/// # Safety
///
/// As for [`fold`].
#[cold]
pub(super) unsafe fn fold_loaded(
    fold: LoadedFold,
    element_size: usize,
    sources: &[*const u8],
    targets: &[*mut u8],
    len: usize,
) {
    let pair = |left, right, target, len: usize| {
        // SAFETY: each pointer has `len` bytes.
        if !unsafe { fold(left, right, target, len / element_size) } {
            // The plugin has printed its message.
            std::panic::resume_unwind(Box::new(()));
        }
    };
    // SAFETY: the caller's promise.
    unsafe { fold_in_pairs(pair, sources, targets, len) }
}

/// The compiler vectorises only a loop over two sources and a target apart from both. So `pair` serves for any others,
/// through two rooms that stay in the cache.
///
/// # Safety
///
/// As for [`fold`].
#[inline(always)]
unsafe fn fold_in_pairs(
    pair: impl Fn(*const u8, *const u8, *mut u8, usize),
    sources: &[*const u8],
    targets: &[*mut u8],
    len: usize,
) {
    const PART: usize = 4096;
    if let (&[left, right], &[target]) = (sources, targets)
        && !sources.contains(&target.cast_const())
    {
        return pair(left, right, target, len);
    }
    let mut rooms = std::mem::MaybeUninit::<[[u8; PART]; 2]>::uninit();
    let rooms = rooms.as_mut_ptr().cast::<u8>();
    // SAFETY: each pointer has `len` bytes, and a part is read from every source before any target gets it.
    unsafe {
        for start in (0..len).step_by(PART) {
            let (part, mut totals) = (PART.min(len - start), sources[0].add(start));
            for (turn, source) in sources[1..].iter().enumerate() {
                let room = rooms.add(turn % 2 * PART);
                pair(totals, source.add(start), room, part);
                totals = room;
            }
            for target in targets {
                target.add(start).copy_from_nonoverlapping(totals, part);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::cpu::reduce::{DataType, Fold};

    struct Xor;

    // SAFETY: any byte is a `u8`.
    unsafe impl Combine for Xor {
        type Element = u8;

        fn combine(left: u8, right: u8) -> u8 {
            left ^ right
        }
    }

    #[test]
    fn a_users_reduction_streams_only_its_copies() {
        extern "C" fn panicked(_: *const u8, _: *const u8, _: *mut u8, _: usize) -> bool {
            false
        }
        // SAFETY: the plugin's loop touches nothing.
        static LOOPS: [Loops; 2] = [Loops::of::<Xor>(), unsafe { Loops::loaded(panicked, 1) }];
        for folds in LOOPS.iter().map(Loops::folds) {
            assert!(folds.can_stream(1) && !folds.can_stream(2));
        }
        assert!(Folds::new(DataType::F32, Fold::Sum).can_stream(2));
    }
}
