//! Shared and registered buffers: when calls are direct, and what keeps that safe.

use std::process::ExitStatus;
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use gpu_emulator::testing;
use roundel::cuda::cudarc::driver::{CudaGraph, CudaStream, DevicePtr, sys};
use roundel::cuda::{Call, DeviceBuffer, DeviceBufferMut, RawSlice, SharedBuffer};
use roundel::{Config, Op, Protocol, bf16};

use crate::processes::{HIDE_PEERS, in_processes};
use crate::support::{Rank, assert_warns, config, data, emulator, on_threads, with_buffers};

const COUNT: usize = 6000;
const GRANULE: usize = 2 << 20;

/// Threads then reach each other's buffers as processes do.
fn as_processes() -> Config {
    config().only_shared_buffers(true)
}

/// So short a send is direct only if it would take many slots.
fn with_short_fifos(config: Config) -> Config {
    with_buffers(config, 32 << 10).max_blocks(4)
}

/// So short a call is direct only if it is kept from LL.
fn direct<'a>(call: Call<'a>, algorithm: &'a str) -> Call<'a> {
    call.algorithm(algorithm).protocol(Protocol::Simple)
}

/// The bytes that a rank's own kernels have loaded from a buffer, and stored in it. Peers use other addresses.
fn touched(rank: &Rank, buffer: &impl DevicePtr<f32>) -> [u64; 2] {
    rank.comm.synchronize().unwrap();
    let traffic = testing::traffic(buffer.device_ptr(&rank.stream).0);
    [traffic.loads.bytes(), traffic.stores.bytes()]
}

/// Returns once every rank has mapped what the others have lent, and they know it.
pub(crate) fn settle(rank: &Rank) {
    for _ in 0..2 {
        rank.comm.barrier(&rank.stream).unwrap();
        rank.comm.synchronize().unwrap();
    }
}

fn eventually(complaint: &str, holds: impl Fn() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(60), "{complaint}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub(crate) fn shared(rank: &Rank, count: usize) -> SharedBuffer<f32> {
    let buffer = SharedBuffer::zeroed(&rank.stream, count).unwrap();
    assert!(rank.comm.register_buffer(&buffer).unwrap().is_shared());
    buffer
}

fn enqueue(rank: &Rank, buffer: &mut impl DeviceBufferMut<f32>) {
    rank.comm
        .run(direct(
            Call::all_reduce_in_place(buffer, Op::Sum, &rank.stream),
            "two_shot",
        ))
        .unwrap();
}

/// Runs an all-reduce in place and checks it. Tells whether peers wrote their parts of the result themselves.
fn sums_directly<B: DeviceBuffer<f32> + DeviceBufferMut<f32>>(
    rank: &Rank,
    call: usize,
    buffer: &mut B,
    run: impl FnOnce(&mut B),
) -> bool {
    let count = buffer.len();
    rank.stream
        .memcpy_htod(&rank.data(call, count), buffer)
        .unwrap();
    let [_, before] = touched(rank, buffer);
    run(buffer);
    assert!(
        rank.download(buffer) == rank.sum(call, count),
        "a wrong sum"
    );
    touched(rank, buffer)[1] - before < 4 * count as u64
}

fn is_direct<B: DeviceBuffer<f32> + DeviceBufferMut<f32>>(
    rank: &Rank,
    call: usize,
    buffer: &mut B,
) -> bool {
    sums_directly(rank, call, buffer, |buffer| enqueue(rank, buffer))
}

fn capture(rank: &Rank, enqueue: impl FnOnce()) -> CudaGraph {
    // SAFETY: each test keeps its buffers and its rank until its replays have ended.
    unsafe { rank.comm.allow_capture() };
    rank.stream
        .begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        .unwrap();
    enqueue();
    rank.stream
        .end_capture(sys::CUgraphInstantiate_flags(0))
        .unwrap()
        .unwrap()
}

/// Two granules of addresses, as a framework's own allocator maps them.
struct Granules(u64);

impl Granules {
    fn new(stream: &Arc<CudaStream>, can_be_shared: bool) -> Self {
        let mut address = 0;
        // SAFETY: it writes the address.
        unsafe { sys::cuMemAddressReserve(&raw mut address, 2 * GRANULE, 0, 0, 0) }
            .result()
            .unwrap();
        Self(address).map(stream, can_be_shared);
        Self(address)
    }

    fn map(&self, stream: &Arc<CudaStream>, can_be_shared: bool) {
        stream.context().bind_to_thread().unwrap();
        let device = stream.context().cu_device() as u32;
        // These are a `CUmemAllocationProp` and a `CUmemAccessDesc`, whose fields vary with cudarc's features.
        let (properties, access) = (
            [
                1 | u64::from(can_be_shared) << 32,
                1 | u64::from(device) << 32,
                0,
                0,
            ],
            [1, device, 3],
        );
        for address in [self.0, self.0 + GRANULE as u64] {
            let mut handle = 0;
            // SAFETY: the addresses are reserved, and nothing is mapped there.
            unsafe {
                sys::cuMemCreate(&raw mut handle, GRANULE, properties.as_ptr().cast(), 0)
                    .result()
                    .unwrap();
                sys::cuMemMap(address, GRANULE, 0, handle, 0)
                    .result()
                    .unwrap();
                sys::cuMemSetAccess(address, GRANULE, access.as_ptr().cast(), 1)
                    .result()
                    .unwrap();
                sys::cuMemRelease(handle).result().unwrap();
            }
        }
    }

    fn unmap(&self) {
        // SAFETY: no kernel is running.
        unsafe { sys::cuMemUnmap(self.0, 2 * GRANULE) }
            .result()
            .unwrap();
    }

    /// Its last few elements lie in the second granule, which [`touched`] does not count.
    fn across<'a>(&self, stream: &'a Arc<CudaStream>) -> RawSlice<'a, f32> {
        // SAFETY: the memory stays mapped, and only that stream uses it.
        unsafe { RawSlice::new(self.0 + (GRANULE - 4 * (COUNT - 16)) as u64, COUNT, stream) }
    }
}

/// [`is_direct`] for [`Granules::across`].
fn crosses_directly(
    rank: &Rank,
    call: usize,
    buffer: &mut RawSlice<'_, f32>,
    run: impl FnOnce(&mut RawSlice<'_, f32>),
) -> bool {
    let [_, before] = touched(rank, buffer);
    sums_directly(rank, call, buffer, run);
    touched(rank, buffer)[1] - before < 4 * (COUNT as u64 - 16)
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn every_call_is_direct_between_processes_that_see_one_gpu_each() {
    const WHOLE: u64 = 4 * COUNT as u64;
    assert_warns(emulator().env(HIDE_PEERS, "1"), None, 0, || {
        let statuses = in_processes(
            &with_short_fifos(config()),
            &[(0, 0), (1, 1), (2, 2)],
            |rank| {
                let (Rank { stream, .. }, own, part) = (&rank, rank.comm.rank(), COUNT / 3);
                let (mut input, mut output) = (shared(&rank, COUNT), shared(&rank, COUNT));
                stream
                    .memcpy_htod(&rank.data(0, COUNT), &mut input)
                    .unwrap();
                settle(&rank);
                let (sum, of) = (rank.sum(0, COUNT), |peer: usize| data(0, peer % 3, COUNT));
                let names = [
                    "all_reduce",
                    "scaled",
                    "all_gather",
                    "reduce_scatter",
                    "broadcast",
                    "reduce",
                    "all_to_all",
                    "send",
                ];
                for name in names {
                    let before = [touched(&rank, &input)[0], touched(&rank, &output)[1]];
                    let (block, whole) = (
                        input.slice(..part),
                        &mut output.slice_mut(
                            ..if name == "reduce_scatter" {
                                part
                            } else {
                                COUNT
                            },
                        ),
                    );
                    // With each come the result, and what the rank itself reads of its input and writes of its output.
                    let (calls, expected, bytes) = match name {
                        "all_reduce" => (
                            vec![direct(
                                Call::all_reduce(&input, whole, Op::Sum, stream),
                                "two_shot",
                            )],
                            sum.clone(),
                            None,
                        ),
                        "scaled" => {
                            let call =
                                Call::all_reduce(&input, whole, Op::PreMulSum(own as f32), stream);
                            (
                                vec![direct(call, "two_shot")],
                                Vec::from_iter(of(1).iter().zip(of(2)).map(|(a, b)| a + 2.0 * b)),
                                None,
                            )
                        }
                        "all_gather" => {
                            let all = (0..3).flat_map(|peer| data(0, peer, part)).collect();
                            (
                                vec![direct(Call::all_gather(&block, whole, stream), "all_pairs")],
                                all,
                                Some([WHOLE / 3; 2]),
                            )
                        }
                        "reduce_scatter" => {
                            let call = Call::reduce_scatter(&input, whole, Op::Sum, stream);
                            (
                                vec![direct(call, "direct")],
                                sum[own * part..][..part].to_vec(),
                                Some([WHOLE / 3; 2]),
                            )
                        }
                        "broadcast" => (
                            vec![direct(
                                Call::broadcast(&input, whole, 1, stream),
                                "two_shot",
                            )],
                            of(1),
                            (own == 1).then_some([0; 2]),
                        ),
                        "reduce" => {
                            let call =
                                direct(Call::reduce(&input, whole, Op::Sum, 1, stream), "two_shot");
                            (
                                vec![call],
                                if own == 1 { sum.clone() } else { Vec::new() },
                                (own == 1).then_some([0; 2]),
                            )
                        }
                        "all_to_all" => {
                            let all = (0..3)
                                .flat_map(|peer| of(peer)[own * part..][..part].to_vec())
                                .collect();
                            (
                                vec![direct(Call::all_to_all(&input, whole, stream), "all_pairs")],
                                all,
                                Some([WHOLE / 3, WHOLE]),
                            )
                        }
                        _ => {
                            let calls = [
                                Call::send(&input, (own + 1) % 3, stream),
                                Call::recv(whole, (own + 2) % 3, stream),
                            ];
                            (
                                calls.map(|call| direct(call, "pair")).into(),
                                of(own + 2),
                                Some([WHOLE, 0]),
                            )
                        }
                    };
                    rank.run_together(calls).unwrap();
                    assert!(
                        rank.download(&output)[..expected.len()] == expected,
                        "{name}"
                    );
                    let found = [
                        touched(&rank, &input)[0] - before[0],
                        touched(&rank, &output)[1] - before[1],
                    ];
                    // The others' chunks are rounded to cache lines.
                    assert!(
                        bytes.map_or(
                            found.iter().all(|&bytes| bytes < WHOLE * 2 / 3),
                            |bytes| found == bytes
                        ),
                        "{name}: {found:?}"
                    );
                }
            },
        );
        assert!(statuses.iter().all(ExitStatus::success), "{statuses:?}");
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn one_rank_that_cannot_lend_takes_all_through_the_fifos_for_that_call() {
    assert_warns(emulator(), Some("it is not from ncclMemAlloc"), 1, || {
        on_threads(&as_processes().max_blocks(4), 0..3, |rank| {
            let (mut lent, mut plain) = (shared(&rank, COUNT + 1), rank.upload(&[0.0; COUNT]));
            assert!(!rank.comm.register_buffer(&plain).unwrap().is_shared());
            settle(&rank);
            for (call, odd_one) in [None, Some(0), None, Some(2), Some(1), None]
                .into_iter()
                .enumerate()
            {
                let found = match (odd_one == Some(rank.comm.rank()), call) {
                    (false, _) => is_direct(&rank, call, &mut lent.slice_mut(..COUNT)),
                    (true, 4) => is_direct(&rank, call, &mut lent.slice_mut(1..)),
                    (true, _) => is_direct(&rank, call, &mut plain),
                };
                assert_eq!(found, odd_one.is_none(), "call {call}");
            }
        });
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn a_sender_that_has_registered_nothing_runs_ahead_of_its_receiver() {
    emulator().run(|| {
        let sent = Barrier::new(2);
        on_threads(&with_short_fifos(as_processes()), 0..2, |rank| {
            let (input, mut output) = (rank.upload(&rank.data(0, COUNT)), shared(&rank, COUNT));
            settle(&rank);
            if rank.comm.rank() == 0 {
                rank.comm
                    .run(direct(Call::send(&input, 1, &rank.stream), "pair"))
                    .unwrap();
                rank.comm.synchronize().unwrap();
            }
            sent.wait();
            if rank.comm.rank() == 1 {
                rank.comm
                    .run(direct(Call::recv(&mut output, 0, &rank.stream), "pair"))
                    .unwrap();
                assert!(rank.download(&output) == data(0, 0, COUNT));
            }
            sent.wait();
            assert!(rank.comm.last_plan().unwrap().is_direct_if_shared());
        });
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn replays_take_the_fifos_once_a_buffer_is_deregistered() {
    emulator().run(|| {
        on_threads(&as_processes().max_blocks(4), 0..2, |rank| {
            let mut buffer = Granules::new(&rank.stream, true).across(&rank.stream);
            assert!(!crosses_directly(&rank, 0, &mut buffer, |buffer| enqueue(
                &rank, buffer
            )));
            let mut registration = Some(rank.comm.register_buffer(&buffer).unwrap());
            settle(&rank);
            let graph = capture(&rank, || enqueue(&rank, &mut buffer));
            assert!(crosses_directly(&rank, 1, &mut buffer, |_| graph
                .launch()
                .unwrap()));
            settle(&rank);
            let unmapped = testing::calls("cuMemUnmap");
            settle(&rank);
            registration.take_if(|_| rank.comm.rank() == 1);
            settle(&rank);
            eventually("the peer keeps its mappings", || {
                testing::calls("cuMemUnmap") - unmapped == 2
            });
            assert!(!crosses_directly(&rank, 2, &mut buffer, |_| graph
                .launch()
                .unwrap()));
        });
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn a_replay_uses_the_memory_that_has_replaced_a_deregistered_buffer() {
    emulator().run(|| {
        let turn = Barrier::new(2);
        on_threads(&as_processes().max_blocks(4), 0..2, |rank| {
            let granules = Granules::new(&rank.stream, true);
            let mut buffer = granules.across(&rank.stream);
            let registration = rank.comm.register_buffer(&buffer).unwrap();
            settle(&rank);
            let graph = capture(&rank, || enqueue(&rank, &mut buffer));
            assert!(crosses_directly(&rank, 0, &mut buffer, |_| graph
                .launch()
                .unwrap()));
            graph.launch().unwrap();
            // The communicator hears no more until the result is in.
            drop(registration);
            rank.stream.synchronize().unwrap();
            turn.wait();
            granules.unmap();
            granules.map(&rank.stream, true);
            rank.stream
                .memcpy_htod(&rank.data(1, COUNT), &mut buffer)
                .unwrap();
            turn.wait();
            graph.launch().unwrap();
            assert!(rank.download(&buffer) == rank.sum(1, COUNT));
        });
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn a_primitive_reads_what_another_of_its_rank_has_written() {
    let algorithm = roundel_tests::custom::reduce_then_share();
    emulator().run(|| {
        on_threads(&config().max_blocks(4), 0..3, |rank| {
            rank.comm.register(algorithm).unwrap();
            let values = |factor: usize| {
                Vec::from_iter((0..COUNT).map(|index| bf16::from_f32((index % 41 * factor) as f32)))
            };
            let (input, mut output) = (
                rank.upload(&values(rank.comm.rank() + 1)),
                rank.blank(COUNT),
            );
            let call = Call::all_reduce(&input, &mut output, Op::Sum, &rank.stream);
            rank.comm.run(direct(call, algorithm.name())).unwrap();
            assert!(rank.download(&output) == values(6));
            assert!(rank.comm.last_plan().unwrap().is_direct());
        });
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn a_registration_does_not_pass_to_other_memory_at_its_address() {
    emulator().run(|| {
        on_threads(&as_processes().max_blocks(4), 0..2, |rank| {
            let granules = Granules::new(&rank.stream, true);
            let mut buffer = granules.across(&rank.stream);
            let _registration = rank.comm.register_buffer(&buffer).unwrap();
            settle(&rank);
            assert!(crosses_directly(&rank, 0, &mut buffer, |buffer| enqueue(
                &rank, buffer
            )));
            granules.unmap();
            granules.map(&rank.stream, true);
            assert!(!crosses_directly(&rank, 1, &mut buffer, |buffer| enqueue(
                &rank, buffer
            )));
        });
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn memory_without_a_descriptor_works_as_before() {
    emulator().run(|| {
        on_threads(&as_processes().max_blocks(4), 0..2, |rank| {
            let mut buffer = Granules::new(&rank.stream, false).across(&rank.stream);
            assert!(!rank.comm.register_buffer(&buffer).unwrap().is_shared());
            assert!(!crosses_directly(&rank, 0, &mut buffer, |buffer| enqueue(
                &rank, buffer
            )));
        });
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn registering_does_not_wait_for_a_peer_whose_kernel_waits_for_it() {
    emulator().run(|| {
        let launched = Barrier::new(2);
        on_threads(&as_processes().max_blocks(4), 0..2, |rank| {
            let mut buffer = SharedBuffer::zeroed(&rank.stream, COUNT).unwrap();
            let is_first = sums_directly(&rank, 0, &mut buffer, |buffer| {
                if rank.comm.rank() == 0 {
                    enqueue(&rank, buffer);
                    launched.wait();
                } else {
                    launched.wait();
                    enqueue(&rank, buffer);
                }
            });
            assert!(!is_first);
            settle(&rank);
            assert!(is_direct(&rank, 1, &mut buffer));
        });
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn freed_buffers_go_back_to_the_driver_and_leave_their_places_to_others() {
    emulator().run(|| {
        let turn = Barrier::new(2);
        on_threads(&as_processes().max_blocks(4), 0..2, |rank| {
            let free = || rank.comm.context().mem_get_info().unwrap().0;
            let mut before = None;
            for call in 0..4 {
                let mut buffer = shared(&rank, 8 << 20);
                settle(&rank);
                assert!(is_direct(&rank, call, &mut buffer.slice_mut(..COUNT)));
                let held = *before.get_or_insert_with(free);
                // The rank is busy at the free, and makes no call after it.
                turn.wait();
                let mut buffer = Some(buffer);
                if rank.comm.rank() == 0 {
                    rank.comm.barrier(&rank.stream).unwrap();
                    buffer = None;
                }
                turn.wait();
                if rank.comm.rank() == 1 {
                    rank.comm.barrier(&rank.stream).unwrap();
                }
                drop(buffer);
                eventually("it is still held", || free() >= held + (32 << 20));
                turn.wait();
            }
        });
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn a_late_peer_does_not_write_a_buffer_whose_call_has_failed() {
    emulator().run(|| {
        let turn = Barrier::new(2);
        on_threads(&as_processes().max_blocks(4), 0..2, |rank| {
            let mut buffer = shared(&rank, COUNT);
            rank.stream
                .memcpy_htod(&rank.data(0, COUNT), &mut buffer)
                .unwrap();
            settle(&rank);
            // Unlike a call, a replay starts even though its rank knows of the fault.
            let graph = capture(&rank, || enqueue(&rank, &mut buffer));
            turn.wait();
            if rank.comm.rank() == 0 {
                graph.launch().unwrap();
                rank.comm.abort_handle().abort();
                rank.comm.synchronize().unwrap_err();
            }
            turn.wait();
            if rank.comm.rank() == 1 {
                graph.launch().unwrap();
                rank.comm.synchronize().unwrap_err();
            }
            turn.wait();
            assert!(rank.stream.clone_dtoh(&buffer).unwrap() == rank.data(0, COUNT));
        });
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn the_switch_works_on_the_buffers_themselves_if_they_lie_alike() {
    const LONG: usize = 1 << 16;
    emulator().run(|| {
        on_threads(&as_processes().nvls(true), 0..4, |rank| {
            let mut buffer = shared(&rank, LONG + 16);
            settle(&rank);
            for (call, skew) in [0, 4, 0].into_iter().enumerate() {
                let before = testing::counters().multimem_stores.bytes();
                settle(&rank);
                let start = skew * rank.comm.rank();
                assert!(is_direct(
                    &rank,
                    call,
                    &mut buffer.slice_mut(start..start + LONG)
                ));
                assert!(rank.comm.last_plan().unwrap().uses_switch());
                settle(&rank);
                let cast = testing::counters().multimem_stores.bytes() - before;
                assert_eq!(cast, if skew == 0 { 4 * LONG as u64 } else { 0 });
            }
        });
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn a_driver_that_cannot_read_multimem_runs_direct_calls() {
    emulator().driver(11080).run(|| {
        on_threads(&as_processes().max_blocks(4), 0..2, |rank| {
            let mut buffer = shared(&rank, COUNT);
            settle(&rank);
            assert!(is_direct(&rank, 0, &mut buffer));
        });
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn ranks_in_place_lend_a_copy_to_an_algorithm_that_is_out_of_place_only() {
    emulator().run(|| {
        for config in [config(), as_processes()] {
            on_threads(
                &config.prefer(roundel_tests::custom::pull()),
                0..3,
                |rank| {
                    let (Rank { comm, stream }, [mut input, mut output]) =
                        (&rank, [(); 2].map(|()| shared(&rank, COUNT)));
                    settle(&rank);
                    for in_place in 0..=3 {
                        for buffer in [&mut input, &mut output] {
                            stream
                                .memcpy_htod(&rank.data(in_place, COUNT), buffer)
                                .unwrap();
                        }
                        let call = match comm.rank() < in_place {
                            true => Call::all_reduce_in_place(&mut output, Op::Sum, stream),
                            false => Call::all_reduce(&input, &mut output, Op::Sum, stream),
                        };
                        comm.run(direct(call, "pull")).unwrap();
                        assert!(rank.download(&output) == rank.sum(in_place, COUNT));
                    }
                },
            );
        }
    });
}
