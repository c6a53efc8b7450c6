//! Nodes of unequal size, with few channels and many.

use std::thread;

use roundel::{Call, Communicator, Op, Protocol, Transport, UniqueId};
use roundel_tests::{here, in_processes};

use crate::support::*;

const GUARD: [u32; 16] = [0xdead_beef; 16];

fn sum_on_every_channel_count(comm: &Communicator) {
    let mut calls = 0;
    for channels in [1, 2, 4, 32] {
        for algorithm in ["ring", "tree"] {
            calls += 1;
            let term = |rank: usize, index: usize| (((index + calls) % 1021 + 1) << rank) as u32;
            let count = 2500 * channels + 1;
            let input = Vec::from_iter((0..count).map(|index| term(comm.rank(), index)));
            let sums =
                (0..count).map(|index| (0..comm.ranks()).map(|rank| term(rank, index)).sum());
            let mut output = vec![GUARD[0]; count + 2 * GUARD.len()];
            let call = Call::all_reduce(&input, &mut output[GUARD.len()..][..count], Op::Sum)
                .algorithm(algorithm)
                .protocol(Protocol::ALL[(calls + comm.ranks()) % 3])
                .channels(channels);
            assert_eq!(comm.plan(&call).unwrap().unwrap().channels(), channels);
            comm.run(call).unwrap();
            let expected = GUARD.into_iter().chain(sums).chain(GUARD);
            assert!(
                output.into_iter().eq(expected),
                "{algorithm}, {channels} channels"
            );
        }
    }
}

#[test]
fn any_channel_count_is_exact() {
    // A process of its own has room for the descriptors.
    in_processes(1, here, |_| {
        for nodes in ["aba", "aabab", "abbccc", "aabacab"] {
            let id = UniqueId::local().unwrap();
            thread::scope(|scope| {
                for rank in 0..nodes.len() {
                    scope.spawn(move || {
                        let label = |rank: usize| &nodes[rank..=rank];
                        let config =
                            with_small_buffers(on_loopback()).variable("ROUNDEL_NODE", label(rank));
                        let comm = config.init_rank(&id, rank, nodes.len()).unwrap();
                        assert_eq!(
                            comm.transport(0) == Some(Transport::Socket),
                            label(rank) != "a"
                        );
                        sum_on_every_channel_count(&comm);
                    });
                }
            });
        }
    });
}
