use roundel::collective;

/// A few ranks send each block to its owner. More reduce every block along the chain 0, 1, 2 and so on, and carry
/// it back as far as its owner.
#[collective(ReduceScatter, name = "ordered", on_request)]
pub fn ordered_reduce_scatter(at: Mesh) {
    let before = at.rank - 1;
    let after = at.rank + 1;
    if at.len <= 8 {
        for hop in 1..at.len {
            send(chunk(at.rank + hop)).to(at.rank + hop);
        }
        recvReduceCopy(chunk(at.rank)).from(at.others);
    } else if after < at.len {
        concurrently(
            {
                for owner in 0..at.len {
                    // Rank 0 has nobody before it.
                    recvReduceSend(chunk(owner))
                        .from(before.max(0)..at.rank)
                        .to(after);
                }
            },
            {
                for owner in 0..at.rank {
                    recvSend(chunk(owner)).from(after).to(before);
                }
                recv(chunk(at.rank)).from(after);
            },
        );
    } else {
        for owner in 0..at.rank {
            recvReduceSend(chunk(owner)).from(before).to(before);
        }
        recvReduceCopy(chunk(at.rank)).from(before);
    }
}
