/// How many chunks travel in one transfer.
const AGGREGATION: i32 = 4;

/// PAT (Jeaugey, 2025): Bruck's all-gather from the farthest peer to the nearest, a bounded number of chunks at a time.
#[roundel::collective(AllGather)]
pub fn pat(at: Mesh) {
    copy(chunk(at.rank));
    for dimension in (0..at.len.next_power_of_two().ilog2()).rev() {
        let (distance, stride) = (1 << dimension, 2 << dimension);
        let reach = at.len - distance;
        for near in (0..reach).step_by(AGGREGATION * stride) {
            let far = (near + AGGREGATION * stride).min(reach);
            let (own, other) = (at.rank, at.rank + distance);
            send(chunk((own + near..own + far).step_by(stride)))
                .reading(output)
                .to(at.rank - distance);
            recv(chunk((other + near..other + far).step_by(stride))).from(other);
        }
    }
}
