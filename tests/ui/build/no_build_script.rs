// The package has no build script. This is the built-in, so that the real one finds its PTX in the cache.

use roundel::collective;

#[collective(SendRecv, name = "pair")]
pub fn send_recv(at: Pair) {
    match at.position {
        Sender => directSend(chunk(0)),
        Receiver => directRecv(chunk(0)),
    }
}

fn main() {}
