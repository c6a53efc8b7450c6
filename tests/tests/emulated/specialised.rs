//! The conformance suite on the specialised algorithms, and on users' own reductions and collectives.

use roundel::collectives::*;
use roundel::conformance::Suite;
use roundel_extensions::{ARGMAX, Candidate, LOG_SUM_EXP, halo, prefix_scan};
use roundel_tests::custom::{SAMPLE_FLOATS, sample_candidates};

use crate::support::{contexts, emulator, sample};

/// `ranks` is for a sample, and a full run tries both targets with up to 8 ranks.
pub(crate) fn passes(suite: impl Fn() -> Suite + Sync, ranks: usize) {
    let is_sample = sample(2).get() > 1;
    for target in [90, 75].into_iter().take(if is_sample { 1 } else { 2 }) {
        emulator().sm(target).run(|| {
            let counts = if is_sample { ranks..=ranks } else { 1..=8 };
            let report = suite()
                .on_gpus(contexts(0..8))
                .ranks(counts)
                .sample(sample(48))
                .run()
                .unwrap();
            println!("{report}");
            let lacks_switch = target < 90 && report.to_string().contains("`nvls");
            assert!(
                lacks_switch || report.cases() >= 6 && !report.skipped_ranks().contains(&ranks),
                "{report}"
            );
        });
    }
}

macro_rules! conform {
    ($($algorithm:ident: $ranks:expr,)*) => {
        mod conforms {$(
            #[test]
            #[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
            fn $algorithm() {
                super::passes(|| super::Suite::new(super::$algorithm()), $ranks);
            }
        )*}

        #[test]
        fn none_is_left_out() {
            let tested = [$($algorithm().to_string()),*];
            for algorithm in specialised() {
                assert!(tested.contains(&algorithm.to_string()), "{algorithm} has no test");
            }
        }
    };
}

conform! {
    halving_doubling_all_reduce: 5,
    two_level_all_reduce: 4,
    two_level_all_gather: 4,
    two_level_reduce_scatter: 6,
    bruck_all_gather: 5,
    bruck_reduce_scatter: 5,
    binomial_broadcast: 5,
    two_level_all_to_all: 4,
    pairwise_one_shot_all_reduce: 7,
    pairwise_two_shot_all_reduce: 6,
    pairwise_all_reduce: 5,
    pairwise_reduce_scatter: 6,
    pairwise_reduce: 7,
    all_pairs_all_to_all: 3,
    collnet_direct_all_reduce: 4,
    collnet_chain_all_reduce: 4,
    nvls_all_reduce: 3,
    nvls_all_gather: 4,
    nvls_reduce_scatter: 4,
    nvls_tree_all_reduce: 6,
    nvls_collnet_all_reduce: 4,
    prefix_scan: 4,
    halo: 4,
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn the_two_level_all_to_all_across_nodes() {
    emulator().run(|| {
        let suite = Suite::new(two_level_all_to_all())
            .on_gpus(contexts(0..4))
            .ranks([4])
            .nodes(2);
        assert!(suite.sample(sample(48)).run().unwrap().cases() >= 6);
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn argmax() {
    let samples = sample_candidates(|value, index| Candidate { value, index });
    passes(
        || Suite::new(two_shot_all_reduce()).reduction(ARGMAX, &samples),
        4,
    );
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn log_sum_exp() {
    passes(
        || Suite::new(ring_all_reduce()).reduction(LOG_SUM_EXP, &SAMPLE_FLOATS),
        4,
    );
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn reductions_of_f16_and_bf16() {
    for index in 0..2 {
        let suites =
            || roundel_tests::custom::suites_of_halves(roundel_tests::custom::interleaved());
        passes(|| suites().into_iter().nth(index).unwrap(), 3);
    }
}
