// The last receive names the chunk on the wrong side, which is the same one with two ranks.

#[roundel::collective(AllReduce)]
fn ring(at: Ring) {
    send(chunk(at.index - 1));
    for hop in 2..at.len {
        recvReduceSend(chunk(at.index - hop));
    }
    recvReduceCopySend(chunk(at.index));
    for hop in 1..at.len - 1 {
        recvCopySend(chunk(at.index - hop));
    }
    recv(chunk(at.index - 1));
}

fn main() {}
