use roundel::collective;

/// Ranks swap halves of what they hold with ever farther partners, and then hand the results back the same way: under
/// `2 log n` hops. Once down to one chunk, they swap that whole. Each rank beyond a power of two is another's guest.
#[collective(AllReduce, name = "halving_doubling")]
pub fn halving_doubling_all_reduce(at: Mesh) {
    require(at.len > 3);
    chunks((1 << (at.len.ilog2() - 1)).min(32));
    let rounds = at.len.ilog2();
    let hosts = 1 << rounds;
    let halvings = (rounds - 1).min(5);
    let all = 1 << halvings;
    let has_guest = at.rank + hosts < at.len;
    // Neighbours swap first, when there is most to swap. So a rank's chunk is its low bits, reversed.
    let own = at.rank.reverse_low_bits(halvings);
    if at.rank >= hosts {
        send(chunk(0..all)).to(at.rank - hosts);
        recv(chunk(0..all)).from(at.rank - hosts);
    } else {
        if has_guest {
            recvReduceCopy(chunk(0..all)).from(at.rank + hosts);
        }
        for round in 0..rounds {
            let partner = at.rank ^ (1 << round);
            let half = all >> (round + 1);
            let width = half.max(1);
            let kept = own & -width;
            let given = kept ^ half;
            if round == 0 && !has_guest {
                send(chunk(given..given + width)).to(partner);
                recvReduceCopy(chunk(kept..kept + width)).from(partner);
            } else {
                send(chunk(given..given + width))
                    .reading(output)
                    .to(partner);
                recvReduceCopy(chunk(kept..kept + width))
                    .reading(output)
                    .from(partner);
            }
        }
        for round in (0..halvings).rev() {
            let partner = at.rank ^ (1 << round);
            let width = all >> (round + 1);
            let held = own & -width;
            let lacked = held ^ width;
            send(chunk(held..held + width)).reading(output).to(partner);
            recv(chunk(lacked..lacked + width)).from(partner);
        }
        if has_guest {
            send(chunk(0..all)).reading(output).to(at.rank + hosts);
        }
    }
}
