// The match leaves out a position.

#[roundel::collective(AllReduce)]
fn trial(at: Tree) {
    match at.position {
        Root => copySend(chunk(0)).to(at.children),
        Leaf => recv(chunk(0)).from(at.parent),
    }
}

fn main() {}
