//! Collectives over real verbs. `scripts/check-verbs` runs these in its guest, which is slow, so all is small.

mod job;
mod tally;

use std::num::NonZero;
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use gpu_emulator::testing::Emulator;
use job::{Job, PASSED};
use roundel::conformance::Suite;
use roundel::{AnyCommunicator, Call, Config, ErrorKind, Op, Protocol, Transport, cuda};
use roundel_tests::campaign::{self, Blow, Setting};
use rustix::process::{Signal, getpid, kill_process};
use tally::Tally;

const FORCED: &[(&str, &str)] = &[
    ("ROUNDEL_IB_FLUSH", "1"),
    ("ROUNDEL_IB_ADAPTIVE_ROUTING", "1"),
];

/// With slots of `slot_len` bytes. A hang becomes an error.
fn config(slot_len: usize) -> Config {
    let config = Config::new()
        .transport(Transport::Ib)
        .timeout(Duration::from_secs(60));
    (Protocol::ALL.iter()).fold(config, |config, &protocol| {
        config.buffer_size(protocol, 8 * slot_len)
    })
}

/// A wait that ends only at the timeout, or when the NIC gives up after half a minute, fails the test.
#[track_caller]
fn promptly<T>(action: impl FnOnce() -> T) -> T {
    let (start, outcome) = (Instant::now(), action());
    assert!(start.elapsed() < Duration::from_secs(20), "too slow");
    outcome
}

/// Every usual built-in, under every protocol.
fn conform(comm: &impl AnyCommunicator, seed: u64, one_in: usize) {
    for algorithm in roundel_tests::usual_built_ins() {
        let suite = Suite::new(algorithm)
            .seed(seed)
            .sample(NonZero::new(one_in).unwrap());
        let report = suite.run_rank(comm).unwrap();
        assert!(report.cases() >= 2 * Protocol::ALL.len(), "{report}");
        assert!(!report.to_string().contains("rule out"), "{report}");
    }
}

fn conform_on_cpus(job: Job, slot_len: usize, one_in: usize, check: impl FnOnce(Tally)) {
    let ranks = job.process_of.len();
    job.run(
        |id, rank| {
            let comm = config(slot_len).init_rank(id, rank, ranks).unwrap();
            assert_eq!(comm.transport((rank + 1) % ranks), Some(Transport::Ib));
            conform(&comm, ranks as u64, one_in);
            promptly(|| comm.destroy()).unwrap();
        },
        check,
    );
}

fn took_the_plain_paths(tally: Tally) {
    assert!(
        tally.steps > 100 && tally.splits == 0 && tally.flushes == 0,
        "{tally:?}"
    );
}

fn took_the_forced_paths(tally: Tally) {
    assert!(tally.splits > 0 && tally.flushes > 0, "{tally:?}");
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn threads_conform() {
    conform_on_cpus(
        Job {
            process_of: &[0, 0, 0],
            variables: &[],
        },
        512,
        100,
        took_the_plain_paths,
    );
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn threads_conform_with_splits_and_flushes() {
    conform_on_cpus(
        Job {
            process_of: &[0, 0],
            variables: FORCED,
        },
        8704,
        200,
        took_the_forced_paths,
    );
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn processes_conform() {
    conform_on_cpus(
        Job {
            process_of: &[0, 1],
            variables: &[],
        },
        8704,
        200,
        took_the_plain_paths,
    );
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn processes_conform_with_splits_and_flushes() {
    conform_on_cpus(
        Job {
            process_of: &[0, 1],
            variables: FORCED,
        },
        8704,
        200,
        took_the_forced_paths,
    );
}

/// An all-reduce on four channels must join exactly these ports.
fn joins(variables: &'static [(&str, &str)], paths: &[(u8, u8)]) {
    let path = |(from, to): &(u8, u8)| format!("rxe{from}:1 to ::ffff:10.77.0.{}", to + 1);
    Job {
        process_of: &[0, 1],
        variables,
    }
    .run(
        |id, rank| {
            let comm = config(4096).init_rank(id, rank, 2).unwrap();
            let mut buffer = Vec::from_iter((0..50_000).map(|index| index + rank as u32));
            comm.run(
                Call::all_reduce_in_place(&mut buffer, Op::Sum)
                    .algorithm("ring")
                    .channels(4),
            )
            .unwrap();
            // A collective keeps to a rank's own NIC, and a send takes all that are as near.
            let mut copy = buffer.clone();
            comm.run(Call::all_to_all(&buffer, &mut copy).channels(2))
                .unwrap();
            assert!(
                buffer
                    .into_iter()
                    .eq((0..50_000).map(|index| 2 * index + 1))
            );
            promptly(|| comm.destroy()).unwrap();
        },
        |tally| assert_eq!(tally.paths, paths.iter().map(path).collect()),
    );
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn channels_keep_to_their_rails() {
    joins(&[("ROUNDEL_CROSS_NIC", "0")], &[(0, 0), (1, 1)]);
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn channels_cross_rails_if_told_to() {
    joins(&[("ROUNDEL_CROSS_NIC", "1")], &[(0, 1), (1, 0)]);
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn a_connection_has_as_many_queue_pairs_as_are_asked_for() {
    let job = Job {
        process_of: &[0, 0],
        variables: &[
            ("NCCL_IB_QPS_PER_CONNECTION", "3"),
            ("NCCL_IB_TC", "106"),
            ("NCCL_IB_SL", "3"),
        ],
    };
    job.run(
        |id, rank| {
            let comm = config(512).init_rank(id, rank, 2).unwrap();
            let mut buffer = [1_u32; 5000];
            let mut add = || {
                let call = Call::all_reduce_in_place(&mut buffer, Op::Sum).algorithm("ring");
                comm.run(call.protocol(Protocol::Simple).channels(1))
                    .unwrap()
            };
            add();
            let listed = std::process::Command::new("rdma")
                .args(["resource", "show", "qp"])
                .output()
                .unwrap();
            // Two connections have two ends each, and a lane is two queue pairs.
            assert_eq!(
                String::from_utf8(listed.stdout)
                    .unwrap()
                    .matches("type RC")
                    .count(),
                2 * 2 * 3 * 2
            );
            add();
            assert_eq!(buffer, [4; 5000]);
            promptly(|| comm.destroy()).unwrap();
        },
        |tally| assert!(tally.steps > 50),
    );
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn channels_use_only_the_device_that_is_named() {
    joins(&[("ROUNDEL_IB_HCA", "=rxe1")], &[(1, 1)]);
}

/// A thin sample, as the emulator is itself emulated here.
fn conform_on_gpus(job: Job, slot_len: usize, check: impl FnOnce(Tally)) {
    Emulator::new().devices(2).run(|| {
        job.run(
            |id, rank| {
                let context = cuda::context(rank).unwrap();
                let comm = config(slot_len)
                    .init_rank_cuda(&context, id, rank, 2)
                    .unwrap();
                assert_eq!(comm.transport(1 - rank), Some(Transport::Ib));
                conform(&comm, 1, 10_000);
                promptly(|| comm.destroy()).unwrap();
            },
            check,
        )
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn emulated_gpus_conform_with_flushes() {
    conform_on_gpus(
        Job {
            process_of: &[0, 1],
            variables: FORCED,
        },
        512,
        |tally| assert!(tally.flushes > 0),
    );
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn slots_that_a_nic_cannot_register_move_to_the_host() {
    // Soft-RoCE cannot reach an emulated GPU's memory, and before sm_90 slots there would be flushed.
    let job = Job {
        process_of: &[0, 0],
        variables: &[("ROUNDEL_GDR_LEVEL", "SYS")],
    };
    Emulator::new().devices(2).sm(75).run(|| {
        job.run(
            |id, rank| {
                let context = cuda::context(rank).unwrap();
                let comm = config(512).init_rank_cuda(&context, id, rank, 2).unwrap();
                let stream = context.new_stream().unwrap();
                let mut buffer = stream.clone_htod(&[1 + rank as u32; 3000]).unwrap();
                comm.run(cuda::Call::all_reduce_in_place(
                    &mut buffer,
                    Op::Sum,
                    &stream,
                ))
                .unwrap();
                comm.synchronize().unwrap();
                assert_eq!(stream.clone_dtoh(&buffer).unwrap(), [3; 3000]);
                promptly(|| comm.destroy()).unwrap();
            },
            |tally| {
                assert!(
                    tally
                        .messages
                        .iter()
                        .any(|text| text.contains("nvidia-peermem"))
                        && tally.steps > 0
                        && tally.flushes == 0,
                    "{tally:?}"
                )
            },
        )
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn a_killed_peer_is_named() {
    let job = Job {
        process_of: &[0, 1, 2],
        variables: &[],
    };
    let statuses = job.statuses(
        |id, rank| {
            let comm = config(512).init_rank(id, rank, 3).unwrap();
            let mut buffer = [1_u32; 5000];
            comm.all_reduce_in_place(&mut buffer, Op::Sum).unwrap();
            assert_eq!(buffer, [3; 5000]);
            // The others may still be in this barrier when the news comes.
            let barrier = comm.barrier();
            if rank == 2 {
                kill_process(getpid(), Signal::KILL).unwrap();
            }
            let error =
                promptly(|| barrier.and_then(|()| comm.all_reduce_in_place(&mut buffer, Op::Sum)))
                    .unwrap_err();
            assert!(
                error.kind() == ErrorKind::PeerLost && error.to_string().contains("rank 2"),
                "{error}"
            );
            promptly(|| drop(comm));
        },
        |tally| assert!(tally.steps > 0),
    );
    let ends = Vec::from_iter(
        statuses
            .iter()
            .map(|status| (status.code(), status.signal())),
    );
    assert_eq!(
        ends,
        [(Some(PASSED), None), (Some(PASSED), None), (None, Some(9))]
    );
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn a_peer_is_killed_at_random_moments() {
    let setting = Setting {
        habits: &[roundel_tests::campaign::Habit::Asks],
        transport: Some(Transport::Ib),
        on_gpus: false,
        shares_buffers: false,
        blows: &[Blow::Kill],
        deadline: Duration::from_secs(10),
    };
    campaign::run(setting, 3, 1);
}
