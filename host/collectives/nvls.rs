//! The algorithms that reduce and multicast in the NVLink switch.

use roundel::{collective, helper};

/// Lays out one chunk for each rank of the node, where the switch can sum it for that rank.
#[helper]
fn contribute(at: Mesh) {
    for hop in 0..at.local_len {
        send(chunk(at.local_rank + hop)).to(at.switch_of(at.local_rank + hop));
    }
}

/// Takes the chunk that each rank of the node has multicast, from so many places after this one.
#[helper]
fn collect(at: Mesh, first: i32) {
    for hop in first..at.local_len {
        recv(chunk(at.local_rank + hop)).from(at.switch_of(at.local_rank + hop));
    }
}

#[helper]
fn is_one_switch(at: Mesh) -> bool {
    at.nodes == 1 && at.len <= 32
}

#[helper]
fn are_like_switches(at: Mesh) -> bool {
    at.even_nodes && at.nodes > 1 && at.nodes < at.len && at.len / at.nodes <= 32
}

/// Each rank sends its block once, and the switch multicasts it.
#[collective(AllGather, name = "nvls")]
pub fn nvls_all_gather(at: Mesh) {
    require(is_one_switch(at));
    concurrently(send(chunk(at.rank)).to(at.switch), share(3, collect(at, 0)));
}

/// Each rank lays out its blocks, and has the switch sum the one that it is to get.
#[collective(ReduceScatter, name = "nvls")]
pub fn nvls_reduce_scatter(at: Mesh) {
    require(is_one_switch(at));
    concurrently(
        share(3, contribute(at)),
        recv(chunk(at.rank)).from(at.switch),
    );
}

/// Each rank has the switch sum one chunk, and multicast the result.
#[collective(AllReduce, name = "nvls")]
pub fn nvls_all_reduce(at: Mesh) {
    require(is_one_switch(at));
    chunks(at.len);
    concurrently(
        share(2, contribute(at)),
        recvSend(chunk(at.rank)).from(at.switch).to(at.switch),
        share(2, collect(at, 0)),
    );
}

/// Each rank has the switch sum one chunk over its node, and the network over the nodes, and multicasts the result.
#[collective(AllReduce, name = "nvls_collnet")]
pub fn nvls_collnet_all_reduce(at: Mesh) {
    require(are_like_switches(at));
    chunks(at.len / at.nodes);
    let me = at.local_rank;
    concurrently(
        share(2, contribute(at)),
        recvSend(chunk(me)).from(at.switch).to(at.network),
        recvSend(chunk(me)).from(at.network).to(at.switch),
        share(2, collect(at, 0)),
    );
}

/// Multicasts this rank's chunk of the output, and takes the copy that comes back.
#[helper]
fn hand_out(at: Mesh) {
    send(chunk(at.local_rank)).reading(output).to(at.switch);
    recv(chunk(at.local_rank)).from(at.switch_of(at.local_rank));
}

/// Each rank has the switch sum one chunk over its node, and takes it up and down a binary tree of the nodes.
#[collective(AllReduce, name = "nvls_tree")]
pub fn nvls_tree_all_reduce(at: Mesh) {
    require(are_like_switches(at));
    chunks(at.len / at.nodes);
    let me = at.local_rank;
    // Each chunk's tree has its root on another node, which spreads the load.
    let place = (at.node - me) % at.nodes;
    let above = at.rank_of(me + (place - 1) / 2, me);
    let first = me + 2 * place + 1;
    let past = (first + 2).min(me + at.nodes);
    concurrently(
        share(2, contribute(at)),
        if place == 0 {
            recv(chunk(me)).from(at.switch).writing(scratch);
            recvReduceCopySend(chunk(me))
                .reading(scratch)
                .from(at.rail(first..past))
                .to(at.rail(first..past));
            hand_out(at);
        } else if first < past {
            recv(chunk(me)).from(at.switch).writing(scratch);
            recvReduceSend(chunk(me))
                .reading(scratch)
                .from(at.rail(first..past))
                .to(above);
        } else {
            recvSend(chunk(me)).from(at.switch).to(above);
        },
        if place > 0 {
            recvCopySend(chunk(me)).from(above).to(at.rail(first..past));
            hand_out(at);
        },
        share(2, collect(at, 1)),
    );
}
