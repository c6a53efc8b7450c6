//! What a program asks for: calls, their elements, and the algorithms that can run them.

pub(crate) mod algorithm;
pub(crate) mod custom;
pub(crate) mod element;
pub(crate) mod plugin;
mod position;
pub(crate) mod ptx;
pub(crate) mod request;
pub(crate) mod shared_buffer;
pub(crate) mod stage;
pub(crate) mod summation;
pub(crate) mod untyped;

use std::marker::PhantomData;
use std::ops::Range;

use roundel_device::arch::cpu::registration::Span;

use self::custom::Custom;
use self::element::{Factor, Reduction};
pub(crate) use self::position::Position;
use self::stage::Attached;
use crate::{Collective, DataType, Element, Op, Protocol, Summation};

/// One operation, for [`Communicator::run`](crate::Communicator::run) or a [`Group`](crate::Group).
///
/// Lengths and ranks are checked when it runs. With `n` ranks, a buffer of *blocks* holds `n` equal parts in
/// rank order.
#[derive(Debug)]
#[must_use = "a call does nothing until it is run"]
pub struct Call<'a> {
    pub(crate) operation: Operation<'a>,
    pub(crate) buffers: Buffers,
    pub(crate) reduction: Reduction,
    pub(crate) factor: Factor,
    pub(crate) custom: Option<Custom>,
    /// `None` for the communicator's.
    pub(crate) summation: Option<Summation>,
    pub(crate) force: Force<'a>,
    pub(crate) stream: Stream,
    /// Its stages, if it has any.
    pub(crate) attached: Option<Box<Attached>>,
    pub(crate) borrow: PhantomData<&'a mut [u8]>,
}

/// Where a call on a GPU is enqueued. The CPU ignores it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Stream {
    /// A `CUstream`.
    pub handle: usize,
    /// The call was made during a capture, so nothing marks the use of its buffers.
    pub was_capturing: bool,
}

/// What a call does.
#[derive(Clone, Copy, Debug)]
#[allow(
    missing_docs,
    reason = "each is the constructor of `Call` with its name"
)]
pub enum Operation<'a> {
    Collective {
        collective: Collective,
        root: usize,
    },
    Send {
        peer: usize,
    },
    Recv {
        peer: usize,
    },
    AllToAll {
        counts: Option<[&'a [usize]; 2]>,
    },
    AllToAllRanges {
        ranges: [&'a [Range<usize>]; 2],
    },
    /// An all-gather or a reduce-scatter whose blocks have these counts.
    Uneven {
        collective: Collective,
        counts: &'a [usize],
    },
    /// An uneven all-gather in which each rank sends its part to every other.
    AllGatherBySends {
        counts: &'a [usize],
    },
    Gather {
        root: usize,
        counts: Option<&'a [usize]>,
    },
    Scatter {
        root: usize,
        counts: Option<&'a [usize]>,
    },
    Barrier,
    /// A collective that permutes blocks. Only its algorithm knows how many there are.
    Promised {
        collective: Collective,
        blocks: Option<usize>,
    },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Buffers {
    pub input: Span,
    pub output: Span,
    /// Both spans are the one buffer; or, in an untyped all-to-all, they overlap.
    pub in_place: bool,
    pub data_type: DataType,
}

impl Buffers {
    fn apart<T: Element>(input: &[T], output: &mut [T]) -> Self {
        let (input_len, output_len) = (size_of_val(input), size_of_val(output));
        Self {
            input: Span::new(input.as_ptr().cast(), input_len),
            output: Span::new(output.as_mut_ptr().cast(), output_len),
            in_place: false,
            data_type: T::DATA_TYPE,
        }
    }

    fn in_place<T: Element>(buffer: &mut [T]) -> Self {
        let apart = Self::apart(&[], buffer);
        Self {
            input: apart.output,
            in_place: true,
            ..apart
        }
    }
}

/// What the caller has decided in the planner's stead.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Force<'a> {
    pub algorithm: Option<&'a str>,
    pub protocol: Option<Protocol>,
    pub channels: Option<usize>,
}

impl<'a> Call<'a> {
    #[inline]
    fn new(operation: Operation<'a>, buffers: Buffers) -> Self {
        Self {
            operation,
            buffers,
            reduction: Reduction::None,
            factor: Factor::NONE,
            custom: None,
            summation: None,
            force: Force::default(),
            stream: Stream::default(),
            attached: None,
            borrow: PhantomData,
        }
    }

    #[inline]
    fn moving(collective: Collective, root: usize, buffers: Buffers) -> Self {
        Self::new(Operation::Collective { collective, root }, buffers)
    }

    #[inline]
    fn reducing<T: Element>(
        collective: Collective,
        root: usize,
        buffers: Buffers,
        op: Op<T>,
    ) -> Self {
        Self::moving(collective, root, buffers).with_op(op)
    }

    #[inline]
    fn with_op<T: Element>(self, op: Op<T>) -> Self {
        let (reduction, factor, custom) = op.erase();
        Self {
            reduction,
            factor,
            custom,
            ..self
        }
    }

    /// The same call as another operation, on parts of its buffers.
    pub(crate) fn recast(&self, operation: Operation<'a>, [input, output]: [Span; 2]) -> Self {
        Self {
            operation,
            buffers: Buffers {
                input,
                output,
                ..self.buffers
            },
            attached: self.attached.clone(),
            ..*self
        }
    }

    fn promised(collective: Collective, name: &'a str, buffers: Buffers) -> Self {
        Self::new(
            Operation::Promised {
                collective,
                blocks: None,
            },
            buffers,
        )
        .algorithm(name)
    }

    /// Every rank gets the reduction of all inputs.
    pub fn all_reduce<T: Element>(input: &'a [T], output: &'a mut [T], op: Op<T>) -> Self {
        Self::reducing(Collective::AllReduce, 0, Buffers::apart(input, output), op)
    }

    /// [`Self::all_reduce`], with the result replacing the input.
    pub fn all_reduce_in_place<T: Element>(buffer: &'a mut [T], op: Op<T>) -> Self {
        Self::reducing(Collective::AllReduce, 0, Buffers::in_place(buffer), op)
    }

    /// Every rank gets all inputs, as the blocks of its output.
    pub fn all_gather<T: Element>(input: &'a [T], output: &'a mut [T]) -> Self {
        Self::moving(Collective::AllGather, 0, Buffers::apart(input, output))
    }

    /// [`Self::all_gather`], with this rank's block of the buffer as its input.
    pub fn all_gather_in_place<T: Element>(buffer: &'a mut [T]) -> Self {
        Self::moving(Collective::AllGather, 0, Buffers::in_place(buffer))
    }

    /// [`Self::all_gather`] with parts of the given counts, laid end to end. All ranks give the same counts.
    ///
    /// Unless those are equal it runs as sends on one node, and as a broadcast from each rank on several. A forced
    /// algorithm is a broadcast's, on any number.
    pub fn all_gather_uneven<T: Element>(
        input: &'a [T],
        output: &'a mut [T],
        counts: &'a [usize],
    ) -> Self {
        let collective = Collective::AllGather;
        Self::new(
            Operation::Uneven { collective, counts },
            Buffers::apart(input, output),
        )
    }

    /// Rank `r` gets the reduction of every input's block `r`.
    pub fn reduce_scatter<T: Element>(input: &'a [T], output: &'a mut [T], op: Op<T>) -> Self {
        Self::reducing(
            Collective::ReduceScatter,
            0,
            Buffers::apart(input, output),
            op,
        )
    }

    /// [`Self::reduce_scatter`], with the result replacing this rank's block. The other blocks keep their values.
    pub fn reduce_scatter_in_place<T: Element>(buffer: &'a mut [T], op: Op<T>) -> Self {
        Self::reducing(Collective::ReduceScatter, 0, Buffers::in_place(buffer), op)
    }

    /// [`Self::reduce_scatter`] with parts of the given counts, laid end to end. All ranks give the same counts.
    ///
    /// Unless those are equal it runs as a reduce to each rank, so a forced algorithm is a reduce's.
    pub fn reduce_scatter_uneven<T: Element>(
        input: &'a [T],
        counts: &'a [usize],
        output: &'a mut [T],
        op: Op<T>,
    ) -> Self {
        let collective = Collective::ReduceScatter;
        Self::new(
            Operation::Uneven { collective, counts },
            Buffers::apart(input, output),
        )
        .with_op(op)
    }

    /// Every rank gets the root's input. The others' inputs are ignored, and may be empty.
    pub fn broadcast<T: Element>(input: &'a [T], output: &'a mut [T], root: usize) -> Self {
        Self::moving(Collective::Broadcast, root, Buffers::apart(input, output))
    }

    /// Every rank's buffer becomes the root's.
    pub fn broadcast_in_place<T: Element>(buffer: &'a mut [T], root: usize) -> Self {
        Self::moving(Collective::Broadcast, root, Buffers::in_place(buffer))
    }

    /// The root gets the reduction of all inputs. The others' outputs are left alone, and may be empty.
    pub fn reduce<T: Element>(input: &'a [T], output: &'a mut [T], op: Op<T>, root: usize) -> Self {
        Self::reducing(Collective::Reduce, root, Buffers::apart(input, output), op)
    }

    /// [`Self::reduce`], with the result replacing the root's input.
    pub fn reduce_in_place<T: Element>(buffer: &'a mut [T], op: Op<T>, root: usize) -> Self {
        Self::reducing(Collective::Reduce, root, Buffers::in_place(buffer), op)
    }

    /// Sends to a peer, whose receives match this rank's sends in order, with the same count and type.
    ///
    /// It may block until it is received, so ranks that send to each other do so in a [`Group`](crate::Group).
    pub fn send<T: Element>(input: &'a [T], peer: usize) -> Self {
        Self::new(Operation::Send { peer }, Buffers::apart(input, &mut []))
    }

    /// Receives a peer's next send.
    pub fn recv<T: Element>(output: &'a mut [T], peer: usize) -> Self {
        Self::new(Operation::Recv { peer }, Buffers::apart(&[], output))
    }

    /// Block `j` of rank `i`'s input becomes block `i` of rank `j`'s output.
    pub fn all_to_all<T: Element>(input: &'a [T], output: &'a mut [T]) -> Self {
        Self::new(
            Operation::AllToAll { counts: None },
            Buffers::apart(input, output),
        )
    }

    /// [`Self::all_to_all`] with parts of the given counts, one per rank, laid end to end.
    pub fn all_to_all_uneven<T: Element>(
        input: &'a [T],
        input_counts: &'a [usize],
        output: &'a mut [T],
        output_counts: &'a [usize],
    ) -> Self {
        Self::new(
            Operation::AllToAll {
                counts: Some([input_counts, output_counts]),
            },
            Buffers::apart(input, output),
        )
    }

    /// [`Self::all_to_all`] with a range of elements for each rank: MPI's counts and displacements. The input's ranges
    /// may overlap and the output's may not. What lies outside those keeps its values.
    pub fn all_to_all_ranges<T: Element>(
        input: &'a [T],
        input_ranges: &'a [Range<usize>],
        output: &'a mut [T],
        output_ranges: &'a [Range<usize>],
    ) -> Self {
        let ranges = [input_ranges, output_ranges];
        Self::new(
            Operation::AllToAllRanges { ranges },
            Buffers::apart(input, output),
        )
    }

    /// The root gets all inputs, as the blocks of its output. The others' outputs may be empty.
    pub fn gather<T: Element>(input: &'a [T], output: &'a mut [T], root: usize) -> Self {
        Self::new(
            Operation::Gather { root, counts: None },
            Buffers::apart(input, output),
        )
    }

    /// [`Self::gather`] with parts of the given counts, laid end to end. Only the root needs the counts.
    pub fn gather_uneven<T: Element>(
        input: &'a [T],
        output: &'a mut [T],
        counts: &'a [usize],
        root: usize,
    ) -> Self {
        Self::new(
            Operation::Gather {
                root,
                counts: Some(counts),
            },
            Buffers::apart(input, output),
        )
    }

    /// Rank `r` gets block `r` of the root's input. The others' inputs may be empty.
    pub fn scatter<T: Element>(input: &'a [T], output: &'a mut [T], root: usize) -> Self {
        Self::new(
            Operation::Scatter { root, counts: None },
            Buffers::apart(input, output),
        )
    }

    /// [`Self::scatter`] with parts of the given counts, laid end to end. Only the root needs the counts.
    pub fn scatter_uneven<T: Element>(
        input: &'a [T],
        counts: &'a [usize],
        output: &'a mut [T],
        root: usize,
    ) -> Self {
        Self::new(
            Operation::Scatter {
                root,
                counts: Some(counts),
            },
            Buffers::apart(input, output),
        )
    }

    /// Runs the registered `Custom` collective with this name. Both buffers have as many blocks as it has chunks, and
    /// a block that is promised nothing keeps its values.
    pub fn custom<T: Element>(name: &'a str, input: &'a [T], output: &'a mut [T]) -> Self {
        Self::promised(Collective::Custom, name, Buffers::apart(input, output))
    }

    /// [`Self::custom`] for a `CustomReduce` collective. It takes any operation but [`Op::Avg`].
    pub fn custom_reduce<T: Element>(
        name: &'a str,
        input: &'a [T],
        output: &'a mut [T],
        op: Op<T>,
    ) -> Self {
        Self::promised(
            Collective::CustomReduce,
            name,
            Buffers::apart(input, output),
        )
        .with_op(op)
    }

    /// Ends on no rank before all have begun it.
    pub fn barrier() -> Self {
        Self {
            reduction: Reduction::Barrier,
            ..Self::new(Operation::Barrier, Buffers::apart::<u8>(&[], &mut []))
        }
    }

    /// Replaces its buffers with bytes, for callers in other languages. A call in place takes only `output`.
    ///
    /// # Safety
    ///
    /// Each holds whole elements. Until the call has ended, the input can be read and is not written, and the output
    /// can be written and is not otherwise touched. But a root's own part of a gather or scatter may be its other buffer.
    pub unsafe fn raw_buffers(mut self, input: *const [u8], output: *mut [u8]) -> Self {
        let output = Span::new(output.cast(), output.len());
        self.buffers.output = output;
        self.buffers.input = match self.buffers.in_place {
            true => output,
            false => Span::new(input.cast(), input.len()),
        };
        self
    }

    /// Chooses how floats are combined. All ranks must choose the same. A call that only moves data ignores it.
    pub fn summation(mut self, summation: Summation) -> Self {
        self.summation = Some(summation);
        self
    }

    /// Forces an algorithm, by name. All ranks must force the same.
    pub fn algorithm(mut self, name: &'a str) -> Self {
        self.force.algorithm = Some(name);
        self
    }

    /// Forces a protocol. All ranks must force the same.
    pub fn protocol(mut self, protocol: Protocol) -> Self {
        self.force.protocol = Some(protocol);
        self
    }

    /// Forces 1 to 64 channels; those that a small call leaves with no data stay idle. All ranks must force
    /// the same.
    pub fn channels(mut self, channels: usize) -> Self {
        self.force.channels = Some(channels);
        self
    }
}
