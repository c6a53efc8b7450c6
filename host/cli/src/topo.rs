//! `roundel topo`.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use roundel::raw::Rank;
use roundel::topo::{Hardware, Map};

use crate::backend::Placement;
use crate::task::{self, Outcome, Task};
use crate::{output, values};

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub(crate) struct Arguments {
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

pub(crate) fn run(mut arguments: Arguments, child_rank: Option<usize>) -> Result<ExitCode> {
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
    let job = match ranks
        .map(|ranks| task::run(Survey, placement, None, ranks, child_rank))
        .transpose()?
    {
        Some(Outcome::Follower(status)) => return Ok(status),
        Some(Outcome::Leader(map, backend)) => map.map(|map| (map, backend)),
        None => None,
    };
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

struct Survey;

impl Task for Survey {
    type Output = Option<Map>;

    fn run(&self, comm: &Rank, leads: bool) -> roundel::Result<Option<Map>> {
        Ok(leads.then(|| Map::of(comm)))
    }
}
