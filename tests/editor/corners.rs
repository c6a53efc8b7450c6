//! Forms that the other programs lack. Only their types matter.

const WIDTH: i32 = 2;

#[roundel::helper]
fn exchange(at: Mesh, peers: Peers, (first, count): (i32, i32)) {
    copy_send(chunk(first..=first + count)).to(peers);
    recv_reduce_copy(chunk(at.rank)).from(second(peers));
}

#[roundel::collective(Broadcast)]
pub(crate) fn inner(place: Tree) {
    let depth = match place.position {
        Root => 0,
        _ => 1,
    };
    exchange(place, place.children, (depth, WIDTH));
}

#[roundel::collective(AllReduce)]
pub fn outer(at: Ring) {
    let (node, input) = (at.index_of(at.node), (1, 2));
    for step in (0..=node).step_by(WIDTH).rev() {
        exchange(at, [at.next, at.prev], input);
        exchange(at, 0..step.count_ones(), (input.0.abs(), 2.pow(step)));
        exchange(at, 1, (step.div_ceil(2), step.trailing_zeros()));
    }
    reduce(chunk((0..at.len).step_by(node))).reading(input);
    run(inner).over(node).root(node).writing(scratch);
    run(inner).over(2, 0, |member| member.rem_euclid(2).div_euclid(1));
}

pub const PTX: roundel::Ptx = OUTER_PTX;
