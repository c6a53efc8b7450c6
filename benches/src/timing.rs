//! What a program does round a call. Unchanging buffers would stay in the peer's cache, and flatter each library differently.

use bytemuck::Pod;

/// Each word is a small positive number as any of the types.
#[inline(never)]
pub(crate) fn rewrite<T: Pod>(input: &mut [T], call: usize) {
    let word = 0x3c00_3c00 + call as u32 % 64;
    bytemuck::cast_slice_mut(input).fill(word);
}

#[inline(never)]
pub(crate) fn look_at<T: Pod>(output: &[T]) {
    let words: &[u32] = bytemuck::cast_slice(output);
    std::hint::black_box(words.iter().fold(0, |all, word| all ^ word));
}
