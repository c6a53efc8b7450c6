//! Folds of local buffers, and programs that are right only out of place.

use roundel_dsl::{Combination, Layout, TreeSide, check, combinations};

use crate::rejected::rejects;
use crate::syntax::assert_one_error;
use crate::{definitions, program, source};

const SWAP: &str = "require(at.len == 2); send(chunk(0)).to(at.others);";

#[test]
fn two_halves_are_summed_apart_and_then_together() {
    let body = "
        require(at.len == 4);
        if at.rank != at.root {
            send(chunk(0)).to(at.root);
        } else {
            let other = at.rank & 2 ^ 2;
            recvReduceCopy(chunk(0)).from(at.rank ^ 1);
            recv(chunk(0)).from(other).writing(scratch);
            recvReduceCopy(chunk(0)).from(other + 1).reading(scratch).writing(scratch);
            reduce(chunk(0)).reading(scratch);
        }";
    let program = program("Reduce Mesh", body);
    let report = check(&program).unwrap();
    assert!(report.reproducible && !report.in_rank_order);
    let fold = |operands: [Combination; 2]| Combination::Fold {
        operands: operands.into(),
        wide: false,
    };
    let pair = |rows: [usize; 2]| fold(rows.map(Combination::Input));
    let found = combinations(&program, &Layout::single_node(4, TreeSide::A), 0).unwrap();
    assert_eq!(found, [fold([pair([2, 3]), pair([0, 1])])]);
}

#[test]
fn wrong_folds_are_refused() {
    for (rest, message) in [
        (
            "@reduce(chunk(0)); recv(chunk(0)).from(at.others);",
            "rank 0 reads chunk 0 of rank 0's output before it is written",
        ),
        (
            "recvReduceCopy(chunk(0)).from(at.others); @reduce(chunk(0));",
            "rank 0's chunk 0 holds rank 0's input twice",
        ),
        (
            "recv(chunk(0)).from(at.others); @reduce(chunk(0));",
            "in place, rank 1 reads chunk 0 of rank 1's input after it was overwritten as output; if that is meant, mark it `out_of_place_only`",
        ),
    ] {
        rejects(
            "AllReduce Mesh",
            &format!("{SWAP} {rest}"),
            &format!("with 2 ranks, {message}"),
        );
    }
    for (collective, modifier, at, message) in [
        ("AllReduce", ".from(0)", "from", "`reduce` receives nothing"),
        (
            "AllReduce",
            ".accumulate(f32)",
            "accumulate",
            "`reduce` has one operation to round",
        ),
        (
            "AllReduce",
            ".writing(accumulator)",
            "reduce",
            "`reduce` cannot use the accumulator",
        ),
        ("Broadcast", "", "reduce", "`Broadcast` has no reduction"),
    ] {
        assert_one_error(
            &source(
                &format!("{collective} Mesh"),
                &format!("reduce(chunk(0)){modifier};"),
            ),
            at,
            message,
        );
    }
}

#[test]
fn a_program_may_be_right_only_out_of_place() {
    let pull = "require(at.len <= 8); offer(chunk(0)).to(at.others); readReduceCopy(chunk(0)).from(at.others);";
    let unmarked = check(&program("AllReduce Mesh", pull)).unwrap_err();
    assert!(
        unmarked.message.ends_with("mark it `out_of_place_only`"),
        "{unmarked}"
    );
    let marked = |body: &str| {
        definitions(&source("AllReduce,out_of_place_only Mesh", body))
            .remove(0)
            .program
    };
    check(&marked(pull)).unwrap();
    assert_ne!(marked(pull).hash(), program("AllReduce Mesh", pull).hash());
    let wrong = check(&marked(&pull.replace(
        "readReduceCopy(chunk(0))",
        "readReduceCopy(chunk(0)).writing(scratch)",
    )));
    assert!(wrong.unwrap_err().message.ends_with("is never written"));
}
