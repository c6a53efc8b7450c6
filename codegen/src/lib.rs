//! Turns Roundel collectives into Rust kernels, and those into PTX.

#[doc(hidden)]
pub mod kernels;
#[doc(hidden)]
pub mod schedule;
