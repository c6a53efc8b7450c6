// Each rank sends a chunk per rank before receiving any. Eight fit in a FIFO, and nine do not.

#[roundel::collective(AllReduce)]
fn all_pairs(at: Mesh) {
    chunks(at.len);
    for index in 0..at.len {
        send(chunk(index)).to(at.others);
    }
    for index in 0..at.len {
        recvReduceCopy(chunk(index)).from(at.others);
    }
}

fn main() {}
