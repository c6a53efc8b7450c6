//! The invariant summation of a rank's own pieces, on its GPU.

use cudarc::driver::sys;
use roundel_device::geometry::PACK;
use roundel_device::stage::epilogue::{Arguments, MOST_OPERANDS};

use super::driver::Current;
use super::epilogue::EpilogueLaunch;
use super::{Cuda, StreamMemory, retire};
use crate::call::stage::epilogue::EpilogueVariant;
use crate::local_sum::{MOST_PIECES, TREE};
use crate::{DataType, Error, Result};

/// The columns in a row, and so a block's least share.
const ROW_LEN: u64 = 4096;

impl Cuda {
    /// Enqueues the sum of some pieces of `count` elements each.
    ///
    /// # Safety
    ///
    /// The stream is of the rank's context, and the pieces and the output are its to use in stream order. The output
    /// overlaps no piece, and all are aligned to their elements.
    pub(crate) unsafe fn sum_pieces(
        &mut self,
        (pieces, output): (&[u64], u64),
        count: usize,
        data_type: DataType,
        stream: usize,
    ) -> Result<()> {
        let refuse = |_| {
            Error::invalid(format!(
                "invariant_sum: a GPU sums float, half or bfloat16, not {}",
                data_type.name()
            ))
        };
        let tree = TREE.variant(data_type).map_err(refuse)?;
        // SAFETY: the caller's promise, which the memory in between meets too.
        unsafe {
            if pieces.len() <= MOST_PIECES || count == 0 {
                return self.sum_few(tree, (pieces, output), count as u64, stream);
            }
            // Whole subtrees first, whose sums make the rest of the tree.
            let pitch = (count * data_type.size()).next_multiple_of(PACK as usize);
            let groups = pieces.chunks(MOST_PIECES);
            let memory = StreamMemory::new(&self.device.context, stream, groups.len() * pitch)?;
            let sums = Vec::from_iter(
                (0..groups.len()).map(|group| memory.address + (group * pitch) as u64),
            );
            for (group, &sum) in groups.zip(&sums) {
                self.sum_few(tree, (group, sum), count as u64, stream)?;
            }
            self.sum_pieces((&sums, output), count, data_type, stream)
        }
    }

    unsafe fn sum_few(
        &mut self,
        tree: &EpilogueVariant,
        (pieces, output): (&[u64], u64),
        count: u64,
        stream: usize,
    ) -> Result<()> {
        let (function, size) = (
            self.epilogue_alone(tree)?,
            tree.parameters[0].data_type.size() as u64,
        );
        let _no_sweep = retire::launching();
        let _current = Current::enter(&self.device.context).map_err(Error::from_fault)?;
        let is_aligned = pieces
            .iter()
            .chain([&output])
            .all(|address| address.is_multiple_of(PACK.into()));
        let (whole, rest) = (count / ROW_LEN, count % ROW_LEN);
        for (first, rows, row_len) in [(0, whole, ROW_LEN), (count - rest, rest.min(1), rest)] {
            // A place that no piece takes reads the last again.
            let mut operands: [u64; MOST_OPERANDS] =
                std::array::from_fn(|place| pieces[place.min(pieces.len() - 1)] + first * size);
            operands[MOST_PIECES] = (pieces.len() as f32).to_bits().into();
            operands[MOST_PIECES + 1] = output + first * size;
            let arguments = Arguments {
                operands,
                row_len,
                rows,
                is_packed: (is_aligned && row_len.is_multiple_of(8)).into(),
                ..Arguments::default()
            };
            if rows > 0 {
                // SAFETY: the caller's promise, and these rows lie in the pieces and the output.
                unsafe {
                    EpilogueLaunch::alone(function, arguments)
                        .issue(&self.device, stream as sys::CUstream)
                }
                .map_err(Error::from_fault)?;
            }
        }
        Ok(())
    }
}
