use roundel::collective;

/// Reduce-scatter round the ring, then all-gather.
#[collective(AllReduce, name = "ring")]
pub fn ring_all_reduce(at: Ring) {
    send(chunk(at.index - 1));
    for hop in 2..at.len {
        recvReduceSend(chunk(at.index - hop));
    }
    directRecvReduceCopySend(chunk(at.index));
    for hop in 1..at.len - 1 {
        directRecvCopySend(chunk(at.index - hop));
    }
    directRecv(chunk(at.index + 1));
}
