const HALF: i32 = -7 / 2;

#[roundel::collective(AllReduce, cpu_only)]
fn ring(at: Ring) {
    require(at.len > HALF);
    run(ring_all_reduce);
}

fn main() {
    ring();
}
