//! The gallery's algorithms.

use roundel::conformance::Suite;
use roundel_gallery::*;

#[test]
fn each_conforms() {
    for (algorithm, ranks, nodes) in [
        (swing(), [2, 8], 1),
        (pat(), [3, 11], 1),
        (two_way_ring(), [2, 5], 1),
        (torus(), [4, 9], 1),
        (tree_of_4(), [2, 7], 1),
        (tree_of_8(), [3, 10], 1),
        (composed(), [2, 6], 2),
    ] {
        let suite = Suite::new(algorithm).ranks(ranks).nodes(nodes);
        let report = suite.sample(8.try_into().unwrap()).run().unwrap();
        assert!(
            report.cases() > 0 && report.skipped_ranks().is_empty(),
            "{report}"
        );
    }
}
