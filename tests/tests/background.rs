//! Calls that are started, and waited for later.

use std::sync::Arc;

use roundel::{Background, Communicator, ErrorKind, Op};

fn pair() -> (Background, Communicator) {
    let [first, second] = Communicator::init_all(2).unwrap().try_into().unwrap();
    (Background::new(first).unwrap(), second)
}

fn sum<const N: usize>(comm: &Communicator, values: &mut [i32; N]) -> roundel::Result<()> {
    comm.all_reduce_in_place(values, Op::Sum)
}

#[test]
fn calls_start_before_the_peer_comes_and_run_in_order() {
    let (background, peer) = pair();
    let first = background.start([1], sum);
    // Nobody waits for this one, and it must still run.
    drop(background.start([2, 2], sum));
    let third = background.start([3, 3, 3], sum);
    assert!(!first.is_done());
    let mut theirs = ([10], [20; 2], [30; 3]);
    sum(&peer, &mut theirs.0).unwrap();
    sum(&peer, &mut theirs.1).unwrap();
    sum(&peer, &mut theirs.2).unwrap();
    assert_eq!(theirs, ([11], [22; 2], [33; 3]));
    assert_eq!(third.wait(), ([33; 3], Ok(())));
    assert!(first.is_done());
    assert_eq!(first.wait(), ([11], Ok(())));
    assert_eq!(background.into_inner().rank(), 0);
}

#[test]
fn a_refused_or_aborted_call_gives_its_buffers_back() {
    let (background, _peer) = pair();
    let refused = background.start([5], |comm, values| comm.broadcast_in_place(values, 9));
    let (values, outcome) = refused.wait();
    assert_eq!(values, [5]);
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::InvalidArgument);
    let stuck = [[1], [2]].map(|values| background.start(values, sum));
    background.abort_handle().abort();
    for pending in stuck {
        assert_eq!(pending.wait().1.unwrap_err().kind(), ErrorKind::Aborted);
    }
}

#[test]
fn a_panic_aborts_the_job() {
    let (background, peer) = pair();
    let pending = background.start([1], |_, _| panic!("on purpose"));
    assert!((pending.wait().1.unwrap_err().to_string()).contains("panicked"));
    let error = sum(&peer, &mut [1]).unwrap_err();
    assert_eq!(
        (error.kind(), error.culprit()),
        (ErrorKind::Aborted, Some(0))
    );
}

#[test]
fn dropping_it_waits_for_its_calls() {
    let (background, peer) = pair();
    let token = Arc::new(());
    let pending = background.start(Arc::clone(&token), |comm, _| comm.barrier());
    let peer = std::thread::spawn(move || peer.barrier());
    drop(background);
    assert!(pending.is_done());
    drop(pending);
    assert_eq!(Arc::strong_count(&token), 1);
    peer.join().unwrap().unwrap();
}
