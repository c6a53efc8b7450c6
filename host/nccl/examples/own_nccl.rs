//! `libnccl.so.2` with a collective of your own, which unchanged programs then run.

use roundel::collective;

/// Sums down the ring to its last rank, and passes the total back.
#[collective(AllReduce)]
pub fn there_and_back(at: Ring) {
    chunks(1);
    if at.index == 0 {
        send(chunk(0));
        recv(chunk(0)).from(at.next);
    } else if at.index == at.len - 1 {
        recvReduceCopySend(chunk(0)).to(at.prev);
    } else {
        recvReduceSend(chunk(0));
        recvCopySend(chunk(0)).from(at.next).to(at.prev);
    }
}

roundel_nccl_abi::library!(there_and_back());
