//! What a program does round a call. Unchanging buffers would stay in the peer's cache, and flatter each library differently.
//!
//! The loops take 64 bytes a turn, for the reason that `peers/timing.h` gives.

use bytemuck::Pod;

/// Each word is a small positive number as any of the types.
#[inline(never)]
pub(crate) fn rewrite<T: Pod>(input: &mut [T], call: usize) {
    let word = 0x3c00_3c00 + call as u32 % 64;
    let (lines, rest) = bytemuck::cast_slice_mut(input).as_chunks_mut::<16>();
    lines.fill([word; 16]);
    rest.fill(word);
}

#[inline(never)]
pub(crate) fn look_at<T: Pod>(output: &[T]) {
    let (lines, rest) = bytemuck::cast_slice::<T, u32>(output).as_chunks::<16>();
    let mut lanes = [0; 16];
    for line in lines {
        lanes = std::array::from_fn(|lane| lanes[lane] ^ line[lane]);
    }
    std::hint::black_box((lanes, rest.iter().fold(0, |all, word| all ^ word)));
}
