// This lacks `require(at.len.is_power_of_two())`.

#[roundel::collective(AllReduce)]
fn recursive_doubling(at: Mesh) {
    copy(chunk(0));
    for round in 0..at.len.ilog2() {
        let peer = at.rank ^ (1 << round);
        send(chunk(0)).reading(output).to(peer);
        recvReduceCopy(chunk(0)).reading(output).from(peer);
    }
}

fn main() {}
