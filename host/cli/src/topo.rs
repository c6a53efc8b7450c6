//! `roundel topo`.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use roundel::topo::{Hardware, Map};
use roundel::{Communicator, Config, cuda};

use crate::backend::{Launch, Placement, Rank};
use crate::processes::{self, Job};
use crate::{output, values};

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Arguments {
    /// Also describe a job of this many ranks [default: the launcher's, else no job]
    #[arg(long, value_name = "N", value_parser = values::ranks())]
    ranks: Option<usize>,
    #[command(flatten)]
    placement: Placement,
    /// Print only a drawing of the job, for Graphviz
    #[arg(long)]
    dot: bool,
    /// Write the hardware to a file, for ROUNDEL_TOPOLOGY
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
}

pub fn run(mut arguments: Arguments, child_rank: Option<usize>) -> Result<ExitCode> {
    let ranks = (arguments.placement.settle(arguments.ranks.as_slice())?).or(arguments.ranks);
    let Arguments {
        placement,
        dot,
        save,
        ..
    } = arguments;
    ensure!(
        ranks.is_some() || !dot && placement.transport.is_none(),
        "--dot and --transport describe a job; add --ranks, or run under a launcher"
    );
    let hardware = Hardware::find()?;
    let job = |ranks| -> Result<_> {
        let (backend, config) = placement.resolve()?;
        let survey = if backend.is_cuda() {
            survey::<cuda::Communicator>
        } else {
            survey::<Communicator>
        };
        Ok((
            survey(config, placement.launch, ranks, child_rank)?,
            backend,
        ))
    };
    let job = ranks.map(job).transpose()?;
    if child_rank.is_some() || !placement.launch.leads() {
        return Ok(ExitCode::SUCCESS);
    }
    if let Some(path) = save {
        fs::write(&path, hardware.to_json())
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    let text = match job {
        Some((map, _)) if dot => map.to_dot(),
        Some((map, backend)) => format!(
            "# Hardware\n{hardware}\n# Job\n# backend: {} launch: {}\n{}{map}",
            backend.name(),
            placement.launch.name(),
            backend.remarks()
        ),
        None => format!("# Hardware\n{hardware}"),
    };
    output::print(text.trim_end())?;
    Ok(ExitCode::SUCCESS)
}

/// Starts the job or joins it. Every rank has the same map.
fn survey<C: Rank>(
    config: Config,
    launch: Launch,
    ranks: usize,
    child_rank: Option<usize>,
) -> Result<Map> {
    let join = move |config: &Config, job: Job, rank| {
        C::join(config, &job.id, rank, job.ranks).map(|comm| Map::of(&comm))
    };
    Ok(match (launch, child_rank) {
        (_, Some(rank)) => join(&config, processes::adopt(rank)?, rank)?,
        (Launch::Threads, _) => Map::of(&C::all(&config, ranks)?[0]),
        (Launch::By(_), _) => Map::of(&C::launched(&config)?),
        (Launch::Processes, _) => {
            let job = Job::new(ranks, 0)?;
            let mut children = processes::start(job)?;
            let map = children.beside(move || join(&config, job, 0))??;
            children.finish()?;
            map
        }
    })
}
