//! `roundel tune`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use roundel::raw::Rank;
use roundel::tune::{Comparison, Tuner, Tuning};
use roundel::{Collective, Plan};

use crate::backend::Placement;
use crate::task::{self, Outcome, Task};
use crate::{output, values};

const BAR_STEPS: u64 = 1000;

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub(crate) struct Arguments {
    /// all_reduce, all_gather, reduce_scatter, broadcast, reduce or send_recv [default: all]
    #[arg(value_name = "COLLECTIVE", value_parser = values::tunable_collective)]
    collectives: Vec<Collective>,
    /// Time only sends between two ranks, for the rates of the links
    #[arg(long, conflicts_with_all = ["collectives", "verify"])]
    links: bool,
    /// The largest size
    #[arg(short = 'e', long, value_name = "SIZE", default_value = "128M", value_parser = values::size)]
    maxbytes: usize,
    /// How often the close candidates are timed at each size
    #[arg(long, value_name = "N", default_value_t = 15)]
    rounds: usize,
    /// The number of ranks [default: the launcher's, else 2]
    #[arg(long, value_name = "N", value_parser = values::ranks())]
    ranks: Option<usize>,
    #[command(flatten)]
    placement: Placement,
    /// A Rust file whose collectives join the built-in ones
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// The file to add to [default: ROUNDEL_TUNING, else ~/.config/roundel/tuning.toml]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Write nothing, and time the planner's choice beside every other
    #[arg(long, conflicts_with = "output")]
    verify: bool,
}

struct Measure(Tuner);
struct Verify(Tuner);

/// It is hidden unless the standard error is a terminal.
fn with_bar<T>(leads: bool, work: impl FnOnce(&dyn Fn(&str, f64)) -> T) -> T {
    let bar = if leads {
        ProgressBar::new(BAR_STEPS)
    } else {
        ProgressBar::hidden()
    };
    if let Ok(style) = ProgressStyle::with_template("{msg:<14} {wide_bar} {percent:>3}% {elapsed}")
    {
        bar.set_style(style);
    }
    let outcome = work(&|what, done| {
        bar.set_position((done * BAR_STEPS as f64) as u64);
        bar.set_message(what.to_owned());
    });
    bar.finish_and_clear();
    outcome
}

impl Task for Measure {
    type Output = Tuning;

    fn run(&self, comm: &Rank, leads: bool) -> roundel::Result<Tuning> {
        with_bar(leads, |on_progress| self.0.run_rank(comm, on_progress))
    }
}

impl Task for Verify {
    type Output = Vec<Comparison>;

    fn run(&self, comm: &Rank, leads: bool) -> roundel::Result<Vec<Comparison>> {
        with_bar(leads, |on_progress| self.0.verify_rank(comm, on_progress))
    }
}

pub(crate) fn run(mut arguments: Arguments, child_rank: Option<usize>) -> Result<ExitCode> {
    let ranks = (arguments.placement.settle(arguments.ranks.as_slice())?)
        .or(arguments.ranks)
        .unwrap_or(2);
    let Arguments {
        collectives,
        placement,
        ..
    } = arguments;
    let file = arguments.file.as_deref();
    let mut tuner = Tuner::new()
        .largest(arguments.maxbytes)
        .rounds(arguments.rounds);
    if arguments.links || !collectives.is_empty() {
        tuner = tuner.collectives(collectives);
    }
    if arguments.verify {
        return match task::run(Verify(tuner), placement, file, ranks, child_rank)? {
            Outcome::Leader(comparisons, _) => {
                output::print(table(&comparisons)).map(|_| ExitCode::SUCCESS)
            }
            Outcome::Follower(status) => Ok(status),
        };
    }
    let path = arguments.output.map_or_else(Tuning::usual_path, Ok)?;
    // A file that cannot take the figures should say so before they are measured.
    if child_rank.is_none() && placement.launch.leads() {
        Tuning::check_file(&path)?;
    }
    // The file may not exist yet, and its old figures play no part.
    match task::run(Measure(tuner), placement.untuned(), file, ranks, child_rank)? {
        Outcome::Leader(tuning, backend) => {
            tuning.add_to(&path)?;
            let remark = if backend.is_emulated() {
                "These times are emulated, and say nothing of a GPU.\n"
            } else {
                ""
            };
            output::print(format_args!("{tuning}{remark}Wrote {}", path.display()))?;
            Ok(ExitCode::SUCCESS)
        }
        Outcome::Follower(status) => Ok(status),
    }
}

fn table(comparisons: &[Comparison]) -> String {
    let name = |plan: Plan| {
        format!(
            "{:<16} {:<6} {:>2}",
            plan.algorithm().name(),
            plan.protocol().name(),
            plan.channels()
        )
    };
    let timed = |(plan, microseconds): (Plan, f64)| format!("{} {microseconds:>11.2}", name(plan));
    let ratio = |row: &Comparison| row.chosen.1 / row.fastest.1;
    let mut text = format!(
        "# {:<12} {:>10}  {:<26} {:>11}  {:<26} {:>11}  ratio  drift\n",
        "collective", "size (B)", "chosen", "(us)", "fastest forced", "(us)"
    );
    for row in comparisons {
        let (name, chosen, fastest) = (
            row.chosen.0.algorithm().collective(),
            timed(row.chosen),
            timed(row.fastest),
        );
        let drift = row
            .tuned_microseconds
            .map_or("N/A".into(), |tuned| format!("{:.2}", row.chosen.1 / tuned));
        text += &format!(
            "{name:<14} {:>10}  {chosen}  {fastest}  {:.3}  {drift}\n",
            row.size,
            ratio(row)
        );
    }
    let (worst, far) = (
        comparisons.iter().map(ratio).fold(0.0, f64::max),
        Vec::from_iter(comparisons.iter().filter(|row| ratio(row) > 1.1)),
    );
    let same = far
        .iter()
        .filter(|row| name(row.chosen.0) == name(row.fastest.0))
        .count();
    text + &format!(
        "# The worst ratio is {worst:.3}; {} of {} are above 1.1. In {same} of those, the fastest is the chosen plan itself.",
        far.len(),
        comparisons.len()
    )
}
