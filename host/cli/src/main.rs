//! The `roundel` command.

mod backend;
mod check;
mod conformance;
mod doctor;
mod emit;
mod output;
mod perf;
mod processes;
mod source;
mod topo;
mod values;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Times collectives, checks them, and prints what they compile to.
#[derive(Parser)]
#[command(name = "roundel", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[arg(long = processes::CHILD_FLAG, hide = true)]
    child_rank: Option<usize>,
}

#[derive(Subcommand)]
enum Command {
    /// Time a collective and check its results, with the flags and columns of nccl-tests
    Perf(perf::Arguments),
    /// Run the conformance suite on the built-in algorithms
    Conformance(conformance::Arguments),
    /// Print the hardware, and a job's nodes, rings, trees and links
    Topo(topo::Arguments),
    /// Check this machine and the ROUNDEL_ variables, and say how to cure what is wrong
    Doctor,
    /// Run the checker on every collective in a Rust file
    Check(check::Arguments),
    /// Check a collective, and print a stage of its compilation
    Emit(emit::Arguments),
}

fn main() -> ExitCode {
    let Arguments {
        command,
        child_rank,
    } = Arguments::parse();
    let result = match command {
        Command::Perf(arguments) => arguments.settle().and_then(|arguments| match child_rank {
            None => perf::run(&arguments),
            Some(rank) => perf::run_child(&arguments, rank),
        }),
        Command::Conformance(arguments) => {
            arguments.settle().and_then(|arguments| match child_rank {
                None => conformance::run(&arguments),
                Some(rank) => conformance::run_child(&arguments, rank),
            })
        }
        Command::Topo(arguments) => topo::run(arguments, child_rank),
        Command::Doctor => doctor::run(),
        Command::Check(arguments) => check::run(&arguments),
        Command::Emit(arguments) => emit::run(&arguments),
    };
    result.unwrap_or_else(|error| {
        output::complain(format_args!("error: {error:#}"));
        ExitCode::FAILURE
    })
}
