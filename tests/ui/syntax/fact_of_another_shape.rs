// A ring has no parent.

#[roundel::collective(AllReduce)]
fn trial(at: Ring) {
    send(chunk(0)).to(at.parent);
}

fn main() {}
