/// Swing (De Sensi et al., 2024): halving and doubling with peers on alternate sides, which are nearer on a torus.
#[roundel::collective(AllReduce)]
pub fn swing(at: Mesh) {
    require(at.len.is_power_of_two());
    chunks(at.len);
    // A step's peer, the first of the chunks that stay here, and how many those are.
    fn split(at: Mesh, step: i32) -> (i32, i32, i32) {
        let (sign, width) = (1 - 2 * (at.rank % 2), at.len >> (step + 1));
        let negabinary = ((0xAAAA - sign * at.rank) ^ 0xAAAA) % at.len;
        let own = (negabinary ^ (negabinary >> 1)).reverse_low_bits(at.len.ilog2());
        (at.rank + sign * (1 - (-2).pow(step + 1)) / 3, own / width * width, width)
    }
    copy(chunk(0..at.len));
    for step in 0..at.len.ilog2() {
        let (peer, mine, width) = split(at, step);
        send(chunk(mine ^ width..(mine ^ width) + width)).reading(output).to(peer);
        recvReduceCopy(chunk(mine..mine + width)).reading(output).from(peer);
    }
    for step in (0..at.len.ilog2()).rev() {
        let (peer, mine, width) = split(at, step);
        send(chunk(mine..mine + width)).reading(output).to(peer);
        recv(chunk(mine ^ width..(mine ^ width) + width)).from(peer);
    }
}
