//! What a large Simple all-reduce moves, as the emulator counts it.

use gpu_emulator::testing::{self, Widths};
use roundel::cuda::Call;
use roundel::cuda::cudarc::driver::DevicePtr;
use roundel::{Op, Protocol};

use crate::support::{config, emulator, on_threads};

const COUNT: usize = 2 << 20;

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn a_large_all_reduce_moves_packs_and_reads_its_input_once() {
    for (algorithm, direct) in [("ring", true), ("ring", false), ("tree", true)] {
        emulator().seed(None).run(|| {
            let started = std::sync::Barrier::new(4);
            on_threads(&config().direct(direct), 0..4, |rank| {
                let (input, mut output) = (rank.upload(&rank.data(0, COUNT)), rank.blank(COUNT));
                // Polls count too, so no rank should start long before the others.
                started.wait();
                let call = Call::all_reduce(&input, &mut output, Op::Sum, &rank.stream);
                rank.comm
                    .run(
                        call.algorithm(algorithm)
                            .protocol(Protocol::Simple)
                            .channels(2),
                    )
                    .unwrap();
                assert!(rank.download(&output) == rank.sum(0, COUNT));
                started.wait();
                // The result needs every input byte, so an equal total means once each.
                let packs = Widths([0, 0, 0, 0, COUNT as u64 / 4]);
                assert_eq!(
                    testing::traffic(input.device_ptr(&rank.stream).0).loads,
                    packs
                );
                assert_eq!(
                    testing::traffic(output.device_ptr(&rank.stream).0).stores,
                    packs
                );
            });
            let testing::Counters {
                mut loads, stores, ..
            } = testing::counters();
            loads += stores;
            let share = (16 * loads.count(16)) as f64 / loads.bytes() as f64;
            println!(
                "{algorithm}, direct {direct}: {:.3}% of {} bytes in 16-byte accesses",
                100.0 * share,
                loads.bytes()
            );
            assert!(share >= 0.99);
        });
    }
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn only_simple_has_fences() {
    emulator().run(|| {
        for protocol in [Protocol::Ll, Protocol::Ll128, Protocol::Simple] {
            on_threads(&config(), 0..2, |rank| {
                rank.all_reduce(0, 5000, |call| call.protocol(protocol))
            });
            assert_eq!(
                testing::counters().fences.sys > 0,
                protocol == Protocol::Simple
            );
        }
    });
}
