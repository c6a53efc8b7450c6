//! Runs an epilogue on rows as a task's passes complete them, while they are still in the cache.

use roundel_device::arch::cpu::stage::FinishRows;
use roundel_device::geometry::Geometry;
use roundel_device::launch::MAX_CHANNELS;
use roundel_device::stage::epilogue::Arguments;

use super::kernels::Kernel;

/// One call's epilogue, and how far it has come.
pub(super) struct Finisher {
    finish_rows: FinishRows,
    arguments: Arguments,
    /// By channel, the start and the end of the rows that are done.
    done: [[u64; 2]; MAX_CHANNELS],
}

impl Finisher {
    pub(super) fn new(finish_rows: FinishRows, arguments: Arguments) -> Self {
        Self {
            finish_rows,
            arguments,
            done: [[0; 2]; MAX_CHANNELS],
        }
    }

    /// Finishes the rows that lie within one share, and that all its roles have passed. Those that have ended have no cursor.
    ///
    /// # Safety
    ///
    /// The kernel and the geometry are those of the call, whose tensors are still borrowed.
    pub(super) unsafe fn catch_up(&mut self, kernel: &Kernel, geometry: &Geometry) {
        let row_bytes = geometry.block_len / self.arguments.rows;
        for roles in kernel.roles.chunk_by(|a, b| a.channel == b.channel) {
            let (start, end) = geometry.share(roles[0].channel);
            let offsets = roles.iter().filter_map(|role| Some(role.cursor?.offset()));
            let (first, done) = (
                start.div_ceil(row_bytes),
                &mut self.done[roles[0].channel as usize],
            );
            let rows = first.max(done[1])..offsets.fold(end, u64::min) / row_bytes;
            if !rows.is_empty() {
                *done = [first, rows.end];
                // SAFETY: the checker has shown that a pass leaves its part of the output complete.
                unsafe { (self.finish_rows)(&self.arguments, rows) };
            }
        }
    }

    /// Finishes all the other rows.
    ///
    /// # Safety
    ///
    /// The call's result is complete, and its tensors are still borrowed.
    pub(super) unsafe fn finish(&self) {
        let (done, mut next) = (self.done.iter().filter(|[_, end]| *end > 0), 0);
        for &[start, end] in done.chain([&[self.arguments.rows; 2]]) {
            // SAFETY: the caller's promise.
            unsafe { (self.finish_rows)(&self.arguments, next..start) };
            next = end;
        }
    }
}
