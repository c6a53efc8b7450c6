use roundel::collective;

/// The blocks go round a ring of nodes, each rank carrying some on its own rail. A rank hands what arrives to its whole
/// node, where the next rank takes it on. So a block crosses the network once for each node, in `nodes - 1` hops.
#[collective(AllGather, name = "two_level")]
pub fn two_level_all_gather(at: Mesh) {
    require(at.even_nodes && at.nodes > 1 && at.nodes < at.len && at.len / at.nodes <= 16);
    let me = at.local_rank;
    let neighbour = at.rank_of(at.node, me - 1);
    concurrently(
        share(3, {
            copySend(chunk(at.rank)).to(at.local(me + 1..me + at.local_len));
            for hop in 1..at.nodes {
                recvCopySend(chunk(at.rank_of(at.node - hop, me - hop)))
                    .from(at.rank_of(at.node - 1, me))
                    .to(at.local(me + 1..me + at.local_len));
            }
        }),
        share(2, {
            for hop in 0..at.nodes - 1 {
                recvCopySend(chunk(at.rank_of(at.node - hop, me - 1 - hop)))
                    .from(neighbour)
                    .to(at.rank_of(at.node + 1, me));
            }
            recv(chunk(at.rank_of(at.node + 1, me - at.nodes))).from(neighbour);
        }),
        share(3, {
            for hop in 0..at.nodes {
                for back in 2..at.local_len {
                    recv(chunk(at.rank_of(at.node - hop, me - back - hop)))
                        .from(at.rank_of(at.node, me - back));
                }
            }
        }),
    );
}
