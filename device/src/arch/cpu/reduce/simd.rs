//! What an instruction set supplies. Everything else is loops over lanes, which the compiler vectorises.

use std::mem::transmute;

use super::format::Format;
use super::number::{Integer, Number, Operation};
use super::{Mode, Widening};
use crate::stage::minifloat::F16;

/// The bytes handled at a time: one cache line, whatever the width of a register.
pub(super) const BLOCK: usize = 64;

/// [`BLOCK`] bytes. The compiler keeps a vector type in whole registers of any width, but splits an array.
#[cfg(target_arch = "x86_64")]
pub(super) type Block = std::arch::x86_64::__m512i;
/// [`BLOCK`] bytes.
#[cfg(not(target_arch = "x86_64"))]
pub type Block = [u128; 4];

#[inline(always)]
fn to_words(block: Block) -> [u32; 16] {
    // SAFETY: both are 64 bytes of plain integers.
    unsafe { transmute(block) }
}

#[inline(always)]
fn from_words(words: [u32; 16]) -> Block {
    // SAFETY: both are 64 bytes of plain integers.
    unsafe { transmute(words) }
}

/// An instruction set. The defaults are portable.
///
/// # Safety
///
/// Every method needs a CPU that has the instruction set, and pointers valid for the bytes that it names.
pub(super) trait Simd: Compiled {
    /// How many blocks fill the vector registers.
    const REGISTER_BLOCKS: usize;

    /// Reads `len < BLOCK` bytes, and pads them with zeros.
    #[inline(always)]
    unsafe fn load_part(source: *const u8, len: usize) -> Block {
        // SAFETY: the caller's promise is the same.
        unsafe { load_padded(source, len) }
    }

    /// Writes the first `len < BLOCK` bytes.
    #[inline(always)]
    unsafe fn store_part(target: *mut u8, len: usize, block: Block) {
        // SAFETY: both hold `len` bytes.
        unsafe { copy_short((&raw const block).cast(), target, len) }
    }

    /// Writes a block to an aligned target, past the cache if possible.
    #[inline(always)]
    unsafe fn stream(target: *mut u8, block: Block) {
        // SAFETY: the target holds a block.
        unsafe { target.cast::<Block>().write(block) }
    }

    /// [`combine_lanes`] for f32, which the compiler tends to split into narrow vectors.
    #[inline(always)]
    unsafe fn combine_f32<O: Operation>(left: Block, right: Block) -> Block {
        combine_lanes::<f32, O>(left, right)
    }

    #[inline(always)]
    unsafe fn widen_f16(block: Block) -> [f32; 32] {
        let mut lanes = [0.0; 32];
        for (index, word) in to_words(block).into_iter().enumerate() {
            lanes[index] = F16.decode(word);
            lanes[index + 16] = F16.decode(word >> 16);
        }
        lanes
    }

    /// Rounds the lanes, in the order that `widen_f16` gave them, and makes NaNs canonical.
    #[inline(always)]
    unsafe fn narrow_f16(lanes: [f32; 32]) -> Block {
        let mut block = [0; 16];
        for (index, word) in block.iter_mut().enumerate() {
            *word = F16.encode(lanes[index]) | F16.encode(lanes[index + 16]) << 16;
        }
        from_words(block)
    }

    /// Lanes may come in any order, and taking the low halves of the words first needs no shuffle.
    #[inline(always)]
    unsafe fn widen_bf16(block: Block) -> [f32; 32] {
        let mut lanes = [0.0; 32];
        for (index, word) in to_words(block).into_iter().enumerate() {
            lanes[index] = f32::from_bits(word << 16);
            lanes[index + 16] = f32::from_bits(word & 0xffff_0000);
        }
        lanes
    }

    /// Rounds the lanes, in the order that `widen_bf16` gave them, and makes NaNs canonical.
    ///
    /// A NaN here came from a bf16 or from the hardware, so its low bits are zero and rounding leaves it a NaN.
    #[inline(always)]
    unsafe fn narrow_bf16(lanes: [f32; 32]) -> Block {
        let round = |lane: f32| {
            let bits = lane.to_bits();
            bits.wrapping_add(0x7fff + ((bits >> 16) & 1))
        };
        let mut block = [0; 16];
        for (index, word) in block.iter_mut().enumerate() {
            *word = round(lanes[index]) >> 16 | round(lanes[index + 16]) & 0xffff_0000;
        }
        // SAFETY: both are 64 bytes of plain integers.
        unsafe {
            let mut halves = transmute::<[u32; 16], [i16; 32]>(block);
            for half in &mut halves {
                *half = if *half & 0x7fff > 0x7f80 {
                    0x7fff
                } else {
                    *half
                };
            }
            transmute::<[i16; 32], Block>(halves)
        }
    }
}

/// The functions of [`kernel`](super::kernel), compiled for one instruction set by [`compile_kernels`].
pub(super) trait Compiled {
    unsafe fn fold<F: Format, O: Operation, const SOURCES: usize, const TARGETS: usize>(
        sources: &[*const u8],
        targets: &[*mut u8],
        len: usize,
        mode: Mode,
    );
    unsafe fn fold_wide<F: Format, O: Operation>(
        sources: &[*const u8],
        targets: &[*mut u8],
        len: usize,
        widening: Widening<'_>,
    );
    unsafe fn scale<F: Format>(source: *const u8, target: *mut u8, len: usize, scalar: u64);
    unsafe fn divide<N: Integer>(data: *mut u8, len: usize, divisor: u32);
}

macro_rules! compile_kernels {
    ($simd:ty $(, $features:literal)?) => {
        const _: () = {
            use super::{Mode, Widening, format::Format, kernel, number::{Integer, Operation}, simd::Compiled};

            impl Compiled for $simd {
                $(#[target_feature(enable = $features)])?
                unsafe fn fold<F: Format, O: Operation, const SOURCES: usize, const TARGETS: usize>(
                    sources: &[*const u8],
                    targets: &[*mut u8],
                    len: usize,
                    mode: Mode,
                ) {
                    // SAFETY: the caller's promise is the same.
                    unsafe { kernel::fold::<Self, F, O, SOURCES, TARGETS>(sources, targets, len, mode) }
                }

                $(#[target_feature(enable = $features)])?
                unsafe fn fold_wide<F: Format, O: Operation>(
                    sources: &[*const u8],
                    targets: &[*mut u8],
                    len: usize,
                    widening: Widening<'_>,
                ) {
                    // SAFETY: the caller's promise is the same.
                    unsafe { kernel::fold_wide::<Self, F, O>(sources, targets, len, widening) }
                }

                $(#[target_feature(enable = $features)])?
                unsafe fn scale<F: Format>(source: *const u8, target: *mut u8, len: usize, scalar: u64) {
                    // SAFETY: the caller's promise is the same.
                    unsafe { kernel::scale::<Self, F>(source, target, len, scalar) }
                }

                $(#[target_feature(enable = $features)])?
                unsafe fn divide<N: Integer>(data: *mut u8, len: usize, divisor: u32) {
                    // SAFETY: the caller's promise is the same.
                    unsafe { kernel::divide::<N>(data, len, divisor) }
                }
            }
        };
    };
}
#[cfg(target_arch = "x86_64")]
pub(super) use compile_kernels;

/// What every CPU of the target has: SSE2 on x86-64, NEON on aarch64.
pub(super) struct Portable;

compile_kernels!(Portable);

impl Simd for Portable {
    const REGISTER_BLOCKS: usize = 4;

    #[inline(always)]
    unsafe fn stream(target: *mut u8, block: Block) {
        // SAFETY: the caller's promise is more than enough.
        unsafe { stream_in_parts(target, block) }
    }
}

/// The bytes in the narrowest streaming store.
pub(super) const STREAMED_PART: usize = 16;

/// [`Simd::stream`] for every CPU, to a block that is aligned only to [`STREAMED_PART`].
#[inline(always)]
pub(super) unsafe fn stream_in_parts(target: *mut u8, block: Block) {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        super::x86::stream_sse2(target, block);
        #[cfg(not(target_arch = "x86_64"))]
        target.cast::<Block>().write_unaligned(block);
    }
}

/// Applies `O` to each pair of lanes.
#[inline(always)]
pub(super) fn combine_lanes<N: Number, O: Operation>(mut left: Block, right: Block) -> Block {
    let (total, other) = ((&raw mut left).cast::<N>(), (&raw const right).cast::<N>());
    for index in 0..BLOCK / size_of::<N>() {
        // SAFETY: the lane lies within its aligned block, and any bits are a number.
        unsafe { *total.add(index) = O::apply(*total.add(index), *other.add(index)) };
    }
    left
}

/// [`Simd::load_part`] by way of the stack.
#[inline(always)]
pub(super) unsafe fn load_padded(source: *const u8, len: usize) -> Block {
    let mut block = from_words([0; 16]);
    // SAFETY: both hold `len` bytes.
    unsafe { copy_short(source, (&raw mut block).cast(), len) };
    block
}

/// Copies `len < BLOCK` bytes between disjoint places, which is cheaper than a call.
///
/// No move straddles two registers that were just spilled. It would wait for every earlier store, misses and all.
#[inline(always)]
unsafe fn copy_short(source: *const u8, target: *mut u8, len: usize) {
    for width in [32, 16, 8, 4, 2, 1] {
        if len & width != 0 {
            let at = len & !(2 * width - 1);
            // SAFETY: `at + width` is `len` without its lower bits.
            unsafe { (target.add(at)).copy_from_nonoverlapping(source.add(at), width) };
        }
    }
}

/// Copies `len < BLOCK` bytes in two moves that overlap, since each store waits in line behind a miss. The places may
/// coincide.
#[inline(always)]
pub(super) unsafe fn copy_ends(source: *const u8, target: *mut u8, len: usize) {
    #[inline(always)]
    unsafe fn by<const WIDTH: usize>(source: *const u8, target: *mut u8, len: usize) {
        for at in [0, len - WIDTH] {
            // SAFETY: both hold `len >= WIDTH` bytes.
            unsafe {
                (target.add(at).cast::<[u8; WIDTH]>())
                    .write(source.add(at).cast::<[u8; WIDTH]>().read())
            };
        }
    }
    // SAFETY: the caller's promise; each width is at least half of `len`, and at most all.
    unsafe {
        match len {
            0 => {}
            1 => by::<1>(source, target, len),
            2..4 => by::<2>(source, target, len),
            4..8 => by::<4>(source, target, len),
            8..16 => by::<8>(source, target, len),
            16..32 => by::<16>(source, target, len),
            _ => by::<32>(source, target, len),
        }
    }
}
