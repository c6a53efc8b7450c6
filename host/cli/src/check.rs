//! `roundel check`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use roundel_dsl::{Layout, Program, Report, Shape, TreeSide, is_covered};

use crate::output;
use crate::source::{Source, title};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Rust files with functions marked `#[collective]`
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    let mut status = ExitCode::SUCCESS;
    for file in &arguments.files {
        match Source::read(file).and_then(|source| check_all(&source)) {
            Ok(true) => continue,
            Ok(false) => {}
            Err(error) => output::complain(format_args!("error: {error:#}")),
        }
        status = ExitCode::FAILURE;
    }
    Ok(status)
}

/// Returns whether all are right. It goes on when nobody reads, since the exit status is a verdict too.
fn check_all(source: &Source) -> Result<bool> {
    let mut are_right = true;
    for definition in source.definitions()? {
        let outcome = match definition {
            Ok(definition) => {
                let outcome = definition.check();
                let verdict = match &outcome {
                    Ok(report) => format!("ok\n{}", findings(&definition.program, *report)),
                    Err(_) => "FAILED".to_owned(),
                };
                let place = source.place(definition.ident.span());
                output::print(format_args!("{place}: {}: {verdict}", title(&definition)))?;
                outcome
            }
            Err(errors) => Err(errors),
        };
        if let Err(errors) = outcome {
            source.report(errors);
            are_right = false;
        }
    }
    Ok(are_right)
}

fn findings(program: &Program, report: Report) -> String {
    let ranks = match covered_rank_counts(program).as_slice() {
        [] => "the rank counts that its preconditions admit".to_owned(),
        counts => format!("{} ranks", runs(counts)),
    };
    let roots = if program.collective.is_rooted() {
        ", every root"
    } else {
        ""
    };
    let reproducible = match (report.reproducible, program.collective.reduces()) {
        (true, true) if report.in_rank_order => {
            "yes, and in rank order, so it serves reproducible summation"
        }
        (true, true) => "yes, the order of reduction depends on the rank count alone",
        (true, false) => "yes, it only moves data",
        (false, _) if program.needs().switch => "no, the switch adds in any order",
        (false, _) => "no, the order of reduction depends on the chunk, layout or root",
    };
    let wide = if report.rounds_once && program.collective.reduces() {
        "\n  rounds once: yes, so it serves wide summation"
    } else {
        ""
    };
    let places = if program.collective.permutes() {
        "out of place"
    } else {
        "in place and out of place"
    };
    format!("  covered: {ranks}{roots}, {places}\n  reproducible: {reproducible}{wide}")
}

/// The counts for which the program admits a layout of equal nodes that the checker tries.
fn covered_rank_counts(program: &Program) -> Vec<usize> {
    if program.shape == Shape::Pair {
        return vec![2];
    }
    let layout = |ranks: usize, node_size: usize| {
        let node_of = Vec::from_iter((0..ranks).map(|rank| rank / node_size));
        Layout::new(&node_of, &Vec::from_iter(0..ranks), TreeSide::A)
    };
    (2..)
        .take_while(|&ranks| is_covered(&layout(ranks, ranks), program.shape))
        .filter(|&ranks| {
            (1..=ranks)
                .map(|node_size| layout(ranks, node_size))
                .any(|layout| is_covered(&layout, program.shape) && program.admits(&layout).is_ok())
        })
        .collect()
}

/// Such as "2 to 6, 8, 16".
fn runs(ascending: &[usize]) -> String {
    let runs = ascending.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, _, .., last] => format!("{first} to {last}"),
        _ => Vec::from_iter(run.iter().map(usize::to_string)).join(", "),
    });
    Vec::from_iter(runs).join(", ")
}
