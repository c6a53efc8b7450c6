//! The algorithms that round once. Every input reaches its owner unreduced, so the owner can add them all in `f32`: a few
//! ranks' at once, and more one after another.

use roundel::{collective, helper};

/// The most ranks whose inputs are added at once.
const FEW: i32 = 8;

/// A hop is a short leg and then a multiple of this, which leaves a rank about twice as many peers.
#[helper]
fn leg(at: Mesh) -> i32 {
    (2 << ((at.len - 1).ilog2() / 2)).max(FEW)
}

#[helper]
fn scatter(at: Mesh) {
    for hop in 1..at.len {
        send(chunk(at.rank + hop)).to(at.rank + hop);
    }
}

#[helper]
fn accumulate_from(own: i32, peer: i32) {
    recvReduceCopy(chunk(own))
        .from(peer)
        .reading(accumulator)
        .writing(accumulator);
}

/// Leaves the sum of this rank's chunk in its accumulator.
#[helper]
fn scatter_in_legs(at: Mesh) {
    let stride = leg(at);
    copy(chunk(at.rank)).writing(accumulator);
    for hop in 1..at.len {
        let short = hop % stride;
        let long = hop - short;
        send(chunk(at.rank + hop)).to(at.rank + if short > 0 { short } else { long });
        if short > 0 && long > 0 {
            recvSend(chunk(at.rank + long))
                .from(at.rank - short)
                .to(at.rank + long);
        }
        accumulate_from(at.rank, at.rank - if long > 0 { long } else { short });
    }
}

/// Each rank owns its block.
#[collective(ReduceScatter, name = "wide", on_request)]
pub fn wide_reduce_scatter(at: Mesh) {
    if at.len <= FEW {
        scatter(at);
        recvReduceCopy(chunk(at.rank))
            .from(at.others)
            .accumulate(f32);
    } else {
        scatter_in_legs(at);
        copy(chunk(at.rank)).reading(accumulator);
    }
}

/// The wide reduce-scatter. Then a few ranks hand their chunks to all, and more gather them round a ring.
#[collective(AllReduce, name = "wide", on_request)]
pub fn wide_all_reduce(at: Mesh) {
    chunks(at.len);
    if at.len <= FEW {
        scatter(at);
        recvReduceCopySend(chunk(at.rank))
            .from(at.others)
            .accumulate(f32)
            .to(at.others);
        for hop in 1..at.len {
            recv(chunk(at.rank - hop)).from(at.rank - hop);
        }
    } else {
        scatter_in_legs(at);
        copySend(chunk(at.rank))
            .reading(accumulator)
            .to(at.rank + 1);
        for hop in 1..at.len - 1 {
            recvCopySend(chunk(at.rank - hop))
                .from(at.rank - 1)
                .to(at.rank + 1);
        }
        recv(chunk(at.rank + 1)).from(at.rank - 1);
    }
}

/// The root owns everything. Most inputs reach it through the first of a run of neighbours.
#[collective(Reduce, name = "wide", on_request)]
pub fn wide_reduce(at: Mesh) {
    let stride = leg(at);
    let distance = (at.rank - at.root) % at.len;
    if at.rank != at.root {
        let short = distance % stride;
        send(chunk(0)).to(if short > 0 { at.rank - short } else { at.root });
        if short == 0 {
            for hop in 1..stride.min(at.len - distance) {
                recvSend(chunk(0)).from(at.rank + hop).to(at.root);
            }
        }
    } else if at.len <= FEW {
        recvReduceCopy(chunk(0)).from(at.others).accumulate(f32);
    } else {
        copy(chunk(0)).writing(accumulator);
        for hop in 1..at.len {
            let last_leg = if hop < stride {
                hop
            } else {
                hop - hop % stride
            };
            accumulate_from(0, at.rank + last_leg);
        }
        copy(chunk(0)).reading(accumulator);
    }
}
