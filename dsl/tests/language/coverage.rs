//! The sizes that a check reaches, and the limits on what it costs.

use roundel_dsl::{Layout, TreeSide, check, check_covering, check_layout, check_layout_briefly};

use crate::program;

const CHAIN: &str = "
    if at.rank == at.root { copySend(chunk(0)); } else if at.next == at.root { recv(chunk(0)); } else { recvCopySend(chunk(0)); }";

#[test]
fn a_deadlock_that_starts_at_18_ranks_is_found() {
    let body = "
        copy(chunk(at.rank));
        for d in (0..at.len.next_power_of_two().ilog2()).rev() {
            let dist = 1 << d;
            let count = (at.len + dist - 1) / (2 * dist);
            for k in 0..count { send(chunk(at.rank - 2 * dist * k)).reading(output).to(at.rank + dist); }
            for k in 0..count { recv(chunk(at.rank - dist - 2 * dist * k)).from(at.rank - dist); }
        }";
    assert_eq!(
        check(&program("AllGather Mesh", body)).unwrap_err().ranks,
        18
    );
}

#[test]
fn faults_in_clusters_are_found_and_told_briefly() {
    for (nodes, size) in [(5, 4), (3, 8), (4, 8)] {
        let body = format!(
            "if at.nodes != {nodes} || at.local_len != {size} || !at.even_nodes {{ {CHAIN} }}"
        );
        let error = check(&program("Broadcast Ring", &body)).unwrap_err();
        let start = format!("with {} ranks on {nodes} nodes of {size}, ", nodes * size);
        assert!(error.message.starts_with(&start), "{error}");
    }
    let node_of = Vec::from_iter((0..512).map(|rank| rank % 3));
    let layout = Layout::new(&node_of, &Vec::from_iter((0..512).rev()), TreeSide::A);
    let error = check_layout(&program("Broadcast Ring", ""), &layout).unwrap_err();
    assert!(error.message.len() < 250, "{error}");
}

#[test]
fn the_smallest_admitted_sizes_are_checked_however_large() {
    for (condition, thorough, sampled) in [
        ("at.len >= 3000", vec![], vec![3000, 3001, 3002]),
        (
            "at.len == 8 || at.len % 1000 == 0",
            vec![8],
            vec![1000, 2000],
        ),
        (
            "at.nodes == 64 && at.even_nodes && at.len > 64",
            vec![],
            vec![128, 192, 256],
        ),
        ("at.len <= 3", vec![2, 3], vec![]),
    ] {
        let program = program("Broadcast Ring", &format!("require({condition}); {CHAIN}"));
        let (_, coverage) = check_covering(&program).unwrap();
        assert_eq!(
            (coverage.thorough, coverage.sampled),
            (thorough, sampled),
            "{condition}"
        );
    }
}

#[test]
fn a_property_that_only_large_jobs_lack_is_kept_for_small_ones() {
    // From 17 ranks, three transfers wait in one FIFO.
    let body = "
        require(at.len % 2 == 0);
        chunks(3);
        promise(|block, from, input| from == at.rank ^ 1 && input == block);
        let batch = if at.len > 16 { 3 } else { 1 };
        for first in (0..3).step_by(batch) {
            for block in first..first + batch { send(chunk(block)).to(at.rank ^ 1); }
            for block in first..first + batch { recv(chunk(block)).from(at.rank ^ 1); }
        }";
    let program = program("Custom Mesh", body);
    assert!(check(&program).unwrap().deep_chunks);
    assert!(
        !check_layout(&program, &Layout::single_node(18, TreeSide::A))
            .unwrap()
            .deep_chunks
    );
}

#[test]
fn many_lets_in_a_long_loop_are_refused() {
    let body = format!("for turn in 0..30000 {{ {} }}", "let x = turn;".repeat(300));
    let error = check(&program("AllReduce Ring", &body)).unwrap_err();
    assert!(
        error
            .message
            .starts_with("with 2 ranks, rank 0 runs more than 262144 `let`s"),
        "{error}"
    );
}

#[test]
fn a_size_past_the_budget_or_a_limit_is_left_to_its_job() {
    let all_pairs = "send(chunk(0)).to(at.others); recvReduceCopy(chunk(0)).from(at.others);";
    for (body, sampled) in [
        (
            "require(at.len == 8 || at.len == 4096); run(ring_all_reduce);",
            vec![],
        ),
        (
            &format!("require(at.len % 16 == 0); chunks(1); {all_pairs}"),
            vec![32],
        ),
    ] {
        let (_, coverage) = check_covering(&program("AllReduce Ring", body)).unwrap();
        assert_eq!(coverage.sampled, sampled, "{body}");
    }
    let error = check(&program(
        "AllReduce Ring",
        "require(at.len == 4096); run(ring_all_reduce);",
    ))
    .unwrap_err();
    assert!(
        error.message.ends_with("more than can be checked"),
        "{error}"
    );
}

#[test]
fn a_brief_check_leaves_out_roots_only_once_it_has_grown_long() {
    let layout = Layout::single_node(64, TreeSide::A);
    let wrong = program("Broadcast Ring", &format!("if at.root != 40 {{ {CHAIN} }}"));
    assert!(check_layout_briefly(&wrong, &layout).is_err());
    // Each root moves 2^19 chunks, so the seventeenth passes the limit on a pass.
    let long = CHAIN.replace("chunk(0)", "chunk(0..512)");
    let long = program(
        "Broadcast,out_of_place_only Ring",
        &format!("chunks(512); for _ in 0..16 {{ {long} }}"),
    );
    assert_eq!(check_layout_briefly(&long, &layout).unwrap().1, 64 - 17);
}
