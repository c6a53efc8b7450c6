//! Capture and replay.

use std::ptr::null_mut;

use roundel::cuda::cudarc::driver::sys::{
    self, CUgraphInstantiate_flags, CUgraphNodeType, CUstreamCaptureMode,
};
use roundel::cuda::cudarc::driver::{CudaGraph, CudaStream, DevicePtrMut};
use roundel::cuda::{Call, RawSlice};
use roundel::{Op, Protocol, Summation, Transport, bf16};

use crate::support::{Rank, config, data, emulator, on_threads, ranks, with_buffers};

pub(crate) fn capture(rank: &Rank, calls: impl FnOnce()) -> Option<CudaGraph> {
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
fn an_algorithm_on_request_is_loaded_during_a_capture() {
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
            let graph = capture(&rank, || sum().unwrap()).unwrap();
            graph.launch().unwrap();
            assert_eq!(rank.download(&values), [bf16::from_f32(2.0); 9]);
        });
    });
}

/// The types at the two ends of each edge.
fn edges(graph: &CudaGraph) -> Vec<[CUgraphNodeType; 2]> {
    let (mut from, mut to, mut count) = ([null_mut(); 64], [null_mut(); 64], 64);
    let type_of = |node| {
        let mut found = CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY;
        // SAFETY: it writes the type.
        unsafe { sys::cuGraphNodeGetType(node, &raw mut found) }
            .result()
            .unwrap();
        found
    };
    // SAFETY: each array has room for `count` nodes.
    let listed = unsafe {
        sys::cuGraphGetEdges(
            graph.cu_graph(),
            from.as_mut_ptr(),
            to.as_mut_ptr(),
            &raw mut count,
        )
    };
    listed.result().unwrap();
    Vec::from_iter((0..count).map(|edge| [from[edge], to[edge]].map(type_of)))
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn no_event_node_lies_between_the_programs_own() {
    use CUgraphNodeType::{
        CU_GRAPH_NODE_TYPE_EVENT_RECORD as RECORD, CU_GRAPH_NODE_TYPE_KERNEL as KERNEL,
        CU_GRAPH_NODE_TYPE_MEMSET as OWN, CU_GRAPH_NODE_TYPE_WAIT_EVENT as WAIT,
    };
    emulator().run(|| {
        on_threads(&config(), 0..2, |rank| {
            let Rank { comm, stream } = &rank;
            let (mut values, mut other) = (rank.upload(&[1_f32; 9]), rank.blank::<u8>(4));
            let (other, _use) = other.device_ptr_mut(stream);
            // SAFETY: the buffers outlive the graph, and only its stream uses them.
            unsafe { comm.allow_capture() };
            // SAFETY: the four bytes are the test's own.
            let own_work = || unsafe { sys::cuMemsetD8Async(other, 0, 4, stream.cu_stream()) };
            let graph = capture(&rank, || {
                for _ in 0..3 {
                    own_work().result().unwrap();
                    comm.all_reduce_in_place(&mut values, Op::Sum, stream)
                        .unwrap();
                }
                own_work().result().unwrap();
            })
            .unwrap();
            let edges = edges(&graph);
            let count = |edge| edges.iter().filter(|&&other| other == edge).count();
            assert_eq!(
                [
                    [OWN, KERNEL],
                    [KERNEL, OWN],
                    [WAIT, KERNEL],
                    [KERNEL, RECORD]
                ]
                .map(count),
                [3, 3, 1, 1]
            );
            assert_eq!(edges.len(), 8, "any other edge is needless: {edges:?}");
            graph.launch().unwrap();
            assert_eq!(rank.download(&values), [8.0; 9]);
        });
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn calls_keep_their_order_across_interleaved_captures_and_forked_streams() {
    const RELAXED: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    const COUNT: usize = 3000;
    emulator().run(|| {
        on_threads(&config(), 0..2, |rank| {
            let streams = [(); 4].map(|()| rank.comm.context().new_stream().unwrap());
            let [first, fork, second, eager] = &streams;
            let mut values = rank.upload(&[1_f32; COUNT]);
            let (address, guard) = values.device_ptr_mut(&rank.stream);
            rank.stream.synchronize().unwrap();
            // SAFETY: the buffer outlives the graphs, and only this rank's calls use it meanwhile.
            let mut raw = unsafe {
                rank.comm.allow_capture();
                RawSlice::<f32>::new(address, COUNT, &rank.stream)
            };
            // No event guards a raw buffer, so only the order of the calls keeps each from the next.
            let mut double = |stream: &CudaStream| {
                rank.comm
                    .all_reduce_in_place(&mut raw, Op::Sum, stream)
                    .unwrap()
            };
            first.begin_capture(RELAXED).unwrap();
            second.begin_capture(RELAXED).unwrap();
            fork.join(first).unwrap();
            for stream in [first, second, fork, second, first] {
                double(stream);
            }
            first.join(fork).unwrap();
            let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
            let graphs = [first, second].map(|stream| stream.end_capture(flags).unwrap().unwrap());
            for _ in 0..2 {
                double(eager);
                graphs.iter().for_each(|graph| graph.launch().unwrap());
            }
            rank.comm.synchronize().unwrap();
            drop(guard);
            assert_eq!(rank.download(&values), [4096.0; COUNT]);
        });
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn a_graph_copies_an_input_afresh_for_an_algorithm_that_is_out_of_place_only() {
    emulator().run(|| {
        on_threads(
            &config().prefer(roundel_tests::custom::interleaved()),
            0..3,
            |rank| {
                let (Rank { comm, stream }, mut buffer) = (&rank, rank.blank::<f32>(700));
                // SAFETY: the buffer outlives the graph, and only its stream uses it.
                unsafe { comm.allow_capture() };
                let graph = capture(&rank, || {
                    comm.all_reduce_in_place(&mut buffer, Op::Sum, stream)
                        .unwrap()
                })
                .unwrap();
                assert_eq!(comm.last_plan().unwrap().algorithm().name(), "interleaved");
                for round in 0..3 {
                    stream
                        .memcpy_htod(&rank.data(round, 700), &mut buffer)
                        .unwrap();
                    graph.launch().unwrap();
                    assert!(rank.download(&buffer) == rank.sum(round, 700));
                }
            },
        );
    });
}
