//! The simulator and the planner, on the algorithms that need nodes, reducers or a switch.

use roundel::Config;
use roundel::perf::{Benchmark, Step, Sweep};
use roundel::sim::{Cluster, Prediction, Simulator};

use crate::{edited, link_bound, one, predict};

fn with_switch(cluster: &Cluster, sweep: &Sweep) -> Vec<Prediction> {
    let mut simulator = Simulator::new(cluster, &Config::new().nvls(true)).unwrap();
    simulator.sweep(sweep, |_| ()).unwrap()
}

fn name(prediction: &Prediction) -> &'static str {
    prediction.plan.unwrap().algorithm().name()
}

#[test]
fn every_one_is_predicted() {
    let own = [
        roundel_extensions::halo(),
        roundel_extensions::prefix_scan(),
    ];
    for algorithm in roundel::collectives::specialised().into_iter().chain(own) {
        let nodes = if matches!(algorithm.name(), "nvls" | "all_pairs")
            || algorithm.name().ends_with("_shot")
        {
            1
        } else {
            3
        };
        let cluster = Cluster::preset("h100").unwrap().with_nodes(nodes);
        let sweep = Sweep::of(algorithm).sizes(9600..=9_600_000, Step::Multiply(1000));
        let [small, large] = with_switch(&cluster.with_reducers(2), &sweep)[..] else {
            panic!("{algorithm} has not two rows");
        };
        assert_eq!([name(&small), name(&large)], [algorithm.name(); 2]);
        assert!(large.microseconds > small.microseconds + 5.0, "{algorithm}");
    }
}

#[test]
fn collnet_sends_the_data_once_if_the_reducers_keep_up() {
    let cluster = edited(&[("ranks_per_node = 2", "ranks_per_node = 1")]).with_nodes(4);
    let (sweep, once) = (one(Benchmark::AllReduce, 256_000_000), 256_000.0);
    for (reducers, chosen, crossings) in [(4, "collnet", 1.0), (2, "", 1.5), (0, "", 1.5)] {
        let found = predict(&cluster.clone().with_reducers(reducers), &sweep);
        assert_eq!(name(&found).starts_with("collnet"), !chosen.is_empty());
        let excess = found.microseconds / (crossings * once);
        assert!((1.0..1.05).contains(&excess), "{reducers}: {found}");
    }
}

#[test]
fn the_switch_takes_large_sums_only_if_its_blocks_can_fill_the_links() {
    let sweep = one(Benchmark::AllReduce, 256 << 20);
    let preset = Cluster::preset("h100").unwrap();
    assert_ne!(name(&with_switch(&preset, &sweep)[0]), "nvls");

    let cluster = link_bound("h100");
    let (off, on) = (predict(&cluster, &sweep), with_switch(&cluster, &sweep)[0]);
    assert!(name(&off) != "nvls" && name(&on) == "nvls", "{off}\n{on}");
    assert!(on.microseconds < off.microseconds);
}
