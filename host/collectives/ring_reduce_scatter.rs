use roundel::collective;

/// Each block starts just after its owner, and gathers every rank's part on the way round.
#[collective(ReduceScatter, name = "ring")]
pub fn ring_reduce_scatter(at: Ring) {
    send(chunk(at.prev));
    for hop in 2..at.len {
        recvReduceSend(chunk(at.rank_at(at.index - hop)));
    }
    recvReduceCopy(chunk(at.rank));
}
