/// Reduce-scatter in each node, all-reduce along each rail, and all-gather in each node.
#[roundel::collective(AllReduce)]
pub fn composed(at: Mesh) {
    require(at.even_nodes);
    chunks(at.len);
    let mine = at.local_rank * at.nodes;
    run(ring_reduce_scatter).over(node);
    run(ring_all_reduce)
        .over(rail)
        .on(chunk(mine..mine + at.nodes))
        .reading(output);
    run(ring_all_gather).over(node).reading(output);
}
