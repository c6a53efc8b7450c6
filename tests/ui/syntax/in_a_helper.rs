#[roundel::helper]
fn start(at: Ring) {
    send(chunk(at.indx));
}

#[roundel::collective(AllReduce, cpu_only)]
fn ring(at: Ring) {
    start(at);
}

fn main() {
    ring();
}
