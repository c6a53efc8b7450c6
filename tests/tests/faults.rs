//! Ranks that disagree, abort, leave or never call. Each wait ends in an error that names the cause.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::Barrier;
use std::time::Duration;

use roundel::{Call, Communicator, Config, ErrorKind, Op, Protocol, Transport, UniqueId};
use roundel_tests::on_threads;

const TRANSPORTS: [Transport; 2] = [Transport::P2p, Transport::Shm];

/// A regression then fails as a timeout, where it would otherwise hang.
fn config(transport: Transport) -> Config {
    Config::new()
        .transport(transport)
        .timeout(Duration::from_secs(60))
}

/// Rank 2 of 3 makes an odd call. All ranks stay until each has its error, which must hold these words.
#[track_caller]
fn assert_mismatch(
    words: [&str; 2],
    call: impl Fn(&Communicator, bool) -> roundel::Result<()> + Sync,
) {
    for transport in TRANSPORTS {
        let all_done = Barrier::new(3);
        let results = on_threads(&config(transport), 3, |comm| {
            // A rank that only sends may succeed; it then hears of the fault in its next call.
            let result = call(&comm, comm.rank() == 2).and_then(|()| comm.barrier());
            all_done.wait();
            result
        });
        for error in results.into_iter().map(Result::unwrap_err) {
            assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
            assert!(
                words.iter().all(|words| error.to_string().contains(words)),
                "{error}"
            );
        }
    }
}

#[test]
fn different_counts() {
    for (usual, odd) in [(409_600, 409_598), (2, 4_000_000), (5, 0)] {
        assert_mismatch(
            [
                "on the count of collective 1",
                &format!("has {usual}, and rank 2 has {odd}"),
            ],
            |comm, is_odd| {
                comm.all_reduce_in_place(
                    &mut vec![1.0_f32; if is_odd { odd } else { usual }],
                    Op::Sum,
                )
            },
        );
    }
}

#[test]
fn different_types_ops_and_collectives() {
    assert_mismatch(
        ["on the type", "has float, and rank 2 has int32"],
        |comm, is_odd| match is_odd {
            true => comm.all_reduce_in_place(&mut [1_i32; 9], Op::Sum),
            false => comm.all_reduce_in_place(&mut [1_f32; 9], Op::Sum),
        },
    );
    assert_mismatch(
        ["on the op", "has sum, and rank 2 has max"],
        |comm, is_odd| {
            comm.all_reduce_in_place(&mut [1; 9], if is_odd { Op::Max } else { Op::Sum })
        },
    );
    assert_mismatch(
        [
            "on the collective",
            "has all_reduce, and rank 2 has all_gather",
        ],
        |comm, is_odd| match is_odd {
            true => comm.all_gather_in_place(&mut [1; 9]),
            false => comm.all_reduce_in_place(&mut [1; 9], Op::Sum),
        },
    );
}

#[test]
fn different_roots_and_plans() {
    assert_mismatch(
        ["on the root", "has 0, and rank 2 has 1"],
        |comm, is_odd| comm.broadcast_in_place(&mut [1; 9], usize::from(is_odd)),
    );
    assert_mismatch(
        ["on the protocol", "has LL, and rank 2 has Simple"],
        |comm, is_odd| {
            let protocol = if is_odd {
                Protocol::Simple
            } else {
                Protocol::Ll
            };
            comm.run(
                Call::all_reduce_in_place(&mut [1; 9], Op::Sum)
                    .algorithm("ring")
                    .protocol(protocol),
            )
        },
    );
}

#[test]
fn a_receive_of_another_length_than_the_send() {
    for (sent, expected) in [(3, 4), (1 << 20, (1 << 20) - 1)] {
        let words = [
            "on the count of send 1 from rank 0 to rank 2",
            &format!("rank 0 has {sent}, and rank 2 has {expected}"),
        ];
        assert_mismatch(words, |comm, _| match comm.rank() {
            0 => comm.send(&vec![1_u8; sent], 2),
            2 => comm.recv(&mut vec![0_u8; expected], 0),
            _ => Ok(()),
        });
    }
}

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
fn a_rank_that_never_calls_is_named_at_the_timeout() {
    let comms = Config::new()
        .timeout(Duration::from_millis(200))
        .init_all(2)
        .unwrap();
    let error = comms[0]
        .all_reduce_in_place(&mut [1_u32; 7], Op::Sum)
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
    assert_eq!(
        error.to_string(),
        "rank 0 waited 200ms for rank 1 in collective 1 (all_reduce, uint32, count 7)"
    );
}

const ID_VARIABLE: &str = "FAULTS_TEST_ID";

#[test]
fn a_killed_process_is_named() {
    if let Ok(id) = std::env::var(ID_VARIABLE) {
        let comm = config(Transport::Shm)
            .init_rank(&id.parse().unwrap(), 1, 2)
            .unwrap();
        comm.barrier().unwrap();
        println!("\nready");
        return comm.recv(&mut [0], 0).unwrap();
    }
    let id = UniqueId::local().unwrap();
    let mut child = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "a_killed_process_is_named", "--nocapture"])
        .env(ID_VARIABLE, id.to_string())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let comm = config(Transport::Shm).init_rank(&id, 0, 2).unwrap();
    comm.barrier().unwrap();
    assert!(
        BufReader::new(child.stdout.as_mut().unwrap())
            .lines()
            .any(|line| line.unwrap() == "ready")
    );
    child.kill().unwrap();
    child.wait().unwrap();
    let error = comm.barrier().unwrap_err();
    assert_eq!(
        error.to_string(),
        "rank 1 has exited or destroyed its communicator, but rank 0 needs it"
    );
}
