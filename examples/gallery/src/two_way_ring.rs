/// Half of the data goes each way round the ring, so that both directions of a link carry some.
#[roundel::collective(AllReduce)]
pub fn two_way_ring(at: Ring) {
    chunks(2 * at.len);
    concurrently(
        run(ring_all_reduce).on(chunk(0..at.len)),
        run(ring_all_reduce)
            .over(at.len, -at.index, |member| second(at.rank_at(-member)))
            .on(chunk(at.len..2 * at.len)),
    );
}
