//! Nodes with two links each.

use std::cell::LazyCell;
use std::path::Path;

use roundel::{Call, Communicator, Op};
use roundel_tests::{Nodes, in_processes};

use crate::support::*;

/// The bytes that have left this node by `eth0` and by `eth1`.
fn sent() -> [f64; 2] {
    let table = std::fs::read_to_string("/proc/self/net/dev").unwrap();
    ["eth0:", "eth1:"].map(|name| {
        let line = table
            .lines()
            .find_map(|line| line.trim_start().strip_prefix(name));
        line.unwrap()
            .split_whitespace()
            .nth(8)
            .unwrap()
            .parse()
            .unwrap()
    })
}

/// The part of a long all-reduce that leaves this node by `eth1`.
fn share_of_the_second(comm: &Communicator, algorithm: &str) -> f64 {
    let (mut buffer, before) = (vec![1_u32; 4 << 20], sent());
    comm.barrier().unwrap();
    comm.run(Call::all_reduce_in_place(&mut buffer, Op::Sum).algorithm(algorithm))
        .unwrap();
    comm.barrier().unwrap();
    assert!(buffer.iter().all(|&sum| sum as usize == comm.ranks()));
    let after = sent();
    comm.barrier().unwrap();
    let [first, second] = [0, 1].map(|link| after[link] - before[link]);
    second / (first + second)
}

/// `prepare` is a shell command for each rank.
fn shares_are(expected: f64, [nodes, each]: [usize; 2], interfaces: &str, prepare: &str) {
    let made = LazyCell::new(|| Nodes::with_links(nodes, 2, None).unwrap());
    let command = |rank: usize, program: &Path| {
        let mut command = made.command(rank / each, "sh");
        let script = format!("PATH=$PATH:/usr/sbin:/sbin; {prepare} && exec \"$0\" \"$@\"");
        command.args(["-c", &script]).arg(program);
        command
    };
    in_processes(nodes * each, command, |process| {
        let config = config().variable("NCCL_SOCKET_IFNAME", interfaces);
        let id = process.share(|| config.unique_id());
        let comm = config.init_rank(&id, process.index, nodes * each).unwrap();
        for algorithm in ["ring", "tree"] {
            let share = share_of_the_second(&comm, algorithm);
            assert!(
                (share - expected).abs() < 0.05,
                "{algorithm} sends {share} by eth1"
            );
        }
    });
}

#[test]
#[cfg_attr(not(has_namespaces), ignore = "needs network namespaces")]
fn one_rank_on_each_node_uses_both_links_equally() {
    shares_are(0.5, [4, 1], "eth", "true");
}

#[test]
#[cfg_attr(not(has_namespaces), ignore = "needs network namespaces")]
fn several_ranks_on_each_node_use_both_links_equally() {
    shares_are(0.5, [3, 2], "eth0,eth1", "true");
}

#[test]
#[cfg_attr(not(has_namespaces), ignore = "needs network namespaces")]
fn a_second_link_is_not_used_unasked() {
    shares_are(0.0, [2, 1], "", "true");
}

#[test]
#[cfg_attr(not(has_namespaces), ignore = "needs network namespaces")]
fn a_link_that_leads_nowhere_is_passed_over() {
    shares_are(
        0.0,
        [2, 1],
        "eth",
        "ip route replace unreachable 10.78.0.0/16",
    );
}
