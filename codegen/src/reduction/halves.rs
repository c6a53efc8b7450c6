//! `f16` and `bf16` where a reduction is compiled alone, with no `half` crate. They give the same bits as its types.

#![allow(
    non_camel_case_types,
    unreachable_pub,
    reason = "they have `half`'s names, in a crate of their own"
)]

use core::cmp::Ordering;
use core::ops::{Add, AddAssign, Div, DivAssign, Mul, MulAssign, Neg, Sub, SubAssign};

const SIGN: u16 = 0x8000;

macro_rules! operators {
    ($half:ident: $($trait:ident $method:ident $assign_trait:ident $assign:ident),*) => {$(
        impl $trait for $half {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                Self::from_f32(self.to_f32().$method(other.to_f32()))
            }
        }

        impl $assign_trait for $half {
            fn $assign(&mut self, other: Self) {
                *self = self.$method(other);
            }
        }
    )*};
}

macro_rules! half {
    ($half:ident, fraction: $fraction:literal, one: $one:literal) => {
        #[derive(Clone, Copy, Debug, Default)]
        #[repr(transparent)]
        pub struct $half(u16);

        impl $half {
            pub const ZERO: Self = Self(0);
            pub const NEG_ZERO: Self = Self(SIGN);
            pub const ONE: Self = Self($one);
            pub const NEG_ONE: Self = Self(SIGN | $one);
            pub const EPSILON: Self = Self($one - ($fraction << $fraction));
            pub const MIN_POSITIVE: Self = Self(1 << $fraction);
            pub const INFINITY: Self = Self(!SIGN >> $fraction << $fraction);
            pub const NEG_INFINITY: Self = Self(SIGN | Self::INFINITY.0);
            pub const MAX: Self = Self(Self::INFINITY.0 - 1);
            pub const MIN: Self = Self(SIGN | Self::MAX.0);
            pub const NAN: Self = Self(Self::INFINITY.0 | 1 << ($fraction - 1));

            pub const fn from_bits(bits: u16) -> Self {
                Self(bits)
            }

            pub const fn to_bits(self) -> u16 {
                self.0
            }

            pub const fn from_f32_const(value: f32) -> Self {
                Self::from_f32(value)
            }

            pub const fn to_f64(self) -> f64 {
                self.to_f32() as f64
            }

            pub const fn is_nan(self) -> bool {
                self.0 & !SIGN > Self::INFINITY.0
            }

            pub const fn is_infinite(self) -> bool {
                self.0 & !SIGN == Self::INFINITY.0
            }

            pub const fn is_finite(self) -> bool {
                self.0 & !SIGN < Self::INFINITY.0
            }

            pub const fn is_sign_negative(self) -> bool {
                self.0 >= SIGN
            }

            pub const fn is_sign_positive(self) -> bool {
                self.0 < SIGN
            }

            pub const fn copysign(self, sign: Self) -> Self {
                Self(self.0 & !SIGN | sign.0 & SIGN)
            }

            pub const fn signum(self) -> Self {
                if self.is_nan() { self } else { Self::ONE.copysign(self) }
            }

            pub fn max(self, other: Self) -> Self {
                if self < other || self.is_nan() { other } else { self }
            }

            pub fn min(self, other: Self) -> Self {
                if self > other || self.is_nan() { other } else { self }
            }

            pub fn total_cmp(&self, other: &Self) -> Ordering {
                let place = |bits: u16| if bits < SIGN { bits | SIGN } else { !bits };
                place(self.0).cmp(&place(other.0))
            }
        }

        impl PartialEq for $half {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl PartialOrd for $half {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                self.to_f32().partial_cmp(&other.to_f32())
            }
        }

        impl Neg for $half {
            type Output = Self;

            fn neg(self) -> Self {
                Self(self.0 ^ SIGN)
            }
        }

        impl From<$half> for f32 {
            fn from(value: $half) -> Self {
                value.to_f32()
            }
        }

        operators!($half: Add add AddAssign add_assign, Sub sub SubAssign sub_assign);
        operators!($half: Mul mul MulAssign mul_assign, Div div DivAssign div_assign);
    };
}

half!(f16, fraction: 10, one: 0x3c00);
half!(bf16, fraction: 7, one: 0x3f80);

/// Drops so many bits, rounding to the nearest and from a tie to the even.
const fn round(bits: u32, dropped: u32) -> u16 {
    ((bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped) as u16
}

impl bf16 {
    pub const fn from_f32(value: f32) -> Self {
        match value.is_nan() {
            true => Self((value.to_bits() >> 16) as u16 | Self::NAN.0),
            false => Self(round(value.to_bits(), 16)),
        }
    }

    pub const fn to_f32(self) -> f32 {
        let quiet = if self.is_nan() { Self::NAN.0 } else { 0 };
        f32::from_bits(((self.0 | quiet) as u32) << 16)
    }
}

impl f16 {
    /// What turns its exponent into an `f32`'s, in that position.
    const REBIAS: u32 = (127 - 15) << 23;
    /// The last place of this `f32` is worth the least `f16`.
    const SUBNORMALS: f32 = 0.5;

    pub const fn from_f32(value: f32) -> Self {
        let size = value.abs();
        let magnitude = if value.is_nan() {
            Self::NAN.0 | (value.to_bits() >> 13) as u16 & 0x3ff
        } else if size >= 65536.0 {
            Self::INFINITY.0
        } else if size < Self::MIN_POSITIVE.to_f32() {
            (size + Self::SUBNORMALS).to_bits() as u16
        } else {
            round(size.to_bits() - Self::REBIAS, 13)
        };
        Self((value.to_bits() >> 16) as u16 & SIGN | magnitude)
    }

    pub const fn to_f32(self) -> f32 {
        let magnitude = (self.0 & !SIGN) as u32;
        let bits = if !self.is_finite() {
            f32::INFINITY.to_bits() | magnitude << 13 | (self.is_nan() as u32) << 22
        } else if magnitude < Self::MIN_POSITIVE.0 as u32 {
            (f32::from_bits(Self::SUBNORMALS.to_bits() | magnitude) - Self::SUBNORMALS).to_bits()
        } else {
            (magnitude << 13) + Self::REBIAS
        };
        f32::from_bits(bits | ((self.0 & SIGN) as u32) << 16)
    }
}
