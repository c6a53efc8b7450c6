//! The whole suite, on each algorithm.

use std::num::NonZero;

use roundel::collectives::*;
use roundel::{Algorithm, conformance};

use roundel_tests::custom::{self, *};
use roundel_tests::thinning;

fn passes(algorithm: Algorithm, skipped: &[usize]) {
    if algorithm.is_on_request() {
        return passes_a_sample(algorithm);
    }
    let report = match thinning() {
        1 => conformance::check(algorithm),
        one_in => conformance::Suite::new(algorithm)
            .sample(NonZero::new(one_in).unwrap())
            .run(),
    };
    let report = report.unwrap();
    println!("{report}");
    assert_eq!(report.skipped_ranks(), skipped);
    let ops = if algorithm.collective().reduces() {
        6
    } else {
        1
    };
    assert!(
        report.cases() * thinning() > (10 - skipped.len()) * 3 * 12 * ops,
        "{report}"
    );
}

/// On both sides of 8 ranks, where these algorithms change their ways, and where `wide` begins to forward.
fn passes_a_sample(algorithm: Algorithm) {
    let suite = conformance::Suite::new(algorithm).ranks([2, 8, 11]);
    let report = suite.sample(NonZero::new(6).unwrap()).run().unwrap();
    assert!(
        report.skipped_ranks().is_empty() && report.cases() > 3 * 12 * 6,
        "{report}"
    );
}

macro_rules! conform {
    ($($algorithm:ident: $skipped:expr,)*) => {
        mod conforms {$(
            #[test]
            fn $algorithm() {
                super::passes(super::$algorithm(), &$skipped);
            }
        )*}

        #[test]
        fn none_is_left_out() {
            let names = |algorithms: &[Algorithm]| Vec::from_iter(algorithms.iter().map(Algorithm::to_string));
            let (tested, every) = (names(&[$($algorithm()),*]), [roundel::collectives::all(), custom::all()].concat());
            for name in names(&every) {
                assert!(tested.contains(&name), "{name} has no test");
            }
        }
    };
}

conform! {
    ring_all_reduce: [],
    tree_all_reduce: [],
    one_shot_all_reduce: [],
    two_shot_all_reduce: [],
    ring_all_gather: [],
    ring_reduce_scatter: [],
    all_pairs_all_gather: [],
    all_pairs_reduce_scatter: [],
    direct_reduce_scatter: [],
    ring_broadcast: [],
    ring_reduce: [],
    two_shot_broadcast: [],
    two_shot_reduce: [],
    send_recv: [],
    ordered_all_reduce: [],
    ordered_reduce_scatter: [],
    ordered_reduce: [],
    wide_reduce: [],
    wide_all_reduce: [],
    wide_reduce_scatter: [],
    recursive_doubling: [3, 5, 6, 7, 9],
    halving_doubling: [3, 5, 6, 7, 9],
    binomial: [],
    wide_pairs: [16],
    relay: [],
    reduce_then_share: [],
    interleaved: [],
}
