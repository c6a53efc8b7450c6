//! The names that the body of a [`collective`](crate::collective) or a [`helper`](crate::helper) may use.
//!
//! A body is not Rust, and imports nothing. These items describe it to rustdoc and to rust-analyzer, and their
//! functions panic if Rust calls them.
//!
//! | In a body | Where to look |
//! |---|---|
//! | `at.rank` | [`Mesh`] has the facts of every shape. [`Ring`], [`Tree`] and [`Pair`] add their own. |
//! | `send(chunk(0))` | The [functions](#functions) are the primitives, declarations and other statements. |
//! | `.to(peer)` | [`Modifiers`] |
//! | `at.len.ilog2()` | [`Integer`] |

/// Declares functions that have a signature and documentation, but no meaning in Rust.
macro_rules! signatures {
    ($($(#[$attribute:meta])* fn $name:ident $(<const $len:ident: usize>)? ($($parameter:tt)*) $(-> $result:ty)?;)*) => {$(
        $(#[$attribute])*
        #[allow(unused_variables)]
        pub fn $name $(<const $len: usize>)? ($($parameter)*) $(-> $result)? {
            $crate::language::outside_a_body()
        }
    )*};
}

mod primitives;
mod shapes;
mod statements;
mod values;

pub use crate::collectives::{ring_all_gather, ring_all_reduce, ring_reduce_scatter};
pub use primitives::*;
pub use shapes::*;
pub use statements::*;
pub use values::*;

fn outside_a_body() -> ! {
    panic!("`roundel::language` has a meaning only in a `#[collective]` or a `#[helper]`")
}

/// Gives a value the language's methods in place of Rust's. The editor's copy of a body calls it before every dot.
#[doc(hidden)]
pub trait Dot: Sized {
    type Members;

    #[doc(hidden)]
    fn __dot(self) -> Self::Members {
        outside_a_body()
    }
}

macro_rules! members {
    ($($value:ty => $members:ty,)*) => {$(
        impl Dot for $value {
            type Members = $members;
        }
    )*};
}

members! {
    Mesh => Mesh,
    Ring => Ring,
    Tree => Tree,
    Pair => Pair,
    () => Modifiers,
    i32 => Integer,
    Range => Range,
    std::ops::Range<i32> => Range,
    std::ops::RangeInclusive<i32> => Range,
}
