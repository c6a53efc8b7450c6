// The users of a rejected collective add no errors of their own.

#[roundel::collective(AllReduce)]
fn trial(at: Ring) {
    send(chunk(at.index == 0));
}

fn main() {
    println!("{}", trial().name());
}
