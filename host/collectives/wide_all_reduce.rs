use roundel::collective;

/// The wide reduce-scatter. Then a few ranks hand their chunks to all, and more gather them round a ring.
#[collective(AllReduce, name = "wide", on_request)]
pub fn wide_all_reduce(at: Mesh) {
    chunks(at.len);
    if at.len <= 8 {
        for hop in 1..at.len {
            send(chunk(at.rank + hop)).to(at.rank + hop);
        }
        recvReduceCopySend(chunk(at.rank))
            .from(at.others)
            .accumulate(f32)
            .to(at.others);
        for hop in 1..at.len {
            recv(chunk(at.rank - hop)).from(at.rank - hop);
        }
    } else {
        // A hop is a short leg and then a multiple of `stride`, which leaves a rank about 2 * stride peers.
        let stride = (2 << ((at.len - 1).ilog2() / 2)).max(8);
        copy(chunk(at.rank)).writing(accumulator);
        for hop in 1..at.len {
            let short = hop % stride;
            let long = hop - short;
            send(chunk(at.rank + hop)).to(at.rank + if short > 0 { short } else { long });
            if short > 0 && long > 0 {
                recvSend(chunk(at.rank + long))
                    .from(at.rank - short)
                    .to(at.rank + long);
            }
            recvReduceCopy(chunk(at.rank))
                .from(at.rank - if long > 0 { long } else { short })
                .reading(accumulator)
                .writing(accumulator);
        }
        copySend(chunk(at.rank))
            .reading(accumulator)
            .to(at.rank + 1);
        for hop in 1..at.len - 1 {
            recvCopySend(chunk(at.rank - hop))
                .from(at.rank - 1)
                .to(at.rank + 1);
        }
        recv(chunk(at.rank + 1)).from(at.rank - 1);
    }
}
