//! What a rank needs as its job grows, and as its process has more communicators.
//!
//! These count things for the whole process, so they run one at a time.

use std::fs;
use std::sync::Mutex;

use gpu_emulator::testing::Emulator;
use roundel::cuda::cudarc::driver::result::mem_get_info;
use roundel::perf::{Benchmark, Step, Sweep};
use roundel::sim::{Cluster, Simulator};
use roundel::{Call, Config, Group, Op, Transport, cuda};
use roundel_tests::{Counting, here, in_processes};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

static ALONE: Mutex<()> = Mutex::new(());

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn simulator(preset: &str, nodes: usize) -> Simulator {
    Simulator::new(
        &Cluster::preset(preset).unwrap().with_nodes(nodes),
        &Config::new(),
    )
    .unwrap()
}

fn one(benchmark: Benchmark, size: usize) -> Sweep {
    Sweep::new(benchmark).sizes(size..=size, Step::Add(1))
}

#[test]
fn planning_takes_memory_in_step_with_the_ranks() {
    let _alone = ALONE.lock();
    for benchmark in [
        Benchmark::AllReduce,
        Benchmark::AllGather,
        Benchmark::ReduceScatter,
        Benchmark::Broadcast,
    ] {
        let [some, most] = [128, 512].map(|nodes| {
            ALLOCATOR.peak_of(|| {
                drop(
                    simulator("h100", nodes)
                        .plans(&one(benchmark, 1 << 24))
                        .unwrap(),
                )
            })
        });
        assert!(
            most < 50 << 20 && most < 6 * some,
            "{benchmark:?} takes {some} and {most} bytes"
        );
    }
}

#[test]
fn an_algorithm_with_more_connections_than_a_kernel_can_tend_is_refused_at_once() {
    let _alone = ALONE.lock();
    let sweep = one(Benchmark::ReduceScatter, 1 << 24).algorithm("wide");
    let peak = ALLOCATOR.peak_of(|| {
        let error = simulator("h100", 512).plans(&sweep).unwrap_err();
        assert!(
            error
                .to_string()
                .ends_with("252 connections on a channel, and a kernel can tend 128"),
            "{error}"
        );
    });
    assert!(peak < 50 << 20, "{peak} bytes");
}

#[test]
fn a_simulation_that_is_too_large_is_refused_before_it_is_made() {
    let _alone = ALONE.lock();
    for (size, channels, limit) in [
        (1 << 30, 16, "67108864 primitives"),
        (16 << 30, 1, "can have 1000000000"),
    ] {
        let sweep = one(Benchmark::AllReduce, size)
            .algorithm("ring")
            .channels(channels);
        let peak = ALLOCATOR.peak_of(|| {
            let error = simulator("alps", 1024).sweep(&sweep, |_| ()).unwrap_err();
            assert!(error.to_string().contains(limit), "{error}");
        });
        assert!(peak < 50 << 20, "{peak} bytes");
    }
}

#[test]
fn a_small_all_to_all_takes_a_few_pages_for_each_pair() {
    const RANKS: usize = 96;
    let _alone = ALONE.lock();
    let comms = Config::new()
        .transport(Transport::Shm)
        .init_all(RANKS)
        .unwrap();
    let inputs = Vec::from_iter((0..RANKS as u64).map(|rank| [rank; RANKS]));
    let (mut outputs, mut group) = (vec![[0; RANKS]; RANKS], Group::new());
    for ((comm, input), output) in comms.iter().zip(&inputs).zip(&mut outputs) {
        group.push(comm, Call::all_to_all(input, output));
    }
    group.run().unwrap();
    assert!(
        outputs
            .iter()
            .all(|output| output.iter().copied().eq(0..RANKS as u64))
    );
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let len = |line: &str| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        usize::from_str_radix(end, 16).unwrap() - usize::from_str_radix(start, 16).unwrap()
    };
    // Both ends map each connection.
    let shared = maps
        .lines()
        .filter(|line| line.contains("memfd:roundel"))
        .map(len)
        .sum::<usize>()
        / 2;
    assert!(
        (RANKS << 16..RANKS << 20).contains(&shared),
        "{shared} bytes"
    );
}

#[test]
fn four_hundred_communicators_live_under_a_shells_soft_limit() {
    let _alone = ALONE.lock();
    in_processes(2, here, |process| {
        let limit = Rlimit {
            current: Some(1024),
            ..getrlimit(Resource::Nofile)
        };
        setrlimit(Resource::Nofile, limit).unwrap();
        let id = process.share(roundel::UniqueId::local);
        let first = Config::new().init_rank(&id, process.index, 2).unwrap();
        let all = Vec::from_iter((0..400).map(|_| first.split(Some(0), 0).unwrap().unwrap()));
        for comm in &all {
            let mut sum = [1 + comm.rank() as u32];
            comm.all_reduce_in_place(&mut sum, Op::Sum).unwrap();
            assert_eq!(sum, [3]);
        }
        assert!(fs::read_dir("/proc/self/fd").unwrap().count() > 400);
        assert_eq!(getrlimit(Resource::Nofile).current, limit.maximum);
        first.barrier().unwrap();
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn a_communicator_that_has_made_no_call_holds_little_of_its_gpu() {
    let _alone = ALONE.lock();
    for has_pools in [true, false] {
        Emulator::new().devices(2).pools(has_pools).run(|| {
            let contexts = [0, 1].map(|device| cuda::context(device).unwrap());
            let free = || {
                contexts[0]
                    .bind_to_thread()
                    .and_then(|()| mem_get_info())
                    .unwrap()
                    .0
            };
            let before = free();
            let _all = [(); 4].map(|()| Config::new().init_all_cuda(&contexts).unwrap());
            let each = (before - free()) / 4;
            assert!((1..=2 << 20).contains(&each), "{each} bytes");
        });
    }
}
