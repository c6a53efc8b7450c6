//! Damaged source gets errors or a verdict, and never a panic.

use roundel_dsl::parse;
use roundel_dsl::{Layout, TreeSide};

use crate::{RIGHT, source};

/// Each right program on its own.
fn programs() -> Vec<String> {
    let items = RIGHT.split("#[collective").skip(1);
    items.map(|item| format!("#[collective{item}")).collect()
}

/// Each collective's IR, or its first error.
fn scan(source: &str) -> Option<Vec<String>> {
    let found = parse::file(source).ok()?.into_iter();
    Some(Vec::from_iter(found.map(|each| match each {
        Ok(definition) => definition.program.to_string(),
        Err(error) => error.to_string(),
    })))
}

fn judge(source: &str) {
    let layout = Layout::new(&[0; 3], &[0, 1, 2], TreeSide::A);
    for definition in parse::file(source).into_iter().flatten() {
        let errors = match definition {
            // Most damage that parses is harmless, and the whole check of a right program is slow.
            Ok(definition) => match roundel_dsl::check_layout(&definition.program, &layout) {
                Ok(_) => continue,
                Err(_) => definition.check().err(),
            },
            Err(errors) => Some(errors),
        };
        for error in errors.into_iter().flatten() {
            assert!(error.span().byte_range().end <= source.len(), "{error}");
        }
    }
}

#[test]
fn fuzz_whole_programs() {
    fuzz::text(1000, &programs(), judge);
}

/// Little damage to a whole program gets as far as the checker.
#[test]
fn fuzz_numbers_in_every_place() {
    let numbers = [
        "0",
        "-1",
        "2147483647",
        "-2147483647-1",
        "3%at.len",
        "(-2147483647-1)/-1",
        "1<<31",
        "7/at.rank",
    ];
    let places = [
        "chunks(N); send(chunk(0)); recvReduceCopy(chunk(0));",
        "send(chunk(N)); recvReduceCopy(chunk(N));",
        "send(chunk(0..N)); recvReduceCopy(chunk(N..0));",
        "send(chunk(N..2147483647)); recvReduceCopy(chunk(0));",
        "for hop in N..2147483647 { send(chunk(hop)); }",
        "for hop in 0..N { let rank = at.rank_at(hop * (N)); }",
        "send(chunk(0)).to(N); recvReduceCopy(chunk(0)).from(at.rank_at(N));",
    ];
    fuzz::text(100, &numbers, |number| {
        for place in places {
            judge(&source("AllReduce Ring", &place.replace('N', number)));
        }
    });
}

#[test]
fn fuzz_the_search_for_collectives() {
    let program = &programs()[0];
    let expected = scan(program).unwrap().remove(0);
    let surroundings = [
        "#![doc = \"#[collective]\"]\nmod inner { #[roundel::collective(Reduce)] #[inline] fn f(at: Ring) {} }",
        "macro_rules! m { ($a:tt) => { #[collective] fn g(); } }\n/* #[collective] */ const C: char = '}';",
    ];
    fuzz::text(500, &surroundings, |text| {
        let Some(alone) = scan(text) else {
            return;
        };
        // Whatever follows a collective can neither hide it nor be hidden by it.
        if let Some(after) = scan(&format!("{program}\n{text}")) {
            assert_eq!((&after[0], &after[1..]), (&expected, &alone[..]));
        }
    });
}
