//! Generates tokens with a small model that is split among ranks, and compares every value with one rank's.

mod cpu;
mod gpu;
mod kernel;
mod model;
mod norm;
mod rank;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};

/// Runs a small tensor-parallel model, and checks that it agrees exactly with one rank on the CPU.
///
/// Each layer ends in a bf16 all-reduce with a fused norm, and the logits are all-gathered. On GPUs, a token is one replay of a CUDA
/// graph.
#[derive(Parser, Clone, Copy)]
struct Arguments {
    /// The number of ranks, which must divide 240.
    #[arg(long, default_value_t = 2)]
    ranks: usize,
    /// What each rank runs on.
    #[arg(long, value_enum, default_value = "threads")]
    launch: Launch,
    /// Under cuda, ranks take the GPUs in turn.
    #[arg(long, value_enum, default_value = "cuda")]
    backend: Backend,
    /// How many tokens to generate.
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..))]
    tokens: u16,
}

#[derive(ValueEnum, Clone, Copy)]
enum Launch {
    Threads,
    Processes,
}

#[derive(ValueEnum, Clone, Copy, PartialEq, Eq)]
enum Backend {
    Cuda,
    Cpu,
}

fn main() -> ExitCode {
    let Err(error) = run(Arguments::parse()) else {
        return ExitCode::SUCCESS;
    };
    // One write, since other ranks may be reporting too.
    let _ = io::stderr().write_all(format!("error: {error:#}\n").as_bytes());
    ExitCode::FAILURE
}

fn run(arguments: Arguments) -> Result<()> {
    // The launcher checks these too, so that there is one error, not one from each rank.
    let ranks = arguments.ranks;
    ensure!(
        model::SPLIT.is_multiple_of(ranks),
        "--ranks must divide {}, and {ranks} does not",
        model::SPLIT
    );
    if arguments.backend == Backend::Cuda {
        roundel::cuda::device_count()?;
    }
    match (launch::place()?, arguments.launch) {
        (Some((id, rank)), _) => rank::run(arguments, &id, rank),
        (None, Launch::Processes) => launch::processes(ranks),
        (None, Launch::Threads) => {
            launch::threads(ranks, move |id, rank| rank::run(arguments, id, rank))
        }
    }
}
