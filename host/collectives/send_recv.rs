use roundel::collective;

/// One rank's send to another.
#[collective(SendRecv, name = "pair")]
pub fn send_recv(at: Pair) {
    match at.position {
        Sender => directSend(chunk(0)),
        Receiver => directRecv(chunk(0)),
    }
}
