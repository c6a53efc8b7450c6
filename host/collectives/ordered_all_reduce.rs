use roundel::collective;

/// Reduce along the chain 0, 1, 2 and so on, while earlier passes are carried back along it.
#[collective(AllReduce, name = "ordered", on_request)]
pub fn ordered_all_reduce(at: Mesh) {
    let before = at.rank - 1;
    let after = at.rank + 1;
    if at.rank == 0 {
        concurrently(send(chunk(0)).to(after), recv(chunk(0)).from(after));
    } else if after < at.len {
        concurrently(
            share(7, recvReduceSend(chunk(0)).from(before).to(after)),
            share(3, recvCopySend(chunk(0)).from(after).to(before)),
        );
    } else {
        recvReduceCopySend(chunk(0)).from(before).to(before);
    }
}
