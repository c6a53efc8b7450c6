//! Float formats. Every one converts to `f64` exactly, and back with one rounding to the nearest even.
//!
//! It shares nothing with the arithmetic that it judges.

#[derive(Clone, Copy)]
pub(super) struct Format {
    exponent_bits: u32,
    mantissa_bits: u32,
    /// The values in a register.
    count: u32,
    has_infinity: bool,
}

impl Format {
    pub(super) const F16: Self = Self::new(5, 10, 1);
    pub(super) const F16X2: Self = Self::new(5, 10, 2);
    pub(super) const BF16: Self = Self::new(8, 7, 1);
    pub(super) const BF16X2: Self = Self::new(8, 7, 2);
    pub(super) const F32: Self = Self::new(8, 23, 1);
    pub(super) const F32X2: Self = Self::new(8, 23, 2);
    pub(super) const F64: Self = Self::new(11, 52, 1);
    pub(super) const E5M2X2: Self = Self::new(5, 2, 2);
    pub(super) const E4M3X2: Self = Self {
        has_infinity: false,
        ..Self::new(4, 3, 2)
    };

    const fn new(exponent_bits: u32, mantissa_bits: u32, count: u32) -> Self {
        Self {
            exponent_bits,
            mantissa_bits,
            count,
            has_infinity: true,
        }
    }

    /// The bits of one value.
    pub(super) const fn width(self) -> u32 {
        1 + self.exponent_bits + self.mantissa_bits
    }

    const fn sign(self) -> u64 {
        1 << (self.width() - 1)
    }

    /// The sign bits of a register's values.
    pub(super) fn signs(self) -> u64 {
        (0..self.count)
            .map(|index| self.sign() << (index * self.width()))
            .sum()
    }

    const fn least_exponent(self) -> i32 {
        2 - (1 << (self.exponent_bits - 1))
    }

    /// The bits of the largest finite value.
    const fn largest(self) -> u64 {
        let special = if self.has_infinity {
            1 << self.mantissa_bits
        } else {
            1
        };
        self.sign() - 1 - special
    }

    /// The lowest value in a register.
    #[inline(always)]
    pub(super) fn decode(self, bits: u64) -> f64 {
        match self.width() {
            64 => return f64::from_bits(bits),
            32 => return f32::from_bits(bits as u32).into(),
            _ => {}
        }
        let magnitude = bits & (self.sign() - 1);
        let value = if magnitude <= self.largest() {
            let steps = (magnitude >> self.mantissa_bits).saturating_sub(1);
            let units = magnitude - (steps << self.mantissa_bits);
            units as f64
                * power_of_two(self.least_exponent() + steps as i32 - self.mantissa_bits as i32)
        } else if self.has_infinity && magnitude == self.largest() + 1 {
            f64::INFINITY
        } else {
            f64::NAN
        };
        if bits & self.sign() == 0 {
            value
        } else {
            -value
        }
    }

    /// Below 64 bits, every NaN becomes the canonical one.
    #[inline(always)]
    pub(super) fn encode(self, value: f64) -> u64 {
        match self.width() {
            64 => value.to_bits(),
            32 if !value.is_nan() => (value as f32).to_bits().into(),
            _ => self.round(value, self.largest() + 1),
        }
    }

    /// As [`Self::encode`] for a narrow format, but with the largest finite value for all beyond it.
    #[inline(always)]
    pub(super) fn encode_saturated(self, value: f64) -> u64 {
        self.round(value, self.largest())
    }

    #[inline(always)]
    fn round(self, value: f64, limit: u64) -> u64 {
        if value.is_nan() {
            return self.sign() - 1;
        }
        let magnitude = value.abs().min(power_of_two(200));
        let exponent = ((magnitude.to_bits() >> 52) as i32 - 1023).max(self.least_exponent());
        let units =
            (magnitude * power_of_two(self.mantissa_bits as i32 - exponent)).round_ties_even();
        let bits =
            (((exponent - self.least_exponent()) as u64) << self.mantissa_bits) + units as u64;
        bits.min(limit)
            | if value.is_sign_negative() {
                self.sign()
            } else {
                0
            }
    }

    /// Applies a function to the corresponding values of registers.
    #[inline(always)]
    pub(super) fn map<const N: usize>(
        self,
        registers: [u64; N],
        function: impl Fn([f64; N]) -> f64,
    ) -> u64 {
        let shifts = (0..self.count).map(|index| index * self.width());
        shifts.fold(0, |all, shift| {
            all | self.encode(function(registers.map(|bits| self.decode(bits >> shift)))) << shift
        })
    }
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}
