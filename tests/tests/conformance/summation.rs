//! Reproducible and wide summation on the CPU: their bits, and what the planner makes of them.

use std::num::NonZero;
use std::thread;

use roundel::conformance::Suite;
use roundel::{
    Call, Communicator, Config, ErrorKind, Op, Protocol, Summation, Transport, bf16, collective,
};
use roundel_tests::{How, Ranks, arithmetic, on_threads};

use crate::support::{config, links, with_buffers};

fn on_loopback() -> Config {
    with_buffers(config(), 2048)
        .variable("ROUNDEL_SOCKET_IFNAME", "lo")
        .variable("ROUNDEL_IB_DISABLE", "1")
}

/// With each rank on the node of its letter.
pub(crate) fn placed(nodes: &str) -> Ranks {
    let id = on_loopback().unique_id().unwrap();
    Ranks::Cpu(thread::scope(|scope| {
        let join = |(rank, node): (usize, char)| {
            let config = on_loopback().variable("ROUNDEL_NODE", &node.to_string());
            scope.spawn(move || config.init_rank(&id, rank, nodes.len()).unwrap())
        };
        let threads = Vec::from_iter(nodes.chars().enumerate().map(join));
        Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
    }))
}

/// Both collectives, under the planner's protocol and each forced one.
fn ways() -> impl Iterator<Item = How> {
    let protocols = Protocol::ALL.iter().copied().map(Some).chain([None]);
    protocols.flat_map(|protocol| {
        [false, true].map(|scatters| How {
            scatters,
            protocol,
            ..How::default()
        })
    })
}

fn is_reproducible(ranks: &Ranks) {
    for way in ways() {
        for (count, offset, channels) in [
            (1, 0, None),
            (7, 1, Some(2)),
            (130, 3, Some(1)),
            (701, 2, Some(3)),
        ] {
            let how = How {
                offset,
                channels,
                ..way
            };
            arithmetic::a_reproducible_sum_is_in_rank_order(ranks, how, count);
        }
        arithmetic::a_reproducible_scaled_sum_is_in_rank_order(ranks, way, 50);
    }
}

#[test]
fn reproducible_bits_are_the_same_on_every_link() {
    for config in links() {
        is_reproducible(&Ranks::on_cpu(&config, 4));
        for ranks in [9, 17] {
            is_reproducible(&Ranks::on_cpu(&with_buffers(config.clone(), 2048), ranks));
        }
    }
    is_reproducible(&Ranks::on_cpu(
        &on_loopback().transport(Transport::Socket),
        4,
    ));
}

#[test]
fn reproducible_bits_are_the_same_in_every_placement() {
    for nodes in ["abab", "aaba", "abcabcabc"] {
        is_reproducible(&placed(nodes));
    }
}

#[test]
fn a_long_reproducible_sum_has_the_bits_of_a_short_one() {
    let four = Ranks::on_cpu(&config(), 4);
    for algorithm in [None, Some("ordered")] {
        let how = How {
            algorithm,
            ..How::default()
        };
        arithmetic::a_reproducible_sum_is_in_rank_order(&four, how, 200_003);
    }
}

#[test]
fn wide_sums_round_once_with_any_number_of_ranks() {
    // 256 and 69 ones lie halfway between two values of bf16.
    for (count, sum) in [(2, 256.0), (8, 264.0), (9, 264.0), (35, 290.0), (70, 324.0)] {
        let ranks = Ranks::on_cpu(&with_buffers(config(), 1024), count);
        for how in ways().filter(|how| count < 35 || how.protocol.is_none()) {
            arithmetic::a_wide_sum_keeps_what_a_bf16_chain_loses(&ranks, how, sum);
            let block = if count < 35 { 601 } else { 21 };
            arithmetic::wide_sums_and_averages_round_once(&ranks, how, block);
            arithmetic::wide_fp8_sums_and_averages_round_once(&ranks, how, block);
        }
    }
}

#[test]
fn wide_sums_cross_nodes() {
    let ranks = placed("ababababab");
    for how in ways().filter(|how| matches!(how.protocol, None | Some(Protocol::Simple))) {
        arithmetic::wide_sums_and_averages_round_once(&ranks, how, 601);
    }
}

pub(crate) fn chosen(comm: &Communicator, call: Call<'_>) -> roundel::Algorithm {
    comm.plan(&call).unwrap().unwrap().algorithm()
}

#[test]
fn only_a_summation_that_matters_brings_in_the_algorithms_on_request() {
    // These two add in the order of the ranks too, where they are few enough for them.
    let name = |summation, is_sum, algorithm: roundel::Algorithm| match algorithm.name() {
        "all_pairs" | "direct" if is_sum && summation == Summation::Reproducible => "ordered",
        name => name,
    };
    for ranks in [2, 8, 17] {
        let comm = &config().init_all(ranks).unwrap()[0];
        for count in [ranks, ranks << 16] {
            let (singles, halves) = (&mut vec![0_f32; count], &mut vec![bf16::ZERO; count]);
            let usual = chosen(comm, Call::reduce_scatter_in_place(singles, Op::Sum));
            assert!(!usual.is_on_request());
            assert!(!chosen(comm, Call::all_reduce_in_place(halves, Op::Sum)).is_on_request());
            let of_halves = chosen(comm, Call::reduce_scatter_in_place(halves, Op::Sum));
            for (summation, op, of_singles, of_halves) in [
                (Summation::Reproducible, Op::Sum, "ordered", "ordered"),
                (Summation::Wide, Op::Sum, usual.name(), "wide"),
                (
                    Summation::Reproducible,
                    Op::Max,
                    usual.name(),
                    of_halves.name(),
                ),
            ] {
                let call = Call::reduce_scatter_in_place(singles, op).summation(summation);
                assert_eq!(
                    name(summation, op == Op::Sum, chosen(comm, call)),
                    of_singles
                );
                let op = if op == Op::Max { Op::Max } else { Op::Sum };
                let call = Call::reduce_scatter_in_place(halves, op).summation(summation);
                assert_eq!(
                    name(summation, op == Op::Sum, chosen(comm, call)),
                    of_halves
                );
            }
        }
    }
}

#[test]
fn a_summation_that_cannot_be_had_is_refused_with_the_reason() {
    on_threads(&config(), 3, |comm| {
        let refusal = |call: Call<'_>| {
            let error = comm.run(call).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            error.to_string()
        };
        let values = &mut [bf16::ONE; 3];
        for (summation, need) in [
            (
                Summation::Reproducible,
                "combine the ranks in rank order, rounding at each step",
            ),
            (Summation::Wide, "accumulate in f32 and round once"),
        ] {
            let forced = Call::all_reduce_in_place(values, Op::Sum).algorithm("ring");
            assert_eq!(
                refusal(forced.summation(summation)),
                format!(
                    "cannot force all_reduce `ring` with {summation} summation: it does not {need}"
                )
            );
        }
        let mut integers = [1];
        let exact = Call::reduce_in_place(&mut integers, Op::Sum, 0);
        comm.run(exact.summation(Summation::Reproducible)).unwrap();
        assert_eq!(integers, [if comm.rank() == 0 { 3 } else { 1 }]);
    });
}

#[test]
fn calls_that_only_move_data_ignore_it() {
    on_threads(&config(), 3, |comm| {
        let (summation, mut values) = (Summation::ALL[comm.rank()], [comm.rank() as f32; 3]);
        comm.run(Call::all_gather_in_place(&mut values).summation(summation))
            .unwrap();
        comm.run(Call::barrier().summation(summation)).unwrap();
        assert_eq!(values, [0.0, 1.0, 2.0]);
    });
}

#[collective(AllReduce, name = "wide", cpu_only)]
fn namesake(at: Mesh) {
    send(chunk(0)).to(at.others);
    recvReduceCopy(chunk(0)).from(at.others);
}

#[test]
fn an_algorithm_may_take_the_name_of_a_built_in_on_request() {
    let comm = &config().init_all(3).unwrap()[0];
    comm.register(namesake()).unwrap();
    let values = &mut [bf16::ONE];
    let named = Call::all_reduce_in_place(values, Op::Sum).algorithm("wide");
    assert!(!chosen(comm, named).is_on_request());
    let needed = Call::all_reduce_in_place(values, Op::Sum).summation(Summation::Wide);
    assert!(chosen(comm, needed).is_on_request());
}

/// The root's accumulator starts with a message and ends in a fan-in, and has scratch beside it.
#[collective(Reduce, cpu_only)]
fn gathering(at: Mesh) {
    require(at.len == 5);
    if at.rank == at.root {
        recvReduceCopy(chunk(0))
            .from(at.rank + 1)
            .writing(accumulator);
        copy(chunk(0)).writing(scratch);
        recvReduceCopy(chunk(0))
            .from(at.rank + 2..at.rank + 5)
            .reading(accumulator);
    } else {
        send(chunk(0)).to(at.root);
    }
}

#[test]
fn a_registered_algorithm_serves_the_summation_that_the_checker_finds() {
    for config in [config(), on_loopback().transport(Transport::Socket)] {
        let sums = on_threads(&config, 5, |comm| {
            comm.register(gathering()).unwrap();
            let mut values = [bf16::from_f32(if comm.rank() == 3 { 256.0 } else { 1.0 }); 9];
            let call = Call::reduce_in_place(&mut values, Op::Sum, 3);
            comm.run(call.summation(Summation::Wide)).unwrap();
            let suite = Suite::new(gathering()).sample(NonZero::new(4).unwrap());
            assert!(suite.run_rank(&comm).unwrap().cases() > 100);
            values
        });
        assert_eq!(sums[3], [bf16::from_f32(260.0); 9]);
    }
}
