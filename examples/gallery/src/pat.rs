/// How many chunks a rank sends before it receives, which its FIFO must have room for.
const AGGREGATION: i32 = 2;

/// PAT (Jeaugey, 2025): Bruck's all-gather from the farthest peer to the nearest, a bounded number of chunks at a time.
#[roundel::collective(AllGather)]
pub fn pat(at: Mesh) {
    copy(chunk(at.rank));
    for dimension in (0..at.len.next_power_of_two().ilog2()).rev() {
        let (distance, stride) = (1 << dimension, 2 << dimension);
        for first in (0..at.len - distance).step_by(AGGREGATION * stride) {
            let end = (first + AGGREGATION * stride).min(at.len - distance);
            for back in (first..end).step_by(stride) {
                send(chunk(at.rank - back))
                    .reading(output)
                    .to(at.rank + distance);
            }
            for back in (first..end).step_by(stride) {
                recv(chunk(at.rank - distance - back)).from(at.rank - distance);
            }
        }
    }
}
