use roundel::collective;

/// A chain from the root, along which passes follow each other.
#[collective(Broadcast, name = "ring")]
pub fn ring_broadcast(at: Ring) {
    if at.rank == at.root {
        directCopySend(chunk(0));
    } else if at.next == at.root {
        directRecv(chunk(0));
    } else {
        directRecvCopySend(chunk(0));
    }
}
