//! Integer arithmetic, comparisons, logic and shifts.

use super::Function;
use crate::module::type_len;

macro_rules! numbers {
    ($($rest:tt)*) => {
        among!(["u16" => u16, "u32" => u32, "u64" => u64, "s16" => i16, "s32" => i32, "s64" => i64], $($rest)*)
    };
}

macro_rules! untyped {
    ($($rest:tt)*) => { among!(["b16" => u16, "b32" => u32, "b64" => u64], $($rest)*) };
}

macro_rules! logical {
    ($($rest:tt)*) => { among!(["pred" => bool, "b16" => u16, "b32" => u32, "b64" => u64], $($rest)*) };
}

/// Applies a function to the low halves of two registers, and to the high ones.
macro_rules! paired {
    ($name:expr, $function:expr) => {
        among!(["u16x2" => u16, "s16x2" => i16], $name, T => function!(|a: u32, b: u32| {
            let half = |shift: u32| u32::from($function((a >> shift) as T, (b >> shift) as T) as u16) << shift;
            half(0) | half(16)
        }))
    };
}

pub(super) fn find(opcode: &[&str]) -> Option<Function> {
    arithmetic(opcode)
        .or_else(|| comparison(opcode))
        .or_else(|| bitwise(opcode))
}

fn product(a: impl Into<i128>, b: impl Into<i128>) -> i128 {
    a.into().wrapping_mul(b.into())
}

fn arithmetic(opcode: &[&str]) -> Option<Function> {
    match *opcode {
        ["add", name @ ("u16x2" | "s16x2")] => paired!(name, T::wrapping_add),
        ["min", name @ ("u16x2" | "s16x2")] => paired!(name, T::min),
        ["max", name @ ("u16x2" | "s16x2")] => paired!(name, T::max),
        ["min", "relu", name @ "s16x2"] => paired!(name, |a: T, b| a.min(b).max(T::default())),
        ["max", "relu", name @ "s16x2"] => paired!(name, |a: T, b| a.max(b).max(T::default())),
        ["min", "relu", "s32"] => Some(function!(|a: i32, b: i32| a.min(b).max(0))),
        ["max", "relu", "s32"] => Some(function!(|a: i32, b: i32| a.max(b).max(0))),
        ["add", name] => numbers!(name, T => function!(|a: T, b: T| a.wrapping_add(b))),
        ["sub", name] => numbers!(name, T => function!(|a: T, b: T| a.wrapping_sub(b))),
        ["mul", "lo", name] => numbers!(name, T => function!(|a: T, b: T| a.wrapping_mul(b))),
        ["mul", "hi", name] => {
            numbers!(name, T => function!(|a: T, b: T| (product(a, b) >> T::BITS) as T))
        }
        ["mul", "wide", name] if type_len(name)? < 8 => {
            numbers!(name, T => function!(|a: T, b: T| product(a, b) as u64))
        }
        ["mad", "lo", name] => {
            numbers!(name, T => function!(|a: T, b: T, c: T| a.wrapping_mul(b).wrapping_add(c)))
        }
        ["mad", "wide", name] if type_len(name)? < 8 => {
            numbers!(name, T => function!(|a: T, b: T, c: u64| c.wrapping_add(product(a, b) as u64)))
        }
        // The manual leaves the result of a division by zero to the machine.
        ["div", name] => {
            numbers!(name, T => function!(|a: T, b: T| if b == 0 { !0 } else { a.wrapping_div(b) }))
        }
        ["rem", name] => {
            numbers!(name, T => function!(|a: T, b: T| if b == 0 { !0 } else { a.wrapping_rem(b) }))
        }
        ["min", name] => numbers!(name, T => function!(|a: T, b: T| a.min(b))),
        ["max", name] => numbers!(name, T => function!(|a: T, b: T| a.max(b))),
        ["neg", name] => {
            among!(["s16" => i16, "s32" => i32, "s64" => i64], name, T => function!(|a: T| a.wrapping_neg()))
        }
        ["abs", name] => {
            among!(["s16" => i16, "s32" => i32, "s64" => i64], name, T => function!(|a: T| a.wrapping_abs()))
        }
        _ => None,
    }
}

fn comparison(opcode: &[&str]) -> Option<Function> {
    let ["setp", test, name] = *opcode else {
        return None;
    };
    match (test, name.starts_with('u')) {
        ("eq", _) => numbers!(name, T => function!(|a: T, b: T| a == b))
            .or(untyped!(name, T => function!(|a: T, b: T| a == b))),
        ("ne", _) => numbers!(name, T => function!(|a: T, b: T| a != b))
            .or(untyped!(name, T => function!(|a: T, b: T| a != b))),
        ("lt", _) | ("lo", true) => numbers!(name, T => function!(|a: T, b: T| a < b)),
        ("le", _) | ("ls", true) => numbers!(name, T => function!(|a: T, b: T| a <= b)),
        ("gt", _) | ("hi", true) => numbers!(name, T => function!(|a: T, b: T| a > b)),
        ("ge", _) | ("hs", true) => numbers!(name, T => function!(|a: T, b: T| a >= b)),
        _ => None,
    }
}

fn bitwise(opcode: &[&str]) -> Option<Function> {
    match *opcode {
        ["mov", "pred"] => Some(function!(|a: bool| a)),
        ["mov", name] => type_len(name).map(|_| function!(|a: u64| a)),
        ["selp", name] => {
            type_len(name).map(|_| function!(|a: u64, b: u64, c: bool| if c { a } else { b }))
        }
        ["and", name] => logical!(name, T => function!(|a: T, b: T| a & b)),
        ["or", name] => logical!(name, T => function!(|a: T, b: T| a | b)),
        ["xor", name] => logical!(name, T => function!(|a: T, b: T| a ^ b)),
        ["not", name] => logical!(name, T => function!(|a: T| !a)),
        ["shl", name] => untyped!(name, T => function!(|a: T, b: u32| a.unbounded_shl(b))),
        ["shr", name] => numbers!(name, T => function!(|a: T, b: u32| a.unbounded_shr(b)))
            .or(untyped!(name, T => function!(|a: T, b: u32| a.unbounded_shr(b)))),
        ["popc", name] => untyped!(name, T => function!(|a: T| a.count_ones())),
        ["clz", name] => untyped!(name, T => function!(|a: T| a.leading_zeros())),
        ["brev", name] => untyped!(name, T => function!(|a: T| a.reverse_bits())),
        ["bfe", name] => {
            numbers!(name, T => function!(|a: T, start: u8, len: u8| extract(a.into(), start, len, T::MIN != 0)))
        }
        ["bfi", name] => untyped!(name, T => function!(|a: T, b: T, start: u8, len: u8| {
            let field = (!T::MAX.unbounded_shl(len.into())).unbounded_shl(start.into());
            a.unbounded_shl(start.into()) & field | b & !field
        })),
        ["shf", "l", "wrap", "b32"] => Some(function!(|a: u32, b: u32, c: u32| join(a, b)
            << (c % 32)
            >> 32)),
        ["shf", "l", "clamp", "b32"] => Some(function!(|a: u32, b: u32, c: u32| join(a, b)
            << c.min(32)
            >> 32)),
        ["shf", "r", "wrap", "b32"] => {
            Some(function!(|a: u32, b: u32, c: u32| join(a, b) >> (c % 32)))
        }
        ["shf", "r", "clamp", "b32"] => {
            Some(function!(|a: u32, b: u32, c: u32| join(a, b) >> c.min(32)))
        }
        ["lop3", "b32"] => Some(function!(|a: u32, b: u32, c: u32, table: u8| look_up(
            [a, b, c],
            table
        ))),
        ["prmt", "b32"] => Some(function!(|a: u32, b: u32, c: u32| permute(join(a, b), c))),
        _ => None,
    }
}

fn join(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

fn extract(value: i128, start: u8, len: u8, is_signed: bool) -> u64 {
    let spare = 128 - u32::from(len.min(64));
    let raised = value.unbounded_shr(start.into()).unbounded_shl(spare);
    if is_signed {
        raised.unbounded_shr(spare) as u64
    } else {
        (raised as u128).unbounded_shr(spare) as u64
    }
}

/// Each nibble of `selectors` picks a byte, or with its top bit that byte's sign.
fn permute(bytes: u64, selectors: u32) -> u32 {
    u32::from_le_bytes([0, 4, 8, 12].map(|shift| {
        let selector = selectors >> shift;
        let byte = bytes.to_le_bytes()[selector as usize % 8];
        if selector & 8 == 0 {
            byte
        } else {
            (byte as i8 >> 7) as u8
        }
    }))
}

/// Each bit of the result is the table's bit at the index that the operands' bits make, the first highest.
#[inline(always)]
fn look_up([a, b, c]: [u32; 3], table: u8) -> u32 {
    let matching = |bits: u32, is_set: bool| if is_set { bits } else { !bits };
    let row = |index: u8| {
        matching(a, index & 4 != 0) & matching(b, index & 2 != 0) & matching(c, index & 1 != 0)
    };
    (0..8)
        .filter(|index| table >> index & 1 == 1)
        .fold(0, |bits, index| bits | row(index))
}
