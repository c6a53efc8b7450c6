//! `roundel check`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use roundel_dsl::{
    CheckError, Coverage, Layout, Program, Report, Shape, TreeSide, Uncodable, check_covering,
    check_layout, check_layout_briefly, encodings,
};

use crate::output;
use crate::source::{Source, title};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Rust files with functions marked `#[collective]`
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Also check a job of so many ranks, with as many roots as take a few seconds
    #[arg(long, value_parser = clap::value_parser!(u16).range(2..=4096))]
    ranks: Option<u16>,
    /// That job's nodes, which share its ranks out in order
    #[arg(long, default_value_t = 1, requires = "ranks", value_parser = clap::value_parser!(u16).range(1..))]
    nodes: u16,
    /// Check that job with every root, however long it takes
    #[arg(long, requires = "ranks")]
    every_root: bool,
}

impl Arguments {
    /// The node of each rank of the job. Earlier nodes take the ranks that are left over.
    fn job(&self) -> Result<Option<Vec<usize>>> {
        let (Some(ranks), nodes) = (self.ranks.map(usize::from), usize::from(self.nodes)) else {
            return Ok(None);
        };
        ensure!(nodes <= ranks, "{ranks} ranks cannot fill {nodes} nodes");
        let size = |node| ranks / nodes + usize::from(node < ranks % nodes);
        Ok(Some(Vec::from_iter(
            (0..nodes).flat_map(|node| std::iter::repeat_n(node, size(node))),
        )))
    }
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    let (mut status, job) = (ExitCode::SUCCESS, arguments.job()?);
    for file in &arguments.files {
        match Source::read(file)
            .and_then(|source| check_all(&source, job.as_deref(), arguments.every_root))
        {
            Ok(true) => continue,
            Ok(false) => {}
            Err(error) => output::complain(format_args!("error: {error:#}")),
        }
        status = ExitCode::FAILURE;
    }
    Ok(status)
}

/// Returns whether all are right. It goes on when nobody reads, since the exit status is a verdict too.
fn check_all(source: &Source, job: Option<&[usize]>, every_root: bool) -> Result<bool> {
    let mut are_right = true;
    for definition in source.definitions()? {
        let outcome = match definition {
            Ok(definition) => {
                let outcome = verdict(&definition.program, job, every_root)
                    .map_err(|error| syn::Error::new(definition.span(error.site), error));
                let verdict = match &outcome {
                    Ok(findings) => format!("ok\n{findings}"),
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

fn verdict(
    program: &Program,
    job: Option<&[usize]>,
    every_root: bool,
) -> Result<String, CheckError> {
    let (mut report, coverage) = check_covering(program)?;
    let mut lines = covered(program, &coverage);
    // A send sees two ranks in any job.
    if let Some(node_of) = job.filter(|_| program.shape != Shape::Pair) {
        let ring = Vec::from_iter(0..node_of.len());
        let sides = [TreeSide::A, TreeSide::B];
        let sides = &sides[..if program.shape == Shape::Tree { 2 } else { 1 }];
        let layouts = Vec::from_iter(sides.iter().map(|&side| Layout::new(node_of, &ring, side)));
        match program.admits(&layouts[0]) {
            Ok(()) => {
                let mut left_out = 0;
                for layout in &layouts {
                    let (here, left) = match every_root {
                        true => (check_layout(program, layout)?, 0),
                        false => check_layout_briefly(program, layout)?,
                    };
                    (report, left_out) = (report.and(here), left_out.max(left));
                }
                lines += &format!("  the job: right with {} ranks", node_of.len());
                if left_out > 0 {
                    let tried = node_of.len() - left_out;
                    lines += &format!(
                        " and {tried} of its roots; a call checks its own, and --every-root all"
                    );
                }
                lines += "\n";
            }
            Err(reason) => lines += &format!("  the job: does not run there, since {reason}\n"),
        }
    }
    lines += &properties(program, report, &coverage.thorough);
    Ok(lines + &codec(program, report, &coverage.thorough)?)
}

/// How often a codec would encode a value, with up to three counts of ranks, on one node where it runs there.
fn codec(program: &Program, report: Report, counts: &[usize]) -> Result<String, CheckError> {
    match report.uncodable {
        Some(Uncodable::Collective) => return Ok(String::new()),
        Some(why) => return Ok(format!("\n  carries a codec: no, {why}")),
        None => {}
    }
    let mut counts = counts.to_vec();
    counts.sort_by_key(|ranks| ![4, 8, 16].contains(ranks));
    let layouts = counts.iter().filter_map(|&ranks| {
        let ring = Vec::from_iter(0..ranks);
        let spread = |size: usize| Vec::from_iter(ring.iter().map(|rank| rank / size));
        let mut layouts = [ranks, 2, 1]
            .into_iter()
            .map(|size| Layout::new(&spread(size), &ring, TreeSide::A));
        layouts.find(|layout| program.admits(layout).is_ok())
    });
    let mut found = Vec::new();
    for layout in layouts.take(3) {
        found.extend(
            encodings(program, &layout, 0)?
                .map(|most| format!("{most} with {} ranks", layout.ranks())),
        );
    }
    Ok(format!(
        "\n  carries a codec: yes; the most encodings of a value are {}",
        found.join(", ")
    ))
}

fn covered(program: &Program, coverage: &Coverage) -> String {
    let places = if program.collective.permutes() || program.out_of_place_only {
        "out of place"
    } else {
        "in place and out of place"
    };
    let line = |label, counts: &[usize], roots| {
        let roots = if program.collective.is_rooted() {
            roots
        } else {
            ""
        };
        match counts {
            [] => String::new(),
            _ => format!("  {label}: {} ranks{roots}, {places}\n", runs(counts)),
        }
    };
    line("covered", &coverage.thorough, ", every root")
        + &line("sampled", &coverage.sampled, ", four roots")
}

fn properties(program: &Program, report: Report, counts: &[usize]) -> String {
    let reproducible = match (report.reproducible, program.collective.reduces()) {
        (true, true) if report.in_rank_order => {
            "yes, and in rank order, so it serves reproducible summation"
        }
        (true, true) => "yes, the order of reduction depends on the rank count alone",
        (true, false) => "yes, it only moves data",
        (false, _) if program.exact_only => "it runs only where the order cannot change the bits",
        (false, _) if program.needs().switch => "no, the switch adds in any order",
        (false, _) => "no, the order of reduction depends on the chunk, layout or root",
    };
    let wide = if report.rounds_once && program.collective.reduces() {
        "\n  rounds once: yes, so it serves wide summation"
    } else {
        ""
    };
    // Two ranks have only one tree, and three have that of rank order.
    let counts = Vec::from_iter(
        counts
            .iter()
            .copied()
            .filter(|&ranks| report.is_balanced(ranks)),
    );
    let invariant = match program.collective.reduces() && counts.iter().any(|&ranks| ranks > 3) {
        true => format!(
            "\n  balanced: with {} ranks, where it serves invariant summation",
            runs(&counts)
        ),
        false => String::new(),
    };
    format!("  reproducible: {reproducible}{wide}{invariant}")
}

/// Such as "2 to 6, 8, 16".
fn runs(ascending: &[usize]) -> String {
    let runs = ascending.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, _, .., last] => format!("{first} to {last}"),
        _ => Vec::from_iter(run.iter().map(usize::to_string)).join(", "),
    });
    Vec::from_iter(runs).join(", ")
}
