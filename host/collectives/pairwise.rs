//! The algorithms that sum any number of ranks as a balanced tree.
//!
//! The ranks fall into aligned blocks, which double at each level. A block's first ranks are its *holders*. With `h` of
//! them, the `q`th has the block's sum of every `h`th chunk from `q` on, in its scratch. The first blocks are summed in one
//! hop, so within nodes that hold a power of two of consecutive ranks.

use roundel::{collective, helper};

#[helper]
fn holders(ranks: i32, most: i32) -> i32 {
    (1 << ranks.ilog2()).min(most)
}

/// The first rank of this one's first block, how many it has, and how many it would have if it were whole.
#[helper]
fn first_block(at: Mesh) -> (i32, i32, i32) {
    let local = at.len / at.nodes;
    // A smaller block moves more chunks at once, which the largest jobs have no room for.
    let is_node = at.even_nodes && at.packed && (local == 2 || local == 4) && at.len <= 1024;
    let whole = if is_node { local } else { 8 };
    (
        at.rank & -whole,
        whole.min(at.len - (at.rank & -whole)),
        whole,
    )
}

/// Chunks whose sum a peer goes on with. On the way down, they come back from it.
#[helper]
fn hand_over(first: i32, end: i32, stride: i32, peer: i32, is_up: bool) {
    if is_up {
        send(chunk((first..end).step_by(stride)))
            .reading(scratch)
            .to(peer);
    } else {
        recv(chunk((first..end).step_by(stride))).from(peer);
    }
}

/// The other end of that.
#[helper]
fn take_over(first: i32, end: i32, stride: i32, peer: i32, is_up: bool) {
    if is_up {
        recvReduceCopy(chunk((first..end).step_by(stride)))
            .from(peer)
            .reading(scratch)
            .writing(scratch);
    } else {
        send(chunk((first..end).step_by(stride)))
            .reading(output)
            .to(peer);
    }
}

/// Joins two blocks of up to `span` ranks, or parts them again.
#[helper]
fn level(at: Mesh, most: i32, end: i32, span: i32, is_up: bool) {
    let base = at.rank & -(2 * span);
    let place = at.rank - base;
    let upper = span.min(at.len - base - span);
    if upper == span && 2 * span <= most {
        // Each keeps half of what it holds, and sends before it receives.
        if is_up {
            hand_over(place ^ span, end, 2 * span, at.rank ^ span, true);
        }
        take_over(place, end, 2 * span, at.rank ^ span, is_up);
        if !is_up {
            hand_over(place ^ span, end, 2 * span, at.rank ^ span, false);
        }
    } else if upper > 0 {
        let (low, high) = (holders(span, most), holders(upper, most));
        if place < low {
            take_over(place, end, low, base + span + place % high, is_up);
        } else if place >= span && place < span + high {
            for other in (place - span..low).step_by(high) {
                hand_over(other, end, low, base + other, is_up);
            }
        }
    }
}

/// Leaves the sums of `end` chunks with the first `most` ranks.
#[helper]
fn sum(at: Mesh, most: i32, end: i32) {
    let (base, size, whole) = first_block(at);
    let (place, held) = (at.rank - base, holders(size, most));
    // A block that is cut short takes several turns, so that its ranges are no longer than a whole one's.
    for turn in (0..whole).step_by(held) {
        for hop in 1..=held {
            let other = (place + hop) % held;
            if other != place {
                send(chunk((turn + other..end).step_by(whole))).to(base + other);
            }
        }
        if place < held {
            recvReduceCopy(chunk((turn + place..end).step_by(whole)))
                .from(at.others_in(base..base + size))
                .writing(scratch);
        }
    }
    for height in whole.ilog2()..at.len.next_power_of_two().ilog2() {
        level(at, most, end, 1 << height, true);
    }
}

/// The results go back the way that the sums came.
#[collective(AllReduce, name = "pairwise", pairwise, on_request)]
pub fn pairwise_all_reduce(at: Mesh) {
    // A last block of one rank has a connection each way to every holder.
    fn most(at: Mesh) -> i32 {
        holders(at.len, if at.len.is_power_of_two() { 128 } else { 32 })
    }
    chunks(most(at));
    let end = most(at);
    sum(at, end, end);
    if at.rank < end {
        copy(chunk(at.rank)).reading(scratch);
    }
    let (base, size, whole) = first_block(at);
    for height in (whole.ilog2()..at.len.next_power_of_two().ilog2()).rev() {
        level(at, end, end, 1 << height, false);
    }
    let (place, held) = (at.rank - base, holders(size, end));
    if place < held {
        send(chunk((place..end).step_by(held)))
            .reading(output)
            .to(at.others_in(base..base + size));
    }
    for hop in 1..=held {
        let other = (place - hop) % held;
        if other != place {
            hand_over(other, end, held, base + other, false);
        }
    }
}

/// With a power of two of ranks, each ends as the holder of its own block. Otherwise the holders hand those out.
#[collective(ReduceScatter, name = "pairwise", pairwise, on_request)]
pub fn pairwise_reduce_scatter(at: Mesh) {
    let most = if at.len.is_power_of_two() {
        at.len
    } else {
        holders(at.len, 64)
    };
    sum(at, most, at.len);
    if at.rank < most {
        for owner in (at.rank + most..at.len).step_by(most) {
            send(chunk(owner)).reading(scratch).to(owner);
        }
        copy(chunk(at.rank)).reading(scratch);
    } else {
        recv(chunk(at.rank)).from(at.rank % most);
    }
}

/// The holders hand their chunks to the root.
#[collective(Reduce, name = "pairwise", pairwise, on_request)]
pub fn pairwise_reduce(at: Mesh) {
    chunks(holders(at.len, 32));
    let end = holders(at.len, 32);
    sum(at, end, end);
    if at.rank == at.root {
        for holder in 0..end {
            if holder == at.rank {
                copy(chunk(holder)).reading(scratch);
            } else {
                recv(chunk(holder)).from(holder);
            }
        }
    } else if at.rank < end {
        send(chunk(at.rank)).reading(scratch).to(at.root);
    }
}
