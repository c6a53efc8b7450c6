//! The invariant summation on the CPU: its bits, and what the planner makes of it.

use roundel::{
    Call, ErrorKind, Op, Protocol, Summation, bf16, collective, invariant_sum, reduction,
};
use roundel_tests::invariant::{
    a_scaled_sum_is_the_tree_of_its_products, a_sum_is_the_tree_of_its_pieces, pieces, tree,
};
use roundel_tests::{How, Ranks};

use crate::summation::{chosen, placed};
use crate::support::{config, links, with_buffers};

const INVARIANT: How = How {
    codec: None,
    scatters: false,
    root: None,
    offset: 0,
    summation: Summation::Invariant,
    algorithm: None,
    protocol: None,
    channels: None,
};

/// The three collectives.
fn collectives(ranks: &Ranks) -> [How; 3] {
    let root = Some(ranks.count() - 1);
    [
        INVARIANT,
        How {
            scatters: true,
            ..INVARIANT
        },
        How { root, ..INVARIANT },
    ]
}

#[test]
fn the_reference_is_the_tree_of_the_manual() {
    // From left to right these give 1 and 3.
    assert_eq!(tree(&[1e8_f32, 1.0, -1e8, 1.0]), 0.0);
    assert_eq!(tree(&[1.0_f32, 1.0, 1.0, 1.0, 1e8, -1e8, 3.0]), 7.0);
}

#[test]
fn a_rank_sums_any_number_of_pieces() {
    for count in (1..=18).chain([33, 100]) {
        let (pieces, expected) = pieces(count, 2100, |value| value);
        let mut sum = vec![f32::NAN; 2100];
        invariant_sum(&pieces, &mut sum).unwrap();
        assert!(sum == expected, "{count} pieces");
    }
    let refusal = |pieces: &[&[u8]]| invariant_sum(pieces, &mut [0; 2]).unwrap_err().to_string();
    assert!(refusal(&[]).ends_with("pieces, not 0"));
    assert!(refusal(&[&[1, 2], &[3]]).ends_with("piece 1 has 1 elements, but the output has 2"));
}

#[test]
fn the_bits_depend_on_no_size_plan_or_link() {
    for (config, count) in links()
        .iter()
        .cycle()
        .zip([1, 2, 3, 4, 5, 6, 7, 8, 8, 8, 9, 16])
    {
        let ranks = Ranks::on_cpu(config, count);
        for way in collectives(&ranks) {
            a_sum_is_the_tree_of_its_pieces(&ranks, way, 40_003 / count);
            a_scaled_sum_is_the_tree_of_its_products(&ranks, way, 50);
            for (turn, &protocol) in Protocol::ALL.iter().enumerate() {
                let how = How {
                    protocol: Some(protocol),
                    offset: turn,
                    channels: Some(1 + turn),
                    ..way
                };
                a_sum_is_the_tree_of_its_pieces(&ranks, how, [1, 130, 701][turn]);
            }
        }
    }
}

#[test]
fn nor_on_the_placement_or_on_many_ranks() {
    let many = [33, 70].map(|count| Ranks::on_cpu(&with_buffers(config(), 4096), count));
    for ranks in ["aabbccdd", "aaaabbbb", "abababab", "aaabb"]
        .map(placed)
        .into_iter()
        .chain(many)
    {
        for how in collectives(&ranks) {
            a_sum_is_the_tree_of_its_pieces(&ranks, how, 21);
            a_sum_is_the_tree_of_its_pieces(
                &ranks,
                How {
                    algorithm: Some("pairwise"),
                    ..how
                },
                21,
            );
        }
    }
}

#[reduction(cpu_only)]
fn plus(a: f32, b: f32) -> f32 {
    a + b
}

#[test]
fn a_users_function_follows_the_tree_and_a_narrow_average_rank_order() {
    let six = Ranks::on_cpu(&config(), 6);
    let (inputs, expected) = pieces(6, 3000, |value| value);
    six.assert_reduces(INVARIANT, PLUS, &inputs, &expected);

    let (inputs, _) = pieces(6, 60, bf16::from_f32);
    let in_rank_order = How {
        summation: Summation::Reproducible,
        ..INVARIANT
    };
    let means = six.reduce(in_rank_order, Op::Avg, &inputs, 60).remove(0);
    six.assert_reduces(INVARIANT, Op::Avg, &inputs, &means);
}

/// Balanced with 2, 4, 8 ranks and so on. A rank beyond those adds to the wrong place.
#[collective(AllReduce, cpu_only)]
fn doubling(at: Mesh) {
    let hosts = 1 << at.len.ilog2();
    if at.rank >= hosts {
        send(chunk(0)).to(at.rank - hosts);
        recv(chunk(0)).from(at.rank - hosts);
    } else {
        let guests = (at.rank + hosts + 1).min(at.len);
        recvReduceCopy(chunk(0)).from(at.rank + hosts..guests);
        for round in 0..hosts.ilog2() {
            send(chunk(0)).reading(output).to(at.rank ^ (1 << round));
            recvReduceCopy(chunk(0))
                .reading(output)
                .from(at.rank ^ (1 << round));
        }
        send(chunk(0)).reading(output).to(at.rank + hosts..guests);
    }
}

#[test]
fn an_algorithm_serves_the_rank_counts_at_which_the_checker_finds_the_tree() {
    assert!(
        !doubling().serves(Summation::Invariant)
            && roundel::collectives::pairwise_reduce().serves(Summation::Invariant)
    );
    for (ranks, own, ring) in [
        (2, true, true),
        (3, false, false),
        (4, true, false),
        (20, false, false),
        (32, true, false),
    ] {
        let comm = &config().prefer(doubling()).init_all(ranks).unwrap()[0];
        let values = &mut [1_f32];
        let call = Call::all_reduce_in_place(values, Op::Sum).summation(Summation::Invariant);
        assert_eq!(
            chosen(comm, call).name() == "doubling",
            own,
            "{ranks} ranks"
        );
        let call = Call::all_reduce_in_place(values, Op::Sum).summation(Summation::Invariant);
        match comm.plan(&call.algorithm("ring")) {
            Ok(_) => assert!(ring, "{ranks} ranks"),
            Err(error) => {
                assert!(!ring && error.kind() == ErrorKind::InvalidArgument);
                assert!(
                    error
                        .to_string()
                        .ends_with("it does not combine so many ranks as a balanced tree"),
                    "{error}"
                );
            }
        }
    }
}
