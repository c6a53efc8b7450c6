//! Nodes, rings and trees.

use roundel_dsl::{Layout, Shape, TreeSide, is_covered};

/// Each rank as "parent/children".
fn tree(layout: &Layout) -> String {
    let cell = |rank| {
        let parent = layout
            .parent(rank)
            .map_or("root".to_owned(), |parent| parent.to_string());
        let children: Vec<String> = layout.children(rank).iter().map(usize::to_string).collect();
        format!("{parent}/{}", children.join(","))
            .trim_end_matches('/')
            .to_owned()
    };
    (0..layout.ranks()).map(cell).collect::<Vec<_>>().join(" ")
}

#[test]
fn trees_are_those_of_nccl() {
    for (ranks, side, expected) in [
        (
            12,
            TreeSide::A,
            "root/8 2 4/1,3 2 8/2,6 6 4/5,7 6 0/4,10 10 8/9,11 10",
        ),
        (
            12,
            TreeSide::B,
            "1 3/2,0 1 11/7,1 5 7/6,4 5 3/9,5 9 7/10,8 9 root/3",
        ),
        (
            13,
            TreeSide::A,
            "root/8 2 4/1,3 2 8/2,6 6 4/5,7 6 0/4,12 10 12/9,11 10 8/10",
        ),
        (
            13,
            TreeSide::B,
            "9/11 root/9 3 5/2,4 3 9/3,7 7 5/6,8 7 1/5,0 11 0/10,12 11",
        ),
    ] {
        assert_eq!(tree(&Layout::single_node(ranks, side)), expected);
    }
}

#[test]
fn only_rank_zero_has_children_in_both_trees() {
    for ranks in 1..100 {
        let [a, b] = [TreeSide::A, TreeSide::B].map(|side| Layout::single_node(ranks, side));
        assert!((1..ranks).all(|rank| a.children(rank).is_empty() || b.children(rank).is_empty()));
        for layout in [a, b] {
            let mut reached: Vec<usize> = (0..ranks)
                .filter(|&rank| layout.parent(rank).is_none())
                .collect();
            assert_eq!(reached.len(), 1);
            for next in 0..ranks {
                reached.extend(layout.children(reached[next]));
            }
            assert_eq!(reached.len(), ranks);
        }
    }
}

#[test]
fn nodes_are_chains_below_a_tree_of_their_first_ranks() {
    let layout = Layout::new(
        &[10, 20, 30, 40, 30, 30, 10],
        &[6, 5, 4, 3, 2, 1, 0],
        TreeSide::A,
    );
    assert_eq!(tree(&layout), "root/6,2 2 0/4,1,3 2 2/5 4 0");
    assert_eq!((layout.nodes(), layout.even_nodes()), (4, false));
    assert_eq!((layout.node(5), layout.local_rank(5)), (2, 2));
    assert_eq!(layout.node_ranks(2), [2, 4, 5]);
    assert_eq!(layout.ring_position(5), 1);
}

#[test]
#[should_panic(expected = "must list each of the 3 ranks once")]
fn a_ring_lists_every_rank() {
    Layout::new(&[0, 0, 0], &[0, 1, 1], TreeSide::A);
}

#[test]
fn coverage_is_exact() {
    assert!(is_covered(
        &Layout::single_node(16, TreeSide::B),
        Shape::Tree
    ));
    assert!(!is_covered(
        &Layout::single_node(17, TreeSide::A),
        Shape::Tree
    ));
    let covered = |nodes: [usize; 4], ring: [usize; 4]| {
        is_covered(&Layout::new(&nodes, &ring, TreeSide::A), Shape::Ring)
    };
    assert!(covered([0, 1, 0, 1], [1, 3, 0, 2]));
    assert!(!covered([0, 1, 1, 0], [0, 1, 2, 3]));
    assert!(!covered([0, 0, 0, 0], [0, 2, 1, 3]));
    let turned = Layout::new(&[0, 0, 1, 1], &[1, 0, 2, 3], TreeSide::A).headed_by(1);
    assert_eq!(tree(&turned), "1 root/0,3 3 1/2");
    assert_eq!(
        [Shape::Mesh, Shape::Ring, Shape::Tree].map(|shape| is_covered(&turned, shape)),
        [true, false, false]
    );
}
