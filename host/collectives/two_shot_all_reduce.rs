use roundel::{collective, helper};

#[helper]
fn two_shot(at: Mesh) {
    for hop in 1..at.len {
        offer(chunk(at.rank + hop)).to(at.rank + hop);
    }
    directReadReduceCopySend(chunk(at.rank))
        .from(at.others)
        .to(at.others);
    for hop in 1..at.len {
        directRecv(chunk(at.rank - hop)).from(at.rank - hop);
    }
}

/// Each rank reduces one chunk of every input, and hands the result to all: two hops.
#[collective(AllReduce, name = "two_shot")]
pub fn two_shot_all_reduce(at: Mesh) {
    require(at.len <= 16);
    chunks(at.len);
    two_shot(at);
}

/// The same, with the inputs summed as a balanced tree.
#[collective(AllReduce, name = "pairwise_two_shot", pairwise, on_request)]
pub fn pairwise_two_shot_all_reduce(at: Mesh) {
    require(at.len > 3 && at.len <= 8);
    chunks(at.len);
    two_shot(at);
}
