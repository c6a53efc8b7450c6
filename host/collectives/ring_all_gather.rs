use roundel::collective;

/// Each rank's block travels once round the ring.
#[collective(AllGather, name = "ring")]
pub fn ring_all_gather(at: Ring) {
    directCopySend(chunk(at.rank));
    for hop in 1..at.len - 1 {
        directRecvCopySend(chunk(at.rank_at(at.index - hop)));
    }
    directRecv(chunk(at.next));
}
