// Nobody sends until it has received.

#[roundel::collective(AllGather)]
fn ring(at: Ring) {
    for hop in 1..at.len {
        recv(chunk(at.rank_at(at.index - hop)));
    }
    copySend(chunk(at.rank));
    for hop in 1..at.len - 1 {
        send(chunk(at.rank_at(at.index - hop))).reading(output);
    }
}

fn main() {}
