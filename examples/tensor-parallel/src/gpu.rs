//! One token on a GPU, captured once as a graph.

use std::sync::Arc;

use anyhow::{Context, Result};
use roundel::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use roundel::cuda::cudarc::driver::{CudaGraph, CudaSlice, CudaStream};
use roundel::{Communicator, Op, UniqueId, bf16, cuda};

use crate::kernel::Kernel;
use crate::model::{HIDDEN, Matrix, SPLIT, Shard, Trace};
use crate::norm::ADD_AND_NORMALISE;

/// Its fields are dropped in order, and each may use those after it.
pub struct Gpu {
    graph: CudaGraph,
    comm: cuda::Communicator,
    model: Model,
}

impl Gpu {
    /// `host` joins the same ranks on the CPU.
    pub fn new(host: &Communicator, shard: &Shard) -> Result<Self> {
        let (rank, ranks) = (host.rank(), host.ranks());
        let context = cuda::context(rank % cuda::device_count()?)?;
        // SAFETY: one stream orders every use of this rank's buffers. A capture cannot wait for cudarc's events.
        unsafe { context.disable_event_tracking() };
        let mut model = Model::upload(context.new_stream()?, shard)?;

        let mut id = UniqueId::local()?.to_bytes();
        host.broadcast_in_place(&mut id, 0)?;
        let comm =
            cuda::Communicator::init_rank(&context, &UniqueId::from_bytes(&id)?, rank, ranks)?;

        // SAFETY: `Self` keeps the communicator and the buffers for as long as the graph, all on one stream.
        unsafe { comm.allow_capture() };
        let stream = Arc::clone(&model.stream);
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let enqueued = model.enqueue(&comm);
        let graph = stream.end_capture(CUgraphInstantiate_flags(0));
        enqueued?;
        let graph = graph?.context("the capture gave no graph")?;
        graph.upload()?;
        stream.synchronize()?;

        // Setting up can wait for the kernels on a GPU, so ranks that share one must all finish before any starts.
        host.barrier()?;
        Ok(Self { graph, comm, model })
    }

    pub fn name(&self) -> Result<String> {
        Ok(self.comm.context().name()?)
    }

    pub fn forward(&mut self, input: &[bf16]) -> Result<Trace> {
        let model = &mut self.model;
        model.stream.memcpy_htod(input, &mut model.input)?;
        self.graph.launch()?;
        // Unlike waiting for the stream, this reports a collective that failed.
        self.comm.synchronize()?;
        let states = model.layers.iter().map(|layer| &layer.state);
        let copies = (states.chain([&model.logits])).map(|slice| model.stream.clone_dtoh(slice));
        let trace = copies.collect::<Result<_, _>>()?;
        model.stream.synchronize()?;
        Ok(trace)
    }
}

struct Layer {
    up: CudaSlice<bf16>,
    down: CudaSlice<bf16>,
    state: CudaSlice<bf16>,
}

/// A shard and its activations, in device memory.
struct Model {
    kernel: Kernel,
    input: CudaSlice<bf16>,
    layers: Vec<Layer>,
    head: CudaSlice<bf16>,
    /// This rank's part of a layer's width, and at last of the logits.
    own: CudaSlice<bf16>,
    /// A layer's output, before its norm.
    sum: CudaSlice<bf16>,
    logits: CudaSlice<bf16>,
    stream: Arc<CudaStream>,
}

impl Model {
    fn upload(stream: Arc<CudaStream>, shard: &Shard) -> Result<Self> {
        let copy = |matrix: &Matrix| stream.clone_htod(&matrix.weights);
        let layer = |[up, down]: &[Matrix; 2]| {
            Ok(Layer {
                up: copy(up)?,
                down: copy(down)?,
                state: stream.alloc_zeros(HIDDEN)?,
            })
        };
        Ok(Self {
            kernel: Kernel::load(&stream)?,
            input: stream.alloc_zeros(HIDDEN)?,
            layers: shard.layers.iter().map(layer).collect::<Result<_>>()?,
            head: copy(&shard.head)?,
            own: stream.alloc_zeros(shard.head.rows)?,
            sum: stream.alloc_zeros(HIDDEN)?,
            logits: stream.alloc_zeros(SPLIT)?,
            stream,
        })
    }

    fn enqueue(&mut self, comm: &cuda::Communicator) -> Result<()> {
        let mut previous = &self.input;
        for Layer { up, down, state } in &mut self.layers {
            self.kernel.multiply(&mut self.own, up, previous)?;
            self.kernel.multiply(&mut self.sum, down, &self.own)?;
            let call = cuda::Call::all_reduce_in_place(&mut self.sum, Op::Sum, &self.stream);
            let call = call
                .epilogue(ADD_AND_NORMALISE, HIDDEN)
                .tensor("residual", previous);
            comm.run(call.tensor_mut("output", state))?;
            previous = state;
        }
        self.kernel.multiply(&mut self.own, &self.head, previous)?;
        Ok(comm.all_gather(&self.own, &mut self.logits, &self.stream)?)
    }
}
