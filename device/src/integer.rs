//! The language's integer operations, for generated code.
//!
//! The checker rejects a program that divides by zero or overflows, so these need only not panic: a panic
//! path would bloat every kernel.

/// `value` modulo a positive `len`, with no division for the indices that schedules usually compute.
#[inline(always)]
pub fn wrap(value: i32, len: i32) -> i32 {
    let near = if value < 0 {
        value.wrapping_add(len)
    } else if value >= len {
        value.wrapping_sub(len)
    } else {
        value
    };
    if (near as u32) < len as u32 {
        near
    } else {
        rem(value, len)
    }
}

/// Euclidean division.
#[inline(always)]
pub fn div(left: i32, right: i32) -> i32 {
    left.checked_div_euclid(right).unwrap_or(0)
}

/// The Euclidean remainder.
#[inline(always)]
pub fn rem(left: i32, right: i32) -> i32 {
    left.checked_rem_euclid(right).unwrap_or(0)
}

/// The base-2 logarithm, rounded down.
#[inline(always)]
pub fn ilog2(value: i32) -> i32 {
    value.checked_ilog2().unwrap_or(0) as i32
}

/// Whether `value` is 1, 2, 4 and so on.
#[inline(always)]
pub fn is_power_of_two(value: i32) -> bool {
    value > 0 && (value as u32).is_power_of_two()
}

/// The least power of two that is at least `value`.
#[inline(always)]
pub fn next_power_of_two(value: i32) -> i32 {
    (value.max(1) as u32).next_power_of_two() as i32
}

#[cfg(test)]
mod tests {
    #[test]
    fn wrap_is_the_euclidean_remainder() {
        for len in 1..9 {
            for value in (-40..40).chain([i32::MIN, i32::MAX]) {
                assert_eq!(super::wrap(value, len), value.rem_euclid(len));
            }
        }
    }
}
