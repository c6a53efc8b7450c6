//! All-to-all, gather, scatter, barrier, and sends outside a group.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use roundel::{Call, Communicator, ErrorKind, Op, Protocol};
use roundel_tests::on_threads;

use crate::support::{Output, config, everywhere, links, message, sum};

/// Runs all-to-all, then gather and scatter at every root. `count` gives what one rank has for another, and the
/// calls are the uneven forms unless `equal`.
pub(crate) fn exchange(
    comm: &Communicator,
    call: usize,
    protocol: Protocol,
    equal: bool,
    count: impl Fn(usize, usize) -> usize,
) {
    let (rank, all) = (comm.rank(), || 0..comm.ranks());
    let part = |call, from, to| message(call, from, to, count(from, to));
    let sent = |call| Vec::from_iter(all().flat_map(|to| part(call, rank, to)));
    let received = |call| Vec::from_iter(all().flat_map(|from| part(call, from, rank)));
    let sent_counts = Vec::from_iter(all().map(|to| count(rank, to)));
    let received_counts = Vec::from_iter(all().map(|from| count(from, rank)));
    let run = |call: Call<'_>| comm.run(call.protocol(protocol)).unwrap();

    let (input, mut output) = (sent(call), Output::expecting(received(call)));
    run(match equal {
        true => Call::all_to_all(&input, output.buffer()),
        false => Call::all_to_all_uneven(&input, &sent_counts, output.buffer(), &received_counts),
    });
    output.check();
    assert!(input == sent(call));

    for root in all() {
        let at_root = |counts| if rank == root { counts } else { &[][..] };
        let input = part(call + 1, rank, root);
        let mut output = Output::expecting(if rank == root {
            received(call + 1)
        } else {
            Vec::new()
        });
        run(match equal {
            true => Call::gather(&input, output.buffer(), root),
            false => Call::gather_uneven(&input, output.buffer(), at_root(&received_counts), root),
        });
        output.check();

        let input = if rank == root {
            sent(call + 2)
        } else {
            Vec::new()
        };
        let mut output = Output::expecting(part(call + 2, root, rank));
        run(match equal {
            true => Call::scatter(&input, output.buffer(), root),
            false => Call::scatter_uneven(&input, at_root(&sent_counts), output.buffer(), root),
        });
        output.check();
    }
}

pub(crate) fn exchange_all(comm: &Communicator) {
    // The last is more than an LL or LL128 buffer.
    const COUNTS: [usize; 5] = [0, 1, 31, 0, 20_001];
    for (round, &protocol) in Protocol::ALL.iter().enumerate() {
        for (index, &count) in COUNTS[1..].iter().enumerate() {
            exchange(comm, 20 * round + 3 * index, protocol, true, |_, _| count);
        }
        exchange(comm, 20 * round + 15, protocol, false, |from, to| {
            COUNTS[(from + 2 * to + round) % 5]
        });
    }
}

#[test]
fn all_to_all_gather_and_scatter_with_equal_and_uneven_counts() {
    everywhere(&[1, 2, 3, 8], exchange_all);
}

#[test]
fn all_gather_and_reduce_scatter_with_uneven_counts() {
    everywhere(&[1, 2, 3, 8], |comm| {
        let (rank, ranks) = (comm.rank(), comm.ranks());
        for (call, pattern) in [[5; 4], [0; 4], [0, 1, 31, 0], [70_001, 2, 0, 9]]
            .into_iter()
            .enumerate()
        {
            let counts = Vec::from_iter((0..ranks).map(|peer| pattern[peer % 4]));
            let (start, total) = (counts[..rank].iter().sum::<usize>(), counts.iter().sum());
            let part = |from: usize| message(call, from, 0, counts[from]);
            for broadcasts in [false, true] {
                let (input, mut output) = (
                    part(rank),
                    Output::expecting((0..ranks).flat_map(part).collect()),
                );
                let call = Call::all_gather_uneven(&input, output.buffer(), &counts);
                comm.run(if broadcasts {
                    call.algorithm("ring")
                } else {
                    call
                })
                .unwrap();
                output.check();
            }

            let sums = &sum(call, ranks, total)[start..][..counts[rank]];
            for (op, divisor) in [(Op::Sum, 1), (Op::Avg, ranks as u32)] {
                let mut output = Output::expecting(sums.iter().map(|sum| sum / divisor).collect());
                comm.reduce_scatter_uneven(
                    &message(call, rank, 0, total),
                    &counts,
                    output.buffer(),
                    op,
                )
                .unwrap();
                output.check();
            }
        }
    });
}

#[test]
fn ranks_that_disagree_on_uneven_counts_are_told_so() {
    for other in [[2, 2], [3, 1], [0, 4]] {
        on_threads(&config(), 2, |comm| {
            let counts = [[1, 3], other][comm.rank()];
            let gathered =
                comm.all_gather_uneven(&vec![0; counts[comm.rank()]], &mut [0; 4], &counts);
            // A rank that expects nothing only sends, and learns of it later.
            if counts[1 - comm.rank()] > 0 {
                assert_eq!(
                    gathered.unwrap_err().kind(),
                    ErrorKind::Mismatch,
                    "{other:?}"
                );
            }
        });
    }
}

#[test]
fn all_to_all_with_ranges_that_overlap_in_the_input_and_leave_gaps_in_the_output() {
    everywhere(&[1, 2, 5], |comm| {
        let (rank, all) = (comm.rank(), 0..comm.ranks());
        let count = |from: usize, to: usize| [0, 1, 20_001][(from + 2 * to) % 3];
        let sent = Vec::from_iter(all.clone().map(|to| to..to + count(rank, to)));
        let (mut received, mut expected) = (vec![0..0; all.len()], Vec::new());
        for from in all.rev() {
            expected.push(7);
            received[from] = expected.len()..expected.len() + count(from, rank);
            expected.extend(&message(0, from, 0, rank + count(from, rank))[rank..]);
        }
        let mut output = vec![7; expected.len()];
        comm.all_to_all_ranges(&message(0, rank, 0, 20_010), &sent, &mut output, &received)
            .unwrap();
        assert!(output == expected);
    });
}

#[test]
fn no_rank_leaves_a_barrier_before_all_have_entered() {
    for (config, ranks) in links()
        .iter()
        .flat_map(|config| [1, 2, 5, 16].map(|ranks| (config, ranks)))
    {
        let entered = AtomicUsize::new(0);
        on_threads(config, ranks, |comm| {
            for late in 0..ranks {
                if comm.rank() == late {
                    std::thread::sleep(Duration::from_millis(2));
                }
                entered.fetch_add(1, Ordering::Relaxed);
                comm.barrier().unwrap();
                assert!(entered.load(Ordering::Relaxed) >= (late + 1) * ranks);
            }
        });
    }
}

#[test]
fn an_empty_send_needs_no_address() {
    everywhere(&[2], |comm| {
        let nowhere = std::ptr::slice_from_raw_parts_mut(std::ptr::null_mut(), 0);
        for &protocol in Protocol::ALL {
            let call = match comm.rank() {
                0 => Call::send::<u8>(&[], 1),
                _ => Call::recv::<u8>(&mut [], 0),
            };
            // SAFETY: there is no byte to read or write.
            let call = unsafe { call.raw_buffers(nowhere, nowhere) };
            comm.run(call.protocol(protocol)).unwrap();
            assert_eq!(comm.last_plan().unwrap().protocol(), protocol);
        }
    });
}

#[test]
fn sends_arrive_in_order_and_empty_ones_count() {
    everywhere(&[2], |comm| {
        for (call, count) in [3, 0, 0, 300_001, 1, 0, 3, 3]
            .into_iter()
            .cycle()
            .take(24)
            .enumerate()
        {
            let from = call / 8 % 2;
            let data = message(call, from, 1 - from, count);
            if comm.rank() == from {
                comm.send(&data, 1 - from).unwrap();
            } else {
                let mut output = Output::expecting(data);
                comm.recv(output.buffer(), from).unwrap();
                output.check();
            }
        }
    });
}
