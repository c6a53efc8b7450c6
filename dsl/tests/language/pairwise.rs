//! Folds as balanced trees, and the rank counts at which a program gives that tree.

use roundel_dsl::{Program, check};

use crate::rejected::rejects;
use crate::syntax::assert_one_error;
use crate::{program, right, source};

const PAIRWISE: &str = "AllReduce,pairwise Mesh";
const ONE_SHOT: &str = "send(chunk(0)).to(at.others); @recvReduceCopy(chunk(0)).from(at.others);";

fn balanced_counts(program: &Program) -> Vec<usize> {
    let report = check(program).unwrap();
    Vec::from_iter(
        [2, 3, 4, 7, 8]
            .into_iter()
            .filter(|&ranks| report.is_balanced(ranks)),
    )
}

#[test]
fn the_tree_is_found_where_it_is() {
    let one_shot = format!("require(at.len <= 8); {}", ONE_SHOT.replace('@', ""));
    assert_eq!(
        balanced_counts(&program(PAIRWISE, &one_shot)),
        [2, 3, 4, 7, 8]
    );
    assert_eq!(
        balanced_counts(&program("AllReduce Mesh", &one_shot)),
        [2, 3]
    );
    assert_eq!(balanced_counts(&right("ring")), [2]);
    let turned = "require(at.len <= 8); if at.rank == at.root { recvReduceCopy(chunk(0)).from(at.rank + 1..at.rank + at.len); }
        else { send(chunk(0)).to(at.root); }";
    assert_eq!(
        balanced_counts(&program("Reduce,pairwise Mesh", turned)),
        [2]
    );
}

#[test]
fn large_powers_of_two_are_judged_apart() {
    let mut doubling = right("recursive_doubling");
    doubling.preconditions = program("AllReduce Mesh", "require(at.len == 32);").preconditions;
    let report = check(&doubling).unwrap();
    let chain = "require(at.len == 17); run(ring_all_reduce);";
    let both = report.and(check(&program("AllReduce Ring", chain)).unwrap());
    assert!(both.is_balanced(32) && !both.is_balanced(17));
}

#[test]
fn what_a_tree_cannot_do_is_refused() {
    rejects(
        PAIRWISE,
        ONE_SHOT,
        "with 9 ranks, rank 0 folds 9 operands at once; the limit of a `pairwise` collective is 8, so fold in stages or `require` fewer ranks",
    );
    for body in [
        "copy(chunk(0)).writing(accumulator);",
        "copySend(chunk(0)).to(at.network);",
        "recvReduceCopy(chunk(0)).from(1).accumulate(f32);",
    ] {
        assert_one_error(
            &source(PAIRWISE, body),
            body.split('(').next().unwrap(),
            "has no wide fold, accumulator or hub",
        );
    }
    let both =
        source("AllReduce Mesh", "run(inner);") + &source(PAIRWISE, "").replace("trial", "inner");
    assert_one_error(
        &both,
        "inner",
        "`inner` is `pairwise`, so mark this collective so too",
    );
}

#[test]
fn a_rank_is_among_those_whose_others_it_takes() {
    for (range, shown) in [
        ("1..2", "1..2"),
        ("-1..1", "-1..1"),
        ("0..at.len + 1", "0..3"),
    ] {
        rejects(
            "AllReduce Mesh",
            &format!("@send(chunk(0)).to(at.others_in({range}));"),
            &format!(
                "with 2 ranks, rank 0 takes the others in {shown}, which must hold it and lie within 0..2"
            ),
        );
    }
}
