//! Joining the job that `mpirun`, `srun` or `torchrun` has started.

mod detect;
mod fixed;
mod hostlist;
mod root;
mod secret;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::CudaContext;
use roundel_settings::Variables;
use roundel_transports::{Directory, JobId};

use self::detect::Kind;
use self::root::Root;
use super::init::{Gpu, backend_of};
use super::{Rank, cuda};
use crate::{Communicator, Config, Error, Result, UniqueId};

/// How often this process has joined. All ranks count alike, so each communicator gets its own id.
static JOINS: AtomicU64 = AtomicU64::new(0);

/// This process's place in a launcher's job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launcher {
    kind: Kind,
    rank: usize,
    ranks: usize,
    local_rank: usize,
    is_on_one_machine: bool,
}

impl Launcher {
    /// The innermost launcher that the environment shows, if any. A missing or bad variable is an error.
    pub fn detect() -> Result<Option<Self>> {
        detect::detect(Variables::REAL)
    }

    /// `mpirun`, `srun` or `torchrun`.
    pub fn name(&self) -> &'static str {
        self.kind.name()
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// This process's place among those on its machine.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    fn require() -> Result<Self> {
        Self::detect()?.ok_or_else(|| {
            Error::invalid("this process was not started by mpirun, srun or torchrun")
        })
    }

    /// Joins the job's next communicator.
    fn join(&self, config: &Config, gpu: Gpu<'_>) -> Result<Rank> {
        let variables = Variables::REAL;
        let job = self.kind.job(variables)?;
        let name = format!(
            "{job} {} {}",
            self.ranks,
            JOINS.fetch_add(1, Ordering::Relaxed)
        );
        let secret = [&secret::find(Some(self.kind), variables)?, name.as_bytes()].join(&0);
        let derive = |directory| UniqueId(JobId::derive(name.as_bytes(), &secret, directory));
        let params = config.params_for_rank(backend_of(gpu), self.rank, self.ranks)?;
        let join = |id: &UniqueId| Rank::join(config, gpu, id, self.rank, &params);
        // Ranks of one machine need an address too, if each has a container of its own.
        if self.is_on_one_machine && variables.text("ROUNDEL_ROOT").is_none() {
            return join(&derive(None));
        }
        let root = Root::find(self.kind, &name, variables)?;
        let addresses = root.resolve(&params.options, self.rank == 0)?;
        let id = derive(Some(addresses.dial));
        if self.rank > 0 {
            return join(&UniqueId(
                id.0.fetch(self.rank, &params).map_err(Error::from_fault)?,
            ));
        }
        let (_directory, id) = Directory::host_launched(addresses.listen, &id.0).map_err(|fault| {
            let message = format!(
                "{fault}; {} gives `{}` as rank 0's host, and ROUNDEL_ROOT=HOST:PORT names another place",
                root.source, root.host
            );
            Error::new(fault.kind, message)
        })?;
        join(&UniqueId(id))
    }
}

impl Config {
    /// [`Communicator::from_launcher`] with these settings.
    pub fn init_from_launcher(&self) -> Result<Communicator> {
        Launcher::require()?
            .join(self, None)
            .map(|rank| Communicator { rank })
    }

    /// [`cuda::Communicator::from_launcher`] with these settings, and in this context if one is given.
    pub fn init_from_launcher_cuda(
        &self,
        context: Option<&Arc<CudaContext>>,
    ) -> Result<cuda::Communicator> {
        let launcher = Launcher::require()?;
        let context = match context {
            Some(context) => Arc::clone(context),
            None => cuda::context(launcher.local_rank % cuda::device_count()?)?,
        };
        let rank = launcher.join(self, Some(&context))?;
        Ok(cuda::Communicator { rank })
    }
}

impl Communicator {
    /// Joins the job of the `mpirun`, `srun` or `torchrun` that started this process, and waits until all its
    /// ranks have. Each call makes another communicator, so all ranks must call in the same order.
    pub fn from_launcher() -> Result<Self> {
        Config::new().init_from_launcher()
    }
}

impl cuda::Communicator {
    /// As [`Communicator::from_launcher`], on the GPU of the local rank, modulo the number of visible GPUs.
    pub fn from_launcher() -> Result<Self> {
        Config::new().init_from_launcher_cuda(None)
    }
}
