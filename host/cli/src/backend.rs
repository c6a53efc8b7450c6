//! The choice between the CPU and GPUs, and a communicator on either.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use clap::builder::EnumValueParser;
use roundel::cuda::cudarc::driver::{CudaContext, result, sys};
use roundel::raw::Rank;
use roundel::{Config, Launcher, Transport, cuda};

use crate::processes::Job;
use crate::values::Tidied;

/// The flags that say where ranks run, and how they are linked.
#[derive(clap::Args, Clone, Copy)]
pub(crate) struct Placement {
    /// What runs the collectives; auto takes the GPUs if there are any
    #[arg(long, value_parser = Tidied(EnumValueParser::<Wish>::new()), ignore_case = true, default_value = "auto")]
    backend: Wish,
    /// What each rank runs on [default: the ranks of mpirun, srun or torchrun, else threads]
    #[arg(long = "launch", value_name = "LAUNCH", value_parser = Tidied(EnumValueParser::<Launch>::new()), ignore_case = true)]
    wished_launch: Option<Launch>,
    /// Set by [`Self::settle`].
    #[arg(skip = Launch::Threads)]
    pub launch: Launch,
    /// Force a transport: p2p, shm, socket or ib
    #[arg(long, value_name = "NAME", value_parser = crate::values::transport)]
    pub transport: Option<Transport>,
    #[arg(skip)]
    is_untuned: bool,
}

#[derive(ValueEnum, Clone, Copy, PartialEq, Eq)]
enum Wish {
    Auto,
    Cpu,
    Cuda,
}

#[derive(ValueEnum, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Launch {
    Threads,
    Processes,
    #[value(skip)]
    By(Launcher),
}

impl Launch {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Threads => "threads",
            Self::Processes => "processes",
            Self::By(launcher) => launcher.name(),
        }
    }

    pub(crate) fn launcher(self) -> Option<Launcher> {
        match self {
            Self::By(launcher) => Some(launcher),
            Self::Threads | Self::Processes => None,
        }
    }

    /// Whether this process prints.
    pub(crate) fn leads(self) -> bool {
        self.launcher().is_none_or(|launcher| launcher.rank() == 0)
    }
}

impl Placement {
    /// Decides who starts the ranks, given the counts that `--ranks` asks for. Returns a launcher's count.
    pub(crate) fn settle(&mut self, asked: &[usize]) -> Result<Option<usize>> {
        if let Some(launch) = self.wished_launch {
            self.launch = launch;
            return Ok(None);
        }
        let Some(launcher) = Launcher::detect()? else {
            return Ok(None);
        };
        let ranks = launcher.ranks();
        if asked.iter().any(|&asked| asked != ranks) {
            // A lone task, such as a shell under `srun`, may start ranks of its own.
            ensure!(
                ranks == 1,
                "{} started {ranks} ranks; leave out --ranks, or add --launch for a job in each process",
                launcher.name()
            );
            return Ok(None);
        }
        self.launch = Launch::By(launcher);
        Ok(Some(ranks))
    }

    pub(crate) fn untuned(self) -> Self {
        Self {
            is_untuned: true,
            ..self
        }
    }

    /// The backend that runs, and its settings.
    pub(crate) fn resolve(self) -> Result<(Backend, Config)> {
        let backend = match (self.backend != Wish::Cpu).then(cuda::device_count) {
            None => Backend::Cpu { no_gpu: None },
            Some(Err(why)) if self.backend == Wish::Auto => Backend::Cpu {
                no_gpu: Some(why.to_string()),
            },
            Some(count) => Backend::Cuda {
                names: (0..count?).map(device_name).collect::<Result<_>>()?,
            },
        };
        let config = match self.is_untuned {
            true => Config::new().variable("ROUNDEL_TUNING", "off"),
            false => Config::new(),
        };
        let Some(transport) = self.transport else {
            return Ok((backend, config));
        };
        ensure!(
            transport != Transport::P2p || self.launch == Launch::Threads || backend.is_cuda(),
            "on the CPU, P2P needs one address space; use --launch threads, or --transport shm"
        );
        Ok((backend, config.transport(transport)))
    }
}

/// Opens no context, since the GPU may be another process's.
pub(crate) fn device_name(ordinal: usize) -> Result<String> {
    (result::device::get(ordinal as i32).and_then(result::device::get_name))
        .with_context(|| format!("cannot query GPU {ordinal}"))
}

#[derive(Clone)]
pub(crate) enum Backend {
    /// With the reason, if it stands in for GPUs.
    Cpu { no_gpu: Option<String> },
    /// With the name of every visible GPU.
    Cuda { names: Vec<String> },
}

impl Backend {
    pub(crate) fn is_cuda(&self) -> bool {
        matches!(self, Self::Cuda { .. })
    }

    pub(crate) fn name(&self) -> &'static str {
        if self.is_cuda() { "cuda" } else { "cpu" }
    }

    pub(crate) fn no_gpu(&self) -> Option<&str> {
        match self {
            Self::Cpu { no_gpu } => no_gpu.as_deref(),
            Self::Cuda { .. } => None,
        }
    }

    /// The ordinal and name of a rank's GPU.
    pub(crate) fn device(&self, rank: usize) -> Option<(usize, &str)> {
        let Self::Cuda { names } = self else {
            return None;
        };
        let ordinal = rank % names.len();
        Some((ordinal, &names[ordinal]))
    }

    /// That of each visible GPU, such as 90. Like [`device_name`], it opens no context.
    pub(crate) fn capabilities(&self) -> Result<Vec<u32>> {
        use sys::CUdevice_attribute::{
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        };
        let of = |ordinal| {
            let device = result::device::get(ordinal as i32)?;
            // SAFETY: the driver has just given this device.
            let read = |attribute| unsafe { result::device::get_attribute(device, attribute) };
            let major = read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
            Ok((10 * major + read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?) as u32)
        };
        match self {
            Self::Cpu { .. } => Ok(Vec::new()),
            Self::Cuda { names } => (0..names.len()).map(of).collect(),
        }
    }

    pub(crate) fn is_emulated(&self) -> bool {
        (self.device(0)).is_some_and(|(_, name)| name.starts_with("Emulated"))
    }

    /// Whether it is the emulator, with its clock on.
    pub(crate) fn is_modelled(&self) -> bool {
        self.is_emulated() && (self.device(0)).is_some_and(|(_, name)| name.contains("modelled"))
    }

    /// Makes every rank in this process.
    pub(crate) fn all(&self, config: &Config, ranks: usize) -> roundel::Result<Vec<Rank>> {
        let contexts = self.is_cuda().then(|| contexts(ranks)).transpose()?;
        let in_turn = contexts.into_iter().flatten().cycle().take(ranks);
        Rank::init_all(config, &Vec::from_iter(in_turn), ranks)
    }

    pub(crate) fn join(&self, config: &Config, job: Job, rank: usize) -> roundel::Result<Rank> {
        let gpu = self.device(rank).map(|(ordinal, _)| cuda::context(ordinal));
        Rank::init_rank(config, gpu.transpose()?.as_ref(), &job.id, rank, job.ranks)
    }

    pub(crate) fn launched(&self, config: &Config) -> roundel::Result<Rank> {
        match self.is_cuda() {
            true => config.init_from_launcher_cuda(None).map(Rank::from),
            false => config.init_from_launcher().map(Rank::from),
        }
    }

    /// Header lines on the GPUs, or on why `auto` found none.
    pub(crate) fn remarks(&self) -> String {
        match self {
            Self::Cpu { no_gpu: None } => String::new(),
            Self::Cpu { no_gpu: Some(why) } => format!("# {why}\n"),
            Self::Cuda { names } => format!("# visible GPUs: {}\n", names.len()),
        }
    }
}

/// The contexts of the GPUs that this many ranks take in turn.
pub(crate) fn contexts(ranks: usize) -> roundel::Result<Vec<Arc<CudaContext>>> {
    (0..ranks.min(cuda::device_count()?))
        .map(cuda::context)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_take_the_gpus_in_turn() {
        let names = ["NVIDIA A", "NVIDIA B"].map(String::from).to_vec();
        let backend = Backend::Cuda { names };
        let devices = [0, 1, 2].map(|rank| backend.device(rank).unwrap());
        assert_eq!(devices, [(0, "NVIDIA A"), (1, "NVIDIA B"), (0, "NVIDIA A")]);
        assert!(!backend.is_emulated());
    }
}
