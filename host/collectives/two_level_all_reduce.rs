use roundel::collective;

/// Each rank sums one part over its node, takes it round a ring of the ranks that have the same part, and hands it to
/// its node. So a node's data crosses the network once, shared among all its ranks.
#[collective(AllReduce, name = "two_level")]
pub fn two_level_all_reduce(at: Mesh) {
    require(at.even_nodes && at.nodes > 1 && at.nodes < at.len);
    require(at.len / at.nodes <= 16 && at.nodes <= 256);
    chunks(at.len);
    let me = at.local_rank;
    let own = me * at.nodes;
    for hop in 1..at.local_len {
        let part = (me + hop) * at.nodes;
        send(chunk(part..part + at.nodes)).to(at.rank_of(at.node, me + hop));
    }
    recvReduceCopy(chunk(own..own + at.nodes)).from(at.local(me + 1..me + at.local_len));

    run(ring_all_reduce)
        .over(rail)
        .on(chunk(own..own + at.nodes))
        .reading(output);
    send(chunk(own..own + at.nodes))
        .reading(output)
        .to(at.local(me + 1..me + at.local_len));
    for hop in 1..at.local_len {
        let part = (me - hop) * at.nodes;
        recv(chunk(part..part + at.nodes)).from(at.rank_of(at.node, me - hop));
    }
}
