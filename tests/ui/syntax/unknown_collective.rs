// The attribute names no collective.

#[roundel::collective(Allreduce)]
fn trial(at: Ring) {
    copy(chunk(0));
}

fn main() {}
