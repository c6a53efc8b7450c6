//! Collectives, on either backend.

use std::sync::Mutex;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use roundel::{AbortHandle, DataType, ErrorKind, UniqueId};
use roundel_foreign::{Buffer, Failure, Operation, Place, RawCall, Reduction};

use crate::{config, lock, raise};

/// The package's `Call`.
#[derive(FromPyObject)]
struct Call(
    PyBackedStr,
    PyBackedStr,
    (usize, usize),
    (usize, usize),
    usize,
    PyBackedStr,
    u64,
    Option<[Vec<usize>; 2]>,
);

impl Call {
    fn resolve(self, stream: usize) -> Result<RawCall, Failure> {
        let Self(operation, data_type, input, output, root, reduction, factor, counts) = self;
        let unknown =
            |name: &str| Failure::invalid(format!("`{name}` is not known to the native module"));
        let [input, output] = [input, output].map(|(address, len)| Buffer { address, len });
        Ok(RawCall {
            operation: match &*operation {
                "all_reduce" => Operation::AllReduce,
                "reduce" => Operation::Reduce { root },
                "broadcast" => Operation::Broadcast { root },
                "all_gather" => Operation::AllGather,
                "reduce_scatter" => Operation::ReduceScatter,
                "all_to_all" => Operation::AllToAll { counts },
                "gather" => Operation::Gather { root },
                "scatter" => Operation::Scatter { root },
                "barrier" => Operation::Barrier,
                other => return Err(unknown(other)),
            },
            data_type: *(DataType::ALL
                .iter()
                .find(|known| known.name() == &*data_type))
            .ok_or_else(|| unknown(&data_type))?,
            reduction: match &*reduction {
                "SUM" => Reduction::Sum,
                "PRODUCT" => Reduction::Prod,
                "MAX" => Reduction::Max,
                "MIN" => Reduction::Min,
                "AVG" => Reduction::Avg,
                "PREMUL_SUM" => Reduction::PreMulSumAt(factor as usize),
                other => return Err(unknown(other)),
            },
            input,
            output,
            stream,
        })
    }
}

/// One rank, on the host or on a GPU. Every method that can wait releases the GIL.
#[pyclass(frozen)]
pub struct Rank {
    rank: Mutex<Option<roundel_foreign::Rank>>,
    abort: AbortHandle,
}

impl Rank {
    fn with(
        &self,
        python: Python<'_>,
        work: impl FnOnce(&roundel_foreign::Rank) -> Result<(), Failure> + Send,
    ) -> PyResult<()> {
        let closed = || Failure::new(ErrorKind::Aborted, "the process group has been destroyed");
        python
            .detach(|| work(lock(&self.rank).as_ref().ok_or_else(closed)?))
            .map_err(raise)
    }
}

#[pymethods]
impl Rank {
    #[new]
    fn new(
        python: Python<'_>,
        id: &[u8],
        rank: usize,
        ranks: usize,
        timeout: Duration,
        gpu: Option<usize>,
    ) -> PyResult<Self> {
        let (id, place) = (
            UniqueId::from_bytes(id).map_err(raise)?,
            gpu.map_or(Place::Host, Place::Gpu),
        );
        let joined = python
            .detach(|| roundel_foreign::Rank::init_rank(place, &config(timeout), &id, rank, ranks));
        let rank = joined.map_err(raise)?;
        Ok(Self {
            abort: rank.abort_handle(),
            rank: Mutex::new(Some(rank)),
        })
    }

    fn run(
        &self,
        python: Python<'_>,
        calls: Vec<Call>,
        stream: usize,
        timeout: Duration,
    ) -> PyResult<()> {
        let calls = calls.into_iter().map(|call| call.resolve(stream));
        let calls = calls.collect::<Result<Vec<_>, _>>().map_err(raise)?;
        self.with(python, |rank| {
            rank.set_timeout(timeout);
            // SAFETY: the package holds each tensor until its call has ended; on a GPU, in the order of the stream.
            unsafe { roundel_foreign::run(&Vec::from_iter(calls.iter().map(|call| (rank, call)))) }
        })
    }

    fn check(&self) -> PyResult<()> {
        self.abort.error().map_or(Ok(()), |error| Err(raise(error)))
    }

    fn synchronize(&self, python: Python<'_>) -> PyResult<()> {
        self.with(python, |rank| rank.synchronize())
    }

    fn abort(&self, python: Python<'_>) {
        python.detach(|| self.abort.abort());
    }

    fn destroy(&self, python: Python<'_>) -> PyResult<()> {
        python
            .detach(|| {
                lock(&self.rank)
                    .take()
                    .map_or(Ok(()), |rank| rank.destroy())
            })
            .map_err(raise)
    }
}
