//! Calls from other languages, which give addresses and name their types at run time.

use std::ptr::{slice_from_raw_parts_mut, with_exposed_provenance_mut};

use roundel_device::arch::cpu::registration::Span;

use super::custom::Custom;
use super::element::{Factor, Reduction};
use super::{Buffers, Call, Operation};
use crate::{Collective, DataType, Error, Result};

/// Bytes in host or device memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Buffer {
    /// Where they start.
    pub address: usize,
    /// How many they are.
    pub len: usize,
}

impl Buffer {
    /// Where these bytes lie.
    pub fn of(bytes: &mut [u8]) -> Self {
        Self {
            address: bytes.as_mut_ptr().expose_provenance(),
            len: bytes.len(),
        }
    }

    /// Its host memory.
    #[inline]
    pub fn bytes(self) -> *mut [u8] {
        // An empty one may be null, which no slice can be.
        slice_from_raw_parts_mut(with_exposed_provenance_mut(self.address.max(1)), self.len)
    }

    #[inline]
    fn span(self) -> Span {
        Span::new(self.bytes().cast(), self.len)
    }

    #[inline]
    pub(super) fn overlaps(self, other: Self) -> bool {
        self.address.max(other.address) < (self.address + self.len).min(other.address + other.len)
    }

    /// Why it cannot hold a call's elements, if it cannot.
    #[inline]
    pub(super) fn flaw(self, element_size: usize, is_reduced: bool) -> Option<&'static str> {
        let end = self.address.checked_add(self.len);
        match self.address {
            _ if self.len == 0 => None,
            0 => Some("is a null pointer"),
            _ if end.is_none_or(|end| end > isize::MAX as usize) => {
                Some("runs past the end of memory")
            }
            _ if !self.len.is_multiple_of(element_size) => Some("does not hold whole elements"),
            address if is_reduced && !address.is_multiple_of(element_size) => {
                Some("is not aligned to its elements")
            }
            _ => None,
        }
    }
}

#[doc(hidden)]
impl<'a> Call<'a> {
    /// A call of `rank`. It is in place if its buffers lie as NCCL's rules say; one that the rank lacks is empty. The
    /// reduction is ignored unless the operation reduces, and the `CUstream` is ignored on the CPU. A custom
    /// collective then needs its name, by [`Self::algorithm`].
    ///
    /// # Safety
    ///
    /// The buffers and the factor lie in the memory of the rank that runs the call, and the stream is of its GPU. Until the
    /// call has ended, in any graph that captures it too, they and the rank stay valid, and nothing else writes them or
    /// reads the output. It runs only by [`Rank::run_untyped`](crate::raw::Rank::run_untyped).
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn untyped(
        rank: usize,
        operation: Operation<'a>,
        data_type: DataType,
        (reduction, factor): (Reduction, Factor),
        [input, output]: [Buffer; 2],
        stream: usize,
    ) -> Result<Self> {
        use Collective::{
            AllGather, AllReduce, Broadcast, Custom, CustomReduce, Reduce, ReduceScatter,
        };
        use Reduction::{Avg, Max, Min, PreMulSum, Prod, Sum};

        let refuse =
            |what: String| Err(Error::invalid(format!("an untyped call cannot be {what}")));
        let collective = match operation {
            Operation::Collective {
                collective:
                    collective @ (AllReduce | AllGather | ReduceScatter | Broadcast | Reduce),
                ..
            }
            | Operation::Uneven {
                collective: collective @ (AllGather | ReduceScatter),
                ..
            }
            | Operation::Promised {
                collective: collective @ (Custom | CustomReduce),
                blocks: None,
            } => Some(collective),
            Operation::Collective { .. }
            | Operation::Promised { .. }
            | Operation::Uneven { .. }
            | Operation::AllGatherBySends { .. } => {
                return refuse(format!("{operation:?}"));
            }
            _ => None,
        };
        let reduces = collective.is_some_and(Collective::reduces);
        if reduces && !matches!(reduction, Sum | Prod | Max | Min | Avg | PreMulSum) {
            return refuse(format!("{reduction:?}"));
        }
        for (name, buffer) in [("input", input), ("output", output)] {
            if let Some(flaw) = buffer.flaw(data_type.size(), reduces) {
                return Err(Error::invalid(format!("rank {rank}'s {name} {flaw}")));
            }
        }
        let is_own_block = |block: Buffer, whole: Buffer| {
            block.address.checked_sub(whole.address) == rank.checked_mul(block.len)
        };
        let overlap = input.overlaps(output);
        let (is_allowed, [input, output]) = match (operation, collective) {
            _ if !overlap => (true, [input, output]),
            (Operation::AllToAll { .. }, _) => (true, [input, output]),
            (
                Operation::Uneven { .. }
                | Operation::Promised { .. }
                | Operation::AllToAllRanges { .. },
                _,
            ) => return refuse("in place, with these counts or this collective".into()),
            (Operation::Gather { .. }, _) => (is_own_block(input, output), [input, output]),
            (Operation::Scatter { .. }, _) => (is_own_block(output, input), [input, output]),
            (_, Some(AllGather)) => (is_own_block(input, output), [output; 2]),
            (_, Some(ReduceScatter)) => (is_own_block(output, input), [input; 2]),
            _ => (input == output, [output; 2]),
        };
        if !is_allowed {
            return Err(Error::invalid(format!(
                "rank {rank}'s input and output overlap, but not as they would in place"
            )));
        }
        let buffers = Buffers {
            input: input.span(),
            output: output.span(),
            in_place: overlap,
            data_type,
        };
        let mut call = match operation {
            Operation::Barrier => Self::barrier(),
            _ if reduces => Self {
                reduction,
                factor,
                ..Self::new(operation, buffers)
            },
            _ => Self::new(operation, buffers),
        };
        call.stream.handle = stream;
        Ok(call)
    }

    /// Has it reduce by a plugin's function instead.
    ///
    /// # Safety
    ///
    /// The call reduces, and the function was found for its type.
    pub unsafe fn reducing_by(self, custom: Custom) -> Self {
        Self {
            reduction: Reduction::Custom,
            custom: Some(custom),
            ..self
        }
    }

    /// What it does.
    #[inline]
    pub fn operation(&self) -> Operation<'a> {
        self.operation
    }
}
