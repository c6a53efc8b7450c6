// Each rank starts its sum at a different peer.

#[roundel::collective(AllReduce)]
fn all_pairs(at: Mesh) {
    send(chunk(0)).to(at.others);
    recvReduceCopy(chunk(0)).from(at.rank + 1..at.rank + at.len);
}

fn main() {}
