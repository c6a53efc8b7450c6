//! Times a rank's first plan of each collective, among all the built-ins, as its job grows to the most ranks.

use std::time::Instant;

use anyhow::Result;
use roundel::Config;
use roundel::perf::{Benchmark, Step, Sweep};
use roundel::sim::{Cluster, Simulator};

const SIZE: usize = 16 << 20;
const TRIES: usize = 5;

/// The least of several tries, each from a registry that has priced nothing.
fn milliseconds(cluster: &Cluster, benchmark: Benchmark) -> Result<f64> {
    let sweep = Sweep::new(benchmark).sizes(SIZE..=SIZE, Step::Add(1));
    (0..TRIES).try_fold(f64::INFINITY, |least, _| {
        let start = Instant::now();
        Simulator::new(cluster, &Config::new())?.plans(&sweep)?;
        Ok(least.min(start.elapsed().as_secs_f64() * 1e3))
    })
}

fn main() -> Result<()> {
    println!("milliseconds\npreset  ranks  all-reduce  all-gather  reduce-scatter  broadcast");
    for preset in ["h100", "alps"] {
        for ranks in [128, 512, 2048, 4096] {
            let cluster = Cluster::preset(preset)?.with_ranks(ranks);
            print!("{preset:6} {ranks:6}");
            for (benchmark, width) in [
                (Benchmark::AllReduce, 12),
                (Benchmark::AllGather, 12),
                (Benchmark::ReduceScatter, 16),
                (Benchmark::Broadcast, 11),
            ] {
                print!("{:width$.1}", milliseconds(&cluster, benchmark)?);
            }
            println!();
        }
    }
    Ok(())
}
