//! `roundel explain`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use roundel::Explanation;
use roundel::perf::{Benchmark, Step, Sweep};
use roundel::raw::Rank;

use crate::backend::Placement;
use crate::calls::Choices;
use crate::cluster::Imagined;
use crate::task::{self, Outcome, Task};
use crate::{drawing, output, values};

/// A larger job shows only rank 0's steps, unless it is asked for others.
const MOST_RANKS_SHOWN: usize = 8;

#[derive(clap::Args)]
#[command(args_override_self = true, allow_negative_numbers = true)]
#[command(group(clap::ArgGroup::new("real").args(["backend", "wished_launch", "transport"]).multiple(true).conflicts_with("cluster")))]
pub(crate) struct Arguments {
    /// all_reduce, all_gather, reduce_scatter, broadcast, reduce, sendrecv, alltoall, gather or scatter
    #[arg(value_parser = values::benchmark)]
    collective: Benchmark,
    /// The bytes of the larger buffer, such as 4K or 1G
    #[arg(value_parser = values::size)]
    size: usize,
    #[command(flatten)]
    choices: Choices,
    /// The number of ranks [default: the cluster's or the launcher's, else 2]
    #[arg(long, value_name = "N", value_parser = values::ranks())]
    ranks: Option<usize>,
    /// The ranks whose steps are shown [default: all of up to 8, else rank 0]
    #[arg(long, value_name = "RANK,...", value_delimiter = ',')]
    steps_of: Vec<usize>,
    /// An SVG file for a picture of all ranks' steps and transfers
    #[arg(long, value_name = "FILE")]
    draw: Option<PathBuf>,
    #[command(flatten)]
    imagined: Imagined,
    #[command(flatten)]
    placement: Placement,
}

struct Explain(Sweep);

impl Task for Explain {
    type Output = Vec<Explanation>;

    fn run(&self, comm: &Rank, leads: bool) -> roundel::Result<Vec<Explanation>> {
        if leads {
            self.0.explain(comm)
        } else {
            Ok(Vec::new())
        }
    }
}

pub(crate) fn run(mut arguments: Arguments, child_rank: Option<usize>) -> Result<ExitCode> {
    let Arguments {
        collective,
        size,
        ref choices,
        ranks,
        ..
    } = arguments;
    ensure!(
        choices.is_single(),
        "one call is explained at a time; give a type, an operator and a root, not all"
    );
    (arguments.draw.as_deref()).map_or(Ok(()), output::check_place)?;
    let sweep = |ranks| {
        choices
            .sweep(collective, ranks)
            .sizes(size..=size, Step::Add(1))
    };
    let (explanations, ranks) = if arguments.imagined.cluster.is_some() {
        let mut simulation = arguments.imagined.open(ranks)?;
        let ranks = simulation.cluster.ranks();
        if arguments.draw.is_some() {
            // Simulating every candidate of a large job takes long, so the refusal comes first.
            drawing::check_size(simulation.simulator.most_primitives(&sweep(ranks))?)?;
        }
        (simulation.simulator.explain(&sweep(ranks))?, ranks)
    } else {
        let ranks = arguments
            .placement
            .settle(ranks.as_slice())?
            .or(ranks)
            .unwrap_or(2);
        match task::run(
            Explain(sweep(ranks)),
            arguments.placement,
            arguments.imagined.file.as_deref(),
            ranks,
            child_rank,
        )? {
            Outcome::Leader(explanations, _) => (explanations, ranks),
            Outcome::Follower(status) => return Ok(status),
        }
    };
    let (mut shown, mut remark) = (arguments.steps_of, "");
    if let Some(rank) = shown.iter().find(|&&rank| rank >= ranks) {
        anyhow::bail!(
            "--steps-of names rank {rank}, but ranks are 0 to {}",
            ranks - 1
        );
    }
    match ranks {
        _ if !shown.is_empty() => {}
        ..=MOST_RANKS_SHOWN => shown.extend(0..ranks),
        _ => (shown, remark) = (vec![0], " (--steps-of shows other ranks')"),
    }
    for explanation in explanations {
        if let Some(path) = &arguments.draw {
            let algorithm = explanation.plan().algorithm().name();
            let title = format!("{} on {ranks} ranks: {algorithm}", collective.name());
            drawing::write(path, &title, &explanation)?;
        }
        let steps = String::from_iter(shown.iter().filter_map(|&rank| explanation.steps(rank)));
        output::print(format_args!(
            "{explanation}\n\nThe steps of one pass on channel 0{remark}:\n{}",
            steps.trim_end()
        ))?;
    }
    Ok(ExitCode::SUCCESS)
}
