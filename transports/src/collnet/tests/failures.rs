//! Who is named when a group cannot go on.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::time::Duration;

use rustix::net::{self, AddressFamily, SocketType};

use super::harness::*;
use crate::ErrorKind::{Mismatch, PeerLost, Timeout};
use crate::job::history::Record;

const SHORT: Duration = Duration::from_millis(200);

#[test]
fn members_in_different_calls_all_refuse_the_answer_and_are_named() {
    let reducer = reducer();
    let ranks = job("abc", &reducer);
    let call = |rank: usize| Record {
        signature: [rank as u64 / 2, 0, 0, 0],
        ..CALL
    };
    let kernels = Kernel::all(&ranks, 0);
    let answer = exchange(&kernels, 1, |rank, _| Slice::of_sum(rank as u64 / 2, [1])).remove(0);
    assert!(answer.digest > 1 && answer.payload.is_empty(), "{answer:?}");

    let explain = || ranks[0].handle().explain_refusal(3, Some(&call(0)));
    let unexplained = format!(
        "rank 0 is in call 0, but the reducer at {} was sent data of different calls",
        reducer.address()
    );
    assert_fault(&explain(), Mismatch, &unexplained);
    ranks[2].record(&call(2));
    let explained = "rank 0 made call 0, but rank 2 made call 1";
    assert_fault(&explain(), Mismatch, explained);
}

#[test]
fn a_reducer_that_is_not_running_is_named() {
    // Bound, so that nothing else takes the port, but not listening.
    let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    net::bind(&socket, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
    let address = SocketAddr::try_from(net::getsockname(&socket).unwrap()).unwrap();
    let ranks = job_with("ab", &[address], |_| {});
    let fault = Kernel::connect(&ranks[1], 0).err().unwrap();
    let words = format!("the reducer at {address} is not running, but rank 1 needs it");
    assert_fault(&fault, PeerLost, &words);
}

#[test]
fn a_reducer_that_never_answers_is_named() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let ranks = job_with("ab", &[address], |_| {});
    ranks[0].set_timeout(SHORT);
    let fault = Kernel::connect(&ranks[0], 0).err().unwrap();
    let words = format!("the reducer at {address} does not answer");
    assert_fault(&fault, Timeout, &words);
}

#[test]
fn the_reducer_that_exits_is_named_on_every_rank() {
    let [kept, lost] = [reducer(), reducer()];
    let address = lost.address();
    let ranks = job_with("ab", &[kept.address(), address], |_| {});
    let kernels = [0, 1].map(|channel| Kernel::all(&ranks, channel));
    assert_sums(&kernels[1]);
    drop(lost);
    assert_sums(&kernels[0]);
    kernels[1][0].send(&Slice::of_sum(0, [1]));
    let fault = kernels[1][0].failure(&ranks[0]);
    let words = format!("the reducer at {address} has exited, but rank 0 needs it");
    assert_fault(&fault, PeerLost, &words);
    assert_eq!(fault.culprit, None);
    until("the other rank hears", || {
        ranks[1].handle().fault() == Some(&fault)
    });
}

#[test]
fn a_reducer_that_falls_silent_is_named_at_the_timeout() {
    let reducer = reducer();
    let ranks = job("ab", &reducer);
    let kernels = Kernel::all(&ranks, 0);
    let _frozen = reducer.freeze();
    ranks[0].set_timeout(SHORT);
    let words = format!("the reducer at {} does not answer", reducer.address());
    assert_fault(&kernels[0].failure(&ranks[0]), Timeout, &words);
}

#[test]
fn the_rank_that_never_sends_is_named_whether_or_not_it_has_connected() {
    let reducer = reducer();
    for connected in [2, 3] {
        let ranks = job("abc", &reducer);
        let kernels = Kernel::all(&ranks[..connected], 0);
        (kernels[..2].iter()).for_each(|kernel| kernel.send(&Slice::of_sum(0, [1])));
        ranks[0].set_timeout(SHORT);
        let fault = kernels[0].failure(&ranks[0]);
        assert_fault(&fault, Timeout, "rank 2 has not made the call");
        assert_eq!(fault.culprit, Some(2));
    }
}

#[test]
fn a_rank_that_leaves_is_named_only_when_it_is_needed() {
    let reducer = reducer();
    let mut ranks = job("ab", &reducer);
    let mut kernels = Kernel::all(&ranks, 0);
    (kernels.iter()).for_each(|kernel| kernel.send(&Slice::of_sum(0, [1])));
    let has_answer = |kernel: &Kernel| kernel.try_receive() == Some(Slice::of_sum(0, [2]));
    until("the leaver has its answer", || has_answer(&kernels[1]));
    drop((kernels.pop(), ranks.pop()));
    until("the other has its own", || has_answer(&kernels[0]));

    kernels[0].send(&Slice::of_sum(1, [1]));
    let fault = kernels[0].failure(&ranks[0]);
    assert_fault(&fault, PeerLost, "rank 1 has exited");
    assert_eq!(fault.culprit, Some(1));
}
