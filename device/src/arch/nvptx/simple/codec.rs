//! Hands a piece to a user's codec.

use super::block::Manifest;
use crate::arch::nvptx::work::{InShared, field};

/// Whether the current work's messages are encoded.
#[inline(always)]
pub fn is_used() -> bool {
    field!(InShared, work.arithmetic.packing.shift) != 0
}

/// Moves the manifest's piece, as one of so many workers.
#[inline(always)]
pub fn move_piece(manifest: &Manifest, worker: u32, workers: u32) {
    let factor = match manifest.form.get().is_scaled(InShared) {
        true => f32::from_bits(field!(InShared, work.arithmetic.scale) as u32),
        false => 1.0,
    };
    move_blocks(
        worker,
        workers,
        core::ptr::from_ref(manifest.from(0)).cast(),
        manifest.from_count.get(),
        core::ptr::from_ref(manifest.to(0)).cast(),
        manifest.to_count.get(),
        manifest.source.get(),
        manifest.target.get(),
        manifest.len.get(),
        manifest.place.get(),
        factor,
    );
}

/// Linking a codec replaces this definition, and the host launches no other kernel with a packing. The parameters after
/// the first two are the fields of a `CodedPiece`.
#[unsafe(export_name = "roundel_code")]
#[linkage = "weak"]
#[inline(never)]
extern "C" fn move_blocks(
    _: u32,
    _: u32,
    _: *const u64,
    _: u32,
    _: *const u64,
    _: u32,
    _: u64,
    _: u64,
    _: u32,
    _: u32,
    _: f32,
) {
    crate::arch::nvptx::ptx::trap()
}
