//! Turns Roundel collectives into Rust kernels, and those into PTX.

mod build;
#[doc(hidden)]
pub mod editor;
#[doc(hidden)]
pub mod expand;
#[doc(hidden)]
pub mod kernels;
mod marked;
#[doc(hidden)]
pub mod reduction;
#[doc(hidden)]
pub mod schedule;
#[doc(hidden)]
pub mod stage;

pub use build::{Error, build, compile};

/// For Roundel's own build scripts and command.
#[doc(hidden)]
pub mod internals {
    pub use crate::build::{
        Compiled, build_quietly, cache_dir, check_toolchain, compile_plugin, device_hash,
        ptx_is_required, rerun_when_created,
    };
}
