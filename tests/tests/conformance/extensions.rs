//! Users' own reductions and collectives.

use roundel::conformance::Suite;
use roundel::{Call, Communicator, ErrorKind, Op, Summation, collective, collectives, reduction};
use roundel_extensions::{ARGMAX, Candidate, LOG_SUM_EXP, halo, prefix_scan};
use roundel_tests::custom::{SAMPLE_FLOATS, interleaved, sample_candidates, suites_of_halves};
use roundel_tests::on_threads;

use crate::specialised::sampled;
use crate::support::{config, message, sum};

/// Neither commutative nor associative, so every change of order shows.
#[reduction(cpu_only)]
fn mix(a: u8, b: u8) -> u8 {
    a.wrapping_mul(3).wrapping_add(b ^ 0x55)
}

#[reduction(cpu_only)]
fn quotient(a: u8, b: u8) -> u8 {
    b / a
}

/// Every block goes to another block of the next rank, and the last is promised nothing.
#[collective(Custom, cpu_only)]
fn shuffle(at: Mesh) {
    require(at.len > 1);
    chunks(3);
    promise(|block, from, input| from == (at.rank - 1) % at.len && input == block + 1);
    send(chunk(1..3)).to(at.rank + 1);
    recv(chunk(0..2)).from(at.rank - 1);
}

#[test]
fn collectives_conform() {
    for (algorithm, skipped) in [(prefix_scan(), &[][..]), (halo(), &[]), (shuffle(), &[1])] {
        let report = sampled(Suite::new(algorithm), &[1, 2, 5], 4).run().unwrap();
        assert!(
            report.cases() > 100 && report.skipped_ranks() == skipped,
            "{report}"
        );
    }
}

#[test]
fn reductions_conform() {
    let reducing = collectives::every()
        .into_iter()
        .chain([prefix_scan()])
        .filter(|it| it.collective().reduces());
    let needs_no_hub =
        |it: &roundel::Algorithm| !it.name().contains("nvls") && !it.name().contains("collnet");
    for algorithm in reducing.filter(needs_no_hub) {
        let suite = || sampled(Suite::new(algorithm), &[4], 16);
        for suite in [
            suite().reduction(
                ARGMAX,
                &sample_candidates(|value, index| Candidate { value, index }),
            ),
            suite().reduction(LOG_SUM_EXP, &SAMPLE_FLOATS),
            suite().reduction(MIX, &Vec::from_iter(0..=255)),
        ] {
            let report = suite.run().unwrap();
            assert!(report.cases() >= 18, "{report}");
        }
    }
}

#[test]
fn a_reproducible_summation_folds_in_rank_order() {
    let folded = [7, 200, 31, 4, 90]
        .into_iter()
        .reduce(|a: u8, b| mix(a.min(b), a.max(b)));
    on_threads(&config(), 5, |comm| {
        let mut values = vec![[7, 200, 31, 4, 90][comm.rank()]; 100_000];
        comm.run(Call::all_reduce_in_place(&mut values, MIX).summation(Summation::Reproducible))
            .unwrap();
        assert!(values.iter().all(|&value| Some(value) == folded));
    });
}

#[test]
fn ranks_with_different_functions_are_told_so() {
    on_threads(&config(), 2, |comm| {
        let error = comm
            .all_reduce_in_place(&mut [1], [MIX, QUOTIENT][comm.rank()])
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert!(error.to_string().contains("disagree on the op"), "{error}");
    });
}

#[test]
fn a_function_that_panics_is_an_error_on_every_rank() {
    on_threads(&config(), 3, |comm| {
        let error = comm
            .all_reduce_in_place(&mut [0; 100_000], QUOTIENT)
            .unwrap_err();
        assert!(
            error
                .to_string()
                .contains("the reduction's function panicked on rank"),
            "{error}"
        );
    });
}

#[test]
fn bad_calls_are_refused_and_lose_nothing() {
    let check = |comm: Communicator| {
        let refusal = |call: Call<'_>, why: &str| {
            let error = comm.run(call).unwrap_err();
            assert!(
                error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(why),
                "{error}"
            );
        };
        refusal(
            Call::custom("halo", &[0; 2], &mut [0; 2]),
            "it has none until one is registered",
        );
        comm.register(halo()).unwrap();
        comm.register(prefix_scan()).unwrap();
        refusal(
            Call::custom("hallo", &[0; 2], &mut [0; 2]),
            "has no algorithm `hallo`; it has halo",
        );
        refusal(
            Call::custom("halo", &[0; 3], &mut [0; 3]),
            "3 elements, which is not a multiple of 2",
        );
        refusal(
            Call::custom("halo", &[0; 2], &mut [0; 4]),
            "the input has 2 elements, but the output has 4",
        );
        refusal(
            Call::custom_reduce("prefix_scan", &[0], &mut [0], Op::Avg),
            "it has no average",
        );
        refusal(
            Call::all_reduce_in_place(
                &mut [Candidate {
                    value: 0.0,
                    index: 0,
                }],
                Op::Max,
            ),
            "its elements are structs",
        );
        comm.barrier().unwrap();
    };
    for ranks in [1, 2] {
        on_threads(&config(), ranks, check);
    }
}

#[test]
fn a_custom_collective_can_be_timed() {
    for algorithm in [halo(), prefix_scan()] {
        let report = roundel::perf::Sweep::of(algorithm)
            .sizes(4..=40_000, roundel::perf::Step::Multiply(100))
            .run(3)
            .unwrap();
        assert_eq!((report.rows.len(), report.wrong()), (3, 0));
        assert!(
            report
                .rows
                .iter()
                .all(|row| row.plan.unwrap().algorithm().name() == algorithm.name())
        );
    }
}

#[test]
fn reductions_of_f16_and_bf16_conform() {
    for suite in suites_of_halves(interleaved()) {
        assert!(sampled(suite, &[3], 16).run().unwrap().cases() >= 18);
    }
}

/// Its root reads the input after the output has been written.
#[collective(Reduce, cpu_only, out_of_place_only)]
fn late_reduce(at: Mesh) {
    require(at.len == 2);
    if at.rank == at.root {
        recv(chunk(0)).from(at.rank + 1);
        reduce(chunk(0));
    } else {
        send(chunk(0)).to(at.root);
    }
}

#[collective(ReduceScatter, cpu_only, out_of_place_only)]
fn late_reduce_scatter(at: Mesh) {
    require(at.len == 2);
    send(chunk(at.rank + 1)).to(at.rank + 1);
    recv(chunk(at.rank)).from(at.rank + 1);
    reduce(chunk(at.rank));
}

#[test]
fn an_algorithm_that_is_out_of_place_only_serves_calls_in_place_too() {
    for algorithm in [late_reduce(), late_reduce_scatter()] {
        assert!(
            sampled(Suite::new(algorithm), &[2], 4)
                .run()
                .unwrap()
                .cases()
                > 50
        );
    }
    on_threads(&config().prefer(interleaved()), 3, |comm| {
        let (input, mut output) = (message(0, comm.rank(), 0, 5000), vec![0; 5000]);
        // Ranks need not agree on it.
        if comm.rank() == 1 {
            output.copy_from_slice(&input);
            comm.all_reduce_in_place(&mut output, Op::Sum).unwrap();
        } else {
            comm.all_reduce(&input, &mut output, Op::Sum).unwrap();
        }
        assert!(output == sum(0, 3, 5000));
        assert_eq!(comm.last_plan().unwrap().algorithm().name(), "interleaved");
    });
}

/// Wrong with one root of one size, which neither the build nor registering tries.
#[collective(Broadcast, cpu_only)]
fn forgetful(at: Ring) {
    if at.rank == at.root {
        send(chunk(0));
        if at.len != 17 || at.root != 5 {
            copy(chunk(0));
        }
    } else if at.next == at.root {
        recv(chunk(0));
    } else {
        recvCopySend(chunk(0));
    }
}

#[test]
fn a_root_is_checked_before_its_first_call() {
    on_threads(&config().prefer(forgetful()), 17, |comm| {
        let mut output = [0];
        let error = comm.broadcast(&[7], &mut output, 5).unwrap_err();
        let is_told = error
            .to_string()
            .contains("`forgetful` is wrong for this communicator: with 17 ranks");
        assert!(is_told && output == [0], "{error}");
        comm.run(Call::broadcast(&[8], &mut output, 5).algorithm("ring"))
            .unwrap();
        comm.broadcast(&[7], &mut output, 6).unwrap();
        assert_eq!(output, [7]);
    });
}
