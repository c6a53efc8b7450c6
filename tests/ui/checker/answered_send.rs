// The answer would share a connection with the receiver's own sends.

#[roundel::collective(SendRecv)]
fn answered(at: Pair) {
    match at.position {
        Sender => {
            send(chunk(0));
            recv(chunk(0)).from(1).writing(scratch);
        }
        Receiver => recvCopySend(chunk(0)).to(0),
    }
}

fn main() {}
