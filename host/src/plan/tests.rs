//! What planning does for large calls and large jobs.

use std::hash::BuildHasher;

use roundel_dsl::script::Script;
use rustc_hash::{FxBuildHasher, FxHashSet};

use super::topology::Topology;
use super::*;
use crate::call::element::Reduction;
use crate::{Config, DataType};

#[test]
fn an_outline_gives_what_the_whole_script_does() {
    let mut folded = 0;
    for algorithm in crate::collectives::every()
        .into_iter()
        .filter(|it| !it.0.needs.switch)
    {
        let program = algorithm.program().unwrap();
        for [nodes, size] in [[1, 50], [61, 1], [40, 3], [20, 8]] {
            let topology =
                Topology::across(&Vec::from_iter((0..nodes * size).map(|rank| rank / size)));
            let layout = topology.layout(1);
            if program.admits(layout).is_err() {
                continue;
            }
            let [whole, outline, for_counts] = [Script::of, Script::outline, Script::for_counts]
                .map(|make| make(&program, layout, 0).unwrap());
            folded += usize::from(outline.has(|step| step.turns > 1));
            let case = format!("{algorithm} on {nodes} nodes of {size}");
            assert_eq!(whole.primitives(), outline.primitives(), "{case}");
            assert_eq!(whole.counts(1), for_counts.counts(1), "{case}");
            let [exact, found] = [whole, outline]
                .map(|script| script.profile(|ends| topology.is_far(ends)).unwrap());
            assert_eq!(
                (&exact.loads, &exact.carried),
                (&found.loads, &found.carried),
                "{case}"
            );
            for (exact, found) in [exact.hops, exact.hauls]
                .concat()
                .into_iter()
                .zip([found.hops, found.hauls].concat())
            {
                assert!(
                    exact.abs_diff(found) <= 2 + exact / 20,
                    "{case}: {found} for {exact}"
                );
            }
        }
    }
    assert!(folded > 20, "{folded}");
}

#[test]
fn the_keys_of_an_all_to_all_spread_over_the_plan_cache() {
    const RANKS: usize = 256;
    let bucket = |[sender, receiver]: [usize; 2]| {
        let key = Key {
            block_len: 8,
            lane: Lane::between(sender, receiver),
            root: 0,
            collective: Collective::SendRecv,
            data_type: DataType::U8,
            reduction: Reduction::None,
            custom: None,
            stages: Default::default(),
            summation: Summation::Fastest,
            force: None,
        };
        FxBuildHasher.hash_one(key) % (4 * RANKS as u64)
    };
    let buckets = FxHashSet::from_iter(
        (0..RANKS)
            .flat_map(|peer| [[7, peer], [peer, 7]])
            .map(bucket),
    );
    assert!(buckets.len() > RANKS, "{}", buckets.len());
}

#[test]
fn an_all_to_all_of_any_length_takes_under_400_mib_of_a_gpu_for_its_fifos() {
    for ranks in [8, 16, 64, 256, 1024, 4096] {
        let mut settings = Config::new()
            .params(BackendKind::Cuda, ranks)
            .unwrap()
            .settings;
        settings.slot_lens = settings.network_slot_lens;
        for &protocol in Protocol::ALL {
            let held = |is_far, fifos: usize| {
                let limits = settings.send_limits(is_far, 8);
                let len = roundel_device::wire::Format::connection_len(
                    limits.slot_lens[protocol as usize],
                );
                // Where they set no limit, the planner's own is 64 connections.
                fifos
                    * len
                    * (limits.channels[protocol as usize] as usize).min(if ranks == 8 {
                        9
                    } else {
                        32
                    })
            };
            let total = held(true, 2 * (ranks - 8)) + held(false, 7);
            assert!(
                total < 400 << 20,
                "{ranks} ranks take {total} bytes under {protocol:?}"
            );
        }
    }
}

#[test]
fn shares_and_passes_stay_exact_up_to_2_to_the_40_elements() {
    let settings = Config::new().params(BackendKind::Cpu, 7).unwrap().settings;
    let mut registry = Registry::new(
        Topology::single_node(7),
        BackendKind::Cpu,
        Config::new().options().unwrap().into(),
        &[],
        Default::default(),
    )
    .unwrap();
    for collective in Collective::ALL {
        for block_len in [(1 << 31) + 1, (1 << 32) - 1, (8 << 40) - 8, 8 << 40] {
            for channels in [None, Some(3), Some(64)] {
                let problem = Problem {
                    collective,
                    root: 0,
                    block_len,
                    summation: Summation::Fastest,
                    folding: Folding::Nothing,
                    is_scaled: false,
                    packing: roundel_device::element::Packing::PLAIN,
                    row_bytes: 0,
                    links: LinkProperties {
                        ranks: 7,
                        slot_lens: settings.slot_lens,
                        most_channels: [u32::MAX; 3],
                        machine: Machine::Cpu,
                        network: None,
                        reach: Reach::NoLink,
                        hubs: Hubs::default(),
                    },
                    algorithm: None,
                    protocol: None,
                    channels,
                };
                let Plan {
                    geometry, channels, ..
                } = choose(&mut registry, &problem).unwrap();
                let mut covered = 0;
                for (start, end) in (0..channels).map(|channel| geometry.share(channel)) {
                    assert_eq!(start, covered);
                    let full = u64::from(geometry.pass(start, end).len);
                    let last = geometry.pass(start + (end - start - 1) / full * full, end);
                    covered = last.offset + u64::from(last.len);
                }
                assert_eq!(covered, block_len);
            }
        }
    }
}
