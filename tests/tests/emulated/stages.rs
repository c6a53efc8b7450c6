//! Epilogues and codecs in the kernels.

use gpu_emulator::testing::statistics;
use roundel::codecs::{FP8, INT8};
use roundel::conformance::Suite;
use roundel::cuda::Call;
use roundel::epilogues::{ADD_RMS_NORM, TO_F32};
use roundel::{ErrorKind, Op, bf16, collectives, f16};
use roundel_tests::Ranks;
use roundel_tests::stages::{NIBBLES, Scalar, normal, own};

use crate::support::{Rank, config, contexts, emulator, on_threads, ranks, sample};

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn built_in_stages_equal_their_scalar_references() {
    for capability in [75, 80, 90] {
        emulator().sm(capability).run(|| {
            let (alone, two) = (Ranks::on_gpus(&config(), 1), Ranks::on_gpus(&config(), 2));
            alone.assert_epilogues::<f32>(2, 8200);
            alone.assert_epilogues::<f16>(3, 301);
            two.assert_epilogues::<bf16>(3, 776);
            two.assert_epilogues::<f32>(1, 2048);
            two.assert_codecs::<f32>();
            two.assert_codecs::<f16>();
            two.assert_codecs::<bf16>();
        });
    }
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn kernels_of_every_kind_pass_the_suite_with_stages() {
    emulator().run(|| {
        let suite = |algorithm| {
            Suite::new(algorithm)
                .ranks([4])
                .sample(sample(12))
                .on_gpus(contexts(0..4))
        };
        for suite in [
            suite(collectives::one_shot_all_reduce()).epilogue(own::SPREAD),
            suite(collectives::two_shot_all_reduce()).epilogue(ADD_RMS_NORM),
            suite(collectives::tree_all_reduce()).epilogue(TO_F32),
            suite(collectives::ring_reduce_scatter())
                .epilogue(ADD_RMS_NORM)
                .codec(FP8),
            suite(collectives::two_shot_all_reduce()).codec(INT8),
            suite(collectives::tree_all_reduce()).codec(NIBBLES),
            suite(collectives::bruck_reduce_scatter())
                .codec(INT8)
                .nodes(2),
        ] {
            assert!(suite.run().unwrap().cases() > 0);
        }
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn a_fused_call_is_one_launch_unless_it_is_long() {
    for (rows, launches) in [(1, 1), (129, 2)] {
        emulator().run(|| {
            on_threads(&config(), 0..2, |rank| {
                let (mut sum, mut output) = (
                    rank.upload(&vec![1.0_f32; rows * 4096]),
                    rank.blank::<f32>(rows * 4096),
                );
                let call = Call::all_reduce_in_place(&mut sum, Op::Sum, &rank.stream)
                    .epilogue(TO_F32, 4096);
                rank.comm
                    .run(call.tensor_mut("output", &mut output))
                    .unwrap();
                assert!(rank.download(&output).iter().all(|&value| value == 2.0));
            });
            assert_eq!(statistics().launches_by_domain, [0, 2 * launches]);
        });
    }
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn kernels_that_disagree_on_an_epilogue_fail() {
    for &protocol in roundel::Protocol::ALL {
        emulator().run(|| {
            on_threads(&config(), 0..2, |rank| {
                let (mut sum, mut output) = (rank.upload(&[1.0_f32; 64]), rank.blank::<f32>(64));
                let call =
                    Call::all_reduce_in_place(&mut sum, Op::Sum, &rank.stream).protocol(protocol);
                let call = call
                    .epilogue(TO_F32, 8 + 8 * rank.comm.rank())
                    .tensor_mut("output", &mut output);
                let error = rank
                    .comm
                    .run(call)
                    .and_then(|()| rank.comm.synchronize())
                    .unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
            });
        });
    }
}

fn assert_local_sum<T: Scalar>(rank: &Rank, pieces: u64, count: usize) {
    let pieces = Vec::from_iter((0..pieces).map(|seed| normal::<T>(seed, count)));
    let (mut expected, mut output) = (pieces[0].clone(), rank.blank::<T>(count));
    roundel::invariant_sum(&pieces, &mut expected).unwrap();
    let copies = Vec::from_iter(pieces.iter().map(|piece| rank.upload(piece)));
    rank.comm
        .invariant_sum(&copies, &mut output, &rank.stream)
        .unwrap();
    let found = rank.download(&output);
    assert!(
        bytemuck::cast_slice::<T, u8>(&found) == bytemuck::cast_slice::<T, u8>(&expected),
        "{} pieces",
        pieces.len()
    );
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn a_gpu_sums_its_own_pieces_as_the_host_does() {
    emulator().run(|| {
        let rank = ranks(&config(), [0]).remove(0);
        (1..=9)
            .chain([70])
            .for_each(|pieces| assert_local_sum::<bf16>(&rank, pieces, 104));
        assert_local_sum::<f32>(&rank, 4, 4099);
        assert_local_sum::<f16>(&rank, 16, 33);
        let (pieces, mut output) = ([rank.upload(&[1])], rank.upload(&[0]));
        let error = rank
            .comm
            .invariant_sum(&pieces, &mut output, &rank.stream)
            .unwrap_err();
        assert!(error.to_string().contains("not int32"), "{error}");
    });
}

#[roundel::epilogue(cpu_only)]
fn exponential(_: &roundel::Row, sum: f32) -> f32 {
    sum.exp()
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn a_stage_with_no_ptx_is_refused_and_leaves_the_communicator_working() {
    emulator().run(|| {
        on_threads(&config(), 0..2, |rank| {
            let (mut sum, mut output) = (rank.upload(&[1.0_f32; 8]), rank.blank::<f32>(8));
            let call =
                Call::all_reduce_in_place(&mut sum, Op::Sum, &rank.stream).epilogue(EXPONENTIAL, 8);
            let error = rank
                .comm
                .run(call.tensor_mut("output", &mut output))
                .unwrap_err();
            assert!(
                error.to_string().contains("`exponential` has no PTX"),
                "{error}"
            );
            rank.all_reduce(0, 100, |call| call);
        });
    });
}
