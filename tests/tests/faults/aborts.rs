//! Aborts, at any time.

use std::time::Duration;

use roundel::{AbortHandle, Call, ErrorKind, Op, Protocol, Transport, UniqueId};
use roundel_tests::on_threads;

use crate::processes::{die, join, stop, with_victim};
use crate::support::*;

#[test]
fn an_abort_from_another_thread_ends_every_wait() {
    for transport in TRANSPORTS {
        let mut comms = config(transport).init_all(4).unwrap();
        let (_idle, handle) = (comms.pop().unwrap(), comms[1].abort_handle());
        std::thread::scope(|scope| {
            for comm in comms {
                scope.spawn(move || {
                    let error = comm
                        .all_reduce_in_place(&mut vec![1; 1 << 20], Op::Sum)
                        .unwrap_err();
                    assert_eq!(
                        (error.kind(), error.to_string()),
                        (ErrorKind::Aborted, "rank 1 aborted the communicator".into())
                    );
                    assert_eq!(comm.barrier(), Err(error.clone()));
                    assert_eq!(comm.destroy(), Err(error));
                });
            }
            std::thread::sleep(Duration::from_millis(50));
            handle.abort();
            handle.abort();
        });
    }
}

#[test]
fn no_peer_writes_a_buffer_after_an_aborted_call_returns() {
    for delay in 0..20 {
        on_threads(&config(Transport::P2p), 2, |comm| {
            let (input, mut output) = (vec![1; 1 << 21], vec![0; 1 << 21]);
            let handle = comm.abort_handle();
            let aborter = std::thread::spawn(move || {
                std::thread::sleep(Duration::from_micros(300 * delay));
                handle.abort();
            });
            while comm
                .run(
                    Call::all_reduce(&input, &mut output, Op::Sum)
                        .algorithm("two_shot")
                        .protocol(Protocol::Simple),
                )
                .is_ok()
            {}
            output.fill(-1);
            aborter.join().unwrap();
            std::thread::sleep(Duration::from_millis(5));
            assert!(
                std::hint::black_box(output)
                    .iter()
                    .all(|&value| value == -1)
            );
        });
    }
}

#[test]
fn an_abort_waits_for_no_idle_stopped_or_dead_peer() {
    let outcomes = roundel_tests::try_in_processes(4, roundel_tests::here, |process| {
        let comm = join(&process, config(Transport::Socket), 4);
        match comm.rank() {
            0 => {
                std::thread::sleep(Duration::from_millis(500));
                let handle = comm.abort_handle();
                promptly(|| (comm.abort(), handle.abort()));
            }
            1 => stop(2, "CONT"),
            2 => die(),
            _ => {
                std::thread::sleep(Duration::from_secs(2));
                assert_error(
                    &comm.barrier().unwrap_err(),
                    ErrorKind::Aborted,
                    &["rank 0 aborted"],
                );
            }
        }
    });
    assert!(
        outcomes
            .iter()
            .map(|outcome| outcome.0)
            .eq([Some(0), Some(0), None, Some(0)])
    );
}

#[test]
fn an_abort_ends_start_up_on_every_rank() {
    for (aborter, is_early) in [(0, false), (2, false), (1, true)] {
        let (id, handle) = (UniqueId::local().unwrap(), AbortHandle::new());
        if is_early {
            handle.abort();
        }
        std::thread::scope(|scope| {
            for rank in 0..3 {
                let config = config(Transport::Shm);
                let config = if rank == aborter {
                    config.abort_handle(&handle)
                } else {
                    config
                };
                scope.spawn(move || {
                    let error = promptly(|| config.init_rank(&id, rank, 4).unwrap_err());
                    assert_eq!(
                        (error.kind(), error.culprit()),
                        (ErrorKind::Aborted, Some(aborter)),
                        "{error}"
                    );
                });
            }
            std::thread::sleep(Duration::from_millis(100));
            handle.abort();
        });
    }
}

#[test]
fn a_rank_that_unwinds_is_named_and_harms_nobody() {
    with_victim(3, usize::MAX, |process| {
        let comm = join(&process, config(Transport::Shm), 3);
        match comm.rank() {
            0 => promptly(|| {
                let unwinding = std::thread::spawn(move || {
                    let _dropped = comm;
                    std::panic::resume_unwind(Box::new(()))
                });
                unwinding.join().unwrap_err();
            }),
            1 => assert_eq!(await_error(|| comm.check()).culprit(), Some(0)),
            _ => assert_eq!(comm.barrier().unwrap_err().culprit(), Some(0)),
        }
    });
}

#[test]
fn a_group_blames_a_rank_only_in_that_ranks_own_communicator() {
    let [mut first, second] = [(); 2].map(|()| config(Transport::Shm).init_all(2).unwrap());
    let (mut one, mut other, mut group) = ([0], [0], roundel::Group::new());
    drop(first.pop());
    group.push(&second[0], roundel::Call::recv(&mut other, 1));
    group.push(&first[0], roundel::Call::recv(&mut one, 1));
    assert_eq!(group.run().unwrap_err().culprit(), Some(1));
    let error = await_error(|| second[1].check());
    assert_error(
        &error,
        ErrorKind::PeerLost,
        &["in one group with another communicator"],
    );
    assert_eq!(error.culprit(), None);
}

#[test]
fn a_rank_that_cannot_start_its_part_of_a_split_ends_it_for_all() {
    let errors = on_threads(&config(Transport::Shm), 3, |mut comm| {
        if comm.rank() == 2 {
            comm.configure_children(&config(Transport::Shm).max_blocks(0));
        }
        promptly(|| comm.split(Some(0), 0)).unwrap_err()
    });
    for error in errors {
        assert!(
            error
                .to_string()
                .contains("rank 2 could not start its part of a split: max_blocks"),
            "{error}"
        );
    }
}
