//! A kernel that can never finish is ended, and its communicator says why.

use std::sync::Barrier;
use std::time::Duration;

use roundel::cuda::Call;
use roundel::{ErrorKind, Op, Protocol};
use roundel_tests::custom;

use crate::support::{Rank, config, emulator, on_threads, ranks, with_buffers};

/// Enqueues an all-reduce, and waits for it.
fn attempt(rank: &Rank, count: usize, protocol: Protocol) -> roundel::Result<()> {
    let mut buffer = rank.upload(&rank.data(0, count));
    rank.comm.run(
        Call::all_reduce_in_place(&mut buffer, Op::Sum, &rank.stream)
            .algorithm("ring")
            .protocol(protocol),
    )?;
    rank.comm.synchronize()
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn an_abort_ends_spinning_kernels_and_those_queued_behind() {
    emulator().run(|| {
        for &protocol in Protocol::ALL {
            let ranks = ranks(&config(), 0..3);
            let (rank, mut buffer) = (&ranks[0], ranks[0].upload(&[1_f32; 5000]));
            for _ in 0..3 {
                rank.comm
                    .run(
                        Call::all_reduce_in_place(&mut buffer, Op::Sum, &rank.stream)
                            .protocol(protocol),
                    )
                    .unwrap();
            }
            ranks[2].comm.abort_handle().abort();
            let error = rank.comm.synchronize().unwrap_err();
            assert!(
                error.kind() == ErrorKind::Aborted && error.to_string().contains("rank 2"),
                "{error}"
            );
            assert_eq!(
                rank.comm.barrier(&rank.stream).unwrap_err().kind(),
                ErrorKind::Aborted
            );
        }
        // The contexts are unharmed.
        on_threads(&config(), 0..3, |rank| rank.all_reduce(0, 100, |call| call));
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn ranks_that_disagree_all_learn_why() {
    use Protocol::{Ll, Ll128, Simple};
    emulator().run(|| {
        for (usual, odd, words) in [
            ((1000, Ll), (1001, Ll), "has 1000, and rank 2 has 1001"),
            (
                (1000, Ll128),
                (30_000, Ll128),
                "has 1000, and rank 2 has 30000",
            ),
            (
                (1000, Simple),
                (999, Simple),
                "has 1000, and rank 2 has 999",
            ),
            ((1000, Simple), (0, Simple), "has 1000, and rank 2 has 0"),
            ((1000, Ll), (1000, Simple), "has LL, and rank 2 has Simple"),
        ] {
            let all_done = Barrier::new(3);
            let results = on_threads(&config(), 0..3, |rank| {
                let (count, protocol) = if rank.comm.rank() == 2 { odd } else { usual };
                let result =
                    attempt(&rank, count, protocol).and_then(|()| attempt(&rank, 1000, usual.1));
                all_done.wait();
                result
            });
            for error in results.into_iter().map(Result::unwrap_err) {
                assert!(
                    error.kind() == ErrorKind::Mismatch && error.to_string().contains(words),
                    "{error}"
                );
            }
        }
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn a_rank_that_never_calls_or_has_left_is_named() {
    emulator().run(|| {
        let idle = ranks(&config().timeout(Duration::from_millis(300)), 0..2);
        let error = attempt(&idle[0], 100, Protocol::Ll).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Timeout
                && error.to_string().contains(
                    "for rank 1 to send in collective 1 (all_reduce, float, count 100), at step"
                ),
            "{error}"
        );

        let results = on_threads(&config(), 0..2, |rank| {
            attempt(&rank, 100, Protocol::Ll).unwrap();
            (rank.comm.rank() == 0).then(|| attempt(&rank, 100, Protocol::Ll).unwrap_err())
        });
        let error = results[0].as_ref().unwrap();
        assert!(
            error.kind() == ErrorKind::PeerLost && error.to_string().contains("rank 1"),
            "{error}"
        );
    });
}

/// On the emulator, every load and free waits for its context's kernels, as a real driver may make it.
#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn nothing_waits_behind_a_spinning_kernel() {
    emulator().patience(Duration::from_secs(20)).run(|| {
        let (ranks, unrelated) = (ranks(&config(), [0, 0]), ranks(&config(), [0, 0]));
        ranks
            .iter()
            .for_each(|rank| rank.comm.register(custom::halving_doubling()).unwrap());
        let mut buffers = Vec::from_iter(ranks.iter().map(|rank| rank.upload(&rank.data(0, 9000))));
        let mut enqueue = |index: usize| {
            // The first uses of these kernels, and more connections than the first slab holds.
            for (name, op) in [("halving_doubling", Op::Sum), ("tree", Op::Max)] {
                let call = Call::all_reduce_in_place(&mut buffers[index], op, &ranks[index].stream);
                ranks[index]
                    .comm
                    .run(call.algorithm(name).protocol(Protocol::Simple).channels(16))
                    .unwrap();
            }
        };
        enqueue(0);
        drop(unrelated);
        enqueue(1);
        assert_eq!(ranks[1].download(&buffers[1]), ranks[1].sum(0, 9000));
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn a_mismatch_is_named_behind_hundreds_of_enqueued_calls() {
    emulator().run(|| {
        on_threads(&config(), 0..2, |rank| {
            let (mut buffer, is_odd) = (rank.upload(&[0_f32; 8]), rank.comm.rank() == 1);
            let enqueued = (0..300).try_for_each(|call| {
                let protocol = if is_odd && call == 2 {
                    Protocol::Simple
                } else {
                    Protocol::Ll
                };
                rank.comm.run(
                    Call::all_reduce_in_place(&mut buffer, Op::Sum, &rank.stream)
                        .algorithm("one_shot")
                        .protocol(protocol),
                )
            });
            let error = enqueued.and_then(|()| rank.comm.synchronize()).unwrap_err();
            assert!(
                error
                    .to_string()
                    .contains("on the protocol of collective 3"),
                "{error}"
            );
        });
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn ungrouped_sends_report_their_cycle_to_a_poll_and_the_ranks_go_on() {
    emulator().run(|| {
        for (is_direct, need) in [(false, "receive"), (true, "open its buffers")] {
            // More than the FIFOs of four channels hold.
            let config = with_buffers(config(), 8192).max_blocks(8).direct(is_direct);
            on_threads(&config, 0..2, |rank| {
                let (own, mut theirs, peer) = (
                    rank.upload(&[1_f32; 50_000]),
                    rank.blank::<f32>(50_000),
                    1 - rank.comm.rank(),
                );
                rank.comm.send(&own, peer, &rank.stream).unwrap();
                let mut outcome = rank.comm.recv(&mut theirs, peer, &rank.stream);
                while outcome.is_ok() {
                    std::thread::sleep(Duration::from_millis(10));
                    outcome = rank.comm.check();
                }
                let error = outcome.unwrap_err().to_string();
                let wait = format!("to {need} in send 1 from rank 0 to rank 1");
                assert!(
                    error.contains("wait in a cycle") && error.contains(&wait),
                    "{error}"
                );
                let (comm, survivors) = rank.comm.shrink(&[]).unwrap();
                assert_eq!(survivors, [0, 1]);
                Rank::new(comm).all_reduce(0, 1000, |call| call);
            });
        }
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn a_cycle_is_found_though_a_rank_waits_on_several_blocks() {
    emulator().run(|| {
        on_threads(&config().timeout(Duration::from_secs(30)), 0..2, |rank| {
            let (own, mut theirs) = (rank.upload(&[1_f32; 64]), rank.blank::<f32>(64));
            let mut group = roundel::cuda::Group::new();
            if rank.comm.rank() == 0 {
                let sum = Call::all_reduce(&own, &mut theirs, Op::Sum, &rank.stream);
                group.push(&rank.comm, sum);
            } else {
                group.push(&rank.comm, Call::send(&own, 0, &rank.stream).channels(2));
                group.push(
                    &rank.comm,
                    Call::recv(&mut theirs, 0, &rank.stream).channels(2),
                );
            }
            let error = group.run().and_then(|()| rank.comm.synchronize());
            let error = error.unwrap_err().to_string();
            assert!(error.contains("wait in a cycle"), "{error}");
        });
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn a_planned_shrink_lets_healthy_ranks_finish_their_calls() {
    emulator().run(|| {
        on_threads(&config(), 0..4, |rank| {
            let Rank { comm, stream } = rank;
            // These shrink with their barrier still enqueued, before the others have made theirs.
            if comm.rank() >= 2 {
                std::thread::sleep(Duration::from_millis(300));
            }
            comm.barrier(&stream).unwrap();
            if comm.rank() >= 2 {
                comm.synchronize().unwrap();
            }
            if comm.rank() < 3 {
                let (comm, survivors) = comm.shrink(&[3]).unwrap();
                assert_eq!(survivors, [0, 1, 2]);
                Rank { comm, stream }.all_reduce(0, 100, |call| call);
            }
        });
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn a_kernel_that_seldom_shows_its_wait_still_finds_its_peer_gone() {
    emulator().run(|| {
        on_threads(&with_buffers(config(), 8192), 0..2, |rank| {
            let (Rank { comm, stream }, mut buffer) = (&rank, rank.upload(&rank.data(0, 10_000)));
            if comm.rank() == 0 {
                // After five seconds of spinning, the emulator gives a kernel little time, as a crowded GPU would.
                std::thread::sleep(Duration::from_secs(6));
                return rank.comm.destroy().unwrap();
            }
            let call = Call::reduce_in_place(&mut buffer, Op::Sum, 0, stream);
            comm.run(call.algorithm("ring").protocol(Protocol::Ll).channels(1))
                .unwrap();
            let error = comm.synchronize().unwrap_err();
            assert_eq!(
                (error.kind(), error.culprit()),
                (ErrorKind::PeerLost, Some(0))
            );
        });
    });
}
