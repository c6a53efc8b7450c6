//! Times collectives in Roundel and its rivals, and prints the ratios.
//!
//! The distance between a shared machine's cores changes from second to second. So contenders take turns, and
//! each is judged by the median of its turns at one distance. `benches/side-by-side` installs the peers and runs this.

mod case;
mod chart;
mod contender;
mod distance;
mod field;
mod report;
mod timing;
mod worker;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};

use crate::case::{Case, Kind, Operator, Point, Type};
use crate::contender::Contender;
use crate::distance::Distance;
use crate::report::{Results, median};

/// The cores may move away and back within a turn, and a median of fewer would not hide that. A quick run makes do with less.
const FEWEST_TURNS: usize = 3;

#[derive(Parser)]
#[command(about = "Times collectives in Roundel and its rivals, and prints the ratios")]
struct Options {
    /// What to time.
    #[arg(default_value = "all_reduce")]
    collectives: Vec<Kind>,
    /// The folder that holds the `openmpi`, `mpich` and `impi` prefixes.
    #[arg(long)]
    peers: PathBuf,
    /// What to set Roundel beside.
    #[arg(long, default_value = "mpi")]
    beside: Rival,
    /// MPI has no 16-bit floats, and so takes as many bytes of f32.
    #[arg(long = "type", default_value = "f32")]
    element: Type,
    /// What a reduction does.
    #[arg(long, default_value = "sum")]
    op: Operator,
    /// A broadcast always is, and a send never.
    #[arg(long)]
    in_place: bool,
    /// Give Roundel buffers that its ranks share.
    #[arg(long)]
    shared: bool,
    /// Time the Python package too, in this interpreter. It needs NumPy.
    #[arg(long)]
    python: Option<PathBuf>,
    /// How many turns each contender gets.
    #[arg(long, default_value_t = 12, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// The number of processes. With more than there are cores, only Open MPI competes, set to yield.
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(2..=64))]
    ranks: u32,
    /// Link the processes by TCP over loopback. Only Open MPI competes.
    #[arg(long)]
    tcp: bool,
    /// The smallest size of the larger buffer; each next one is about 3.8 times as large.
    #[arg(long, default_value_t = 24, value_parser = clap::value_parser!(u64).range(4..))]
    min_bytes: u64,
    /// The largest size.
    #[arg(long, default_value_t = 16 << 20, value_parser = clap::value_parser!(u64).range(..=1 << 32))]
    max_bytes: u64,
    /// Draw the ratios in this SVG file.
    #[arg(long)]
    chart: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Rival {
    /// Open MPI, UCC, MPICH and Intel MPI.
    Mpi,
    /// Two threads that only add and store, beside threads and shared buffers.
    Floor,
    /// Roundel's own f32, beside its f16 and bf16.
    F32,
}

impl Options {
    fn is_crowded(&self) -> bool {
        std::thread::available_parallelism().is_ok_and(|cores| self.ranks as usize > cores.get())
    }

    fn case(&self, kind: Kind) -> Case {
        Case {
            kind,
            ranks: self.ranks as usize,
            element: self.element,
            op: self.op,
            is_in_place: kind == Kind::Broadcast || self.in_place && kind != Kind::SendRecv,
        }
    }

    /// Powers of two would suit some libraries' thresholds and alignments better than programs do.
    fn points(&self) -> Vec<Point> {
        let most_calls = match (self.is_crowded(), self.tcp) {
            (true, _) => 500,
            (_, true) => 2000,
            _ => 10_000,
        };
        let ranks = self.ranks as usize;
        std::iter::successors(Some(self.min_bytes), |bytes| Some(bytes * 19 / 5))
            .take_while(|&bytes| bytes <= self.max_bytes)
            .map(|bytes| Point {
                bytes: (bytes as usize).next_multiple_of(4 * ranks),
                calls: (((64 << 20) / bytes as usize).clamp(4, most_calls)).next_multiple_of(ranks),
            })
            .collect()
    }
}

fn main() -> Result<()> {
    if let Some(worker) = worker::Worker::from_environment()? {
        return worker.run();
    }
    let options = Options::parse();
    ensure!(
        options.min_bytes <= options.max_bytes,
        "--min-bytes is above --max-bytes"
    );
    let contenders = field::of(&options)?;
    let turns = take_turns(&options, &contenders)?;
    let distances = Distance::all_among(turns.iter().flat_map(|turn| turn.probes).collect());
    let mut all = Vec::new();
    for &kind in &options.collectives {
        for distance in &distances {
            all.extend(report(&options, &contenders, &turns, kind, distance));
        }
    }
    ensure!(
        !all.is_empty(),
        "the cores moved too often; give more --rounds"
    );
    (options.chart).map_or(Ok(()), |path| chart::write(&path, &all))
}

/// One contender's sweep of a collective.
struct Turn {
    kind: Kind,
    contender: usize,
    /// The distance between the cores before it, and after.
    probes: [f64; 2],
    microseconds: Vec<f64>,
}

/// Every round has all the collectives, so that each meets whatever distances the run does.
fn take_turns(options: &Options, contenders: &[Contender]) -> Result<Vec<Turn>> {
    let (points, mut turns) = (options.points(), Vec::new());
    for round in 0..options.rounds as usize {
        eprintln!("round {} of {}", round + 1, options.rounds);
        for &kind in &options.collectives {
            // Each round starts with another contender, so that none always follows the same one.
            for contender in (0..contenders.len()).map(|turn| (turn + round) % contenders.len()) {
                let before = distance::probe()?;
                let microseconds = contenders[contender].measure(options.case(kind), &points)?;
                turns.push(Turn {
                    kind,
                    contender,
                    probes: [before, distance::probe()?],
                    microseconds,
                });
            }
        }
    }
    Ok(turns)
}

/// Prints a collective's times at one distance, if every contender has had enough turns there.
fn report(
    options: &Options,
    contenders: &[Contender],
    turns: &[Turn],
    kind: Kind,
    distance: &Distance,
) -> Option<Results> {
    let (mut rounds, mut probes) = (vec![Vec::new(); contenders.len()], Vec::new());
    for turn in (turns.iter()).filter(|turn| turn.kind == kind && distance.holds(turn.probes)) {
        rounds[turn.contender].push(turn.microseconds.clone());
        probes.extend(turn.probes);
    }
    let title = match distance.name {
        Some(name) => format!("{}, {name}", kind.name()),
        None => kind.name().to_owned(),
    };
    let fewest = rounds.iter().map(Vec::len).min()?;
    if fewest < FEWEST_TURNS.min(options.rounds.div_ceil(3) as usize) {
        println!("{title}: a contender had too few turns at this distance; give more --rounds\n");
        return None;
    }
    println!(
        "{title}: {} ranks{}, cores {:.0} ns apart, at least {fewest} turns each",
        options.ranks,
        if options.tcp { " over TCP" } else { "" },
        median(probes)
    );
    let results = Results::new(title, contenders, options.points(), &rounds);
    results.print();
    Some(results)
}
