//! Seeded draws of what the other tests fix. `PROPTEST_RNG_SEED` draws others.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use roundel::conformance::Suite;
use roundel::{Call, Config, DataType, Op, Protocol};
use roundel_tests::on_threads;

use crate::exchanges;
use crate::support::{Output, links, message, sum, with_buffers};
use roundel_tests::custom;

fn seeded(cases: u32) -> ProptestConfig {
    let config = ProptestConfig::default();
    ProptestConfig {
        cases,
        rng_seed: if config.rng_seed == RngSeed::Random {
            RngSeed::Fixed(1)
        } else {
            config.rng_seed
        },
        failure_persistence: None,
        max_shrink_iters: 64,
        ..config
    }
}

/// Any link, with buffers from `least` KiB up.
fn configs(least: usize) -> impl Strategy<Value = Config> {
    (select(links().to_vec()), least..least + 12)
        .prop_map(|(config, size)| with_buffers(config, size << 10))
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn any_algorithm_conforms_with_any_seed_rank_count_and_buffer_size(
        algorithm in select([roundel_tests::usual_built_ins(), custom::all()].concat()),
        config in configs(8),
        ranks in 2..=13_usize,
        protocol in select(Protocol::ALL),
        data_type in select(DataType::ALL),
        seed in any::<u64>(),
    ) {
        let suite = Suite::new(algorithm).protocols([protocol]).data_types([data_type]).seed(seed);
        on_threads(&config, ranks, |comm| suite.run_rank(&comm).unwrap());
    }

    #[test]
    fn exchanges_take_any_counts(
        config in configs(1),
        ranks in 1..=6_usize,
        protocol in select(Protocol::ALL),
        counts in prop::collection::vec(prop_oneof![Just(0_usize), 0..40_usize, 0..5000_usize], 36),
    ) {
        on_threads(&config, ranks, |comm| {
            exchanges::exchange(&comm, 0, protocol, false, |from, to| counts[6 * from + to]);
        });
    }

    #[test]
    fn the_planner_serves_any_sequence_of_sizes(
        config in configs(1),
        ranks in 1..=20_usize,
        counts in prop::collection::vec((0..15_u32, any::<u16>()).prop_map(|(bits, count)| usize::from(count) % (2 << bits)), 1..8),
    ) {
        on_threads(&config, ranks, |comm| {
            for (call, &count) in counts.iter().enumerate() {
                let input = message(call, comm.rank(), 0, count);
                let mut output = Output::expecting(sum(call, ranks, count));
                comm.run(Call::all_reduce(&input, output.buffer(), Op::Sum)).unwrap();
                output.check();
            }
        });
    }
}
