//! The float types that a stage reads and writes. It computes in `f32`.

use super::minifloat::{E4M3, E5M2, F16};
use super::{F8E4M3, F8E5M2, bf16, f16};

/// A float of 32 bits or fewer. Its conversions give the same bits on the CPU and the GPU, and are fast on both.
pub trait Float: Copy {
    /// Converts exactly.
    fn widen(self) -> f32;

    /// Rounds to nearest, ties to even. fp8 saturates, and every NaN becomes the one with a clear sign and all other bits set.
    fn narrow(value: f32) -> Self;
}

/// Returns what an instruction gives, on the GPUs that have it.
macro_rules! convert {
    ($gpus:meta, $instruction:literal, $from:ident $value:expr => $to:ident $result:ty, $wrap:expr) => {
        #[cfg(all(target_arch = "nvptx64", $gpus))]
        if true {
            let result: $result;
            // SAFETY: it touches no memory.
            unsafe {
                core::arch::asm!($instruction, out($to) result, in($from) $value, options(pure, nomem, nostack));
            }
            return $wrap(result);
        }
    };
}

impl Float for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        // A choice between floats could be optimised away, since Rust leaves a NaN's bits open.
        Self::from_bits(if value.is_nan() {
            u32::MAX >> 1
        } else {
            value.to_bits()
        })
    }
}

impl Float for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        // The pair's high half is the rounded `f32` itself, so widening it again is free.
        convert!(sm_80, "cvt.rn.bf16x2.f32 {}, {}, 0f00000000;", reg32 value => reg32 u32, |pair: u32| {
            // SAFETY: the low half is the zero.
            unsafe { core::hint::assert_unchecked(pair & 0xffff == 0) };
            Self::from_bits((pair >> 16) as u16)
        });
        let bits = value.to_bits();
        let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
        Self::from_bits(
            (if value.is_nan() {
                u32::MAX >> 1
            } else {
                rounded
            } >> 16) as u16,
        )
    }
}

impl Float for f16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        convert!(all(), "cvt.f32.f16 {}, {};", reg16 self.to_bits() => reg32 f32, f32::from);
        F16.decode(self.to_bits().into())
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        convert!(all(), "cvt.rn.f16.f32 {}, {};", reg32 value => reg16 u16, Self::from_bits);
        Self::from_bits(F16.encode(value) as u16)
    }
}

macro_rules! fp8 {
    ($($type:ident: $format:ident, $widen:literal, $narrow:literal;)*) => {$(
        impl Float for $type {
            #[inline(always)]
            fn widen(self) -> f32 {
                convert!(sm_90, $widen, reg16 u16::from(self.to_bits()) => reg32 u32, |pair| f16::from_bits(pair as u16).widen());
                $format.decode(self.to_bits().into())
            }

            #[inline(always)]
            fn narrow(value: f32) -> Self {
                convert!(sm_90, $narrow, reg32 value => reg16 u16, |pair| Self::from_bits(pair as u8));
                Self::from_bits($format.encode(value) as u8)
            }
        }
    )*};
}

fp8! {
    F8E4M3: E4M3, "cvt.rn.f16x2.e4m3x2 {}, {};", "cvt.rn.satfinite.e4m3x2.f32 {0}, {1}, {1};";
    F8E5M2: E5M2, "cvt.rn.f16x2.e5m2x2 {}, {};", "cvt.rn.satfinite.e5m2x2.f32 {0}, {1}, {1};";
}
