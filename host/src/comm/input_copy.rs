//! Runs a call in place that cannot run so, on a copy of its input: an all-to-all, or one whose algorithm is
//! `out_of_place_only`.
//!
//! Some ranks of a call may be in place and others not, so a plan cannot depend on that.

use roundel_device::arch::cpu::registration::Span;
use roundel_transports::DefaultFloatMode;

use super::rank::{AnyEngine, with_engine};
use super::{Rank, group};
use crate::backend::cuda::{StreamMemory, device_span};
use crate::call::Operation;
use crate::{Call, Result};

#[allow(dead_code, reason = "it only owns the memory")]
enum InputCopy {
    Host(Vec<u8>),
    Gpu(StreamMemory),
}

/// Runs or enqueues a group, some of whose calls [may need a copy](Rank::may_copy_input).
#[cold]
pub(super) fn run<'a>(calls: &mut dyn Iterator<Item = (&'a Rank, &'a Call<'a>)>) -> Result<()> {
    // It plans calls.
    let _mode = DefaultFloatMode::enter();
    let (mut apart, mut copies) = (Vec::new(), Vec::new());
    for (rank, call) in calls {
        let mut call = call.recast(call.operation, [call.buffers.input, call.buffers.output]);
        if let Some([input, output]) = rank.clashing_buffers(&call) {
            // SAFETY: the input and the stream are a live call's, and the copies outlive the launch.
            let (owner, copy) = unsafe { rank.copy_input(&call, input) }?;
            (call.buffers.input, call.buffers.output) = (copy, output);
            call.buffers.in_place = false;
            copies.push(owner);
        }
        apart.push((rank, call));
    }
    group::run_as_given(apart.iter().map(|(rank, call)| (*rank, call)))
}

impl Rank {
    #[inline(always)]
    pub(super) fn may_copy_input(&self, call: &Call<'_>) -> bool {
        call.buffers.in_place
            && (self.has_out_of_place_only.get()
                || matches!(call.operation, Operation::AllToAll { .. }))
    }

    /// The input and the output, if the one must be copied. A wrong call is left to be refused when it runs.
    fn clashing_buffers(&self, call: &Call<'_>) -> Option<[Span; 2]> {
        match call.operation {
            _ if !self.may_copy_input(call) => None,
            Operation::AllToAll { .. } => Some([call.buffers.input, call.buffers.output]),
            _ => with_engine!(self.engine.borrow_mut(), engine => engine.clashing_buffers(call)),
        }
    }

    /// # Safety
    ///
    /// `input` is part of the call's. The copy lives until the call has run or been enqueued.
    unsafe fn copy_input(&self, call: &Call<'_>, input: Span) -> Result<(InputCopy, Span)> {
        let Some(context) = self.context() else {
            // SAFETY: the caller's promise.
            let mut bytes =
                unsafe { std::slice::from_raw_parts(input.start(), input.size()) }.to_vec();
            let copy = Span::new(bytes.as_mut_ptr(), bytes.len());
            return Ok((InputCopy::Host(bytes), copy));
        };
        // SAFETY: the stream is the call's, and is made to wait for it.
        let memory = unsafe { StreamMemory::new(context, call.stream.handle, input.size()) }?;
        let copy = device_span(memory.address, input.size());
        // The rank sends the input to itself, since the driver's own copy can hold up other streams' kernels.
        let mut ends = [
            Call::send::<u8>(&[], self.rank()),
            Call::recv::<u8>(&mut [], self.rank()),
        ];
        (ends[0].buffers.input, ends[1].buffers.output) = (input, copy);
        ends.iter_mut().for_each(|end| end.stream = call.stream);
        self.run_all(&ends).map(|()| (InputCopy::Gpu(memory), copy))
    }
}
