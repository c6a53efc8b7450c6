//! Epilogues and codecs on the CPU.

use roundel::codecs::{BFLOAT16, FP8, INT8};
use roundel::conformance::Suite;
use roundel::epilogues::{ADD_LAYER_NORM_FP8, ADD_RMS_NORM, TO_F32};
use roundel::perf::{Benchmark, Step, Sweep};
use roundel::{
    Call, Collective, Communicator, Config, ErrorKind, Op, Protocol, Row, Summation, bf16,
    collectives, f16,
};
use roundel_tests::stages::{NIBBLES, normal, own};
use roundel_tests::{How, Ranks, on_threads, thinning};

fn cpu(ranks: usize) -> Ranks {
    Ranks::on_cpu(&Config::new(), ranks)
}

#[test]
fn built_in_epilogues_equal_their_scalar_references() {
    for (ranks, rows, row_len) in [
        (1, 3, 5),
        (2, 1, 1),
        (3, 7, 1001),
        (4, 40, 4096),
        (2, 2, 20_000),
    ] {
        let ranks = cpu(ranks);
        ranks.assert_epilogues::<f32>(rows, row_len);
        ranks.assert_epilogues::<f16>(rows, row_len);
        ranks.assert_epilogues::<bf16>(rows, row_len);
    }
}

#[test]
fn rows_that_straddle_passes_and_channels_are_finished_once() {
    let sweep = Sweep::new(Benchmark::AllReduce)
        .sizes(5 << 20..=5 << 20, Step::Add(1))
        .iterations(1)
        .warm_ups(0);
    for (algorithm, row_len) in [("ring", 1001), ("tree", 700_001)] {
        let report = sweep
            .clone()
            .epilogue(ADD_RMS_NORM, row_len)
            .algorithm(algorithm)
            .channels(3)
            .run(3)
            .unwrap();
        assert_eq!(
            (report.rows[0].out_of_place.wrong, report.wrong()),
            (Some(0), 0)
        );
    }
}

#[test]
fn built_in_codecs_equal_their_scalar_references() {
    cpu(2).assert_codecs::<f32>();
    cpu(2).assert_codecs::<f16>();
    cpu(2).assert_codecs::<bf16>();
}

#[test]
fn every_algorithm_that_can_have_a_stage_passes_the_suite_with_it() {
    let all = [collectives::every(), roundel_tests::custom::all()].concat();
    for (index, algorithm) in all.into_iter().enumerate() {
        let suite = Suite::new(algorithm)
            .ranks([1, 3, 4])
            .sample((2 * thinning()).try_into().unwrap());
        let epilogue = [ADD_RMS_NORM, own::SPREAD, ADD_LAYER_NORM_FP8][index % 3];
        let coded = suite
            .clone()
            .codec([INT8, NIBBLES, FP8, BFLOAT16][index % 4]);
        if matches!(
            algorithm.collective(),
            Collective::AllReduce | Collective::ReduceScatter
        ) {
            suite.epilogue(epilogue).run().unwrap();
            (algorithm.carries_codecs()).then(|| coded.epilogue(epilogue).run().unwrap());
        } else if algorithm.carries_codecs() {
            coded.run().unwrap();
        }
    }
}

#[test]
fn stages_cross_a_network() {
    for algorithm in [
        collectives::ring_all_reduce(),
        collectives::tree_all_reduce(),
        collectives::bruck_reduce_scatter(),
    ] {
        let suite = Suite::new(algorithm)
            .ranks([4])
            .nodes(2)
            .sample(thinning().try_into().unwrap());
        assert!(
            suite
                .codec(INT8)
                .epilogue(ADD_RMS_NORM)
                .run()
                .unwrap()
                .cases()
                > 0
        );
    }
}

#[test]
fn int8_keeps_38_decibels_on_four_ranks() {
    let inputs = Vec::from_iter((0..4).map(|rank| normal::<bf16>(rank, 1 << 16)));
    for algorithm in [None, Some("ring"), Some("tree"), Some("two_shot")] {
        let how = How {
            algorithm,
            codec: Some(INT8),
            ..How::default()
        };
        let outputs = cpu(4).reduce(how, Op::Sum, &inputs, 1 << 16);
        assert!(outputs.iter().all(|output| *output == outputs[0]));
        let (mut signal, mut noise) = (0.0, 0.0);
        for (at, found) in outputs[0].iter().enumerate() {
            let sum: f64 = inputs.iter().map(|input| input[at].to_f64()).sum();
            (signal, noise) = (signal + sum * sum, noise + (found.to_f64() - sum).powi(2));
        }
        let decibels = 10.0 * (signal / noise).log10();
        println!("{algorithm:?}: {decibels:.1} dB");
        assert!(
            (38.0..50.0).contains(&decibels),
            "{algorithm:?}: {decibels}"
        );
    }
}

#[test]
fn no_codec_hides_what_is_not_finite() {
    for &codec in roundel::codecs::ALL {
        let mut inputs = vec![vec![1.0; 1024]; 3];
        (inputs[0][5], inputs[1][300], inputs[2][700]) =
            (f32::NAN, f32::INFINITY, f32::NEG_INFINITY);
        inputs.iter_mut().for_each(|input| input[900] = 2e38);
        for output in cpu(3).reduce(
            How {
                codec: Some(codec),
                ..How::default()
            },
            Op::Sum,
            &inputs,
            1024,
        ) {
            assert!(
                [5, 300, 700, 900].iter().all(|&at| !output[at].is_finite()),
                "{codec:?}"
            );
            assert!((output[500] - 3.0).abs() < 0.1, "{codec:?}");
        }
    }
}

#[roundel::codec(cpu_only)]
mod saturating {
    fn encode(values: &[f32; 8]) -> [i8; 8] {
        values.map(|value| value as i8)
    }

    fn decode(block: &[i8; 8]) -> [f32; 8] {
        block.map(f32::from)
    }
}

#[test]
fn a_wrong_call_is_refused_with_its_cause_and_leaves_the_communicator_working() {
    on_threads(&Config::new(), 2, |comm| {
        let refused = |call: Call<'_>, cause: &str| {
            let error = comm.run(call).unwrap_err();
            assert!(
                error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(cause),
                "{error}"
            );
        };
        let [mut sum, mut residual, mut output] = [[1.0_f32; 12]; 3];
        macro_rules! sum {
            () => {
                Call::all_reduce_in_place(&mut sum, Op::Sum)
            };
        }
        refused(sum!().epilogue(TO_F32, 0), "1 to 2147483648 columns, not 0");
        refused(
            sum!().epilogue(TO_F32, 5).tensor_mut("output", &mut output),
            "no multiple of a row's 5",
        );
        refused(
            sum!().epilogue(TO_F32, 4),
            "`output` of epilogue `to_f32` was not given",
        );
        refused(
            sum!().epilogue(TO_F32, 4).tensor("output", &output),
            "give it by `tensor_mut`",
        );
        refused(
            sum!()
                .epilogue(TO_F32, 4)
                .tensor_mut("output", &mut output[..8]),
            "has 8 elements, but 3 rows of 4 need 12",
        );
        refused(
            sum!()
                .epilogue(TO_F32, 4)
                .tensor_mut("output", &mut [0_u8; 12]),
            "holds float, not uint8",
        );
        refused(
            sum!().epilogue(TO_F32, 4).scalar("output", 1.0),
            "is a tensor, not a scalar",
        );
        refused(
            sum!()
                .epilogue(TO_F32, 4)
                .tensor_mut("output", &mut output)
                .tensor_mut("output", &mut residual),
            "given twice",
        );
        refused(
            sum!().epilogue(ADD_RMS_NORM, 4).scalar("eps", 1.0),
            "no parameter `eps`; it has residual, weight, epsilon, output",
        );
        refused(sum!().scalar("epsilon", 1.0), "before any epilogue");
        refused(
            sum!().epilogue(TO_F32, 4).epilogue(TO_F32, 4),
            "only one epilogue",
        );
        refused(sum!().epilogue(own::SPREAD, 4), "takes bfloat16, not float");
        refused(
            Call::broadcast_in_place(&mut sum, 0).epilogue(TO_F32, 4),
            "only an all-reduce",
        );
        refused(Call::send(&sum, 0).codec(INT8), "can have a codec");
        refused(
            Call::all_reduce_in_place(&mut sum, Op::Max).codec(INT8),
            "a sum or an average, not max",
        );
        refused(
            Call::all_reduce_in_place(&mut [1], Op::Sum).codec(INT8),
            "takes float or half or bfloat16, not int32",
        );
        refused(
            sum!().codec(INT8).summation(Summation::Reproducible),
            "the promise of reproducible summation",
        );
        refused(
            sum!().codec(INT8).summation(Summation::Invariant),
            "the promise of invariant summation",
        );
        refused(
            sum!().codec(INT8).algorithm("one_shot"),
            "cannot carry a codec: ranks would end with different bits",
        );
        refused(
            sum!().codec(INT8).algorithm("wide"),
            "it uses the accumulator",
        );
        refused(
            sum!().codec(INT8).protocol(Protocol::Ll),
            "only Simple carries a codec",
        );
        refused(
            sum!().codec(SATURATING),
            "would hide an overflow: NaN at place 0",
        );

        comm.run(
            Call::all_reduce::<f32>(&[], &mut [], Op::Sum)
                .epilogue(TO_F32, 4)
                .tensor_mut::<f32>("output", &mut []),
        )
        .unwrap();
        comm.run(
            sum!()
                .codec(BFLOAT16)
                .epilogue(TO_F32, 4)
                .tensor_mut("output", &mut output),
        )
        .unwrap();
        assert_eq!(
            (output, comm.last_plan().unwrap().protocol()),
            ([2.0; 12], Protocol::Simple)
        );
    });
}

#[test]
fn ranks_that_disagree_on_a_stage_get_a_mismatch() {
    type Differ = for<'a> fn(Call<'a>, &'a mut [f32], usize) -> Call<'a>;
    let cases: [(Differ, &str); 3] = [
        (
            |call, _, rank| call.codec([INT8, FP8][rank]),
            "disagree on the codec",
        ),
        (
            |call, output, rank| {
                call.epilogue(TO_F32, 4 + 4 * rank)
                    .tensor_mut("output", output)
            },
            "epilogue or its row length",
        ),
        (
            |call, output, rank| {
                if rank == 0 {
                    call
                } else {
                    call.epilogue(TO_F32, 8).tensor_mut("output", output)
                }
            },
            "rank 0 has none",
        ),
    ];
    for (differ, cause) in cases {
        on_threads(&Config::new(), 2, |comm| {
            let [mut sum, mut output] = [[1.0; 64]; 2];
            let error = comm
                .run(differ(
                    Call::all_reduce_in_place(&mut sum, Op::Sum),
                    &mut output,
                    comm.rank(),
                ))
                .unwrap_err();
            assert!(
                error.kind() == ErrorKind::Mismatch && error.to_string().contains(cause),
                "{error}"
            );
        });
    }
}

#[roundel::epilogue(cpu_only)]
fn inverse(_: &Row, sum: i32) -> i32 {
    100 / sum
}

#[test]
fn an_integer_average_is_divided_before_its_epilogue_and_a_panic_is_an_error() {
    let run = |comm: &Communicator, value| {
        let (mut sum, mut output) = (vec![value; 1 << 20], vec![0; 1 << 20]);
        let call = Call::all_reduce_in_place(&mut sum, Op::Avg).epilogue(INVERSE, 64);
        comm.run(call.tensor_mut("output", &mut output))
            .map(|()| output)
    };
    on_threads(&Config::new(), 2, |comm| {
        assert!(run(&comm, 5).unwrap().iter().all(|&value| value == 20));
        comm.barrier().unwrap_or_default();
        assert!(
            run(&comm, 0)
                .unwrap_err()
                .to_string()
                .contains("panicked on rank")
        );
    });
}

#[roundel::epilogue(cpu_only)]
fn whole_share(row: &Row, sum: f32) -> u32 {
    let peak = if sum > 1.0 { row.max(sum) } else { 1.0 };
    100 * peak as u32 / row.sum(sum) as u32
}

#[test]
fn an_epilogue_never_sees_a_total_before_it_is_known() {
    let (comm, mut output) = (Communicator::init_all(1).unwrap().remove(0), [0_u32; 3]);
    let mut sum = [1.0_f32, 4.0, 5.0];
    let call = Call::all_reduce_in_place(&mut sum, Op::Sum).epilogue(WHOLE_SHARE, 3);
    comm.run(call.tensor_mut("output", &mut output)).unwrap();
    assert_eq!(output, [10, 50, 50]);
}

#[roundel::reduction(cpu_only)]
mod bytes {
    #[derive(Clone, Copy)]
    #[repr(C)]
    pub(super) struct Pair([u8; 2]);

    pub(super) fn first(a: Pair, _: Pair) -> Pair {
        a
    }
}

#[test]
fn a_result_of_structs_must_be_aligned_for_its_epilogue() {
    let (comm, mut words) = (Communicator::init_all(1).unwrap().remove(0), [0_u16; 3]);
    let odd = bytemuck::cast_slice_mut(&mut bytemuck::cast_slice_mut::<_, u8>(&mut words)[1..5]);
    let call = Call::all_reduce_in_place(odd, bytes::FIRST).epilogue(TO_F32, 2);
    let error = comm
        .run(call.tensor_mut("output", &mut [0.0_f32; 2]))
        .unwrap_err();
    assert!(
        error.to_string().contains("the result is not aligned"),
        "{error}"
    );
}
