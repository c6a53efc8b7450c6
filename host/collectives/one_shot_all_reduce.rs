use roundel::collective;

/// Every rank sends its whole input to every other, and reduces all of it: one hop.
#[collective(AllReduce, name = "one_shot")]
pub fn one_shot_all_reduce(at: Mesh) {
    require(at.len <= 16);
    send(chunk(0)).to(at.others);
    recvReduceCopy(chunk(0)).from(at.others);
}
