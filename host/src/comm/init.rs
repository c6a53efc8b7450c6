//! How ranks start: all in one process, each by an id, or as the survivors of a fault.

use std::sync::Arc;

use cudarc::driver::CudaContext;
use roundel_transports::{Endpoint, Fault, InitParams, LocalDevice};

use super::Rank;
use super::rank::{AnyEngine, with_engine};
use crate::backend::Backend;
use crate::backend::cuda::{Resources, Visit, device_count};
use crate::plan::BackendKind;
use crate::{Config, Error, Result, UniqueId};

/// A rank's GPU, or `None` for the CPU.
pub(super) type Gpu<'a> = Option<&'a Arc<CudaContext>>;

pub(super) fn backend_of(gpu: Gpu<'_>) -> BackendKind {
    gpu.map_or(BackendKind::Cpu, |_| BackendKind::Cuda)
}

#[allow(missing_docs, reason = "each is the communicators' method of its name")]
impl Rank {
    /// Makes every rank in this process: one in each context, or with none, `ranks` on the CPU.
    pub fn init_all(
        config: &Config,
        contexts: &[Arc<CudaContext>],
        ranks: usize,
    ) -> Result<Vec<Self>> {
        if !contexts.is_empty() && contexts.len() != ranks {
            return Err(Error::invalid(
                "a job's ranks are all on GPUs, or all on the CPU",
            ));
        }
        let params = config.params_for_rank(backend_of(contexts.first()), 0, ranks)?;
        let _visit = contexts.first().map(|_| Visit::begin());
        let gpus = Vec::from_iter((0..ranks).map(|rank| contexts.get(rank)));
        Self::start(config, &gpus, |devices| Endpoint::all(devices, &params))
    }

    pub fn init_rank(
        config: &Config,
        gpu: Gpu<'_>,
        id: &UniqueId,
        rank: usize,
        ranks: usize,
    ) -> Result<Self> {
        let params = config.params_for_rank(backend_of(gpu), rank, ranks)?;
        let join = |id: &UniqueId| Self::join(config, gpu, id, rank, &params);
        match id.is_fixed() {
            true => id.complete(rank, &params, join),
            false => join(id),
        }
    }

    pub(super) fn join(
        config: &Config,
        gpu: Gpu<'_>,
        id: &UniqueId,
        rank: usize,
        params: &InitParams,
    ) -> Result<Self> {
        let _visit = gpu.map(|_| Visit::begin());
        let connect =
            |devices: &[LocalDevice]| Ok(vec![Endpoint::join(id.0, rank, &devices[0], params)?]);
        let joined = Self::start(config, &[gpu], connect)?.remove(0);
        joined.on_gpu(|cuda| cuda.await_neighbours()).transpose()?;
        Ok(joined)
    }

    pub fn shrink(self, without: &[usize]) -> Result<(Self, Vec<usize>)> {
        let state = with_engine!(self.engine.borrow_mut(), engine => {
            engine.backend.endpoint().shrink_state(without, || engine.backend.is_done())
        });
        // To shrink is to give up the calls that are left.
        drop(self.synchronize());
        let (config, context) = (self.config.for_survivors(), self.context().cloned());
        let (gpu, mut survivors) = (context.as_ref(), Vec::new());
        let _visit = gpu.map(|_| Visit::begin());
        drop(self);

        let state = state.map_err(Error::from_fault)?;
        let params = |ranks| {
            (config.params(backend_of(gpu), ranks))
                .map_err(|error| Fault::new(error.kind(), error.to_string()))
        };
        let regroup = |devices: &[LocalDevice]| {
            let endpoint;
            (endpoint, survivors) = state.regroup(&devices[0], params)?;
            Ok(vec![endpoint])
        };
        let shrunk = Self::start(&config, &[gpu], regroup)?.remove(0);
        // Should a rank be lost meanwhile, the others need this one's communicator to shrink again.
        drop(shrunk.on_gpu(|cuda| cuda.await_neighbours()));
        Ok((shrunk, survivors))
    }

    /// Readies the ranks' devices, has `connect` give each an endpoint, and makes their backends.
    fn start(
        config: &Config,
        gpus: &[Gpu<'_>],
        connect: impl FnOnce(&[LocalDevice]) -> Result<Vec<Endpoint>, Fault>,
    ) -> Result<Vec<Self>> {
        let mut resources = Vec::new();
        for context in gpus.iter().flatten() {
            device_count()?;
            resources.push(Resources::new(context).map_err(Error::from_fault)?);
        }
        let device = |index| {
            (resources.get(index)).map_or_else(LocalDevice::host, |own: &Resources| {
                own.local_device.clone()
            })
        };
        let endpoints =
            connect(&Vec::from_iter((0..gpus.len()).map(device))).map_err(Error::from_fault)?;
        if !resources.is_empty() {
            Resources::add_switches(&mut resources, &endpoints)?;
        }
        let mut resources = resources.into_iter();
        (endpoints.into_iter())
            .map(|endpoint| Self::new(resources.next(), endpoint, config))
            .collect()
    }
}
