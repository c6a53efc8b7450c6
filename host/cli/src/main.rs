//! The `roundel` command.

mod backend;
mod build;
mod calls;
mod chart;
mod check;
mod cluster;
mod conformance;
mod doctor;
mod drawing;
mod emit;
mod explain;
mod output;
mod own;
mod perf;
mod processes;
mod reducer;
mod sim;
mod source;
mod task;
mod topo;
mod trace;
mod tune;
mod values;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Times, tunes and predicts collectives, checks them, and prints what they compile to.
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
    /// Measure this machine, and write the file by which later jobs choose their algorithms
    Tune(tune::Arguments),
    /// Show every way to run a call, why one wins, and its steps
    Explain(explain::Arguments),
    /// Predict a call, a sweep or a recorded run on a described cluster
    Sim(sim::Arguments),
    /// Turn a recorded run into a trace that Perfetto opens
    Trace(trace::Arguments),
    /// Run the conformance suite on the built-in algorithms, or on a file's
    Conformance(conformance::Arguments),
    /// Print the hardware, and a job's nodes, rings, trees and links
    Topo(topo::Arguments),
    /// Serve as a reducer, which folds the data of jobs' nodes as it passes
    Reducer(reducer::Arguments),
    /// Check this machine and the ROUNDEL_ variables, and say how to cure what is wrong
    Doctor,
    /// Run the checker on every collective in a Rust file
    Check(check::Arguments),
    /// Check a collective, and print a stage of its compilation
    Emit(emit::Arguments),
    /// Compile a file's collectives and reductions into a plugin, which programs load as they run
    Build(build::Arguments),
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
        Command::Tune(arguments) => tune::run(arguments, child_rank),
        Command::Explain(arguments) => explain::run(arguments, child_rank),
        Command::Sim(arguments) => sim::run(&arguments),
        Command::Trace(arguments) => trace::run(&arguments),
        Command::Topo(arguments) => topo::run(arguments, child_rank),
        Command::Reducer(arguments) => reducer::run(&arguments),
        Command::Doctor => doctor::run(),
        Command::Check(arguments) => check::run(&arguments),
        Command::Build(arguments) => build::run(&arguments),
        Command::Emit(arguments) => emit::run(&arguments),
    };
    result.unwrap_or_else(|error| {
        output::complain(format_args!("error: {error:#}"));
        ExitCode::FAILURE
    })
}
