use roundel::collective;

/// Reduce up the tree while earlier passes are broadcast down it. Reducing gets most of the threads.
#[collective(AllReduce, name = "tree")]
pub fn tree_all_reduce(at: Tree) {
    match at.position {
        Root => directRecvReduceCopySend(chunk(0))
            .from(at.children)
            .to(at.children),
        Middle => concurrently(
            share(7, recvReduceSend(chunk(0)).from(at.children).to(at.parent)),
            share(
                3,
                directRecvCopySend(chunk(0)).from(at.parent).to(at.children),
            ),
        ),
        Leaf => concurrently(
            share(7, send(chunk(0)).to(at.parent)),
            share(3, directRecv(chunk(0)).from(at.parent)),
        ),
    }
}
