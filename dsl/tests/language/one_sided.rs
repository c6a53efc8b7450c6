//! Programs that work in their peers' buffers.

use roundel_dsl::check;

use crate::program;
use crate::rejected::rejects;

const OFFERS: &str = "for hop in 1..at.len { offer(chunk(at.rank + hop)).to(at.rank + hop); }";
const RECEIVES: &str =
    "for hop in 1..at.len { directRecv(chunk(at.rank - hop)).from(at.rank - hop); }";

#[track_caller]
fn is_one_sided(heading: &str, body: &str) -> bool {
    let program = program(heading, body);
    check(&program).unwrap();
    program.is_one_sided()
}

#[test]
fn offers_come_first_and_receives_last() {
    let gather = "directCopySend(chunk(at.rank)).to(at.others);";
    assert!(is_one_sided(
        "AllGather Mesh",
        &format!("{gather} {RECEIVES}")
    ));
    let late =
        format!("directSend(chunk(at.rank)).to(at.others); {RECEIVES} copy(chunk(at.rank));");
    assert!(!is_one_sided("AllGather Mesh", &late));
    let staged = format!("{gather} {RECEIVES}")
        .replace("directCopy", "copy")
        .replace("directRecv", "recv");
    assert!(!is_one_sided("AllGather Mesh", &staged));
}

#[test]
fn a_loop_that_sends_again_after_it_has_received_is_not_one_sided() {
    let body = "copy(chunk(at.rank));
        for hop in 1..at.len {
            directSend(chunk(at.rank - hop + 1)).reading(output).to(at.rank + 1);
            directRecv(chunk(at.rank - hop)).from(at.rank - 1);
        }";
    assert!(!is_one_sided("AllGather Mesh", body));
}

#[test]
fn only_a_collective_that_permutes_reads_an_offer_into_another_chunk() {
    let reads = "copy(chunk(at.rank));
        for hop in 1..at.len { read(chunk(at.rank - hop)).from(at.rank - hop); }";
    assert!(is_one_sided("AllToAll Mesh", &format!("{OFFERS} {reads}")));
    rejects(
        "ReduceScatter Mesh",
        &format!("{OFFERS} @readReduceCopy(chunk(at.rank + 1)).from(at.others);"),
        "with 2 ranks, rank 1 expects chunk 0 from rank 0, which sends chunk 1",
    );
}

#[test]
fn a_copy_in_place_leaves_an_offer_whole_unless_it_may_scale() {
    let body = "if at.rank == at.root { offer(chunk(0)).to(at.others); copy(chunk(0)); }
        else { read(chunk(0)).from(at.root); }";
    assert!(is_one_sided("Broadcast Mesh", body));
    rejects(
        "AllReduce Mesh",
        "offer(chunk(0)).to(at.others); @copy(chunk(0)); readReduceCopy(chunk(0)).from(at.others).reading(output);",
        "with 2 ranks, in place, rank 0 writes chunk 0 of rank 0's output while an offer of it may still be unread; if that is meant, mark it `out_of_place_only`",
    );
}
