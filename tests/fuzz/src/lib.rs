//! Feeds parsers damaged copies of valid input, and random bytes. A panic fails the test, with the input shrunk.
//!
//! The seed is fixed. `PROPTEST_RNG_SEED` replaces it, and `PROPTEST_CASES` the number of cases.

use std::fmt::Debug;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};

/// What tends to break parsers of text.
const AWKWARD_WORDS: &[&str] = &[
    "",
    " ",
    "\r\n",
    "\0",
    "\u{feff}",
    "é",
    "𝄞",
    "\"",
    "'",
    "\\",
    ",",
    ":",
    ".",
    "-",
    "+",
    "*",
    "/",
    "%",
    "<<",
    "..",
    "=",
    "^",
    "#",
    "(",
    ")",
    "[",
    "]",
    "{",
    "}",
    "0",
    "1",
    "2",
    "33",
    "256",
    "65536",
    "2147483647",
    "4294967296",
    "9223372036854775807",
    "18446744073709551615",
    "340282366920938463463374607431768211456",
    "0.0000000000000000000000000000000000000001",
    "1e999",
];
/// The same for lengths and variable-length integers.
const AWKWARD_BYTES: &[&[u8]] = &[
    &[],
    &[0],
    &[1],
    &[0x7f],
    &[0x80],
    &[0xff],
    &[0xff; 4],
    &[0xff; 9],
];

/// Gives `check` so many byte strings.
#[track_caller]
pub fn bytes(cases: u32, samples: &[impl AsRef<[u8]>], check: impl Fn(&[u8])) {
    let split = |sample: &[u8]| sample.iter().map(|&byte| vec![byte]).collect();
    let samples = samples.iter().map(|sample| split(sample.as_ref()));
    let piece = prop_oneof![
        select(AWKWARD_BYTES).prop_map(Vec::from),
        vec(any::<u8>(), 1..2)
    ];
    let inputs = prop_oneof![
        1 => vec(any::<u8>(), 0..200),
        7 => damaged(samples.collect(), piece).prop_map(|pieces| pieces.concat()),
    ];
    run(cases, inputs, |input| check(input));
}

/// Gives `check` so many texts. Damage keeps words whole, so that much of it gets past a lexer.
#[track_caller]
pub fn text(cases: u32, samples: &[impl AsRef<str>], check: impl Fn(&str)) {
    let samples = Vec::from_iter(samples.iter().map(|sample| words(sample.as_ref())));
    let piece = prop_oneof![
        4 => select(AWKWARD_WORDS).prop_map(String::from),
        3 => select(samples.concat()),
        1 => any::<char>().prop_map(String::from),
    ];
    let inputs = prop_oneof![
        1 => vec(any::<u8>(), 0..40).prop_map(|bytes| String::from_utf8_lossy(&bytes).into_owned()),
        7 => damaged(samples, piece).prop_map(|pieces| pieces.concat()),
    ];
    run(cases, inputs, |input| check(input));
}

/// Runs of letters, runs of digits, and each other character.
fn words(text: &str) -> Vec<String> {
    let characters = Vec::from_iter(text.chars());
    let is_run = |a: &char, b: &char| {
        a.is_alphabetic() && b.is_alphabetic() || a.is_ascii_digit() && b.is_ascii_digit()
    };
    characters.chunk_by(is_run).map(String::from_iter).collect()
}

#[derive(Clone, Debug)]
enum Edit<T> {
    Insert(T),
    Replace(T),
    Remove(usize),
    Repeat { len: usize, times: usize },
    Truncate,
}

/// A sample, after a few edits.
fn damaged<T: Clone + Debug + 'static>(
    samples: Vec<Vec<T>>,
    piece: impl Strategy<Value = T> + 'static,
) -> impl Strategy<Value = Vec<T>> {
    let piece = piece.boxed();
    let edit = prop_oneof![
        4 => piece.clone().prop_map(Edit::Insert),
        8 => piece.prop_map(Edit::Replace),
        4 => (1..4_usize).prop_map(Edit::Remove),
        2 => (1..8_usize, 1..40_usize).prop_map(|(len, times)| Edit::Repeat { len, times }),
        1 => Just(Edit::Truncate),
    ];
    let edits = prop_oneof![
        vec((any::<Index>(), edit.clone()), 1..2),
        vec((any::<Index>(), edit), 0..6),
    ];
    (select(samples), edits).prop_map(|(mut pieces, edits)| {
        for (place, edit) in edits {
            let at = place.index(pieces.len() + 1);
            let span = |len: usize| at..pieces.len().min(at + len);
            let (gone, new) = match edit {
                Edit::Insert(piece) => (span(0), vec![piece]),
                Edit::Replace(piece) => (span(1), vec![piece]),
                Edit::Remove(len) => (span(len), Vec::new()),
                Edit::Repeat { len, times } => (span(0), vec![&pieces[span(len)]; times].concat()),
                Edit::Truncate => (at..pieces.len(), Vec::new()),
            };
            pieces.splice(gone, new);
        }
        pieces
    })
}

/// Gives `check` so many of any strategy's values.
#[track_caller]
pub fn run<S: Strategy>(cases: u32, inputs: S, check: impl Fn(&S::Value)) {
    let mut config = ProptestConfig {
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = cases;
    }
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    let outcome = TestRunner::new(config).run(&inputs, |input| {
        check(&input);
        Ok(())
    });
    if let Err(failure) = outcome {
        panic!("{failure}");
    }
}
