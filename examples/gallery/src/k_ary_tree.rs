#[roundel::helper]
fn k_ary(at: Mesh, k: i32) {
    let (first, parent) = ((k * at.rank + 1).min(at.len), (at.rank - 1) / k);
    let end = (first + k).min(at.len);
    if at.rank == 0 {
        recvReduceCopySend(chunk(0)).from(first..end).to(first..end);
    } else {
        concurrently(
            recvReduceSend(chunk(0)).from(first..end).to(parent),
            recvCopySend(chunk(0)).from(parent).to(first..end),
        );
    }
}
/// A tree in which a rank has up to four children.
#[roundel::collective(AllReduce)]
pub fn tree_of_4(at: Mesh) {
    k_ary(at, 4);
}
/// The same with eight: fewer hops, and more to fold in each.
#[roundel::collective(AllReduce)]
pub fn tree_of_8(at: Mesh) {
    k_ary(at, 8);
}
