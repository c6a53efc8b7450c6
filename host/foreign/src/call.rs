//! A call by addresses, and the typed one that it stands for.

use std::ptr::{slice_from_raw_parts_mut, with_exposed_provenance_mut};

use roundel::{Call, DataType, Element, F8E4M3, F8E5M2, Op, bf16, f16};

use crate::Failure;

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
    pub fn bytes(self) -> *mut [u8] {
        // An empty one may be null, which no slice can be.
        slice_from_raw_parts_mut(with_exposed_provenance_mut(self.address.max(1)), self.len)
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.address.max(other.address) < (self.address + self.len).min(other.address + other.len)
    }
}

/// What a call does. [`Call`] has the lengths of each one's buffers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is the `Call` of its name")]
pub enum Operation {
    AllReduce,
    Reduce {
        root: usize,
    },
    Broadcast {
        root: usize,
    },
    AllGather,
    ReduceScatter,
    /// With the counts of the input's parts and the output's, if they are uneven.
    AllToAll {
        counts: Option<[Vec<usize>; 2]>,
    },
    Gather {
        root: usize,
    },
    Scatter {
        root: usize,
    },
    Send {
        peer: usize,
    },
    Recv {
        peer: usize,
    },
    Barrier,
}

/// An [`Op`] of any type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is the `Op` of its name")]
pub enum Reduction {
    #[default]
    Sum,
    Prod,
    Max,
    Min,
    Avg,
    /// The factor is in the first bytes.
    PreMulSum([u8; 8]),
    /// The factor is read from this address when the call runs.
    PreMulSumAt(usize),
}

/// One operation. It is in place if its buffers lie as NCCL's rules say.
#[derive(Clone, Debug)]
pub struct RawCall {
    /// What it does.
    pub operation: Operation,
    /// Of both buffers.
    pub data_type: DataType,
    /// Ignored unless it reduces.
    pub reduction: Reduction,
    /// Empty where this rank has none.
    pub input: Buffer,
    /// The same.
    pub output: Buffer,
    /// A `CUstream`. Ignored on the CPU.
    pub stream: usize,
}

impl RawCall {
    /// Refuses buffers that cannot be valid, and tells whether the call is in place.
    pub fn check(&self, rank: usize) -> Result<bool, Failure> {
        let (input, output, size) = (self.input, self.output, self.data_type.size());
        let reduces = matches!(
            self.operation,
            Operation::AllReduce | Operation::Reduce { .. } | Operation::ReduceScatter
        );
        for (name, buffer) in [("input", input), ("output", output)] {
            let flaw = match buffer.address {
                _ if buffer.len == 0 => continue,
                0 => "is a null pointer",
                address
                    if address
                        .checked_add(buffer.len)
                        .is_none_or(|end| end > isize::MAX as usize) =>
                {
                    "runs past the end of memory"
                }
                _ if !buffer.len.is_multiple_of(size) => "does not hold whole elements",
                address if reduces && !address.is_multiple_of(size) => {
                    "is not aligned to its elements"
                }
                _ => continue,
            };
            return Err(Failure::invalid(format!("rank {rank}'s {name} {flaw}")));
        }
        let is_own_block = |block: Buffer, whole: Buffer| {
            block.address.checked_sub(whole.address) == rank.checked_mul(block.len)
        };
        let is_in_place = match self.operation {
            _ if !input.overlaps(output) => return Ok(false),
            Operation::AllGather | Operation::Gather { .. } => is_own_block(input, output),
            Operation::ReduceScatter | Operation::Scatter { .. } => is_own_block(output, input),
            Operation::AllToAll { .. } => true,
            _ => input == output,
        };
        is_in_place.then_some(true).ok_or_else(|| {
            Failure::invalid(format!(
                "rank {rank}'s input and output overlap, but not as they would in place"
            ))
        })
    }

    /// # Safety
    ///
    /// As for [`Call::raw_buffers`]. An all-to-all's buffers are apart.
    pub(crate) unsafe fn typed(&self, rank: usize) -> Result<Call<'_>, Failure> {
        let is_in_place = self.check(rank)?;
        let empty = match self.data_type {
            DataType::I8 => self.empty::<i8>(is_in_place),
            DataType::U8 => self.empty::<u8>(is_in_place),
            DataType::I32 => self.empty::<i32>(is_in_place),
            DataType::U32 => self.empty::<u32>(is_in_place),
            DataType::I64 => self.empty::<i64>(is_in_place),
            DataType::U64 => self.empty::<u64>(is_in_place),
            DataType::F16 => self.empty::<f16>(is_in_place),
            DataType::F32 => self.empty::<f32>(is_in_place),
            DataType::F64 => self.empty::<f64>(is_in_place),
            DataType::Bf16 => self.empty::<bf16>(is_in_place),
            DataType::F8E4M3 => self.empty::<F8E4M3>(is_in_place),
            DataType::F8E5M2 => self.empty::<F8E5M2>(is_in_place),
            other => {
                return Err(Failure::invalid(format!(
                    "{} has no typed call",
                    other.name()
                )));
            }
        };
        let whole = match self.operation {
            Operation::ReduceScatter if is_in_place => self.input,
            _ => self.output,
        };
        // SAFETY: the caller's promise.
        Ok(unsafe { empty.raw_buffers(self.input.bytes(), whole.bytes()) })
    }

    /// The call, with no buffers yet.
    fn empty<T: Element>(&self, is_in_place: bool) -> Call<'_> {
        let op = match self.reduction {
            Reduction::Sum => Op::Sum,
            Reduction::Prod => Op::Prod,
            Reduction::Max => Op::Max,
            Reduction::Min => Op::Min,
            Reduction::Avg => Op::Avg,
            Reduction::PreMulSum(bytes) => {
                Op::PreMulSum(bytemuck::pod_read_unaligned(&bytes[..size_of::<T>()]))
            }
            Reduction::PreMulSumAt(_) => Op::PreMulSum(T::zeroed()),
        };
        let (input, output): (&[T], &mut [T]) = (&[], &mut []);
        match (&self.operation, is_in_place) {
            (Operation::AllReduce, true) => Call::all_reduce_in_place(output, op),
            (Operation::AllReduce, false) => Call::all_reduce(input, output, op),
            (&Operation::Reduce { root }, true) => Call::reduce_in_place(output, op, root),
            (&Operation::Reduce { root }, false) => Call::reduce(input, output, op, root),
            (&Operation::Broadcast { root }, true) => Call::broadcast_in_place(output, root),
            (&Operation::Broadcast { root }, false) => Call::broadcast(input, output, root),
            (Operation::AllGather, true) => Call::all_gather_in_place(output),
            (Operation::AllGather, false) => Call::all_gather(input, output),
            (Operation::ReduceScatter, true) => Call::reduce_scatter_in_place(output, op),
            (Operation::ReduceScatter, false) => Call::reduce_scatter(input, output, op),
            (Operation::AllToAll { counts: None }, _) => Call::all_to_all(input, output),
            (
                Operation::AllToAll {
                    counts: Some([sent, received]),
                },
                _,
            ) => Call::all_to_all_uneven(input, sent, output, received),
            (&Operation::Gather { root }, _) => Call::gather(input, output, root),
            (&Operation::Scatter { root }, _) => Call::scatter(input, output, root),
            (&Operation::Send { peer }, _) => Call::send(input, peer),
            (&Operation::Recv { peer }, _) => Call::recv(output, peer),
            (Operation::Barrier, _) => Call::barrier(),
        }
    }
}
