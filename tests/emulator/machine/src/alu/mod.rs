//! The instructions that compute a register from registers.

/// Makes a [`Function`] of a closure over typed operands.
macro_rules! function {
    (|$($operand:ident: $type:ty),*| $body:expr) => {
        $crate::alu::Function {
            arity: [$(stringify!($operand)),*].len(),
            apply: |results, rows, lanes| {
                $crate::alu::for_lanes(results, rows, lanes, #[inline(always)] |[$($operand,)* ..]| {
                    $(let $operand = <$type as $crate::alu::Bits>::read($operand);)*
                    $crate::alu::Bits::write($body)
                })
            },
        }
    };
}

/// Evaluates `$body` with `$alias` standing for the type that `$name` names, if it is among those listed.
macro_rules! among {
    ([$($text:pat => $type:ty),*], $name:expr, $alias:ident => $body:expr) => {
        match $name {
            $($text => {
                type $alias = $type;
                Some($body)
            })*
            _ => None,
        }
    };
}

/// Evaluates `$body` with the constant `$alias` holding the float format that `$name` names.
macro_rules! formats {
    ([$($text:pat => $format:ident),*], $name:expr, $alias:ident => $body:expr) => {
        match $name {
            $($text => {
                const $alias: $crate::alu::format::Format = $crate::alu::format::Format::$format;
                Some($body)
            })*
            _ => None,
        }
    };
    ($name:expr, $alias:ident => $body:expr) => {
        formats!(["f16" => F16, "f16x2" => F16X2, "bf16" => BF16, "bf16x2" => BF16X2, "f32" => F32, "f64" => F64],
            $name, $alias => $body)
    };
}

pub(crate) mod carry;
mod convert;
mod float;
mod format;
mod integer;
pub(crate) mod reduce;

pub(crate) use float::extreme_of_three;

use crate::lanes::{self, Lanes, Row, WARP};

/// Computes some lanes of a row from up to four others.
pub(crate) type Lanewise = fn(&mut Row, [&Row; 4], Lanes);

#[derive(Clone, Copy)]
pub(crate) struct Function {
    pub arity: usize,
    pub apply: Lanewise,
}

/// The function of an opcode, given as the parts between its dots.
pub(crate) fn find(opcode: &[&str]) -> Option<Function> {
    let found = integer::find(opcode).or_else(|| float::find(opcode));
    found.or_else(|| convert::find(opcode))
}

/// The first architecture that has an opcode, among those since sm_70.
pub(crate) fn first_target(opcode: &[&str]) -> u32 {
    match opcode {
        ["cvt", .., "e4m3x2" | "e5m2x2"] | ["cvt", .., "e4m3x2" | "e5m2x2", _] => 89,
        ["cvt", .., "bf16" | "bf16x2" | "f16x2", "f32"] | ["cvt", .., "f32", "bf16"] => 80,
        ["fma" | "min" | "max" | "neg" | "abs", .., "bf16" | "bf16x2"] => 80,
        ["min" | "max", "f16" | "f16x2"] => 80,
        [.., "bf16" | "bf16x2"] | [.., "bf16", _] => 90,
        [_, "relu", _] | [.., "u16x2" | "s16x2"] => 90,
        [.., "f32x2"] => 100,
        _ => 70,
    }
}

#[inline(always)]
pub(crate) fn for_lanes(
    results: &mut Row,
    rows: [&Row; 4],
    lanes: Lanes,
    function: impl Fn([u64; 4]) -> u64,
) {
    let [a, b, c, d] = rows;
    if lanes == Lanes::MAX {
        for lane in 0..WARP {
            results[lane] = function([a[lane], b[lane], c[lane], d[lane]]);
        }
    } else {
        for lane in lanes::each(lanes) {
            results[lane] = function([a[lane], b[lane], c[lane], d[lane]]);
        }
    }
}

/// A value in a register. Signed ones fill it with their sign, as a wider destination needs.
pub(crate) trait Bits {
    fn read(bits: u64) -> Self;
    fn write(self) -> u64;
}

macro_rules! integer_bits {
    ($($type:ty)*) => {$(
        impl Bits for $type {
            fn read(bits: u64) -> Self {
                bits as Self
            }

            fn write(self) -> u64 {
                self as u64
            }
        }
    )*};
}

integer_bits!(u8 u16 u32 u64 i8 i16 i32 i64);

impl Bits for bool {
    fn read(bits: u64) -> Self {
        bits & 1 != 0
    }

    fn write(self) -> u64 {
        self.into()
    }
}
