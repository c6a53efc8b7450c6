//! Holds the stand-ins for `f16` and `bf16` to the `half` crate, whose types the CPU's copy of a reduction has.

use super::halves;

/// Everything that a type says of a value, with another for its operations.
macro_rules! behaviour {
    ($half:ty, $bits:expr, $other:expr) => {{
        type Half = $half;
        let (a, b) = (Half::from_bits($bits), Half::from_bits($other));
        let mut assigned = [a; 4];
        assigned[0] += b;
        assigned[1] -= b;
        assigned[2] *= b;
        assigned[3] /= b;
        // Which operand's NaN an operation gives is the compiler's choice.
        let results = [[a + b, a - b, a * b, a / b], assigned]
            .map(|four| four.map(|result| (!result.is_nan()).then_some(result.to_bits())));
        // These lie on both sides of the ties of both types.
        let near = [
            0,
            1,
            0xfff,
            0x1000,
            0x1001,
            0x7fff,
            0x8000,
            0x8001,
            u32::from($other),
        ]
        .map(|low| {
            let values =
                [u32::from($bits) << 16 | low, a.to_f32().to_bits() | low].map(f32::from_bits);
            [Half::from_f32(values[0]), Half::from_f32_const(values[1])].map(Half::to_bits)
        });
        (
            [-a, a.signum(), a.copysign(b), a.max(b), a.min(b)].map(Half::to_bits),
            [
                a.is_nan(),
                a.is_infinite(),
                a.is_finite(),
                a.is_sign_negative(),
                a.is_sign_positive(),
                a == b,
            ],
            (
                a.partial_cmp(&b),
                a.total_cmp(&b),
                f32::from(a).to_bits(),
                a.to_f64().to_bits(),
            ),
            results,
            near,
        )
    }};
}

macro_rules! compare {
    ($half:ident) => {
        #[test]
        fn $half() {
            for bits in 0..=u16::MAX {
                for other in [bits, bits ^ 0x8000, bits.wrapping_mul(40503).wrapping_add(1)] {
                    let expected = behaviour!(half::$half, bits, other);
                    assert_eq!(behaviour!(halves::$half, bits, other), expected, "{bits:#x}, {other:#x}");
                }
            }
            compare!($half: ZERO NEG_ZERO ONE NEG_ONE EPSILON MIN_POSITIVE INFINITY NEG_INFINITY MAX MIN NAN);
        }
    };
    ($half:ident: $($constant:ident)*) => {
        $(assert_eq!(halves::$half::$constant.to_bits(), half::$half::$constant.to_bits(), stringify!($constant));)*
    };
}

compare!(f16);
compare!(bf16);
