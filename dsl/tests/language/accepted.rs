//! Programs that are right, and what is learnt of them.

use roundel_dsl::check;

use crate::right;

#[test]
fn right_programs_pass_with_their_reports() {
    for (name, reproducible) in [
        ("ring", false),
        ("direct_ring", false),
        ("all_gather", true),
        ("reduce_scatter", false),
        ("broadcast", true),
        ("reduce", false),
        ("tree", false),
        ("direct_tree", false),
        ("send_recv", true),
        ("one_shot", true),
        ("two_shot", true),
        ("recursive_doubling", true),
        ("halving_doubling", true),
        ("binomial", false),
        ("two_level", false),
    ] {
        let report = check(&right(name)).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert_eq!(report.reproducible, reproducible, "{name}");
        assert!(report.deep_chunks, "{name}");
    }
}
