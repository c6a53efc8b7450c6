// Nothing makes rank 1's direct write wait for rank 0's copy.

#[roundel::collective(AllReduce)]
fn racy(at: Mesh) {
    if at.rank == 0 {
        copy(chunk(0));
        directRecv(chunk(0)).from(1);
    } else {
        directSend(chunk(0)).to(0);
    }
}

fn main() {}
