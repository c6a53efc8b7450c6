//! Ranges of chunks with a step.

use roundel_dsl::script::Script;
use roundel_dsl::{Layout, TreeSide, check};

use crate::rejected::rejects;
use crate::syntax::assert_one_error;
use crate::{definitions, program, source};

#[test]
fn a_range_has_the_chunks_that_rust_gives_it() {
    let layout = Layout::single_node(2, TreeSide::A);
    for (first, len, step) in (0..7 * 13 * 6).map(|n| (n % 7 * 5 - 15, n / 7 % 13, 1 + n / 91)) {
        let end = first + len;
        let body = format!("chunks(12); copy(chunk(({first}..{end}).step_by({step})));");
        let script = Script::of(&program("AllReduce Mesh", &body), &layout, 0).unwrap();
        let steps = script
            .strands_of(0)
            .iter()
            .flat_map(|strand| script.steps(strand));
        let expected = (first..end)
            .step_by(step as usize)
            .map(|chunk: i32| chunk.rem_euclid(12) as usize);
        assert!(
            steps.flat_map(|step| step.chunks().each(12)).eq(expected),
            "{body}"
        );
    }
}

#[test]
fn wrong_strides_are_refused() {
    rejects(
        "AllReduce Ring",
        "chunks(4); send(chunk((0..4).step_by(2))); @recv(chunk(0..2));",
        "with 2 ranks, rank 1 expects chunks 0..2 from rank 0, which sends chunks 0..3 by 2",
    );
    rejects(
        "AllReduce Ring",
        "chunks(4); @copy(chunk((0..5).step_by(2)));",
        "with 2 ranks, rank 0 moves 3 chunks that are 2 apart, which go round the 4 of a pass",
    );
    rejects(
        "AllReduce Ring",
        "@copy(chunk((0..2).step_by(at.rank)));",
        "with 2 ranks, on rank 0, the step is 0, but must be at least 1",
    );
    assert_one_error(
        &source("AllReduce Ring", "copy(chunk((0..2).rev()));"),
        "copy",
        "`copy` takes one argument: `chunk(i)`, `chunk(a..b)` or `chunk((a..b).step_by(n))`",
    );
}

#[test]
fn a_collective_runs_on_strided_chunks() {
    // A rail gathers its ranks' blocks, and then each node gathers the rails'.
    let gather = "
        require(at.even_nodes && at.packed);
        let size = at.local_len;
        run(ring_all_gather).over(rail).on(chunk((at.local_rank..at.len).step_by(size)));
        for home in (0..at.len).step_by(size) {
            run(ring_all_gather).over(node).on(chunk(home..home + size)).reading(output);
        }";
    check(&program("AllGather Mesh", gather)).unwrap();

    let both = "
        #[collective(AllReduce)]
        fn evens_then_odds(at: Mesh) {
            require(at.len <= 4);
            chunks(4);
            for first in 0..2 {
                send(chunk((first..4).step_by(2))).to(at.others);
                recvReduceCopy(chunk((first..4).step_by(2))).from(at.others);
            }
        }
        #[collective(AllReduce)]
        fn thrice(at: Mesh) {
            require(at.len <= 4);
            chunks(12);
            run(evens_then_odds).on(chunk((0..4 * 3).step_by(3)));
            for first in 1..3 {
                run(ring_all_reduce).over(at.len, at.rank, |member| member).on(chunk((first..12).step_by(3)));
            }
        }";
    let even = both.replace("at.len <= 4", "at.len == 2 || at.len == 4");
    check(&definitions(&even)[1].program).unwrap();
    for wider in [
        "chunks(12); run(evens_then_odds);",
        "chunks(24); for part in 0..2 { run(evens_then_odds).on(chunk((part..24).step_by(2))); }",
    ] {
        let file = format!(
            "{both} #[collective(AllReduce)] fn wider(at: Mesh) {{ require(at.len <= 4); {wider} }}"
        );
        check(&definitions(&file)[2].program).unwrap();
    }
    assert_eq!(check(&definitions(both)[1].program).unwrap_err().ranks, 3);
}
