//! Conversions between f32 and the floats with a narrower exponent, without branches or f32 subnormals.

const FRACTION_BITS: u32 = 23;
const BIAS: u32 = 127;

/// A float format. Its patterns are held in the low bits of a `u32`.
#[derive(Clone, Copy)]
pub(crate) struct Minifloat {
    exponent_bits: u32,
    fraction_bits: u32,
    has_infinity: bool,
    /// The magnitude that values too large for the format become.
    overflow: u32,
}

pub(crate) const F16: Minifloat = Minifloat {
    exponent_bits: 5,
    fraction_bits: 10,
    has_infinity: true,
    overflow: 0x7c00,
};

pub(crate) const E4M3: Minifloat = Minifloat {
    exponent_bits: 4,
    fraction_bits: 3,
    has_infinity: false,
    overflow: 0x7e,
};

pub(crate) const E5M2: Minifloat = Minifloat {
    exponent_bits: 5,
    fraction_bits: 2,
    has_infinity: true,
    overflow: 0x7b,
};

impl Minifloat {
    #[inline(always)]
    fn sign_bit(self) -> u32 {
        self.exponent_bits + self.fraction_bits
    }

    /// The canonical NaN, which is also the mask of a magnitude.
    #[inline(always)]
    fn nan(self) -> u32 {
        (1 << self.sign_bit()) - 1
    }

    #[inline(always)]
    fn dropped_bits(self) -> u32 {
        FRACTION_BITS - self.fraction_bits
    }

    /// What turns this format's exponent field into f32's, in f32's position.
    #[inline(always)]
    fn rebias(self) -> u32 {
        (BIAS + 1 - (1 << (self.exponent_bits - 1))) << FRACTION_BITS
    }

    #[inline(always)]
    fn least_normal(self) -> f32 {
        f32::from_bits(self.rebias() + (1 << FRACTION_BITS))
    }

    /// The exact value of a pattern. Higher bits are ignored.
    #[inline(always)]
    pub(crate) fn decode(self, bits: u32) -> f32 {
        let magnitude = bits & self.nan();
        let fraction = magnitude << self.dropped_bits();
        let normal = fraction + self.rebias();
        let least = self.least_normal();
        let subnormal = (f32::from_bits(fraction | least.to_bits()) - least).to_bits();
        let is_subnormal = magnitude < 1 << self.fraction_bits;
        let finite = if is_subnormal { subnormal } else { normal };
        let first_special = if self.has_infinity {
            self.nan() >> self.fraction_bits << self.fraction_bits
        } else {
            self.nan()
        };
        let special = if magnitude >= first_special {
            f32::INFINITY.to_bits()
        } else {
            0
        };
        f32::from_bits(finite | special | (bits >> self.sign_bit() << 31))
    }

    /// The nearest pattern, ties to even.
    #[inline(always)]
    pub(crate) fn encode(self, value: f32) -> u32 {
        let magnitude = value.abs();
        let dropped = self.dropped_bits();
        let bits = magnitude.to_bits();
        let rounded = bits.wrapping_add(((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1));
        let normal = (rounded.wrapping_sub(self.rebias()) >> dropped).min(self.overflow);
        // The last place of `anchor` is one subnormal step, so the addition does the rounding.
        let anchor = self.least_normal() * (1 << dropped) as f32;
        let subnormal = (magnitude + anchor)
            .to_bits()
            .wrapping_sub(anchor.to_bits());
        let is_subnormal = magnitude < self.least_normal();
        let unsigned = if is_subnormal { subnormal } else { normal };
        let signed = unsigned | (value.to_bits() >> 31 << self.sign_bit());
        if value.is_nan() { self.nan() } else { signed }
    }
}
