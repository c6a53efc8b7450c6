//! Starts ranks whose calls come from another language.

use std::sync::Arc;

use roundel::cuda::cudarc::driver::CudaContext;
use roundel::raw::Rank;
use roundel::{Config, Result, UniqueId};

use crate::gpu;

/// Where a rank's buffers lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// In host memory.
    Host,
    /// On the GPU with this ordinal.
    Gpu(usize),
}

fn foreign(config: &Config) -> Config {
    // SAFETY: a `Rank` has no typed calls.
    unsafe { config.clone().foreign() }
}

impl Place {
    fn context(self) -> Option<Result<Arc<CudaContext>>> {
        match self {
            Self::Host => None,
            Self::Gpu(ordinal) => Some(gpu::context(ordinal)),
        }
    }

    /// Joins a job with a rank here.
    pub fn init_rank(
        self,
        config: &Config,
        id: &UniqueId,
        rank: usize,
        ranks: usize,
    ) -> Result<Rank> {
        let context = self.context().transpose()?;
        let made = Rank::init_rank(&foreign(config), context.as_ref(), id, rank, ranks)?;
        tracing::info!(rank, ranks, place = ?self, "joined");
        Ok(made)
    }

    /// Joins the job of the launcher that started this process, with a rank here.
    pub fn init_from_launcher(self, config: &Config) -> Result<Rank> {
        let config = foreign(config);
        match self.context().transpose()? {
            None => config.init_from_launcher().map(Rank::from),
            Some(context) => config
                .init_from_launcher_cuda(Some(&context))
                .map(Rank::from),
        }
    }

    /// Makes a rank in each place. They are all the host, or all GPUs.
    pub fn init_all(places: &[Self], config: &Config) -> Result<Vec<Rank>> {
        let contexts = places.iter().filter_map(|place| place.context());
        let made = Rank::init_all(
            &foreign(config),
            &contexts.collect::<Result<Vec<_>>>()?,
            places.len(),
        )?;
        tracing::info!(ranks = places.len(), ?places, "joined");
        Ok(made)
    }
}
