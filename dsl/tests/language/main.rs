//! The language, from source text to the checker's verdict.

mod accepted;
mod coverage;
mod fuzzing;
mod hubs;
mod layout;
mod local;
mod manual;
mod mutation;
mod one_sided;
mod pairwise;
mod promises;
mod rejected;
mod reuse;
mod strides;
mod syntax;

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

/// The source of a body under a heading such as "AllReduce Ring".
fn source(heading: &str, body: &str) -> String {
    let (collective, shape) = heading.split_once(' ').unwrap();
    format!("#[collective({collective})] fn trial(at: {shape}) {{ {body} }}")
}

fn program(heading: &str, body: &str) -> Program {
    definitions(&source(heading, body)).remove(0).program
}
