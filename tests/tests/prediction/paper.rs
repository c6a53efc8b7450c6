//! The findings of "Demystifying NCCL", on the preset of its machine. `docs/simulator.md` quotes the figures.

use roundel::Config;
use roundel::Protocol::{self, Ll, Ll128, Simple};
use roundel::perf::{Benchmark, Step, Sweep};
use roundel::sim::{Cluster, Simulator};

use crate::{link_bound, one, predict, simulator};

const SMALL: usize = 16 << 10;
const LARGE: usize = 256 << 20;
const NODES: [usize; 5] = [1, 2, 4, 8, 16];
const COLLECTIVES: [Benchmark; 5] = [
    Benchmark::AllReduce,
    Benchmark::AllGather,
    Benchmark::ReduceScatter,
    Benchmark::Broadcast,
    Benchmark::Reduce,
];

fn time(
    nodes: usize,
    benchmark: Benchmark,
    size: usize,
    algorithm: &str,
    protocol: Protocol,
) -> f64 {
    let cluster = Cluster::preset("alps").unwrap().with_nodes(nodes);
    predict(
        &cluster,
        &one(benchmark, size).algorithm(algorithm).protocol(protocol),
    )
    .microseconds
}

#[test]
fn ll_and_ll128_win_small_messages() {
    let rings = COLLECTIVES.map(|benchmark| (benchmark, "ring"));
    for nodes in NODES {
        for (benchmark, algorithm) in rings.into_iter().chain([(Benchmark::AllReduce, "tree")]) {
            let [ll, ll128, simple] = [Ll, Ll128, Simple]
                .map(|protocol| time(nodes, benchmark, SMALL, algorithm, protocol));
            assert!(
                ll.max(ll128) < simple,
                "{benchmark:?} {algorithm} on {nodes}: {ll}, {ll128}, {simple}"
            );
        }
    }
}

#[test]
fn simple_wins_large_messages_across_nodes() {
    for (nodes, benchmark) in NODES[1..]
        .iter()
        .map(|&nodes| (nodes, Benchmark::AllReduce))
        .chain(COLLECTIVES.map(|each| (2, each)))
    {
        let [ll128, simple] =
            [Ll128, Simple].map(|protocol| time(nodes, benchmark, LARGE, "ring", protocol));
        assert!(
            simple < ll128,
            "{benchmark:?} on {nodes}: {ll128}, {simple}"
        );
    }
    let [ll, simple] =
        [Ll, Simple].map(|protocol| time(2, Benchmark::AllReduce, LARGE, "ring", protocol));
    assert!(ll > 1.9 * simple, "{ll}, {simple}");
}

#[test]
fn within_a_node_ll128_loses_no_more_than_its_flags() {
    // The paper's LL128 has NCCL's buffer, and as many channels as Simple, which fill the links.
    let config = Config::new().buffer_size(Ll128, 4800 << 10);
    let mut simulator = Simulator::new(&link_bound("alps"), &config).unwrap();
    for benchmark in COLLECTIVES {
        let [ll128, simple] = [Ll128, Simple].map(|protocol| {
            let sweep = one(benchmark, LARGE).algorithm("ring").channels(16);
            simulator.sweep(&sweep.protocol(protocol), |_| ()).unwrap()[0].microseconds
        });
        assert!(
            (0.93..1.0).contains(&(simple / ll128)),
            "{benchmark:?}: {ll128}, {simple}"
        );
    }
}

#[test]
fn tree_wins_small_messages_and_ring_large() {
    for nodes in NODES {
        let times = |size, protocol| {
            ["tree", "ring"]
                .map(|algorithm| time(nodes, Benchmark::AllReduce, size, algorithm, protocol))
        };
        let (small, large) = (times(1 << 10, Ll), times(LARGE, Simple));
        // Between just two nodes a tree's bytes cross once each way, and a ring's nearly twice.
        assert!(
            small[0] < small[1] && (large[0] > large[1]) == (nodes != 2),
            "{nodes} nodes: {small:?}, {large:?}"
        );
    }
}

#[test]
fn the_planners_estimates_lead_near_the_best_that_is_simulated() {
    for (preset, nodes) in [("alps", 1), ("alps", 4), ("h100", 1), ("h100", 2)] {
        let sweep = Sweep::new(Benchmark::AllReduce)
            .sizes(64..=16 << 20, Step::Multiply(8))
            .compare();
        let rows = simulator(&Cluster::preset(preset).unwrap().with_nodes(nodes))
            .sweep(&sweep, |_| ())
            .unwrap();
        for chosen in rows.iter().filter(|row| !row.is_rival) {
            let rivals = rows
                .iter()
                .filter(|row| row.is_rival && row.size == chosen.size);
            let best = rivals
                .min_by(|a, b| a.microseconds.total_cmp(&b.microseconds))
                .unwrap();
            assert!(
                chosen.microseconds < 1.25 * best.microseconds,
                "{nodes} of {preset}:\n{chosen}\n{best}"
            );
        }
    }
}
