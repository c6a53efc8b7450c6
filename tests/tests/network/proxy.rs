//! GPU ranks over sockets, on the emulator.

use std::time::Duration;

use gpu_emulator::testing::Emulator;
use roundel::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use roundel::{ErrorKind, Op, Transport, cuda};
use roundel_tests::thinning;

use crate::support::*;

fn contexts(count: usize) -> Vec<std::sync::Arc<cuda::cudarc::driver::CudaContext>> {
    (0..count)
        .map(|device| cuda::context(device).unwrap())
        .collect()
}

/// Late and torn stores to host memory would show if the proxy ever sent a slot too soon.
#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn every_algorithm_conforms_under_every_protocol() {
    for target in [90, 75]
        .into_iter()
        .take(if thinning() > 1 { 1 } else { 2 })
    {
        Emulator::new().devices(4).sm(target).run(|| {
            let _keeps_kernels_loaded = config().init_all_cuda(&contexts(4)).unwrap();
            for algorithm in algorithms()
                .into_iter()
                .filter(|algorithm| algorithm.ptx().targets().count() > 0)
            {
                let suite = suite(algorithm, 150)
                    .on_gpus(contexts(4))
                    .transport(Transport::Socket);
                // Two ranks also get the default buffers, which are slow to interpret.
                let is_thorough = target == 90 && algorithm.to_string() == "all_reduce `ring`";
                let report = suite
                    .ranks([if is_thorough { 2 } else { 4 }])
                    .run()
                    .unwrap();
                assert!(
                    report.cases() >= 18 && !report.to_string().contains("LL128"),
                    "{report}"
                );
            }
        });
    }
}

/// How often each of the proxies' threads has given up its core, in the ways that `/proc` has these names for.
fn switches(kinds: &[&str]) -> Vec<u64> {
    let statuses = std::fs::read_dir("/proc/self/task")
        .unwrap()
        .map(|task| task.unwrap().path().join("status"));
    let statuses = statuses.filter_map(|path| std::fs::read_to_string(path).ok());
    let switches = |status: String| {
        let counts = status.lines().filter_map(|line| line.split_once(':'));
        counts
            .filter(|(name, _)| kinds.contains(name))
            .map(|(_, count)| count.trim().parse::<u64>().unwrap())
            .sum()
    };
    statuses
        .filter(|status| status.contains("roundel-net-"))
        .map(switches)
        .collect()
}

const NAPS: &[&str] = &["voluntary_ctxt_switches"];
const ALL: &[&str] = &[NAPS[0], "nonvoluntary_ctxt_switches"];

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn the_proxys_threads_never_nap_during_a_launch_and_rest_after_it_unasked() {
    Emulator::new().devices(2).run(|| {
        let config = over_sockets().variable("NCCL_SOCKET_NTHREADS", "3");
        let comms = config.init_all_cuda(&contexts(2)).unwrap();
        let streams = Vec::from_iter(
            comms
                .iter()
                .map(|comm| comm.context().new_stream().unwrap()),
        );
        let mut buffers = Vec::from_iter(
            streams
                .iter()
                .map(|stream| stream.clone_htod(&[1_f32; 9999]).unwrap()),
        );
        let mut enqueue = |rank: usize| {
            let call = cuda::Call::all_reduce_in_place(&mut buffers[rank], Op::Sum, &streams[rank]);
            comms[rank].run(call.channels(4)).unwrap();
        };
        let change = |kind| {
            let before = switches(kind);
            std::thread::sleep(Duration::from_millis(200));
            Vec::from_iter(
                switches(kind)
                    .iter()
                    .zip(before)
                    .map(|(after, before)| after - before),
            )
        };
        // Rank 0's kernel waits for rank 1's. A nap each millisecond would make 200, and a lock can make a few.
        enqueue(0);
        let naps = change(NAPS);
        assert!(
            naps.len() == 6 && naps.iter().all(|&count| count < 20),
            "{naps:?}"
        );
        enqueue(1);
        streams
            .iter()
            .for_each(|stream| stream.synchronize().unwrap());
        assert!((0..20).any(|_| change(ALL) == [0; 6]));
        assert_eq!(streams[0].clone_dtoh(&buffers[0]).unwrap(), [2.0; 9999]);
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn the_proxy_sleeps_when_idle_and_serves_graphs() {
    Emulator::new().devices(2).run(|| {
        let comms = over_sockets().init_all_cuda(&contexts(2)).unwrap();
        let streams = Vec::from_iter(
            comms
                .iter()
                .map(|comm| comm.context().new_stream().unwrap()),
        );
        let mut buffers = Vec::from_iter(
            streams
                .iter()
                .map(|stream| stream.clone_htod(&[1_f32; 999]).unwrap()),
        );
        let mut enqueue = |rank: usize| {
            comms[rank]
                .all_reduce_in_place(&mut buffers[rank], Op::Sum, &streams[rank])
                .unwrap()
        };
        let synchronize = || comms.iter().for_each(|comm| comm.synchronize().unwrap());
        (0..2).for_each(&mut enqueue);
        synchronize();
        let is_still = |_| {
            let before = switches(ALL);
            std::thread::sleep(Duration::from_millis(100));
            before.len() == 2 && before == switches(ALL)
        };
        assert!((0..20).any(is_still));

        let graphs = [0, 1].map(|rank| {
            // SAFETY: the buffers outlive the graphs, and only their streams use them.
            unsafe { comms[rank].allow_capture() };
            streams[rank]
                .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
                .unwrap();
            enqueue(rank);
            let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
            streams[rank].end_capture(flags).unwrap().unwrap()
        });
        for _ in 0..3 {
            synchronize();
            graphs.iter().for_each(|graph| graph.launch().unwrap());
        }
        synchronize();
        assert_eq!(streams[1].clone_dtoh(&buffers[1]).unwrap(), [16.0; 999]);
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn a_peer_that_has_left_is_named_once_its_data_is_in() {
    Emulator::new().devices(2).run(|| {
        let [sender, receiver] = over_sockets()
            .init_all_cuda(&contexts(2))
            .unwrap()
            .try_into()
            .unwrap();
        let (near, far) = (
            sender.context().default_stream(),
            receiver.context().default_stream(),
        );
        sender
            .send(&near.clone_htod(&[7_u8; 3000]).unwrap(), 1, &near)
            .unwrap();
        sender.destroy().unwrap();
        let mut buffer = far.alloc_zeros::<u8>(3000).unwrap();
        receiver
            .recv(&mut buffer, 0, &far)
            .and_then(|()| receiver.synchronize())
            .unwrap();
        assert_eq!(far.clone_dtoh(&buffer).unwrap(), [7; 3000]);
        let error = receiver
            .recv(&mut buffer, 0, &far)
            .and_then(|()| receiver.synchronize())
            .unwrap_err();
        assert!(
            error.kind() == ErrorKind::PeerLost && error.to_string().contains("rank 0"),
            "{error}"
        );
    });
}
