//! Sums and differences that pass a carry on, as wider integers need.

use super::Function;

/// Both functions take two operands and the incoming carry.
pub(crate) struct Chained {
    pub value: Function,
    /// For a difference, this is the borrow.
    pub carry: Function,
}

macro_rules! chained {
    ($name:expr, $method:ident) => {
        among!(["u32" | "s32" => u32, "u64" | "s64" => u64], $name, T => Chained {
            value: function!(|a: T, b: T, carry: bool| a.$method(b, carry).0),
            carry: function!(|a: T, b: T, carry: bool| a.$method(b, carry).1),
        })
    };
}

pub(crate) fn find(opcode: &[&str]) -> Option<Chained> {
    match *opcode {
        ["add" | "addc", "cc", name] | ["addc", name] => chained!(name, carrying_add),
        ["sub" | "subc", "cc", name] | ["subc", name] => chained!(name, borrowing_sub),
        _ => None,
    }
}
