//! Float arithmetic and comparisons, rounded to the nearest even.
//!
//! `f64` has more than twice the precision of every other format, so rounding through it changes no sum,
//! product, quotient or root.

use std::cmp::Ordering::{self, Equal, Greater, Less};
use std::num::FpCategory::{Infinite, Nan, Normal, Subnormal, Zero};

use super::Function;
use super::format::Format;

macro_rules! binary {
    ($name:expr, $function:expr) => {
        formats!($name, F => function!(|a: u64, b: u64| F.map([a, b], $function)))
    };
}

/// Only these operations take pairs of `f32`.
macro_rules! arithmetic {
    ($name:expr, $function:expr) => {
        binary!($name, $function).or(
            formats!(["f32x2" => F32X2], $name, F => function!(|a: u64, b: u64| F.map([a, b], $function)))
        )
    };
}

macro_rules! holds_for {
    ($name:expr, $orderings:pat) => {
        formats!(["f16" => F16, "bf16" => BF16, "f32" => F32, "f64" => F64], $name, F => function!(|a: u64, b: u64| {
            let ordering = F.decode(a).partial_cmp(&F.decode(b));
            (|ordering| matches!(ordering, $orderings))(ordering)
        }))
    };
}

macro_rules! is_among {
    ($name:expr, $classes:pat) => {
        among!(["f32" => f32, "f64" => f64], $name, T => function!(|a: u64| {
            matches!(T::from_bits(a as _).classify(), $classes)
        }))
    };
}

pub(super) fn find(opcode: &[&str]) -> Option<Function> {
    match *opcode {
        ["add", name] | ["add", "rn", name] => arithmetic!(name, |[a, b]| a + b),
        ["sub", name] | ["sub", "rn", name] => arithmetic!(name, |[a, b]| a - b),
        ["mul", name] | ["mul", "rn", name] => arithmetic!(name, |[a, b]| a * b),
        ["div", "rn", name @ ("f32" | "f64")] => binary!(name, |[a, b]| a / b),
        ["min", name] => binary!(name, |[a, b]| extreme(a, b, Less)),
        ["max", name] => binary!(name, |[a, b]| extreme(a, b, Greater)),
        ["sqrt", "rn", name @ ("f32" | "f64")] => {
            formats!(name, F => function!(|a: u64| F.map([a], |[a]| a.sqrt())))
        }
        ["rcp", "rn", name @ ("f32" | "f64")] => {
            formats!(name, F => function!(|a: u64| F.map([a], |[a]| a.recip())))
        }
        ["fma", "rn", "f32x2"] => Some(function!(|a: u64, b: u64, c: u64| {
            Format::F32X2.map([a, b, c], |values| fused(Format::F32, values))
        })),
        ["fma" | "mad", "rn", name] => {
            formats!(name, F => function!(|a: u64, b: u64, c: u64| F.map([a, b, c], |values| fused(F, values))))
        }
        ["neg", name] => formats!(name, F => function!(|a: u64| a ^ F.signs())),
        ["abs", name] => formats!(name, F => function!(|a: u64| a & !F.signs())),
        // The first operand gives the sign.
        ["copysign", name @ ("f32" | "f64")] => {
            formats!(name, F => function!(|a: u64, b: u64| a & F.signs() | b & !F.signs()))
        }
        ["testp", test, name] => class(test, name),
        ["setp", test, name] => comparison(test, name),
        _ => None,
    }
}

/// The forms of `min` and `max` that have three sources.
pub(crate) fn extreme_of_three(opcode: &[&str]) -> Option<Function> {
    fn pick(sources: [u64; 3], wanted: Ordering) -> u64 {
        Format::F32.map(sources, |[a, b, c]| {
            extreme(extreme(a, b, wanted), c, wanted)
        })
    }
    match opcode {
        ["min", "f32"] => Some(function!(|a: u64, b: u64, c: u64| pick([a, b, c], Less))),
        ["max", "f32"] => Some(function!(|a: u64, b: u64, c: u64| pick([a, b, c], Greater))),
        _ => None,
    }
}

fn comparison(test: &str, name: &str) -> Option<Function> {
    match test {
        "eq" => holds_for!(name, Some(Equal)),
        "ne" => holds_for!(name, Some(Less | Greater)),
        "lt" => holds_for!(name, Some(Less)),
        "le" => holds_for!(name, Some(Less | Equal)),
        "gt" => holds_for!(name, Some(Greater)),
        "ge" => holds_for!(name, Some(Greater | Equal)),
        "equ" => holds_for!(name, None | Some(Equal)),
        "neu" => holds_for!(name, None | Some(Less | Greater)),
        "ltu" => holds_for!(name, None | Some(Less)),
        "leu" => holds_for!(name, None | Some(Less | Equal)),
        "gtu" => holds_for!(name, None | Some(Greater)),
        "geu" => holds_for!(name, None | Some(Greater | Equal)),
        "num" => holds_for!(name, Some(Less | Equal | Greater)),
        "nan" => {
            formats!(name, F => function!(|a: u64, b: u64| F.decode(a).is_nan() || F.decode(b).is_nan()))
        }
        _ => None,
    }
}

fn class(test: &str, name: &str) -> Option<Function> {
    match test {
        "finite" => is_among!(name, Zero | Subnormal | Normal),
        "infinite" => is_among!(name, Infinite),
        "number" => is_among!(name, Zero | Subnormal | Normal | Infinite),
        "notanumber" => is_among!(name, Nan),
        // Unlike Rust, the manual counts zeros as normal.
        "normal" => is_among!(name, Zero | Normal),
        "subnormal" => is_among!(name, Subnormal),
        _ => None,
    }
}

/// A NaN loses to a number, and -0 is below +0.
pub(super) fn extreme(a: f64, b: f64, wanted: Ordering) -> f64 {
    if b.is_nan() || !a.is_nan() && a.total_cmp(&b) == wanted {
        a
    } else {
        b
    }
}

/// For a narrow format the product is exact, and an inexact sum is made odd so that it cannot look like a tie.
fn fused(format: Format, [a, b, c]: [f64; 3]) -> f64 {
    if format.width() == 64 {
        return a.mul_add(b, c);
    }
    let product = a * b;
    let sum = product + c;
    let kept = sum - product;
    let error = (product - (sum - kept)) + (c - kept);
    match error.partial_cmp(&0.0) {
        Some(Greater) if sum.to_bits().is_multiple_of(2) => sum.next_up(),
        Some(Less) if sum.to_bits().is_multiple_of(2) => sum.next_down(),
        _ => sum,
    }
}
