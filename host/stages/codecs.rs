//! The built-in codecs. They are written as yours are, and run by the same code.

pub use self::modules::{BFLOAT16, FP8, INT8};

/// All of them.
pub const ALL: &[crate::Codec] = &[INT8, FP8, BFLOAT16];

#[roundel::codec]
mod modules {
    #![allow(
        unreachable_pub,
        reason = "the constants are as public as their modules"
    )]

    use roundel::{Float, bf16};

    const VALUES: usize = 32;

    /// The least normal bf16 by which the values can be divided to lie within `limit`; or NaN, if one is not finite.
    #[inline(always)]
    fn scale_of(values: &[f32; VALUES], limit: f32) -> bf16 {
        // Magnitudes order as their bits do, with infinity and then NaN above the rest.
        let mut largest = 0;
        for value in values {
            largest = value.abs().to_bits().max(largest);
        }
        let least = (f32::from_bits(largest) / limit).max(f32::MIN_POSITIVE);
        match largest < f32::INFINITY.to_bits() {
            true => bf16::from_bits(least.to_bits().div_ceil(1 << 16) as u16),
            false => bf16::NAN,
        }
    }

    /// 32 values from -127 to 127, and their scale.
    pub mod int8 {
        use super::{Float, VALUES, bf16, scale_of};

        #[derive(Clone, Copy)]
        #[repr(C)]
        struct Block([i8; VALUES], bf16);

        fn encode(values: &[f32; VALUES]) -> Block {
            // The last place of this float is 1, so adding it rounds, and leaves the integer in the low bits.
            const ROUNDER: f32 = 12_582_912.0;
            let mut block = Block([0; VALUES], scale_of(values, 127.0));
            let factor = 1.0 / block.1.widen();
            for (step, value) in block.0.iter_mut().zip(values) {
                *step = (value * factor + ROUNDER).to_bits() as i8;
            }
            block
        }

        fn decode(Block(steps, scale): &Block) -> [f32; VALUES] {
            let mut values = [0.0; VALUES];
            for (value, &step) in values.iter_mut().zip(steps) {
                *value = f32::from(step) * scale.widen();
            }
            values
        }
    }

    /// 32 values in e4m3, and their scale.
    pub mod fp8 {
        use roundel::F8E4M3;

        use super::{Float, VALUES, bf16, scale_of};

        #[derive(Clone, Copy)]
        #[repr(C)]
        struct Block([F8E4M3; VALUES], bf16);

        fn encode(values: &[f32; VALUES]) -> Block {
            let mut block = Block([F8E4M3::ZERO; VALUES], scale_of(values, 448.0));
            let factor = 1.0 / block.1.widen();
            for (step, value) in block.0.iter_mut().zip(values) {
                *step = F8E4M3::narrow(value * factor);
            }
            block
        }

        fn decode(Block(steps, scale): &Block) -> [f32; VALUES] {
            let mut values = [0.0; VALUES];
            for (value, step) in values.iter_mut().zip(steps) {
                *value = step.widen() * scale.widen();
            }
            values
        }
    }

    /// Each value rounded to bf16.
    pub mod bfloat16 {
        use super::{Float, VALUES, bf16};

        fn encode(values: &[f32; VALUES]) -> [bf16; VALUES] {
            let mut block = [bf16::ZERO; VALUES];
            for (rounded, &value) in block.iter_mut().zip(values) {
                *rounded = bf16::narrow(value);
            }
            block
        }

        fn decode(block: &[bf16; VALUES]) -> [f32; VALUES] {
            let mut values = [0.0; VALUES];
            for (value, rounded) in values.iter_mut().zip(block) {
                *value = rounded.widen();
            }
            values
        }
    }
}
