//! Ordinary Rust, which is compiled both for the host and for the GPU. No case may panic.
//!
//! Casts between floats and 128-bit integers are missing, because LLVM cannot compile them for the GPU.

use core::cmp::Ordering;
use core::num::FpCategory;

pub(crate) struct Case {
    pub text: &'static str,
    /// Takes the bits of the operands, and gives those of the result.
    pub function: fn([u128; 3]) -> u128,
}

/// The cases whose operands have one type.
pub(crate) struct Group {
    pub operand: &'static str,
    pub cases: &'static [Case],
}

trait Operand {
    fn read(bits: u128) -> Self;
}

trait Outcome {
    fn bits(self) -> u128;
}

macro_rules! integer_bits {
    ($($type:ty)*) => {$(
        impl Operand for $type {
            fn read(bits: u128) -> Self {
                bits as Self
            }
        }

        impl Outcome for $type {
            fn bits(self) -> u128 {
                self as u128
            }
        }
    )*};
}

macro_rules! float_bits {
    ($($type:ty)*) => {$(
        impl Operand for $type {
            fn read(bits: u128) -> Self {
                Self::from_bits(bits as _)
            }
        }

        /// Rust leaves open which NaN an operation gives.
        impl Outcome for $type {
            fn bits(self) -> u128 {
                if self.is_nan() { u128::MAX } else { self.to_bits().into() }
            }
        }
    )*};
}

macro_rules! discriminant_bits {
    ($($type:ty)*) => {$(
        impl Outcome for $type {
            fn bits(self) -> u128 {
                self as u128
            }
        }
    )*};
}

integer_bits!(u8 u16 u32 u64 u128 i8 i16 i32 i64 i128);
float_bits!(f32 f64);
discriminant_bits!(bool Ordering FpCategory);

impl<T: Outcome> Outcome for Option<T> {
    fn bits(self) -> u128 {
        self.map_or(0x5a5a << 100, T::bits)
    }
}

/// The two may overlap, but a change to either still shows.
impl<A: Outcome, B: Outcome> Outcome for (A, B) {
    fn bits(self) -> u128 {
        self.0.bits() ^ self.1.bits().rotate_left(64)
    }
}

macro_rules! group {
    ($type:ty, |$a:ident, $b:ident, $c:ident| $($body:expr;)*) => {
        Group {
            operand: stringify!($type),
            cases: &[$(Case {
                text: stringify!($body),
                function: |operands| {
                    #[allow(unused_variables)]
                    let [$a, $b, $c] = operands.map(<$type>::read);
                    Outcome::bits($body)
                },
            }),*],
        }
    };
}

macro_rules! integer {
    ($type:ty) => {
        group! { $type, |a, b, c|
            (a & b | !c, a ^ b);
            (a.cmp(&b), (a.min(b), a.max(c)));
            (b <= c).then(|| a.clamp(b, c));
            (a.min(b).max(0), a.max(c).max(0));
            (a.count_ones(), a.count_zeros());
            (a.leading_zeros(), a.leading_ones());
            (a.trailing_zeros(), a.trailing_ones());
            (a.rotate_left(b as u32), a.rotate_right(c as u32));
            (a.rotate_left(3), b.rotate_right(8));
            (a.swap_bytes(), b.reverse_bits());
            (a.checked_add(b), a.checked_sub(c));
            (a.overflowing_add(b), a.overflowing_sub(c).1);
            (a.saturating_add(b), a.saturating_sub(c));
            a.wrapping_mul(b).wrapping_add(c);
            a.overflowing_mul(b);
            (a.checked_mul(b), a.saturating_mul(c));
            (a.checked_div(b), a.checked_rem(b));
            (a.checked_div_euclid(b), a.checked_rem_euclid(b));
            (b != 0).then(|| (a.overflowing_div(b), a.wrapping_rem(b)));
            (b != 0).then(|| a.saturating_div(b));
            ((a / 7, b % 10), c / 16);
            (a.checked_neg(), b.overflowing_neg());
            (a.checked_shl(b as u32), a.checked_shr(c as u32));
            (a.wrapping_shl(b as u32), a.wrapping_shr(c as u32));
            (a.unbounded_shl(b as u32), a.unbounded_shr(c as u32));
            (a >> 3 & 15, b << 2 >> 5);
            (a.checked_pow(b as u32), a.wrapping_pow(c as u32));
            (a.saturating_pow(b as u32 % 8), a.overflowing_pow(c as u32 % 8));
            (a.checked_ilog2(), b.checked_ilog10());
            a.checked_ilog(b);
            (a.abs_diff(b), a.midpoint(c));
            ((a as i8, b as u16), (b as i32, c as u64));
            (i8::try_from(a).ok(), u32::try_from(b).ok());
        }
    };
}

macro_rules! unsigned {
    ($type:ty) => {
        group! { $type, |a, b, c|
            a.isqrt();
            (a.is_power_of_two(), b.checked_next_power_of_two());
            (a.is_multiple_of(b), a.checked_next_multiple_of(b));
            (b != 0).then(|| a.div_ceil(b));
            (a.checked_add_signed(b.cast_signed()), a.saturating_sub_signed(c.cast_signed()));
            a.checked_signed_diff(b);
            a.carrying_add(b, c & 1 == 1);
            a.borrowing_sub(b, c & 1 == 1);
            a.carrying_mul_add(b, c, a);
        }
    };
}

macro_rules! signed {
    ($type:ty) => {
        group! { $type, |a, b, c|
            a.checked_isqrt();
            (a.checked_abs(), b.unsigned_abs());
            (a.saturating_abs(), b.saturating_neg());
            (a.signum(), (b.is_positive(), c.is_negative()));
            (a.checked_add_unsigned(b.cast_unsigned()), a.saturating_sub_unsigned(c.cast_unsigned()));
        }
    };
}

/// What needs a type of twice the width, or a float's instructions for this width.
macro_rules! narrow {
    ($type:ty, $wide:ty) => {
        group! { $type, |a, b, c|
            a as $wide * b as $wide;
            (a as $wide * b as $wide + c as $wide) >> <$type>::BITS;
            (a as f32, b as f64);
        }
    };
}

macro_rules! float {
    ($type:ty) => {
        group! { $type, |a, b, c|
            (a + b, a - c);
            a * b + c;
            (a / b, c.recip());
            (-a, b.abs());
            (a.copysign(b).to_bits(), c.signum());
            // Adding zero hides the sign of a zero, which Rust leaves open here.
            (a.min(b) + 0.0, a.max(c) + 0.0);
            (b <= c).then(|| a.clamp(b, c));
            (a.clamp(0.0, 1.0), if b < c { b } else { c });
            a.midpoint(b);
            a.min(1.0).max(-1.0);
            if a.is_nan() || b.is_nan() { <$type>::NAN } else { a.max(b) + 0.0 };
            (a.abs().max(b.abs()), a.min(b).min(c) + 0.0);
            a.max(b).max(c) + 0.0;
            pairwise([a, b], [c, a], |a, b| (a + b) * (a - b));
            pairwise([a, b], [c, a], |a, b| -a.abs() / b);
            (a.to_degrees(), b.to_radians());
            (a.next_up(), b.next_down());
            // LLVM's remainder for the GPU is exact only while the quotient is, and loses the sign of a zero.
            (a as i16 as $type) % (b as i8 as $type) + 0.0;
            (a.total_cmp(&b), a.partial_cmp(&c));
            ((a == b, a != c), if a >= b { a } else { c });
            a.classify();
            (a.is_nan(), b.is_infinite());
            (a.is_finite(), b.is_normal());
            (a.is_subnormal(), b.is_sign_negative());
            <$type>::from_be_bytes(a.to_le_bytes());
            (a as f32, b as f64);
            (a as u8, b as i8);
            (a as u16, b as i16);
            (a as u32, b as i32);
            (a as u64, b as i64);
        }
    };
}

/// Newer targets compute neighbouring elements of an array together.
macro_rules! packed {
    ($type:ty) => {
        group! { $type, |a, b, c|
            pairwise([a, b], [c, a], <$type>::wrapping_add);
            pairwise([a, b], [c, a], <$type>::wrapping_sub);
            pairwise([a, b], [c, a], <$type>::wrapping_mul);
            pairwise([a, b], [c, a], <$type>::saturating_add);
            pairwise([a, b], [c, a], <$type>::min);
            pairwise([a, b], [c, a], <$type>::max);
            pairwise([a, b], [c, a], <$type>::midpoint);
            pairwise([a, b], [c, a], |a, b| a.min(b).max(0));
            pairwise([a, b], [c, a], |a, b| a.max(b).max(0));
        }
    };
}

fn pairwise<T: Copy>(left: [T; 2], right: [T; 2], function: impl Fn(T, T) -> T) -> (T, T) {
    #[repr(align(16))]
    struct Pair<T>([T; 2]);

    // Only values in memory tempt the vectoriser.
    #[inline(never)]
    fn update<T: Copy>(left: &mut Pair<T>, right: &Pair<T>, function: impl Fn(T, T) -> T) {
        for (left, &right) in left.0.iter_mut().zip(&right.0) {
            *left = function(*left, right);
        }
    }

    let mut left = Pair(left);
    update(&mut left, &Pair(right), function);
    left.0.into()
}

/// Its pointer is misaligned, so PTX spells it byte by byte.
#[repr(C, packed)]
struct Tagged(u8, &'static u16);

static PRIMES: [u16; 8] = [2, 3, 5, 7, 11, 13, 17, 65521];
static WEIGHTS: [f64; 4] = [0.5, -1.25, 1e300, 0.0];
static TAGGED: [Tagged; 2] = [Tagged(1, &PRIMES[2]), Tagged(2, &PRIMES[7])];
static RUNS: [&[u8]; 4] = [b"one", b"", b"three", b"\0\0"];

#[inline(never)]
fn euclid(mut a: u64, mut b: u64) -> u64 {
    while b != 0 {
        (a, b) = (b, a % b);
    }
    a
}

#[inline(never)]
fn insertion_sort(bytes: &mut [u8]) {
    for end in 1..bytes.len() {
        for index in (0..end).rev() {
            if bytes[index] > bytes[index + 1] {
                bytes.swap(index, index + 1);
            }
        }
    }
}

#[inline(never)]
fn spread(a: u128, b: i8, c: bool) -> (u128, (i8, bool)) {
    (a.wrapping_mul(b as u128), (b >> 1, !c))
}

#[inline(never)]
fn total(values: &[u16]) -> u32 {
    values.iter().map(|&value| u32::from(value)).sum()
}

/// Tables, local arrays and calls.
const CONSTRUCTS: Group = group! { u64, |a, b, c|
    (PRIMES[a as usize % 8], WEIGHTS[b as usize % 4]);
    RUNS[a as usize % 4].get(b as usize % 8).copied();
    (total(&PRIMES[a as usize % 8..]), total(&[a as u16, b as u16, c as u16][..c as usize % 4]));
    match a % 8 { 0 => 17_u32, 1 => 4, 2 => 99, 3 => 1 << 20, 5 => 3, _ => 8 };
    match a % 8 { 0 => b ^ c, 1 => b / 3, 2 => b >> 7, 3 => !c, 4 => c % 11, 5 => b & c, _ => a };
    (TAGGED[a as usize % 2].0, *{ TAGGED[b as usize % 2].1 });
    euclid(a, b);
    spread(u128::from(a) << 40, b as i8, c & 1 == 1);
    { let mut bytes = a.to_le_bytes(); insertion_sort(&mut bytes); u64::from_le_bytes(bytes) };
    { let mut counts = [0_u32; 64]; counts[a as usize % 64] = 1; counts[b as usize % 64] += 2; counts[c as usize % 64] };
};

pub(crate) const GROUPS: &[Group] = &[
    integer!(u8),
    integer!(u16),
    integer!(u32),
    integer!(u64),
    integer!(u128),
    integer!(i8),
    integer!(i16),
    integer!(i32),
    integer!(i64),
    integer!(i128),
    unsigned!(u8),
    unsigned!(u16),
    unsigned!(u32),
    unsigned!(u64),
    unsigned!(u128),
    signed!(i8),
    signed!(i16),
    signed!(i32),
    signed!(i64),
    signed!(i128),
    narrow!(u8, u16),
    narrow!(u16, u32),
    narrow!(u32, u64),
    narrow!(u64, u128),
    narrow!(i8, i16),
    narrow!(i16, i32),
    narrow!(i32, i64),
    narrow!(i64, i128),
    float!(f32),
    float!(f64),
    packed!(u8),
    packed!(u16),
    packed!(i16),
    CONSTRUCTS,
];
