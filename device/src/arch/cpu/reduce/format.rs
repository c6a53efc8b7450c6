//! How a block of each element type becomes lanes that the CPU computes in, and a block again.

use std::mem::transmute;

use super::number::Number;
use super::simd::{BLOCK, Block, Simd};
use crate::stage::minifloat::{E4M3, E5M2};

/// An element type.
///
/// Narrow floats compute in f32. For one operation, rounding to f32 (or, for fp8, to f16) and then to the
/// element gives the same bits as rounding once: the wider significand has over twice the bits.
pub(super) trait Format {
    /// The bytes in one element.
    const SIZE: usize;
    type Lane: Number;
    /// The blocks of lanes that one block of elements widens to.
    type Lanes: Copy + AsRef<[Block]> + AsMut<[Block]>;

    /// Converts exactly. The CPU must have `S`.
    unsafe fn widen<S: Simd>(block: Block) -> Self::Lanes;
    /// Rounds, and makes NaNs canonical. The CPU must have `S`.
    unsafe fn narrow<S: Simd>(lanes: Self::Lanes) -> Block;
}

macro_rules! native {
    ($($lane:ty),*) => {$(
        impl Format for $lane {
            const SIZE: usize = size_of::<Self>();
            type Lane = Self;
            type Lanes = [Block; 1];

            #[inline(always)]
            unsafe fn widen<S: Simd>(block: Block) -> Self::Lanes {
                [block]
            }

            #[inline(always)]
            unsafe fn narrow<S: Simd>([block]: Self::Lanes) -> Block {
                type Lanes = [$lane; BLOCK / size_of::<$lane>()];
                // SAFETY: both are 64 bytes of plain numbers.
                unsafe {
                    let mut lanes = transmute::<Block, Lanes>(block);
                    for lane in &mut lanes {
                        *lane = lane.canonical();
                    }
                    transmute::<Lanes, Block>(lanes)
                }
            }
        }
    )*};
}

native!(i8, u8, i32, u32, i64, u64, f32, f64);

pub(super) struct F16;

impl Format for F16 {
    const SIZE: usize = 2;
    type Lane = f32;
    type Lanes = [Block; 2];

    #[inline(always)]
    unsafe fn widen<S: Simd>(block: Block) -> Self::Lanes {
        // SAFETY: the CPU has `S`.
        unsafe { transmute::<[f32; 32], Self::Lanes>(S::widen_f16(block)) }
    }

    #[inline(always)]
    unsafe fn narrow<S: Simd>(lanes: Self::Lanes) -> Block {
        // SAFETY: the CPU has `S`.
        unsafe { S::narrow_f16(transmute::<Self::Lanes, [f32; 32]>(lanes)) }
    }
}

pub(super) struct Bf16;

impl Format for Bf16 {
    const SIZE: usize = 2;
    type Lane = f32;
    type Lanes = [Block; 2];

    #[inline(always)]
    unsafe fn widen<S: Simd>(block: Block) -> Self::Lanes {
        // SAFETY: the CPU has `S`.
        unsafe { transmute::<[f32; 32], Self::Lanes>(S::widen_bf16(block)) }
    }

    #[inline(always)]
    unsafe fn narrow<S: Simd>(lanes: Self::Lanes) -> Block {
        // SAFETY: the CPU has `S`.
        unsafe { S::narrow_bf16(transmute::<Self::Lanes, [f32; 32]>(lanes)) }
    }
}

macro_rules! fp8 {
    ($($name:ident: $minifloat:ident),*) => {$(
        pub(crate) struct $name;

        impl Format for $name {
            const SIZE: usize = 1;
            type Lane = f32;
            type Lanes = [Block; 4];

            #[inline(always)]
            unsafe fn widen<S: Simd>(block: Block) -> Self::Lanes {
                // SAFETY: both are 64 bytes of plain numbers.
                let bytes = unsafe { transmute::<Block, [u8; BLOCK]>(block) };
                let mut lanes = [0.0; BLOCK];
                for (lane, byte) in lanes.iter_mut().zip(&bytes) {
                    *lane = $minifloat.decode(u32::from(*byte));
                }
                // SAFETY: both are 256 bytes of plain numbers.
                unsafe { transmute::<[f32; BLOCK], Self::Lanes>(lanes) }
            }

            #[inline(always)]
            unsafe fn narrow<S: Simd>(lanes: Self::Lanes) -> Block {
                // SAFETY: both are 256 bytes of plain numbers.
                let lanes = unsafe { transmute::<Self::Lanes, [f32; BLOCK]>(lanes) };
                let mut bytes = [0; BLOCK];
                for (byte, lane) in bytes.iter_mut().zip(&lanes) {
                    *byte = $minifloat.encode(*lane) as u8;
                }
                // SAFETY: both are 64 bytes of plain numbers.
                unsafe { transmute::<[u8; BLOCK], Block>(bytes) }
            }
        }
    )*};
}

fp8!(F8E4M3: E4M3, F8E5M2: E5M2);
