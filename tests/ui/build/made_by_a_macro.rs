macro_rules! ring {
    ($name:ident) => {
        #[roundel::collective(AllReduce)]
        fn $name(at: Ring) {
            run(ring_all_reduce);
        }
    };
}

ring!(made);

fn main() {
    made();
}
