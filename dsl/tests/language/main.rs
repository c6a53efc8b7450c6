//! The language, from source text to the checker's verdict.

mod accepted;

use roundel_dsl::Program;
use roundel_dsl::parse::{self, Definition};

const RIGHT: &str = include_str!("right.txt");

fn definitions(source: &str) -> Vec<Definition> {
    let parsed = parse::file(source).unwrap().into_iter();
    parsed.collect::<Result<_, _>>().unwrap()
}

/// One of the programs that are right.
fn right(name: &str) -> Program {
    let mut programs = definitions(RIGHT)
        .into_iter()
        .map(|definition| definition.program);
    programs.find(|program| program.name == name).unwrap()
}
