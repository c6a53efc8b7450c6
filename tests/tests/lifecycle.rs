//! Communicators start, carry a call and end, in each way that they can.

use std::time::Duration;

use roundel::{Call, Communicator, Config, ErrorKind, Op, Protocol, Transport, UniqueId};
use roundel_tests::on_threads;

fn join_on_threads(
    id: &UniqueId,
    ranks: &[(usize, usize, Config)],
) -> Vec<roundel::Result<Communicator>> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = ranks
            .iter()
            .map(|(rank, ranks, config)| scope.spawn(|| config.init_rank(id, *rank, *ranks)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

#[test]
fn every_all_reduce_runs_over_each_transport() {
    for transport in [Transport::P2p, Transport::Shm] {
        on_threads(&Config::new().transport(transport), 5, |comm| {
            assert_eq!(comm.transport((comm.rank() + 1) % 5), Some(transport));
            let input: Vec<_> = (0..400_001)
                .map(|index| index * (comm.rank() as i32 + 1))
                .collect();
            for algorithm in ["ring", "tree", "one_shot", "two_shot"] {
                for &protocol in Protocol::ALL {
                    let mut output = vec![-1; input.len()];
                    comm.run(
                        Call::all_reduce(&input, &mut output, Op::Sum)
                            .algorithm(algorithm)
                            .protocol(protocol),
                    )
                    .unwrap();
                    assert!(
                        (0..).zip(output).all(|(index, sum)| sum == 15 * index),
                        "{algorithm} {protocol:?}"
                    );
                }
            }
            comm.destroy().unwrap();
        });
    }
}

#[test]
fn an_id_survives_text_and_bytes() {
    let id = UniqueId::local().unwrap();
    assert_eq!(format!(" {id}\r\n").parse(), Ok(id));
    assert_eq!(UniqueId::from_bytes(&id.to_bytes()), Ok(id));
    assert_eq!(
        UniqueId::from_bytes(&[0; 128]).unwrap_err().to_string(),
        "not a unique id: Roundel did not make it"
    );
    assert_eq!(
        "abcd".parse::<UniqueId>().unwrap_err().to_string(),
        "not a unique id: it has 2 bytes, not 128"
    );
}

#[test]
fn ranks_join_by_id() {
    let comms = join_on_threads(
        &UniqueId::local().unwrap(),
        &[2, 0, 1].map(|rank| (rank, 3, Config::new())),
    );
    std::thread::scope(|scope| {
        for comm in comms {
            scope.spawn(move || {
                let comm = comm.unwrap();
                let mut all = [9; 3];
                comm.all_gather(&[comm.rank() as u8], &mut all).unwrap();
                assert_eq!(all, [0, 1, 2]);
            });
        }
    });
}

#[test]
fn an_absent_rank_is_named() {
    let config = Config::new().timeout(Duration::from_secs(2));
    for joined in join_on_threads(
        &UniqueId::local().unwrap(),
        &[0, 1, 3].map(|rank| (rank, 4, config.clone())),
    ) {
        assert_eq!(
            joined.unwrap_err().to_string(),
            "rank 2 did not join within 2s"
        );
    }
}

#[test]
fn ranks_that_disagree_at_start_up_say_on_what() {
    for (odd, message) in [
        (
            (1, 3, Config::new()),
            "ranks disagree on the number of ranks: rank 0 has 2, and rank 1 has 3",
        ),
        (
            (1, 2, Config::new().direct(false)),
            "ranks disagree on direct mode: rank 0 has true, and rank 1 has false",
        ),
    ] {
        for joined in join_on_threads(&UniqueId::local().unwrap(), &[(0, 2, Config::new()), odd]) {
            assert_eq!(joined.unwrap_err().to_string(), message);
        }
    }
}

#[test]
fn a_rank_can_be_taken_once_at_a_time() {
    let id = UniqueId::local().unwrap();
    let first = Communicator::init_rank(&id, 0, 1).unwrap();
    let error = Communicator::init_rank(&id, 0, 1).unwrap_err();
    assert_eq!(
        error.to_string(),
        "rank 0 of this unique id is already taken"
    );
    first.destroy().unwrap();
    Communicator::init_rank(&id, 0, 1).unwrap();
}

#[test]
fn impossible_ranks_are_refused() {
    let id = UniqueId::local().unwrap();
    for (rank, ranks) in [(0, 0), (2, 2), (0, usize::MAX)] {
        assert_eq!(
            Communicator::init_rank(&id, rank, ranks)
                .unwrap_err()
                .kind(),
            ErrorKind::InvalidArgument
        );
    }
}

#[test]
fn what_a_rank_sent_outlives_it() {
    for transport in [Transport::P2p, Transport::Shm] {
        let mut comms = Config::new().transport(transport).init_all(2).unwrap();
        let sender = comms.pop().unwrap();
        sender.send(&[7_u64], 0).unwrap();
        sender.destroy().unwrap();
        let mut received = [0_u64];
        comms[0].recv(&mut received, 1).unwrap();
        assert_eq!(received, [7]);
        assert_eq!(
            comms[0].recv(&mut received, 1).unwrap_err().kind(),
            ErrorKind::PeerLost
        );
    }
}
