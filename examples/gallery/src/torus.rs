/// On a square of ranks: reduce-scatter along each row, all-reduce along each column, and all-gather along each row.
#[roundel::collective(AllReduce)]
pub fn torus(at: Mesh) {
    require(at.len.isqrt().pow(2) == at.len);
    chunks(at.len);
    let side = at.len.isqrt();
    let (row, column) = (at.rank / side, at.rank % side);
    run(ring_reduce_scatter).over(side, column, |member| row * side + member);
    run(ring_all_reduce)
        .over(side, row, |member| member * side + column)
        .on(chunk(column * side..(column + 1) * side))
        .reading(output);
    run(ring_all_gather)
        .over(side, column, |member| row * side + member)
        .reading(output);
}
