// Nothing has put the input in the scratch buffer.

#[roundel::collective(AllReduce)]
fn all_pairs(at: Mesh) {
    send(chunk(0)).to(at.others);
    recvReduceCopy(chunk(0)).reading(scratch).from(at.others);
}

fn main() {}
