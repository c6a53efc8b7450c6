//! The chunks of a transfer, as a function that is not inlined takes them.

use core::hint::select_unpredictable as select;

use super::Uses;
use crate::schedule::Chunks;

/// How many chunks a transfer has and, in a schedule with strides, how far apart they lie.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Range(u32);

impl Range {
    pub const ONE: Self = Self(1);

    /// A stride that needs more than 16 bits has only one chunk.
    #[inline(always)]
    pub fn of<S: Uses>(Chunks { count, stride, .. }: Chunks) -> Self {
        Self(count as u32 | if S::STRIDES { (stride as u32) << 16 } else { 0 })
    }

    #[inline(always)]
    pub fn count<S: Uses>(self) -> u32 {
        match (S::RANGES, S::STRIDES) {
            (false, _) => 1,
            (true, false) => self.0,
            (true, true) => self.0 & 0xffff,
        }
    }

    /// The chunk after this one, in a pass of `chunks`.
    #[inline(always)]
    pub fn next<S: Uses>(self, chunk: u32, chunks: u32) -> u32 {
        if S::STRIDES {
            let next = chunk + (self.0 >> 16);
            next.min(next.wrapping_sub(chunks))
        } else {
            select(chunk + 1 == chunks, 0, chunk + 1)
        }
    }
}
