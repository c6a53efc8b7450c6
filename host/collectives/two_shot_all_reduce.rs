use roundel::collective;

/// Each rank reduces one chunk of every input, and hands the result to all: two hops.
#[collective(AllReduce, name = "two_shot")]
pub fn two_shot_all_reduce(at: Mesh) {
    require(at.len <= 16);
    chunks(at.len);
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
