//! Ranks that wait for each other.

use std::time::Duration;

use roundel::{Call, Config, ErrorKind, Group, Op, Protocol, Transport};
use roundel_tests::on_threads;

use crate::support::*;

#[test]
fn ranks_that_send_and_then_receive_finish_or_are_told_of_the_cycle() {
    for (transport, len) in TRANSPORTS
        .into_iter()
        .flat_map(|transport| [(transport, 8), (transport, 64 << 20)])
    {
        on_threads(&config(transport), 2, |comm| {
            let (peer, own) = (1 - comm.rank(), vec![comm.rank() as u8 + 1; len]);
            let mut theirs = vec![0; len];
            let mut group = Group::new();
            group.push(&comm, Call::send(&own, peer));
            group.push(&comm, Call::recv(&mut theirs, peer));
            group.run().unwrap();
            assert!(theirs == vec![peer as u8 + 1; len]);

            theirs.fill(0);
            match comm
                .send(&own, peer)
                .and_then(|()| comm.recv(&mut theirs, peer))
            {
                Ok(()) => assert!(len == 8 && theirs == vec![peer as u8 + 1; len]),
                Err(error) => {
                    assert!(len > 8, "{error}");
                    let words = [
                        "wait in a cycle",
                        "rank 0 waits for rank 1",
                        "send 2 from rank 1 to rank 0",
                    ];
                    assert_error(&error, ErrorKind::Mismatch, &words);
                }
            }
        });
    }
}

#[test]
fn short_sends_that_fill_both_fifos_are_a_cycle() {
    for &protocol in Protocol::ALL {
        on_threads(&config(Transport::Shm), 2, |comm| {
            let send = || comm.run(Call::send(&[7_u8], 1 - comm.rank()).protocol(protocol));
            (0..8).for_each(|_| send().unwrap());
            let words = ["wait in a cycle", "rank 0 waits for rank 1 to receive"];
            assert_error(&send().unwrap_err(), ErrorKind::Mismatch, &words);
        });
    }
}

#[test]
fn a_receive_and_a_collective_in_opposite_orders_are_a_cycle() {
    on_threads(&config(Transport::Shm), 4, |comm| {
        let error = match comm.rank() {
            1 => comm.recv(&mut [0_u8], 3),
            _ => comm.all_reduce_in_place(&mut [1; 100_000], Op::Sum),
        };
        let words = [
            "the order of their calls",
            "rank 1 waits for rank 3 to send in send 1",
            "collective 1 (all_reduce",
        ];
        assert_error(&error.unwrap_err(), ErrorKind::Mismatch, &words);
    });
}

#[test]
fn a_chain_that_waits_for_a_slow_rank_is_no_cycle() {
    on_threads(&config(Transport::Shm), 4, |comm| {
        let (rank, mut token) = (comm.rank(), [7_u8]);
        match rank {
            0 => std::thread::sleep(Duration::from_millis(1200)),
            _ => comm.recv(&mut token, rank - 1).unwrap(),
        }
        if rank < 3 {
            comm.send(&token, rank + 1).unwrap();
        }
        comm.barrier().unwrap();
    });
}

#[test]
fn communicators_used_in_opposite_orders_are_pointed_out_at_the_deadline() {
    let config = Config::new().timeout(Duration::from_millis(500));
    let [first, second] = [(); 2].map(|()| config.init_all(2).unwrap());
    let errors = std::thread::scope(|scope| {
        let ranks = first.into_iter().zip(second).map(|(first, second)| {
            scope.spawn(move || {
                let (used, _idle) = if first.rank() == 0 {
                    (first, second)
                } else {
                    (second, first)
                };
                used.barrier().unwrap_err()
            })
        });
        Vec::from_iter(
            Vec::from_iter(ranks)
                .into_iter()
                .map(|rank| rank.join().unwrap().to_string()),
        )
    });
    assert!(
        errors
            .iter()
            .any(|error| error.contains("its process waits in another communicator")),
        "{errors:?}"
    );
}
