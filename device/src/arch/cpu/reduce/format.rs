//! How a block of each element type becomes lanes that the CPU computes in, and a block again.

use std::mem::transmute;

use super::minifloat::{E4M3, E5M2};
use super::number::Number;
use super::simd::{BLOCK, Block, Simd};

/// An element type.
///
/// Narrow floats compute in f32. For one operation, rounding to f32 (or, for fp8, to f16) and then to the
/// element gives the same bits as rounding once: the wider significand has over twice the bits.
pub trait Format {
    /// The bytes in one element.
    const SIZE: usize;
    type Lane: Number;
    type Lanes: Copy + AsRef<[Self::Lane]> + AsMut<[Self::Lane]>;

    /// Converts exactly. The CPU must have `S`.
    unsafe fn widen<S: Simd>(block: Block) -> Self::Lanes;
    /// Rounds, and makes NaNs canonical. The CPU must have `S`.
    unsafe fn narrow<S: Simd>(lanes: Self::Lanes) -> Block;
}

macro_rules! native {
    ($($lane:ty),*) => {$(
        #[allow(clippy::useless_transmute, reason = "a block is already the lanes of u32")]
        impl Format for $lane {
            const SIZE: usize = size_of::<Self>();
            type Lane = Self;
            type Lanes = [Self; BLOCK / size_of::<Self>()];

            #[inline(always)]
            unsafe fn widen<S: Simd>(block: Block) -> Self::Lanes {
                // SAFETY: both are 64 bytes of plain numbers.
                unsafe { transmute::<Block, Self::Lanes>(block) }
            }

            #[inline(always)]
            unsafe fn narrow<S: Simd>(mut lanes: Self::Lanes) -> Block {
                for lane in &mut lanes {
                    *lane = lane.canonical();
                }
                // SAFETY: both are 64 bytes of plain numbers.
                unsafe { transmute::<Self::Lanes, Block>(lanes) }
            }
        }
    )*};
}

native!(i8, u8, i32, u32, i64, u64, f32, f64);

pub struct F16;

impl Format for F16 {
    const SIZE: usize = 2;
    type Lane = f32;
    type Lanes = [f32; 32];

    #[inline(always)]
    unsafe fn widen<S: Simd>(block: Block) -> Self::Lanes {
        // SAFETY: the CPU has `S`.
        unsafe { S::widen_f16(block) }
    }

    #[inline(always)]
    unsafe fn narrow<S: Simd>(lanes: Self::Lanes) -> Block {
        // SAFETY: the CPU has `S`.
        unsafe { S::narrow_f16(lanes) }
    }
}

pub struct Bf16;

impl Format for Bf16 {
    const SIZE: usize = 2;
    type Lane = f32;
    type Lanes = [f32; 32];

    // Lanes may come in any order, and taking the low halves of the words first needs no shuffle.
    #[inline(always)]
    unsafe fn widen<S: Simd>(block: Block) -> Self::Lanes {
        let mut lanes = [0.0; 32];
        for (index, word) in block.into_iter().enumerate() {
            lanes[index] = f32::from_bits(word << 16);
            lanes[index + 16] = f32::from_bits(word & 0xffff_0000);
        }
        lanes
    }

    #[inline(always)]
    unsafe fn narrow<S: Simd>(lanes: Self::Lanes) -> Block {
        // SAFETY: the CPU has `S`.
        unsafe { S::narrow_bf16(lanes) }
    }
}

macro_rules! fp8 {
    ($($name:ident: $minifloat:ident),*) => {$(
        pub struct $name;

        impl Format for $name {
            const SIZE: usize = 1;
            type Lane = f32;
            type Lanes = [f32; BLOCK];

            #[inline(always)]
            unsafe fn widen<S: Simd>(block: Block) -> Self::Lanes {
                // SAFETY: the CPU has `S`.
                let bytes = unsafe { u8::widen::<S>(block) };
                let mut lanes = [0.0; BLOCK];
                for (lane, byte) in lanes.iter_mut().zip(&bytes) {
                    *lane = $minifloat.decode(u32::from(*byte));
                }
                lanes
            }

            #[inline(always)]
            unsafe fn narrow<S: Simd>(lanes: Self::Lanes) -> Block {
                let mut bytes = [0; BLOCK];
                for (byte, lane) in bytes.iter_mut().zip(&lanes) {
                    *byte = $minifloat.encode(*lane) as u8;
                }
                // SAFETY: the CPU has `S`.
                unsafe { u8::narrow::<S>(bytes) }
            }
        }
    )*};
}

fp8!(F8E4M3: E4M3, F8E5M2: E5M2);
