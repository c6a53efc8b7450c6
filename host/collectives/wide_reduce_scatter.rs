use roundel::collective;

/// Every input reaches its block's owner unreduced, so the owner can add them all in `f32`: a few ranks' at once,
/// and more one after another.
#[collective(ReduceScatter, name = "wide", on_request)]
pub fn wide_reduce_scatter(at: Mesh) {
    if at.len <= 8 {
        for hop in 1..at.len {
            send(chunk(at.rank + hop)).to(at.rank + hop);
        }
        recvReduceCopy(chunk(at.rank))
            .from(at.others)
            .accumulate(f32);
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
        copy(chunk(at.rank)).reading(accumulator);
    }
}
