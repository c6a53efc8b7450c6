//! Every rank of a job, on either backend, driven by one thread.

use std::sync::Arc;

use roundel::cuda::cudarc::driver::{CudaStream, DeviceRepr};
use roundel::{Call, Codec, Communicator, Config, Element, Group, Op, Protocol, Summation, cuda};

/// How a reduction runs.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs, reason = "the others are a call's")]
pub struct How {
    /// A reduce-scatter, and not an all-reduce.
    pub scatters: bool,
    /// The root of a reduce, and not an all-reduce.
    pub root: Option<usize>,
    /// The elements by which the buffers miss the start of their memory.
    pub offset: usize,
    pub summation: Summation,
    pub algorithm: Option<&'static str>,
    pub protocol: Option<Protocol>,
    pub channels: Option<usize>,
    pub codec: Option<Codec>,
}

/// Makes the same call with either backend's `Call`.
macro_rules! call {
    ($backend:ty, $how:expr, $input:expr, $output:expr, $op:expr $(, $stream:expr)?) => {{
        let mut call = match ($how.scatters, $how.root) {
            (true, _) => <$backend>::reduce_scatter($input, $output, $op $(, $stream)?),
            (_, Some(root)) => <$backend>::reduce($input, $output, $op, root $(, $stream)?),
            _ => <$backend>::all_reduce($input, $output, $op $(, $stream)?),
        };
        if let Some(name) = $how.algorithm {
            call = call.algorithm(name);
        }
        if let Some(protocol) = $how.protocol {
            call = call.protocol(protocol);
        }
        if let Some(channels) = $how.channels {
            call = call.channels(channels);
        }
        if let Some(codec) = $how.codec {
            call = call.codec(codec);
        }
        call.summation($how.summation)
    }};
}

/// In rank order.
#[allow(missing_docs, reason = "the names are the backends'")]
pub enum Ranks {
    Cpu(Vec<Communicator>),
    Gpus(Vec<(cuda::Communicator, Arc<CudaStream>)>),
}

impl Ranks {
    /// On the CPU.
    pub fn on_cpu(config: &Config, ranks: usize) -> Self {
        Self::Cpu(config.init_all(ranks).unwrap())
    }

    /// Taking the devices in turn.
    pub fn on_gpus(config: &Config, ranks: usize) -> Self {
        let devices = cuda::device_count().unwrap();
        let contexts = (0..ranks).map(|rank| cuda::context(rank % devices).unwrap());
        let comms = config.init_all_cuda(&Vec::from_iter(contexts)).unwrap();
        let with_stream = |comm: cuda::Communicator| {
            let stream = comm.context().new_stream().unwrap();
            (comm, stream)
        };
        Self::Gpus(comms.into_iter().map(with_stream).collect())
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        match self {
            Self::Cpu(comms) => comms.len(),
            Self::Gpus(comms) => comms.len(),
        }
    }

    /// Checks every bit that every rank gets of `expected`, the reduction of the inputs.
    #[track_caller]
    pub fn assert_reduces<T: Element + DeviceRepr>(
        &self,
        how: How,
        op: Op<T>,
        inputs: &[Vec<T>],
        expected: &[T],
    ) {
        let count = expected.len() / if how.scatters { self.count() } else { 1 };
        let bits = |value: &T| bytemuck::bytes_of(value).to_vec();
        for (rank, output) in self.reduce(how, op, inputs, count).iter().enumerate() {
            if how.root.is_some_and(|root| root != rank) {
                continue;
            }
            let start = if how.scatters { rank * count } else { 0 };
            let wrong = (start..).zip(&output[how.offset..]).find(|&(at, found)| {
                bytemuck::bytes_of(found) != bytemuck::bytes_of(&expected[at])
            });
            if let Some((at, found)) = wrong {
                let operands = Vec::from_iter(inputs.iter().map(|input| bits(&input[at])));
                panic!(
                    "element {at} on rank {rank} is {:?}, not {:?}, from {operands:?}, with {how:?}",
                    bits(found),
                    bits(&expected[at])
                );
            }
        }
    }

    /// Each rank's output, which starts at the offset.
    pub fn reduce<T: Element + DeviceRepr>(
        &self,
        how: How,
        op: Op<T>,
        inputs: &[Vec<T>],
        count: usize,
    ) -> Vec<Vec<T>> {
        let mut poison = T::zeroed();
        bytemuck::bytes_of_mut(&mut poison).fill(0xa5);
        let shifted = |input: &Vec<T>| [&vec![poison; how.offset], &input[..]].concat();
        let inputs = Vec::from_iter(inputs.iter().map(shifted));
        let mut outputs = vec![vec![poison; how.offset + count]; self.count()];
        match self {
            Self::Cpu(comms) => {
                let mut group = Group::new();
                for ((comm, input), output) in comms.iter().zip(&inputs).zip(&mut outputs) {
                    let (input, output) = (&input[how.offset..], &mut output[how.offset..]);
                    group.push(comm, call!(Call, how, input, output, op));
                }
                group.run().unwrap();
                outputs
            }
            Self::Gpus(comms) => {
                let upload = |buffers: &[Vec<T>]| {
                    let copies = comms.iter().zip(buffers);
                    Vec::from_iter(
                        copies.map(|((_, stream), buffer)| stream.clone_htod(buffer).unwrap()),
                    )
                };
                let (inputs, mut outputs) = (upload(&inputs), upload(&outputs));
                let buffers = inputs.iter().zip(&mut outputs);
                let mut views = Vec::from_iter(buffers.map(|(input, output)| {
                    (input.slice(how.offset..), output.slice_mut(how.offset..))
                }));
                let mut group = cuda::Group::new();
                for ((comm, stream), (input, output)) in comms.iter().zip(&mut views) {
                    group.push(comm, call!(cuda::Call, how, input, output, op, stream));
                }
                group.run().unwrap();
                drop(views);
                let download =
                    |((comm, stream), output): (&(cuda::Communicator, Arc<CudaStream>), _)| {
                        comm.synchronize().unwrap();
                        stream.clone_dtoh(output).unwrap()
                    };
                comms.iter().zip(&outputs).map(download).collect()
            }
        }
    }
}
