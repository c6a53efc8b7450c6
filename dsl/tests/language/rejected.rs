//! Programs that parse but are wrong. A `@` marks the token that the error must point at.

use crate::{definitions, source};

#[track_caller]
pub(crate) fn rejects(heading: &str, body: &str, message: &str) {
    let marked = source(heading, body);
    let error = definitions(&marked.replace('@', ""))[0]
        .check()
        .unwrap_err();
    assert_eq!(error.to_string(), message);
    let offset = marked.find('@').or(marked.find("trial"));
    assert_eq!(
        Some(error.span().byte_range().start),
        offset,
        "{:?}",
        error.span().source_text()
    );
}

const RING: &str = "send(chunk(at.index - 1));
    for hop in 2..at.len { recvReduceSend(chunk(at.index - hop)); }
    recvReduceCopySend(chunk(at.index));
    for hop in 1..at.len - 1 { recvCopySend(chunk(at.index - hop)); }
    recv(chunk(at.index + 1));";

#[test]
fn a_dropped_send() {
    rejects(
        "AllReduce Ring",
        &RING
            .replace("send(chunk(at.index - 1));", "")
            .replace("recvReduceCopySend", "@recvReduceCopySend"),
        "with 2 ranks, no send matches rank 1's receive of chunk 1 from rank 0: a pass has 1 send and 2 receives between them",
    );
}

#[test]
fn a_dropped_receive() {
    rejects(
        "SendRecv Pair",
        "match at.position { Sender => @send(chunk(0)), Receiver => {} }",
        "with 2 ranks, no receive matches rank 0's send of chunk 0 to rank 1: a pass has 1 send and 0 receives between them",
    );
}

#[test]
fn swapped_chunks() {
    rejects(
        "AllReduce Ring",
        &RING.replace("recv(chunk(at.index + 1", "@recv(chunk(at.index - 1"),
        "with 3 ranks, rank 1 expects chunk 0 from rank 0, which sends chunk 2",
    );
    rejects(
        "SendRecv Pair",
        "chunks(2); if at.rank == 0 { send(chunk(0..2)) } else { @recv(chunk(0)) }",
        "with 2 ranks, rank 1 expects chunk 0 from rank 0, which sends chunks 0..2",
    );
}

#[test]
fn mismatched_kinds() {
    for (send, recv, advice) in [
        (
            "send",
            "directRecv",
            "through the FIFO, so rank 1 must take it with one of the `recv` primitives",
        ),
        (
            "directSend",
            "recv",
            "as a direct write, so rank 1 must take it with `directRecv` or `directRecvCopySend`",
        ),
        (
            "offer",
            "recv",
            "as an offer, so rank 1 must take it with one of the `read` primitives",
        ),
    ] {
        rejects(
            "SendRecv Pair",
            &format!("if at.rank == 0 {{ {send}(chunk(0)) }} else {{ @{recv}(chunk(0)) }}"),
            &format!("with 2 ranks, rank 0 sends chunk 0 {advice}"),
        );
    }
}

#[test]
fn reducing_twice() {
    rejects(
        "AllReduce Ring",
        &RING.replace("recv(", "@recvReduceCopy("),
        "with 2 ranks, rank 1's chunk 0 holds rank 1's input twice",
    );
    rejects(
        "AllReduce Mesh",
        "copy(chunk(0));
         for _ in 0..100 {
             send(chunk(0)).reading(output).to(at.others);
             @recvReduceCopy(chunk(0)).reading(output).from(at.others);
         }",
        "with 2 ranks, rank 0's chunk 0 holds rank 0's input more than twice",
    );
}

#[test]
fn a_copy_where_a_reduction_belongs() {
    rejects(
        "AllReduce Ring",
        &RING.replace("recvReduceSend", "@recvSend"),
        "with 3 ranks, rank 0's chunk 0 lacks rank 2's input",
    );
}

#[test]
fn an_output_never_written() {
    rejects(
        "AllReduce Ring",
        "",
        "with 2 ranks, chunk 0 of rank 0's output is never written",
    );
}

#[test]
fn every_rank_receiving_first() {
    rejects(
        "AllGather Ring",
        "@recv(chunk(at.prev)); copySend(chunk(at.rank));",
        "with 2 ranks, ranks wait in a cycle: rank 0 waits for chunk 1 from rank 1; rank 1 waits for chunk 0 from rank 0",
    );
}

#[test]
fn more_sends_ahead_than_slots() {
    rejects(
        "AllReduce Ring",
        "chunks(9); for c in 0..9 { @send(chunk(c)); } for c in 0..9 { recvReduceCopy(chunk(c)); }",
        "with 2 ranks, ranks wait in a cycle: rank 0 waits to send chunk 8, with all 8 slots full, to rank 1; \
         rank 1 waits to send chunk 8, with all 8 slots full, to rank 0",
    );
}

#[test]
fn right_only_for_powers_of_two() {
    rejects(
        "AllReduce Mesh",
        "copy(chunk(0));
         for round in 0..at.len.ilog2() {
             let peer = at.rank ^ (1 << round);
             send(chunk(0)).reading(output).to(peer);
             @recvReduceCopy(chunk(0)).reading(output).from(peer);
         }",
        "with 3 ranks, no send matches rank 2's receive of chunk 0 from rank 0: a pass has 0 sends and 1 receive between them",
    );
}

#[test]
fn right_only_out_of_place() {
    rejects(
        "AllReduce Mesh",
        "copy(chunk(0)); @send(chunk(0)).to(at.others); recvReduceCopy(chunk(0)).from(at.others);",
        "with 2 ranks, in place, rank 0 reads chunk 0 of rank 0's input after it was overwritten as output; if that is meant, mark it `out_of_place_only`",
    );
    rejects(
        "AllReduce Mesh",
        "offer(chunk(0)).to(at.others); @readReduceCopy(chunk(0)).from(at.others);",
        "with 2 ranks, in place, rank 1 writes chunk 0 of rank 1's output while an offer of it may still be unread; if that is meant, mark it `out_of_place_only`",
    );
    rejects(
        "AllReduce Mesh",
        "concurrently(send(chunk(0)).to(at.others), @recvReduceCopy(chunk(0)).from(at.others));",
        "with 2 ranks, in place, rank 0 writes chunk 0 of rank 0's output while another of its roles may still be reading it; if that is meant, mark it `out_of_place_only`",
    );
}

#[test]
fn right_only_for_some_layouts() {
    rejects(
        "AllGather Ring",
        "@copySend(chunk(at.index));
         for hop in 1..at.len - 1 { recvCopySend(chunk(at.index - hop)); }
         recv(chunk(at.index + 1));",
        "with 2 ranks in ring order [1, 0], rank 0 reads chunk 1 of rank 0's input, but an all-gather's input holds only the rank's own chunk",
    );
    rejects(
        "Broadcast Mesh",
        "if at.rank == 0 { @copySend(chunk(0)).to(at.others) } else { recv(chunk(0)).from(0) }",
        "with 2 ranks and root 1, rank 0 reads chunk 0 of rank 0's input, but only the root has an input",
    );
    rejects(
        "Reduce Mesh",
        "if at.rank == 1 { @recvReduceCopy(chunk(0)).from(at.others) } else { send(chunk(0)).to(1) }",
        "with 2 ranks and root 0, rank 1 writes chunk 0 of rank 1's output, but only the root has an output",
    );
    rejects(
        "AllReduce Mesh",
        "let peers = at.rank + 1; send(chunk(0)).to(peers..at.rank + at.local_len);
         @recvReduceCopy(chunk(0)).from(peers..at.rank + at.local_len);",
        "with 2 ranks on nodes [0, 1], rank 0's chunk 0 lacks rank 1's input",
    );
    rejects(
        "AllReduce Tree",
        "if at.rank == 0 { recvReduceCopySend(chunk(0)).from(at.children).to(at.children) }
         else { @send(chunk(0)).to(at.parent); recv(chunk(0)).from(at.parent) }",
        "with 2 ranks in the second tree, on rank 1, `at.parent` does not exist at the tree's root",
    );
}

#[test]
fn different_bits_on_different_ranks() {
    let message = "with 3 ranks, ranks 0 and 1 reduce chunk 0 in different orders or precisions, so their bits may differ; if it is only for integers, min and max, mark it `exact_only`";
    rejects(
        "AllReduce Mesh",
        "send(chunk(0)).to(at.others); @recvReduceCopy(chunk(0)).from(at.rank + 1..at.rank + at.len);",
        message,
    );
    rejects(
        "AllReduce Mesh",
        "send(chunk(0)).to(at.others);
         if at.rank == 0 { recvReduceCopy(chunk(0)).from(at.others).accumulate(f32) }
         else { @recvReduceCopy(chunk(0)).from(at.others) }",
        message,
    );
}

#[test]
fn roles_that_share() {
    rejects(
        "AllReduce Ring",
        "concurrently(send(chunk(0)), @send(chunk(1)));",
        "with 2 ranks, two roles of rank 0 send to rank 1, but each end of a connection belongs to one role",
    );
    rejects(
        "AllReduce Ring",
        "concurrently(copy(chunk(0)).writing(scratch), @copy(chunk(0)).reading(scratch));",
        "with 2 ranks, rank 0 reads chunk 0 of rank 0's scratch, which another of its roles writes",
    );
    // The transfers order these two writes, and that is not enough.
    rejects(
        "AllReduce Ring",
        "if at.rank == 0 { concurrently(copySend(chunk(0)), @recv(chunk(0))) } else { recvReduceCopySend(chunk(0)) }",
        "with 2 ranks, rank 0 writes chunk 0 of rank 0's output, which another of its roles writes",
    );
}

#[test]
fn direct_accesses_that_race() {
    rejects(
        "Broadcast Ring",
        "if at.rank == at.root { directCopySend(chunk(0)); @directSend(chunk(0)).reading(output) }
         else { directRecv(chunk(0)); directRecv(chunk(0)) }",
        "with 2 ranks, rank 0 writes chunk 0 of rank 1's output while a direct write from rank 0 may be landing there",
    );
    rejects(
        "AllReduce Mesh",
        "if at.rank == 0 { copy(chunk(0)); directRecv(chunk(0)).from(1) } else { @directSend(chunk(0)).to(0) }",
        "with 2 ranks, rank 1 writes chunk 0 of rank 0's output while rank 0 may still be writing it",
    );
    // Rank 1 has read the offer by then in this run, but nothing tells rank 0 so.
    rejects(
        "AllReduce Ring",
        "if at.rank == 0 { copy(chunk(0)); offer(chunk(0)).reading(output); recv(chunk(1)); @copy(chunk(0)) }
         else { send(chunk(1)); read(chunk(0)) }",
        "with 2 ranks, rank 0 writes chunk 0 of rank 0's output while rank 1 may still be reading it",
    );
}

#[test]
fn chunks_unwritten_or_missing() {
    for (heading, body, problem) in [
        (
            "AllReduce Ring",
            "@copy(chunk(0)).reading(scratch); copy(chunk(0)).writing(scratch);",
            "rank 0 reads chunk 0 of rank 0's scratch before it is written",
        ),
        (
            "AllReduce Ring",
            "@copy(chunk(0)).reading(output);",
            "rank 0 reads chunk 0 of rank 0's output before it is written",
        ),
        (
            "ReduceScatter Ring",
            "@copy(chunk(at.next));",
            "rank 0 writes chunk 1 of rank 0's output, but a reduce-scatter's output holds only the rank's own chunk",
        ),
        (
            "SendRecv Pair",
            "@copy(chunk(0));",
            "rank 0 writes chunk 0 of rank 0's output, but the sender has no output",
        ),
        (
            "SendRecv Pair",
            "if at.rank == 1 { @copy(chunk(0)) }",
            "rank 1 reads chunk 0 of rank 1's input, but the receiver has no input",
        ),
    ] {
        rejects(heading, body, &format!("with 2 ranks, {problem}"));
    }
}

#[test]
fn bad_arguments_and_arithmetic() {
    for (body, problem) in [
        (
            "@send(chunk(0)).to(at.rank + at.len);",
            "rank 0 sends to itself",
        ),
        (
            "@send(chunk(0)).to([1, 3]);",
            "rank 0 sends to rank 1 twice in one primitive",
        ),
        (
            "@send(chunk(0)).to(0..2000000000);",
            "rank 0 sends to 2000000000 peers at once; the limit is 32, so take them in turns or `require` fewer ranks",
        ),
        (
            "@recv(chunk(0)).from(1..1);",
            "rank 0 receives from nobody here, so it has no data to store or pass on",
        ),
        (
            "@copy(chunk(0..2));",
            "rank 0 moves 2 chunks at once, but a pass has only 1",
        ),
        (
            "chunks(600); @copy(chunk(0..600));",
            "rank 0 moves 600 chunks at once; the limit is 512",
        ),
        (
            "@copy(chunk(-2..2147483647));",
            "on rank 0, the length of `-2..2147483647` overflows",
        ),
        (
            "chunks(at.len - 2);",
            "`chunks(at.len - 2)` is 0, but a pass has 1 to 4096 chunks",
        ),
        (
            "chunks(4097);",
            "`chunks(4097)` is 4097, but a pass has 1 to 4096 chunks",
        ),
        (
            "@require(1 / (at.len - 2) > 0);",
            "`1 / (at.len - 2)` divides by zero",
        ),
        (
            "let @x = 1 % at.rank;",
            "on rank 0, `1 % at.rank` divides by zero",
        ),
        (
            "let @x = 2147483647 + at.rank;",
            "on rank 1, `2147483647 + at.rank` overflows",
        ),
        ("let @x = 1 << 31;", "on rank 0, `1 << 31` overflows"),
        (
            "let @x = 1 >> 32;",
            "on rank 0, `1 >> 32` shifts by an amount outside 0 to 31",
        ),
        (
            "let @x = at.rank.ilog2();",
            "on rank 0, `at.rank.ilog2()` takes the logarithm of a number below 1",
        ),
        (
            "@for _ in 0..2000000000 {}",
            "rank 0 runs more than 32768 loop iterations and primitives in one pass",
        ),
    ] {
        rejects("AllReduce Mesh", body, &format!("with 2 ranks, {problem}"));
    }
    rejects(
        "AllReduce Mesh",
        "require(at.len > 2); @recv(chunk(0)).from(at.others);",
        "with 3 ranks, rank 0 receives from 2 peers with a primitive that does not reduce",
    );
}

#[test]
fn preconditions_that_exclude_the_usual_counts() {
    rejects(
        "AllReduce Mesh",
        "require(at.len >= 32); @send(chunk(0)).to(at.others); recvReduceCopy(chunk(0)).from(at.others);",
        "with 34 ranks, rank 0 sends to 33 peers at once; the limit is 32, so take them in turns or `require` fewer ranks",
    );
    rejects(
        "AllReduce Mesh",
        "require(at.len > 1); @require(at.nodes > at.len);",
        "no layout that the checker tries, with up to 4096 ranks, meets the preconditions",
    );
}

#[test]
fn an_accumulator_that_lacks_the_chunk() {
    rejects(
        "AllReduce Ring",
        "@copy(chunk(0)).reading(accumulator);",
        "with 2 ranks, rank 0 reads chunk 0 of rank 0's accumulator before it is written",
    );
    rejects(
        "AllReduce Ring",
        "for c in 0..2 { copy(chunk(c)).writing(accumulator); } @copy(chunk(0)).reading(accumulator);",
        "with 2 ranks, rank 0 reads chunk 0 of rank 0's accumulator, which holds chunk 1",
    );
}
