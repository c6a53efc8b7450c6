use roundel::collective;

/// The two-level all-gather run backwards. One rank of each node sums a block over that node and sends it along its
/// rail, where the receiver adds its own part and hands it to the next rank, which sums it there.
#[collective(ReduceScatter, name = "two_level")]
pub fn two_level_reduce_scatter(at: Mesh) {
    require(at.even_nodes && at.nodes > 1 && at.nodes < at.len && at.len / at.nodes <= 16);
    let me = at.local_rank;
    let neighbour = at.rank_of(at.node, me + 1);
    concurrently(
        share(3, {
            for left in (0..at.nodes).rev() {
                for ahead in 2..at.local_len {
                    send(chunk(at.rank_of(at.node + left, me + ahead + left)))
                        .to(at.rank_of(at.node, me + ahead));
                }
            }
        }),
        share(2, {
            send(chunk(at.rank_of(at.node - 1, me + at.nodes))).to(neighbour);
            for left in (0..at.nodes - 1).rev() {
                recvReduceSend(chunk(at.rank_of(at.node + left, me + 1 + left)))
                    .from(at.rank_of(at.node - 1, me))
                    .to(neighbour);
            }
        }),
        share(3, {
            for left in (1..at.nodes).rev() {
                recvReduceSend(chunk(at.rank_of(at.node + left, me + left)))
                    .from(at.local(me + 1..me + at.local_len))
                    .to(at.rank_of(at.node + 1, me));
            }
            recvReduceCopy(chunk(at.rank)).from(at.local(me + 1..me + at.local_len));
        }),
    );
}
