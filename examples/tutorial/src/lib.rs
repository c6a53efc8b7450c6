//! An all-reduce that Roundel does not ship.

use roundel::collective;

/// In each of log2(n) rounds, ranks swap their partial results with a peer twice as far away.
#[collective(AllReduce)]
pub fn recursive_doubling(at: Mesh) {
    require(at.len.is_power_of_two());
    copy(chunk(0));
    for round in 0..at.len.ilog2() {
        let peer = at.rank ^ (1 << round);
        send(chunk(0)).reading(output).to(peer);
        recvReduceCopy(chunk(0)).reading(output).from(peer);
    }
}
