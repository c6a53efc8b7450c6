//! Many processes start, all-reduce and leave. With `--nocapture`, these print what that took.

use std::time::{Duration, Instant};

use gpu_emulator::testing::Emulator;
use roundel::{Op, Transport, cuda};
use roundel_tests::{here, in_processes};

use crate::support::*;

const PER_NODE: usize = 8;

/// This process's share of the memory that it maps, in KiB.
fn proportional_memory() -> f64 {
    let rollup = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let line = rollup
        .lines()
        .find_map(|line| line.strip_prefix("Pss:"))
        .unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

fn start_and_leave(ranks: usize) {
    let started = Instant::now();
    let printed = in_processes(ranks, here, |process| {
        let config =
            on_loopback().variable("ROUNDEL_NODE", &(process.index / PER_NODE).to_string());
        let id = process.share(|| config.unique_id());
        let started = Instant::now();
        let comm = config.init_rank(&id, process.index, ranks).unwrap();
        let joined = started.elapsed();
        assert_eq!(
            comm.transport((process.index + PER_NODE) % ranks),
            Some(Transport::Socket)
        );
        all_reduce(&comm, 1).unwrap();
        let first = started.elapsed();
        all_reduce(&comm, 1 << 18).unwrap();
        let (memory, descriptors) = (
            proportional_memory(),
            std::fs::read_dir("/proc/self/fd").unwrap().count(),
        );
        comm.barrier().and_then(|()| comm.destroy()).unwrap();
        println!(
            "{} {} {} {descriptors}",
            joined.as_secs_f64(),
            first.as_secs_f64(),
            memory / 1024.0
        );
    });
    let rows = Vec::from_iter(printed.iter().map(|row| {
        Vec::from_iter(
            row.split_whitespace()
                .map(|word| word.parse::<f64>().unwrap()),
        )
    }));
    let [joined, first, memory, descriptors] =
        [0, 1, 2, 3].map(|column| rows.iter().map(|row| row[column]).fold(0.0, f64::max));
    println!(
        "{ranks} ranks, at most: joined in {joined:.2} s, first sum by {first:.2} s, {memory:.1} MiB, {descriptors} descriptors; {:.1?} in all",
        started.elapsed()
    );
    assert!(
        descriptors < 64.0,
        "a rank must not keep a connection to every other"
    );
}

#[test]
fn sixteen_processes() {
    start_and_leave(16);
}

#[test]
fn a_hundred_and_twenty_eight_processes() {
    start_and_leave(128);
}

#[test]
#[ignore = "takes gigabytes: run scripts/check-scale"]
fn an_all_reduce_on_264_emulated_gpus() {
    const NODES: usize = 33;
    let command = |node: usize, program: &std::path::Path| {
        let mut command = here(node, program);
        Emulator::new()
            .devices(PER_NODE)
            .seed(None)
            .patience(Duration::from_secs(1200))
            .apply(&mut command);
        command
    };
    in_processes(NODES, command, |process| {
        let config = with_small_buffers(on_loopback())
            .timeout(Duration::from_secs(1200))
            .variable("ROUNDEL_NODE", &process.index.to_string());
        let (id, ranks) = (process.share(|| config.unique_id()), NODES * PER_NODE);
        let run = |device| {
            let (context, rank) = (
                cuda::context(device).unwrap(),
                process.index * PER_NODE + device,
            );
            let stream = context.new_stream().unwrap();
            let values =
                |factor: usize| Vec::from_iter((0..64).map(|index| (index * factor) as u32));
            let mut buffer = stream.clone_htod(&values(rank + 1)).unwrap();
            let comm = config.init_rank_cuda(&context, &id, rank, ranks).unwrap();
            comm.all_reduce_in_place(&mut buffer, Op::Sum, &stream)
                .unwrap();
            comm.destroy().unwrap();
            assert_eq!(
                stream.clone_dtoh(&buffer).unwrap(),
                values(ranks * (ranks + 1) / 2)
            );
        };
        std::thread::scope(|scope| {
            (0..PER_NODE).for_each(|device| drop(scope.spawn(move || run(device))))
        });
    });
}
