// Rank 0 sends its input after writing its output.

#[roundel::collective(AllReduce)]
fn all_pairs(at: Mesh) {
    require(at.len <= 16);
    if at.rank == 0 {
        recvReduceCopy(chunk(0)).from(at.others);
        send(chunk(0)).to(at.others);
    } else {
        send(chunk(0)).to(at.others);
        recvReduceCopy(chunk(0)).from(at.others);
    }
}

fn main() {}
