//! Stages: a user's code that runs inside a collective, on either machine.
//!
//! For a GPU each stage is compiled alone, with the text of these files and of `arch/nvptx/stage/`, and linked into an
//! algorithm's kernels as they load. So the files use only `core` and each other.

pub mod codec;
pub mod epilogue;
pub mod float;
mod memory;
pub(crate) mod minifloat;

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
pub use memory::each;
