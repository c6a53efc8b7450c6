//! Programs that are right, and what is learnt of them.

use roundel_dsl::Combination::{self, Input};
use roundel_dsl::ir::Buffer;
use roundel_dsl::script::Script;
use roundel_dsl::{Layout, Load, TreeSide, check, check_layout, combinations};

use crate::{program, right};

fn node(ranks: usize) -> Layout {
    Layout::single_node(ranks, TreeSide::A)
}

fn fold<const N: usize>(operands: [Combination; N]) -> Combination {
    Combination::Fold {
        operands: operands.into(),
        wide: false,
    }
}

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

#[test]
fn chunks_are_deep_while_two_transfers_of_room_suffice() {
    for (ahead, deep) in [(2, true), (3, false), (8, false)] {
        let body = format!(
            "require(at.len == 2); chunks({ahead});
             for c in 0..{ahead} {{ send(chunk(c)); }}
             for c in 0..{ahead} {{ recvReduceCopy(chunk(c)); }}"
        );
        assert_eq!(
            check(&program("AllReduce Ring", &body))
                .unwrap()
                .deep_chunks,
            deep
        );
    }
}

#[test]
fn a_wide_fold_of_two_operands_equals_a_narrow_one() {
    let body = "require(at.len == 2); send(chunk(0)).to(at.others);
        if at.rank == 0 { recvReduceCopy(chunk(0)).from(1).accumulate(f32) } else { recvReduceCopy(chunk(0)).from(0) }";
    assert!(
        check(&program("AllReduce Mesh", body))
            .unwrap()
            .reproducible
    );
}

#[test]
fn preconditions_name_themselves() {
    let one_shot = right("one_shot");
    let refusal = "it requires `at.len <= 16`, and there are 17 ranks";
    assert_eq!(one_shot.admits(&node(16)), Ok(()));
    assert_eq!(one_shot.admits(&node(17)).unwrap_err(), refusal);
    assert!(
        check_layout(&one_shot, &node(17))
            .unwrap_err()
            .message
            .ends_with(refusal)
    );
    assert_eq!(
        program("AllReduce Mesh", "require(at.nodes > 1);")
            .admits(&node(4))
            .unwrap_err(),
        "it requires `at.nodes > 1`, and there are 4 ranks on 1 node"
    );
}

#[test]
fn a_layout_beyond_the_covered_ones_is_checked_alone() {
    let ring: Vec<usize> = (0..21).map(|position| position * 5 % 21).collect();
    let nodes: Vec<usize> = (0..21).map(|rank| rank * rank % 7).collect();
    let layout = Layout::new(&nodes, &ring, TreeSide::B);
    for name in [
        "direct_ring",
        "all_gather",
        "reduce",
        "tree",
        "two_level",
        "send_recv",
    ] {
        check_layout(&right(name), &layout).unwrap();
    }
    let unbounded = program(
        "AllReduce Mesh",
        "send(chunk(0)).to(at.others); recvReduceCopy(chunk(0)).from(at.others);",
    );
    check(&unbounded).unwrap();
    assert_eq!(
        check_layout(&unbounded, &node(34)).unwrap_err().message,
        "with 34 ranks, rank 0 sends to 33 peers at once; the limit is 32, so take them in turns or `require` fewer ranks"
    );
}

#[test]
fn combinations_follow_the_order_of_each_fold() {
    assert_eq!(
        combinations(&right("ring"), &node(3), 0).unwrap(),
        [
            fold([Input(0), fold([Input(1), Input(2)])]),
            fold([fold([Input(0), Input(2)]), Input(1)]),
            fold([fold([Input(0), Input(1)]), Input(2)]),
        ]
    );
    assert_eq!(
        combinations(&right("tree"), &node(4), 0).unwrap(),
        [fold([Input(0), fold([Input(1), Input(2), Input(3)])])]
    );
    assert_eq!(
        combinations(&right("all_gather"), &node(2), 0).unwrap(),
        [Input(0), Input(1)]
    );
    assert_eq!(
        combinations(&right("broadcast"), &node(3), 2).unwrap(),
        [Input(2)]
    );
    assert_eq!(
        combinations(&right("ring"), &node(1), 0).unwrap(),
        [Input(0)]
    );
    assert_eq!(
        combinations(&right("reduce"), &node(3), 3)
            .unwrap_err()
            .message,
        "with 3 ranks and root 3, the root is not one of the ranks"
    );
}

#[test]
fn profiles_count_depth_and_work() {
    for (name, chunks, widest_range, depth, (messages, traffic, touches, direct_touches)) in [
        ("ring", 4, 1, 6, (12, 12, 20, 20)),
        ("direct_ring", 4, 1, 6, (12, 12, 20, 16)),
        ("one_shot", 1, 1, 1, (6, 6, 9, 9)),
        ("two_shot", 4, 1, 2, (12, 12, 20, 8)),
        ("tree", 1, 1, 4, (2, 2, 4, 4)),
        ("halving_doubling", 4, 4, 4, (8, 12, 35, 35)),
    ] {
        let script = Script::of(&right(name), &node(4), 0).unwrap();
        let profile = script.profile(|_| false).unwrap();
        assert_eq!(
            (script.chunks, script.widest_range(), profile.hops),
            (chunks, widest_range, [depth, 0]),
            "{name}"
        );
        let mut load = Load::default();
        profile.loads[..script.strands_of(0).len()]
            .iter()
            .for_each(|&role| load += role);
        assert_eq!(
            (
                load.messages,
                load.traffic,
                load.touches,
                load.direct_touches
            ),
            (messages, traffic, touches, direct_touches),
            "{name}"
        );
        assert!(!uses(&script, Buffer::Scratch));
    }
    assert!(uses(
        &Script::of(&right("binomial"), &node(4), 1).unwrap(),
        Buffer::Scratch
    ));
}

fn uses(script: &Script, buffer: Buffer) -> bool {
    script.has(|step| step.primitive.uses(buffer))
}

#[test]
fn profiles_tell_hops_over_a_network_from_those_within_a_node() {
    let script = Script::of(&right("ring"), &node(8), 0).unwrap();
    let profile = script.profile(|[from, to]| from / 4 != to / 4).unwrap();
    assert_eq!(profile.hops, [10, 4]);
    assert_eq!(
        [0, 1, 3].map(|rank| profile.loads[rank].far_traffic),
        [14, 0, 14]
    );
}

#[test]
fn a_pass_that_cannot_end_has_no_profile() {
    for body in ["recv(chunk(0)); send(chunk(0));", "send(chunk(0));"] {
        let script = Script::of(&program("AllReduce Ring", body), &node(3), 0).unwrap();
        assert_eq!(script.profile(|_| false), None, "{body}");
    }
}

#[test]
fn rank_order_is_more_than_reproducible() {
    for (name, in_rank_order) in [
        ("one_shot", true),
        ("two_shot", true),
        ("recursive_doubling", false),
        ("ring", false),
    ] {
        let report = check(&right(name)).unwrap();
        assert_eq!(
            (report.in_rank_order, report.rounds_once),
            (in_rank_order, false),
            "{name}"
        );
    }
}

#[test]
fn an_accumulator_joins_primitives_into_one_wide_fold() {
    let through = |buffer: &str| {
        let body = format!(
            "if at.rank != at.root {{ send(chunk(0)).to(at.root); }} else {{
                copy(chunk(0)).writing({buffer});
                for hop in 1..at.len {{
                    recvReduceCopy(chunk(0)).from(at.rank - hop).reading({buffer}).writing({buffer}).accumulate(f32);
                }}
                copy(chunk(0)).reading({buffer});
            }}"
        );
        program("Reduce Mesh", &body)
    };
    let (wide, stepwise) = (through("accumulator"), through("scratch"));
    assert!(check(&wide).unwrap().rounds_once && !check(&stepwise).unwrap().rounds_once);
    let operands = vec![Input(2), Input(1), Input(0), Input(3)];
    assert_eq!(
        combinations(&wide, &node(4), 2).unwrap(),
        [Combination::Fold {
            operands,
            wide: true
        }]
    );
    let used = Script::of(&wide, &node(4), 0).unwrap();
    assert!(uses(&used, Buffer::Accumulator) && !uses(&used, Buffer::Scratch));
}

#[test]
fn a_result_that_passes_through_the_accumulator_is_rounded_again() {
    let once =
        "send(chunk(0)).to(at.others); recvReduceCopy(chunk(0)).from(at.others).accumulate(f32);";
    let again =
        "copy(chunk(0)).reading(output).writing(accumulator); copy(chunk(0)).reading(accumulator);";
    let rounds_once = |body: &str| check(&program("AllReduce Mesh", body)).unwrap().rounds_once;
    assert!(rounds_once(once) && !rounds_once(&[once, again].concat()));
}
