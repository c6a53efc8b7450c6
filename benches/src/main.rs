//! Times f32 all-reduce between processes in Roundel, Open MPI, UCC and MPICH, and prints the ratios.
//!
//! The distance between a shared machine's cores changes from second to second. So contenders take turns, and
//! each is judged by its quartiles over the rounds. `benches/side-by-side` installs the peers and runs this.

mod contender;
mod report;
mod worker;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Parser;

use crate::contender::Contender;

#[derive(Parser)]
#[command(
    about = "Times f32 all-reduce in Roundel, Open MPI, UCC and MPICH, and prints the ratios"
)]
struct Options {
    /// The folder that holds the `openmpi` and `mpich` prefixes.
    #[arg(long)]
    peers: PathBuf,
    /// How many turns each contender gets.
    #[arg(long, default_value_t = 12, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// The number of processes. With more than there are cores, only Open MPI competes, set to yield.
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(2..=64))]
    ranks: u32,
    /// Link the processes by TCP over loopback. Only Open MPI competes.
    #[arg(long)]
    tcp: bool,
    /// The smallest size; each next one is twice as large.
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u64).range(4..))]
    min_bytes: u64,
    /// The largest size.
    #[arg(long, default_value_t = 128 << 20, value_parser = clap::value_parser!(u64).range(..=1 << 32))]
    max_bytes: u64,
}

/// One size of the sweep.
#[derive(Clone, Copy)]
struct Point {
    bytes: usize,
    calls: usize,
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
    let ranks = options.ranks as usize;
    let is_crowded = ranks > std::thread::available_parallelism()?.get();
    let most_calls = match (is_crowded, options.tcp) {
        (true, _) => 500,
        (_, true) => 2000,
        _ => 20_000,
    };
    let points: Vec<_> = std::iter::successors(Some(options.min_bytes as usize / 4 * 4), |bytes| {
        Some(bytes * 2)
    })
    .take_while(|&bytes| bytes as u64 <= options.max_bytes)
    .map(|bytes| Point {
        bytes,
        calls: ((64 << 20) / bytes).clamp(3, most_calls),
    })
    .collect();

    let contenders = Contender::all(&options.peers, ranks, is_crowded, options.tcp)?;
    let mut rounds = vec![Vec::new(); contenders.len()];
    for round in 0..options.rounds as usize {
        eprintln!("round {} of {}", round + 1, options.rounds);
        // Each round starts with another contender, so that none always follows the same one.
        for turn in (0..contenders.len()).map(|turn| (turn + round) % contenders.len()) {
            rounds[turn].push(contenders[turn].measure(&points)?);
        }
    }
    let names: Vec<_> = contenders.iter().map(|contender| contender.name).collect();
    println!(
        "f32 sum all-reduce, {ranks} processes{}, out of place, {} interleaved rounds",
        if options.tcp { " over TCP" } else { "" },
        options.rounds
    );
    report::print(&names, &points, &rounds);
    Ok(())
}
