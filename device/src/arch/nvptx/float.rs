//! The floats narrower than `f32`, two at a time in the low bits of a `u32`.
//!
//! One operation in `f32`, rounded to the element, has the bits of one operation in the element's own type (or,
//! for fp8, in f16), since the wider significand has more than twice the digits.

use super::ptx::pure;

pub trait Narrow {
    /// The bits of a pair.
    const PAIR_BITS: u32;

    /// Converts exactly. Higher bits are ignored.
    fn widen(pair: u32) -> [f32; 2];

    /// Rounds to nearest even.
    fn narrow(pair: [f32; 2]) -> u32;
}

pub struct F16;

impl Narrow for F16 {
    const PAIR_BITS: u32 = 32;

    #[inline(always)]
    fn widen(pair: u32) -> [f32; 2] {
        let widen = |half: u16| pure!(reg32 f32, "cvt.f32.f16 {}, {};", reg16 half);
        [widen(pair as u16), widen((pair >> 16) as u16)]
    }

    #[inline(always)]
    fn narrow([low, high]: [f32; 2]) -> u32 {
        if cfg!(sm_80) {
            return pure!(reg32 u32, "cvt.rn.f16x2.f32 {}, {}, {};", reg32 high, reg32 low);
        }
        let narrow = |value: f32| pure!(reg16 u16, "cvt.rn.f16.f32 {}, {};", reg32 value);
        u32::from(narrow(low)) | u32::from(narrow(high)) << 16
    }
}

pub struct Bf16;

impl Narrow for Bf16 {
    const PAIR_BITS: u32 = 32;

    #[inline(always)]
    fn widen(pair: u32) -> [f32; 2] {
        [
            f32::from_bits(pair << 16),
            f32::from_bits(pair & 0xffff_0000),
        ]
    }

    #[inline(always)]
    fn narrow([low, high]: [f32; 2]) -> u32 {
        if cfg!(sm_80) {
            return pure!(reg32 u32, "cvt.rn.bf16x2.f32 {}, {}, {};", reg32 high, reg32 low);
        }
        // Rounding a NaN could carry it into the sign, or clear its fraction.
        let round = |value: f32| {
            let bits = value.to_bits();
            let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
            if value.is_nan() { 0x7fff_0000 } else { rounded }
        };
        round(low) >> 16 | round(high) & 0xffff_0000
    }
}

macro_rules! fp8 {
    ($($name:ident = $format:literal;)*) => {$(
        #[cfg(sm_90)]
        pub struct $name;

        #[cfg(sm_90)]
        impl Narrow for $name {
            const PAIR_BITS: u32 = 16;

            #[inline(always)]
            fn widen(pair: u32) -> [f32; 2] {
                F16::widen(pure!(reg32 u32, concat!("cvt.rn.f16x2.", $format, " {}, {};"), reg16 pair as u16))
            }

            #[inline(always)]
            fn narrow([low, high]: [f32; 2]) -> u32 {
                pure!(reg16 u16, concat!("cvt.rn.satfinite.", $format, ".f32 {}, {}, {};"), reg32 high, reg32 low)
                    .into()
            }
        }
    )*};
}

fp8! {
    E4M3 = "e4m3x2";
    E5M2 = "e5m2x2";
}
