// The last receive reduces a chunk that is already complete.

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
    recvReduceCopy(chunk(at.index + 1));
}

fn main() {}
