//! NCCL's C functions, on Roundel. A `cdylib` that uses [`library!`] exports them all.
//!
//! `nccl.h` describes the functions. Each trusts its pointers as NCCL does, but checks for null, and checks handles.

#![allow(non_snake_case, reason = "the names are NCCL's")]

mod absent;
mod calls;
mod children;
mod comm;
mod config;
mod end;
mod group;
mod init;
mod memory;
mod operators;
mod queries;
mod shared_rank;
mod simulate;
mod stages;
mod status;

use roundel_foreign::lock;

#[doc(hidden)]
pub use roundel::{Algorithm, Codec, Epilogue};

/// Makes this crate a `libnccl`, which prefers the given algorithms to the built-in ones. C programs can name any
/// stages that follow them.
///
/// ```ignore
/// roundel_nccl_abi::library!(my_ring(), my_broadcast());
/// roundel_nccl_abi::library!(my_ring(); epilogues: [MY_NORM], codecs: [INT4]);
/// ```
#[macro_export]
macro_rules! library {
    ($($algorithm:expr),* $(,)?) => {
        $crate::library!($($algorithm),*; epilogues: [], codecs: []);
    };
    ($($algorithm:expr),*; epilogues: $epilogues:expr, codecs: $codecs:expr $(,)?) => {
        #[unsafe(no_mangle)]
        fn roundel_nccl_stages() -> (&'static [$crate::Epilogue], &'static [$crate::Codec]) {
            const { (&$epilogues, &$codecs) }
        }

        #[unsafe(no_mangle)]
        fn roundel_nccl_algorithms() -> ::std::vec::Vec<$crate::Algorithm> {
            ::std::vec![$($algorithm),*]
        }
    };
}

// SAFETY: `library!` defines them, with these types.
unsafe extern "Rust" {
    safe fn roundel_nccl_algorithms() -> Vec<Algorithm>;
    safe fn roundel_nccl_stages() -> (&'static [Epilogue], &'static [Codec]);
}
