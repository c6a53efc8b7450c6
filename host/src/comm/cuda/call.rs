//! A description of one operation on a stream, and a method of [`Communicator`] for each kind.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys::{CUdeviceptr, CUstreamCaptureStatus};
use cudarc::driver::{CudaStream, SyncOnDrop};

use super::{Communicator, DeviceBuffer, DeviceBufferMut};
use crate::backend::Backend;
use crate::backend::cuda::{Cuda, device_span};
use crate::call::element::Factor;
use crate::call::stage::Operand;
use crate::call::summation;
use crate::call::untyped::Buffer;
use crate::{Codec, Element, Epilogue, Op, Protocol, Result, Summation};

/// One operation, for [`Communicator::run`] or a [`Group`](super::Group).
///
/// Each constructor is that of [`crate::Call`], with cudarc's slices or views, and then a stream. The operation
/// comes after earlier uses of its buffers, on any stream, and later ones come after it.
#[must_use = "a call does nothing until it is run"]
pub struct Call<'a> {
    /// Its buffers are device memory.
    pub(super) inner: crate::Call<'a>,
    pub(super) stream: &'a CudaStream,
    pub(super) has_foreign_buffer: bool,
    /// Once dropped, these mark the end of the buffers' use.
    guards: [Option<SyncOnDrop<'a>>; 2],
    /// The same for an epilogue's tensors.
    tensor_guards: Vec<SyncOnDrop<'a>>,
}

impl<'a> Call<'a> {
    /// Its buffers are whatever `inner` names.
    fn on(mut inner: crate::Call<'a>, stream: &'a CudaStream) -> Self {
        inner.stream.handle = stream.cu_stream() as usize;
        Self {
            inner,
            stream,
            has_foreign_buffer: false,
            guards: [None, None],
            tensor_guards: Vec::new(),
        }
    }

    /// cudarc makes a stream wait for a buffer's events, and a capture may not wait for what lies outside it. So
    /// during a capture, another stream takes that wait.
    fn stand_in(&self) -> Option<Arc<CudaStream>> {
        let context = self.stream.context();
        let is_captured = || {
            self.stream.capture_status()
                == Ok(CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE)
        };
        (context.is_managing_stream_synchronization() && is_captured())
            .then(|| context.per_thread_stream())
    }

    fn reading<T>(mut self, input: &'a impl DeviceBuffer<T>) -> Self {
        let address;
        (address, self.guards[0]) = self.read(input);
        self.inner.buffers.input = device_span(address, input.num_bytes());
        self
    }

    fn writing<T>(mut self, output: &'a mut impl DeviceBufferMut<T>) -> Self {
        let (len, address);
        (len, (address, self.guards[1])) = (output.num_bytes(), self.write(output));
        let buffers = &mut self.inner.buffers;
        buffers.output = device_span(address, len);
        if buffers.in_place {
            buffers.input = buffers.output;
        }
        self
    }

    /// A buffer's address, and what marks the end of its use. A call with a foreign one never runs.
    fn read<T>(&mut self, buffer: &'a impl DeviceBuffer<T>) -> (u64, Option<SyncOnDrop<'a>>) {
        self.has_foreign_buffer |= !Arc::ptr_eq(buffer.stream().context(), self.stream.context());
        match self.stand_in() {
            _ if self.has_foreign_buffer => (0, None),
            Some(stream) => (self.unmarked(buffer.device_ptr(&stream)), None),
            None => marked(buffer.device_ptr(self.stream)),
        }
    }

    fn write<T>(
        &mut self,
        buffer: &'a mut impl DeviceBufferMut<T>,
    ) -> (u64, Option<SyncOnDrop<'a>>) {
        self.has_foreign_buffer |= !Arc::ptr_eq(buffer.stream().context(), self.stream.context());
        match self.stand_in() {
            _ if self.has_foreign_buffer => (0, None),
            Some(stream) => (self.unmarked(buffer.device_ptr_mut(&stream)), None),
            None => marked(buffer.device_ptr_mut(self.stream)),
        }
    }

    /// A buffer's address, without recording its use.
    fn unmarked(&mut self, (address, guard): (u64, SyncOnDrop<'_>)) -> u64 {
        self.inner.stream.was_capturing = true;
        std::mem::forget(guard);
        address
    }

    /// See [`crate::Call::epilogue`]. On up to 2 MiB it runs in the collective's own kernel.
    pub fn epilogue(mut self, epilogue: Epilogue, row_len: usize) -> Self {
        self.inner = self.inner.epilogue(epilogue, row_len);
        self
    }

    /// See [`crate::Call::tensor`].
    pub fn tensor<T: Element>(mut self, name: &str, tensor: &'a impl DeviceBuffer<T>) -> Self {
        let (address, guard) = self.read(tensor);
        self.tensor_guards.extend(guard);
        self.inner = (self.inner).give(
            name,
            Operand::of::<T>(address as usize, tensor.len(), false),
        );
        self
    }

    /// See [`crate::Call::tensor_mut`].
    pub fn tensor_mut<T: Element>(
        mut self,
        name: &str,
        tensor: &'a mut impl DeviceBufferMut<T>,
    ) -> Self {
        let (count, (address, guard)) = (tensor.len(), self.write(tensor));
        self.tensor_guards.extend(guard);
        self.inner = (self.inner).give(name, Operand::of::<T>(address as usize, count, true));
        self
    }

    /// See [`crate::Call::scalar`].
    pub fn scalar(mut self, name: &str, value: f32) -> Self {
        self.inner = self.inner.scalar(name, value);
        self
    }

    /// See [`crate::Call::codec`].
    pub fn codec(mut self, codec: Codec) -> Self {
        self.inner = self.inner.codec(codec);
        self
    }

    /// See [`crate::Call::barrier`]. What follows it in the stream waits until every rank's stream has reached it.
    pub fn barrier(stream: &'a CudaStream) -> Self {
        Self::on(crate::Call::barrier(), stream)
    }

    /// A call whose [raw buffers](crate::Call::raw_buffers) are device memory.
    ///
    /// # Safety
    ///
    /// Each buffer, and each tensor that the call has been given, meets the terms of [`RawSlice::new`](super::RawSlice::new).
    pub unsafe fn from_raw(call: crate::Call<'a>, stream: &'a CudaStream) -> Self {
        Self::on(call, stream)
    }

    /// Has the kernel read a pre-multiplied sum's factor from device memory, so that earlier work can compute it.
    ///
    /// # Safety
    ///
    /// The element at `address` meets the terms of [`RawSlice::new`](super::RawSlice::new).
    pub unsafe fn factor_at(mut self, address: CUdeviceptr) -> Self {
        self.inner.factor = Factor::At(address as usize);
        self
    }

    /// See [`crate::Call::summation`].
    pub fn summation(mut self, summation: Summation) -> Self {
        self.inner.summation = Some(summation);
        self
    }

    /// See [`crate::Call::algorithm`].
    pub fn algorithm(mut self, name: &'a str) -> Self {
        self.inner.force.algorithm = Some(name);
        self
    }

    /// See [`crate::Call::protocol`]. LL128 is refused on links that may tear its lines.
    pub fn protocol(mut self, protocol: Protocol) -> Self {
        self.inner.force.protocol = Some(protocol);
        self
    }

    /// See [`crate::Call::channels`]. Each takes a block, and a send or a receive can have half the blocks.
    pub fn channels(mut self, channels: usize) -> Self {
        self.inner.force.channels = Some(channels);
        self
    }
}

impl Communicator {
    /// Enqueues [`crate::invariant_sum`] for `f32`, `f16` or `bf16`. No other rank takes part.
    pub fn invariant_sum<'a, T: Element>(
        &self,
        pieces: &'a [impl DeviceBuffer<T>],
        output: &'a mut impl DeviceBufferMut<T>,
        stream: &'a CudaStream,
    ) -> Result<()> {
        // A call orders the buffers' uses, and keeps their guards.
        let mut call = Call::barrier(stream).writing(output);
        let mut buffers = Vec::new();
        for piece in pieces {
            let (address, guard) = call.read(piece);
            call.tensor_guards.extend(guard);
            buffers.push(Buffer {
                address: address as usize,
                len: piece.num_bytes(),
            });
        }
        self.check_context(&call)?;
        let output = call.inner.buffers.output;
        let output = Buffer {
            address: output.start().addr(),
            len: output.size(),
        };
        summation::check_pieces(&buffers, output, (!T::IS_RECORD).then_some(T::DATA_TYPE))?;
        // This refuses a capture that the program has not allowed, since a graph outlives the borrows.
        let admit = |cuda: &mut Cuda| cuda.begin().and_then(|()| cuda.admit(&call.inner));
        self.rank.on_gpu(admit).unwrap_or(Ok(()))?;
        // SAFETY: the buffers are of the stream's context, and their uses are ordered with it.
        unsafe {
            self.rank
                .invariant_sum(&buffers, output, T::DATA_TYPE, call.inner.stream.handle)
        }
    }
}

fn marked((address, guard): (u64, SyncOnDrop<'_>)) -> (u64, Option<SyncOnDrop<'_>>) {
    (address, Some(guard))
}

impl fmt::Debug for Call<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(formatter)
    }
}

/// For each operation: its parameters, the host's call with empty buffers, and the buffers that replace those.
macro_rules! calls {
    ($(fn $name:ident($($parameter:ident: $type:ty),*) = ($($argument:expr),*) $(.$lend:ident($buffer:ident))*;)*) => {
        impl<'a> Call<'a> {$(
            #[doc = concat!("See [`crate::Call::", stringify!($name), "`].")]
            pub fn $name<T: Element>($($parameter: $type,)* stream: &'a CudaStream) -> Self {
                Self::on(crate::Call::$name::<T>($($argument),*), stream)$(.$lend($buffer))*
            }
        )*}

        impl Communicator {$(
            #[doc = concat!("Enqueues [`Call::", stringify!($name), "`].")]
            pub fn $name<'a, T: Element>(&self, $($parameter: $type,)* stream: &'a CudaStream) -> Result<()> {
                self.run(Call::$name($($parameter,)* stream))
            }
        )*}
    };
}

calls! {
    fn all_reduce(input: &'a impl DeviceBuffer<T>, output: &'a mut impl DeviceBufferMut<T>, op: Op<T>)
        = (&[], &mut [], op).reading(input).writing(output);
    fn all_reduce_in_place(buffer: &'a mut impl DeviceBufferMut<T>, op: Op<T>)
        = (&mut [], op).writing(buffer);
    fn all_gather(input: &'a impl DeviceBuffer<T>, output: &'a mut impl DeviceBufferMut<T>)
        = (&[], &mut []).reading(input).writing(output);
    fn all_gather_in_place(buffer: &'a mut impl DeviceBufferMut<T>)
        = (&mut []).writing(buffer);
    fn all_gather_uneven(input: &'a impl DeviceBuffer<T>, output: &'a mut impl DeviceBufferMut<T>, counts: &'a [usize])
        = (&[], &mut [], counts).reading(input).writing(output);
    fn reduce_scatter(input: &'a impl DeviceBuffer<T>, output: &'a mut impl DeviceBufferMut<T>, op: Op<T>)
        = (&[], &mut [], op).reading(input).writing(output);
    fn reduce_scatter_in_place(buffer: &'a mut impl DeviceBufferMut<T>, op: Op<T>)
        = (&mut [], op).writing(buffer);
    fn reduce_scatter_uneven(
        input: &'a impl DeviceBuffer<T>, counts: &'a [usize], output: &'a mut impl DeviceBufferMut<T>, op: Op<T>
    ) = (&[], counts, &mut [], op).reading(input).writing(output);
    fn broadcast(input: &'a impl DeviceBuffer<T>, output: &'a mut impl DeviceBufferMut<T>, root: usize)
        = (&[], &mut [], root).reading(input).writing(output);
    fn broadcast_in_place(buffer: &'a mut impl DeviceBufferMut<T>, root: usize)
        = (&mut [], root).writing(buffer);
    fn reduce(input: &'a impl DeviceBuffer<T>, output: &'a mut impl DeviceBufferMut<T>, op: Op<T>, root: usize)
        = (&[], &mut [], op, root).reading(input).writing(output);
    fn reduce_in_place(buffer: &'a mut impl DeviceBufferMut<T>, op: Op<T>, root: usize)
        = (&mut [], op, root).writing(buffer);
    fn custom(name: &'a str, input: &'a impl DeviceBuffer<T>, output: &'a mut impl DeviceBufferMut<T>)
        = (name, &[], &mut []).reading(input).writing(output);
    fn custom_reduce(name: &'a str, input: &'a impl DeviceBuffer<T>, output: &'a mut impl DeviceBufferMut<T>, op: Op<T>)
        = (name, &[], &mut [], op).reading(input).writing(output);
    fn send(input: &'a impl DeviceBuffer<T>, peer: usize)
        = (&[], peer).reading(input);
    fn recv(output: &'a mut impl DeviceBufferMut<T>, peer: usize)
        = (&mut [], peer).writing(output);
    fn all_to_all(input: &'a impl DeviceBuffer<T>, output: &'a mut impl DeviceBufferMut<T>)
        = (&[], &mut []).reading(input).writing(output);
    fn all_to_all_uneven(
        input: &'a impl DeviceBuffer<T>, input_counts: &'a [usize],
        output: &'a mut impl DeviceBufferMut<T>, output_counts: &'a [usize]
    ) = (&[], input_counts, &mut [], output_counts).reading(input).writing(output);
    fn all_to_all_ranges(
        input: &'a impl DeviceBuffer<T>, input_ranges: &'a [Range<usize>],
        output: &'a mut impl DeviceBufferMut<T>, output_ranges: &'a [Range<usize>]
    ) = (&[], input_ranges, &mut [], output_ranges).reading(input).writing(output);
    fn gather(input: &'a impl DeviceBuffer<T>, output: &'a mut impl DeviceBufferMut<T>, root: usize)
        = (&[], &mut [], root).reading(input).writing(output);
    fn gather_uneven(
        input: &'a impl DeviceBuffer<T>, output: &'a mut impl DeviceBufferMut<T>, counts: &'a [usize], root: usize
    ) = (&[], &mut [], counts, root).reading(input).writing(output);
    fn scatter(input: &'a impl DeviceBuffer<T>, output: &'a mut impl DeviceBufferMut<T>, root: usize)
        = (&[], &mut [], root).reading(input).writing(output);
    fn scatter_uneven(
        input: &'a impl DeviceBuffer<T>, counts: &'a [usize], output: &'a mut impl DeviceBufferMut<T>, root: usize
    ) = (&[], counts, &mut [], root).reading(input).writing(output);
}
