//! Capture and replay.

use roundel::cuda::Call;
use roundel::cuda::cudarc::driver::CudaGraph;
use roundel::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use roundel::{ErrorKind, Op, Protocol, Summation, Transport, bf16, collectives};

use crate::support::{Rank, config, data, emulator, on_threads, ranks, with_buffers};

fn capture(rank: &Rank, calls: impl FnOnce()) -> Option<CudaGraph> {
    rank.stream
        .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        .unwrap();
    calls();
    rank.stream
        .end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)
        .unwrap()
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn a_graph_replays_among_other_calls() {
    const COUNT: usize = 700;
    emulator().run(|| {
        for transport in [Transport::P2p, Transport::Shm] {
            on_threads(
                &with_buffers(config().transport(transport), 2048),
                0..3,
                |rank| {
                    let (Rank { comm, stream }, own) = (&rank, rank.comm.rank());
                    let mut input = rank.blank::<f32>(COUNT);
                    let [mut simple, mut ll, mut passed] = [(); 3].map(|()| rank.blank(COUNT));
                    // SAFETY: the buffers outlive the graph, and only its stream uses them.
                    unsafe { comm.allow_capture() };
                    // These are the first calls, so they connect during the capture.
                    let graph = capture(&rank, || {
                        comm.run(
                            Call::all_reduce(&input, &mut simple, Op::Sum, stream)
                                .protocol(Protocol::Simple),
                        )
                        .unwrap();
                        comm.run(
                            Call::all_reduce(&simple, &mut ll, Op::Max, stream)
                                .protocol(Protocol::Ll),
                        )
                        .unwrap();
                        let calls = [
                            Call::send(&input, (own + 1) % 3, stream),
                            Call::recv(&mut passed, (own + 2) % 3, stream),
                        ];
                        rank.run_together(calls).unwrap();
                    })
                    .unwrap();
                    let other = comm.context().new_stream().unwrap();
                    for round in 0..5 {
                        stream
                            .memcpy_htod(&rank.data(round, COUNT), &mut input)
                            .unwrap();
                        let mut eager = other.clone_htod(&rank.data(round + 9, COUNT)).unwrap();
                        graph.launch().unwrap();
                        // On another stream, and over the graph's connections.
                        comm.run(
                            Call::all_reduce_in_place(&mut eager, Op::Sum, &other)
                                .protocol(Protocol::Simple),
                        )
                        .unwrap();
                        assert_eq!(rank.download(&ll), rank.sum(round, COUNT));
                        assert_eq!(rank.download(&passed), data(round, (own + 2) % 3, COUNT));
                        assert_eq!(rank.download(&eager), rank.sum(round + 9, COUNT));
                    }
                },
            );
        }
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn a_capture_that_is_not_allowed_is_refused_and_harms_nothing() {
    emulator().run(|| {
        let rank = ranks(&config(), [0]).remove(0);
        let mut buffer = rank.upload(&[1_f32; 4]);
        capture(&rank, || {
            let error = rank
                .comm
                .all_reduce_in_place(&mut buffer, Op::Sum, &rank.stream)
                .unwrap_err();
            assert!(
                error.to_string().contains("needs `allow_capture`"),
                "{error}"
            );
        });
        let mut kept = None;
        let made = &mut kept;
        let (buffer, stream) = (&mut buffer, &rank.stream);
        capture(&rank, move || {
            *made = Some(Call::all_reduce_in_place(buffer, Op::Sum, stream))
        });
        let error = rank.comm.run(kept.unwrap()).unwrap_err();
        assert!(error.to_string().contains("has since ended"), "{error}");
        rank.all_reduce(0, 10, |call| call);
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn an_algorithm_on_request_is_loaded_before_a_capture() {
    emulator().run(|| {
        on_threads(&config(), 0..2, |rank| {
            let Rank { comm, stream } = &rank;
            let mut values = rank.upload(&[bf16::ONE; 9]);
            // SAFETY: the buffer outlives the graph, and only its stream uses it.
            unsafe { comm.allow_capture() };
            let mut sum = || {
                comm.run(
                    Call::all_reduce_in_place(&mut values, Op::Sum, stream)
                        .summation(Summation::Wide),
                )
            };
            capture(&rank, || {
                let error = sum().unwrap_err();
                assert_eq!(error.kind(), ErrorKind::InvalidArgument);
                assert!(error.to_string().contains("register it"), "{error}");
            });
            comm.register(collectives::wide_all_reduce()).unwrap();
            let graph = capture(&rank, || sum().unwrap()).unwrap();
            graph.launch().unwrap();
            assert_eq!(rank.download(&values), [bf16::from_f32(2.0); 9]);
        });
    });
}
