use roundel::collective;

/// A chain that ends at the root, along which passes follow each other.
#[collective(Reduce, name = "ring")]
pub fn ring_reduce(at: Ring) {
    if at.prev == at.root {
        send(chunk(0));
    } else if at.rank == at.root {
        recvReduceCopy(chunk(0));
    } else {
        recvReduceSend(chunk(0));
    }
}
