//! One call with its buffers, which can be timed or checked.

use std::ops::Range;
use std::time::{Duration, Instant};

use bytemuck::{cast_slice, cast_slice_mut};

use super::memory::Memory;
use super::rendezvous::Rendezvous;
use super::{Benchmark, Sweep};
use crate::backend::cuda::Replay;
use crate::tools::harness::Harness;
use crate::tools::oracle::{Oracle, Random};
use crate::tools::tensors::Tensors;
use crate::{Call, Element, Op, Plan, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Placement {
    OutOfPlace,
    InPlace,
}

pub(super) struct Trial<'a, T> {
    sweep: &'a Sweep,
    harness: &'a Harness<'a>,
    oracle: &'a Oracle,
    placement: Placement,
    op: Op<T>,
    root: usize,
    /// Empty in place.
    pub input: &'a mut [T],
    /// In place, the one buffer.
    pub output: &'a mut [T],
    tensors: Option<&'a mut Tensors>,
    /// Where the input is, in bytes of the buffer that holds it.
    source: Range<usize>,
    /// Where the result goes, in bytes of `output`.
    result: Range<usize>,
}

impl<'a, T: Element> Trial<'a, T> {
    pub(super) fn new(
        sweep: &'a Sweep,
        harness: &'a Harness<'a>,
        oracle: &'a Oracle,
        placement: Placement,
        memory: &'a mut Memory,
    ) -> Self {
        let (workload, rank) = (oracle.workload(), harness.rank);
        let (mut source, mut result) = (0..oracle.input_len(rank), 0..oracle.output_len(rank));
        let (input_len, output_len) = match placement {
            Placement::OutOfPlace => (source.end, result.end),
            Placement::InPlace => {
                let own_block = rank * workload.block_len()..(rank + 1) * workload.block_len();
                match sweep.benchmark {
                    Benchmark::AllGather => source = own_block,
                    Benchmark::ReduceScatter => result = own_block,
                    _ => {}
                }
                (0, source.end.max(result.end))
            }
        };
        let (input, output, mut tensors) = memory.parts();
        if let Some(tensors) = &mut tensors {
            tensors.lay_out(workload.count, 0);
        }
        Self {
            sweep,
            harness,
            oracle,
            placement,
            op: oracle.op(rank),
            root: workload.root,
            input: cast_slice_mut(&mut input[..input_len]),
            output: cast_slice_mut(&mut output[..output_len]),
            tensors,
            source,
            result,
        }
    }

    /// The call; for a send and a receive, the send and then the receive.
    #[inline(always)]
    fn calls(&mut self) -> (Call<'_>, Option<Call<'_>>) {
        use Placement::{InPlace, OutOfPlace};

        let (sweep, op, root) = (self.sweep, self.op, self.root);
        let (input, output) = (&*self.input, &mut *self.output);
        let call = match (sweep.benchmark, self.placement) {
            (Benchmark::AllReduce, OutOfPlace) => Call::all_reduce(input, output, op),
            (Benchmark::AllReduce, InPlace) => Call::all_reduce_in_place(output, op),
            (Benchmark::AllGather, OutOfPlace) => Call::all_gather(input, output),
            (Benchmark::AllGather, InPlace) => Call::all_gather_in_place(output),
            (Benchmark::ReduceScatter, OutOfPlace) => Call::reduce_scatter(input, output, op),
            (Benchmark::ReduceScatter, InPlace) => Call::reduce_scatter_in_place(output, op),
            (Benchmark::Broadcast, OutOfPlace) => Call::broadcast(input, output, root),
            (Benchmark::Broadcast, InPlace) => Call::broadcast_in_place(output, root),
            (Benchmark::Reduce, OutOfPlace) => Call::reduce(input, output, op, root),
            (Benchmark::Reduce, InPlace) => Call::reduce_in_place(output, op, root),
            (Benchmark::AllToAll, _) => Call::all_to_all(input, output),
            (Benchmark::Gather, _) => Call::gather(input, output, root),
            (Benchmark::Scatter, _) => Call::scatter(input, output, root),
            // The sweep names the algorithm.
            (Benchmark::Custom, _) => Call::custom("", input, output),
            (Benchmark::CustomReduce, _) => Call::custom_reduce("", input, output, op),
            (Benchmark::SendRecv, _) => {
                let (rank, ranks) = (self.harness.rank, self.harness.ranks);
                let send = Call::send(input, (rank + 1) % ranks);
                let receive = Call::recv(output, (rank + ranks - 1) % ranks);
                return (sweep.force(send), Some(sweep.force(receive)));
            }
        };
        match &mut self.tensors {
            Some(tensors) => (tensors.give(sweep.force(call)), None),
            None => (sweep.force(call), None),
        }
    }

    pub(super) fn plan(&mut self) -> Result<Option<Plan>> {
        let harness = self.harness;
        harness.comm().plan(&self.calls().0)
    }

    #[inline]
    pub(super) fn run(&mut self) -> Result<()> {
        let harness = self.harness;
        match self.calls() {
            (call, None) => harness.run(call),
            (send, Some(receive)) => Harness::run_together([(harness, send), (harness, receive)]),
        }
    }

    /// Writes the input, and spoils every element of the result that is not also input.
    pub(super) fn fill(&mut self) -> Result<()> {
        let (rank, output) = (self.harness.rank, cast_slice_mut(self.output));
        self.oracle.poison(rank, &mut output[self.result.clone()]);
        let holder = match self.placement {
            Placement::OutOfPlace => cast_slice_mut(self.input),
            Placement::InPlace => output,
        };
        self.oracle.fill(rank, &mut holder[self.source.clone()]);
        if let Some(tensors) = &mut self.tensors {
            tensors.draw(&mut Random::new(self.oracle.workload().seed, rank as u64));
            self.harness.upload(tensors.used())?;
        }
        self.harness.upload(cast_slice(self.input))?;
        self.harness.upload(cast_slice(self.output))
    }

    /// Waits for the call, and brings its buffers to the host.
    pub(super) fn collect(&mut self) -> Result<()> {
        self.harness.finish()?;
        if let Some(tensors) = &mut self.tensors {
            self.harness.download(tensors.used())?;
        }
        self.harness.download(cast_slice_mut(self.input))?;
        self.harness.download(cast_slice_mut(self.output))
    }

    /// The wrong elements of the result, and those of the input that the call had no right to change.
    pub(super) fn count_wrong(&self) -> u64 {
        let (oracle, rank, output) = (self.oracle, self.harness.rank, cast_slice(self.output));
        let (holder, kept) = match self.placement {
            Placement::OutOfPlace => (cast_slice(self.input), [self.source.clone(), 0..0]),
            Placement::InPlace => (
                output,
                [0..self.result.start, self.result.end..output.len()],
            ),
        };
        let inputs = kept.map(|bytes| oracle.check_input(rank, holder, bytes));
        let result = oracle.check(rank, &output[self.result.clone()]);
        let mut count = 0;
        for wrong in inputs.into_iter().chain([result]).filter_map(Result::err) {
            tracing::error!(rank, placement = ?self.placement, workload = ?oracle.workload(), %wrong);
            count += wrong.count as u64;
        }
        count
    }

    pub(super) fn save_tensors(&mut self) -> Option<Vec<u64>> {
        self.tensors.as_mut().map(|tensors| tensors.save())
    }

    /// Counts an epilogue that is wrong as one element.
    pub(super) fn count_wrong_tensors(&mut self, saved: Option<Vec<u64>>) -> u64 {
        let result = &cast_slice(self.output)[self.result.clone()];
        let checked =
            (self.tensors.as_mut().zip(saved)).map(|(tensors, saved)| tensors.check(saved, result));
        let wrong = checked.and_then(Result::err);
        (wrong.inspect(|wrong| tracing::error!(rank = self.harness.rank, wrong)))
            .is_some()
            .into()
    }

    /// Fills the buffers for timing, and makes the untimed calls.
    pub(super) fn warm_up(&mut self) -> Result<()> {
        self.fill()?;
        // In place, each result is the next input. Other floats would drift into subnormals or infinities, on
        // which arithmetic can take longer.
        if self.placement == Placement::InPlace
            && self.sweep.benchmark.reduces()
            && T::DATA_TYPE.is_float()
        {
            self.output.fill(T::zeroed());
            self.harness.upload(cast_slice(self.output))?;
        }
        (0..self.sweep.warm_ups).try_for_each(|_| self.run())?;
        self.harness.finish()
    }

    /// How long all the timed calls take on this rank.
    pub(super) fn time(&mut self, threads: Option<&Rendezvous>) -> Result<Duration> {
        self.warm_up()?;
        let (harness, calls, launches) = (
            self.harness,
            self.sweep.iterations,
            self.sweep.graph_launches,
        );
        let Some(mirrors) = harness.mirrors.as_ref().filter(|_| launches > 0) else {
            return self.time_calls(calls);
        };
        // A plan may not load or connect in a capture, if ranks share a GPU.
        self.run().and_then(|()| harness.barrier())?;
        // SAFETY: the buffers are borrowed for longer than this function, which waits for the launches.
        let replay = unsafe {
            Replay::capture(mirrors, || {
                harness
                    .comm()
                    .while_capturing(|| (0..calls).try_for_each(|_| self.run()))
            })
        }?;
        // The emulator's clock starts when a thread first waits, so by then every rank must have enqueued its work.
        threads.inspect(|threads| threads.wait());
        let launched = replay.launch(launches);
        threads.inspect(|threads| threads.wait());
        let elapsed = harness.finish().and_then(|()| replay.elapsed());
        launched.and(elapsed)
    }

    pub(super) fn time_calls(&mut self, calls: usize) -> Result<Duration> {
        self.harness.barrier()?;
        let start = Instant::now();
        for _ in 0..calls {
            self.run()?;
        }
        self.harness.finish()?;
        Ok(start.elapsed())
    }
}
