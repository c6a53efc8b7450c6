// Rust that is not part of the language.

#[roundel::collective(AllReduce)]
fn trial(at: Ring) {
    while at.rank > 0 {
        send(chunk(0));
    }
}

fn main() {}
