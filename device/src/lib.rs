//! What a kernel runs on: wire formats, chunk arithmetic, protocols and reductions.
//!
//! Everything outside [`arch`] is shared by the GPU and the CPU, so that equal plans give equal bits. For the
//! GPU this crate is compiled by plain `rustc`, with `core` alone.

#![cfg_attr(target_arch = "nvptx64", no_std)]
#![cfg_attr(
    target_arch = "nvptx64",
    feature(
        asm_experimental_arch,
        linkage,
        optimize_attribute,
        stmt_expr_attributes
    )
)]

pub mod arch;
pub mod custom;
pub mod element;
#[cfg(not(target_arch = "nvptx64"))]
pub mod entry;
pub mod geometry;
pub mod integer;
pub mod launch;
pub mod mean;
pub mod schedule;
#[cfg(not(target_arch = "nvptx64"))]
pub mod stage;
pub mod wire;

/// The folder that holds this crate's `lib.rs`, for compiling it to PTX.
#[cfg(not(target_arch = "nvptx64"))]
pub const SOURCE_DIR: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src");
