//! Each marked line must have an error, which shows that the editor's copy keeps a body and its spans.

#[roundel::helper]
fn relay(at: Mesh) {
    recvSend(chunk(0)).from(at.parent); // Wrong.
}

#[roundel::collective(AllReduce)]
pub fn wrong(at: Ring) {
    relay(at);
    sned(chunk(0)); // Wrong.
    send(at.rank); // Wrong.
    send(chunk(at.len.signum())); // Wrong.
    send(chunk(0)).reading(inptu); // Wrong.
    concurrently(send(chunk(0)), at.rank); // Wrong.
}
