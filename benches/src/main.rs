//! Times collectives in Roundel and its rivals, and prints the ratios.
//!
//! The distance between a shared machine's cores changes from second to second. So contenders take turns, and
//! each is judged by its median over the rounds. `benches/side-by-side` installs the peers and runs this.

mod case;
mod chart;
mod contender;
mod field;
mod report;
mod timing;
mod worker;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};

use crate::case::{Case, Kind, Operator, Point, Type};
use crate::report::Results;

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
    let (contenders, mut all) = (field::of(&options)?, Vec::new());
    for &kind in &options.collectives {
        let (points, mut rounds) = (options.points(), vec![Vec::new(); contenders.len()]);
        for round in 0..options.rounds as usize {
            eprintln!("{}: round {} of {}", kind.name(), round + 1, options.rounds);
            // Each round starts with another contender, so that none always follows the same one.
            for turn in (0..contenders.len()).map(|turn| (turn + round) % contenders.len()) {
                rounds[turn].push(contenders[turn].measure(options.case(kind), &points)?);
            }
        }
        println!(
            "{}, {} ranks{}, {} interleaved rounds",
            kind.name(),
            options.ranks,
            if options.tcp { " over TCP" } else { "" },
            options.rounds
        );
        all.push_mut(Results::new(kind, &contenders, points, &rounds))
            .print();
    }
    (options.chart).map_or(Ok(()), |path| chart::write(&path, &all))
}
