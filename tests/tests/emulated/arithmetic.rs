//! The known answers that the CPU gives, on GPUs.

use roundel::Protocol;
use roundel_tests::{How, Ranks, arithmetic, averages, invariant};

use crate::support::{config, emulator, with_buffers};

fn ranks(count: usize) -> Ranks {
    Ranks::on_gpus(&with_buffers(config(), 1024), count)
}

/// Each protocol, with the collectives, offsets and channels taking turns from `first` on.
fn ways(first: usize) -> impl Iterator<Item = How> {
    (first..).zip(Protocol::ALL).map(|(turn, &protocol)| How {
        scatters: turn % 2 == 1,
        offset: turn % 3,
        protocol: Some(protocol),
        channels: Some(1 + turn / 2 % 2),
        ..How::default()
    })
}

/// On sm_75, where the kernels round bf16 themselves, and on sm_80, which has some of its instructions.
#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn every_f16_and_bf16_added_to_edge_values() {
    for target in [75, 80] {
        emulator().sm(target).run(|| {
            let two = Ranks::on_gpus(&config(), 2);
            arithmetic::every_f16_and_bf16_added_to_edge_values(&two, &[Protocol::Simple]);
        });
    }
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn fp8_pairs_min_max_and_the_integer_average() {
    emulator().run(|| {
        let [two, four] = [2, 4].map(|count| Ranks::on_gpus(&config(), count));
        arithmetic::all_pairs_of_e4m3_and_e5m2(&two, &[Protocol::Simple]);
        arithmetic::min_and_max_ignore_nan_in_every_order_and_tell_zeros_apart(
            [&two, &four],
            &[Protocol::Ll],
        );
        arithmetic::an_integer_average_rounds_toward_zero(&two, Protocol::ALL);
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn reproducible_sums_are_in_rank_order() {
    emulator().run(|| {
        let (four, nine) = (ranks(4), ranks(9));
        for (how, algorithm) in ways(0)
            .map(|how| (how, None))
            .chain(ways(1).map(|how| (how, Some("ordered"))))
        {
            arithmetic::a_reproducible_sum_is_in_rank_order(&four, How { algorithm, ..how }, 67);
        }
        for how in ways(1) {
            arithmetic::a_reproducible_scaled_sum_is_in_rank_order(&nine, how, 19);
        }
    });
}

/// From 9 ranks on the sum goes through the accumulator, and from 10 on some of it is forwarded.
#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn wide_sums_round_once() {
    for (target, count, sum) in [(75, 9, 264.0), (90, 11, 266.0)] {
        emulator().sm(target).run(|| {
            let ranks = ranks(count);
            for how in ways(count) {
                arithmetic::a_wide_sum_keeps_what_a_bf16_chain_loses(&ranks, how, sum);
                arithmetic::wide_sums_and_averages_round_once(&ranks, how, 77);
                if target == 90 {
                    arithmetic::wide_fp8_sums_and_averages_round_once(&ranks, how, 77);
                }
            }
        });
    }
}

/// So many ranks, with some variables.
fn with_variables(count: usize) -> impl Fn(&[(&str, &str)]) -> Ranks {
    move |variables| {
        let set =
            |config: roundel::Config, (name, value): &(&str, &str)| config.variable(name, value);
        Ranks::on_gpus(&variables.iter().fold(config(), set), count)
    }
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn equal_inputs_average_to_that_value() {
    emulator().run(|| averages::the_hardest_equal_inputs(ranks, 257));
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn averages_keep_their_bounds_under_every_protocol() {
    emulator().run(|| {
        let five = ranks(5);
        let names = [
            "ring",
            "bruck",
            "tree",
            "all_pairs",
            "halving_doubling",
            "ring",
        ];
        for (how, name) in ways(0).chain(ways(3)).zip(names) {
            averages::hold_in_every_type(
                &five,
                How {
                    algorithm: Some(name),
                    ..how
                },
                40,
            );
        }
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn a_row_sums_alike_in_any_batch_under_the_settings_of_serving_frameworks() {
    emulator().run(|| arithmetic::a_row_sums_alike_in_any_batch(with_variables(4), &[2, 9]));
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn summations_win_over_a_list_of_algorithms_and_serve_a_rooted_reduce() {
    emulator().run(|| {
        arithmetic::a_summation_wins_over_a_list_of_algorithms(with_variables(4));
        arithmetic::summations_serve_a_rooted_reduce(&ranks(3));
    });
}

/// Short and long calls take different paths through a kernel, and so do direct links.
#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn invariant_sums_are_the_tree_of_their_pieces() {
    emulator().run(|| {
        for (count, direct) in [(4, false), (6, true), (8, false), (8, true)] {
            let ranks = Ranks::on_gpus(&with_buffers(config().direct(direct), 16 << 10), count);
            for algorithm in ["pairwise_one_shot", "pairwise_two_shot"]
                .into_iter()
                .skip(direct.into())
            {
                for way in ways(count) {
                    let how = How {
                        algorithm: Some(algorithm),
                        scatters: false,
                        offset: 0,
                        ..way
                    };
                    for block in [19, 601] {
                        invariant::a_sum_is_the_tree_of_its_pieces(&ranks, how, block);
                    }
                    invariant::a_scaled_sum_is_the_tree_of_its_products(&ranks, how, 19);
                }
            }
        }
        let eleven = Ranks::on_gpus(&with_buffers(config(), 16 << 10), 11);
        for how in ways(0).chain([How {
            root: Some(9),
            ..How::default()
        }]) {
            invariant::a_sum_is_the_tree_of_its_pieces(&eleven, how, 19);
        }
    });
}
