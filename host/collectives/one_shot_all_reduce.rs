use roundel::{collective, helper};

#[helper]
fn one_shot(at: Mesh) {
    send(chunk(0)).to(at.others);
    recvReduceCopy(chunk(0)).from(at.others);
}

/// Every rank sends its whole input to every other, and reduces all of it: one hop.
#[collective(AllReduce, name = "one_shot")]
pub fn one_shot_all_reduce(at: Mesh) {
    require(at.len <= 16);
    one_shot(at);
}

/// The same, with the inputs summed as a balanced tree.
#[collective(AllReduce, name = "pairwise_one_shot", pairwise, on_request)]
pub fn pairwise_one_shot_all_reduce(at: Mesh) {
    require(at.len > 3 && at.len <= 8);
    one_shot(at);
}
