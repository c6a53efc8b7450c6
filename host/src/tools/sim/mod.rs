//! Predicts calls on a cluster that is only described, by a discrete-event simulation of their real plans.
//!
//! ```
//! use roundel::Config;
//! use roundel::perf::{Benchmark, Step, Sweep};
//! use roundel::sim::{Cluster, Simulator};
//!
//! let mut simulator = Simulator::new(&Cluster::preset("alps")?.with_nodes(4), &Config::new())?;
//! let sweep = Sweep::new(Benchmark::AllReduce).sizes(1 << 10..=1 << 20, Step::Multiply(32));
//! let rows = simulator.sweep(&sweep, |_| ())?;
//! assert!(rows[0].microseconds < rows[2].microseconds);
//! # Ok::<(), roundel::Error>(())
//! ```

mod agenda;
mod cluster;
mod cursor;
mod engine;
mod fabric;
mod goal;
mod port;
mod prediction;
mod site;
mod timeline;
mod workload;

use std::io::{self, Write};

pub use self::cluster::Cluster;
pub use self::prediction::{Prediction, Replay};
use self::site::Site;
use self::workload::{SliceLimit, Workload};
use super::perf::{BenchmarkCase, Sweep};
use crate::plan::rates::MICROSECOND;
pub use crate::tools::recording::Recording;
use crate::{Algorithm, Config, Error, ErrorKind, Explanation, Result};

/// The planner of a communicator on a [`Cluster`], and a model of what its plans do there.
#[derive(Debug)]
pub struct Simulator {
    site: Site,
}

/// Calls that follow one another.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Calls<'a> {
    /// Each of a sweep's, once.
    Sweep(&'a Sweep),
    /// Those of a real run, with the time that each rank spent between them. They are planned afresh.
    Recording(&'a Recording),
}

impl Simulator {
    /// The settings and variables that steer a communicator's planner and size its buffers count here too.
    pub fn new(cluster: &Cluster, config: &Config) -> Result<Self> {
        Site::new(cluster, config).map(|site| Self { site })
    }

    /// As [`Communicator::register`](crate::Communicator::register).
    pub fn register(&mut self, algorithm: Algorithm) -> Result<()> {
        self.site.registry.register(algorithm)
    }

    /// The plan of each of a sweep's calls, as one rank would work it out. Nothing is simulated.
    #[doc(hidden)]
    pub fn plans(&mut self, sweep: &Sweep) -> Result<Vec<Option<crate::Plan>>> {
        let ranks = self.prepare(sweep)?;
        let (links, registry) = (
            self.site.links(sweep.lane(&self.site.registry)),
            &mut self.site.registry,
        );
        let plan = |case: BenchmarkCase| sweep.forcing(case.key, registry)?.plan(registry, &links);
        sweep.cases(ranks)?.map(plan).collect()
    }

    /// The most primitives that all ranks issue in one pass of any of a sweep's plans. Nothing is simulated.
    #[doc(hidden)]
    pub fn most_primitives(&mut self, sweep: &Sweep) -> Result<usize> {
        let (plans, registry) = (self.plans(sweep)?, &self.site.registry);
        let counts = (sweep.cases(self.site.ranks)?.zip(plans))
            .filter_map(|(case, plan)| Some(registry.primitives(plan?.algorithm, case.key.root)));
        Ok(counts.max().unwrap_or(0))
    }

    /// Predicts each of a sweep's calls alone, and hands each row to `on_row` before it simulates the next.
    pub fn sweep(
        &mut self,
        sweep: &Sweep,
        mut on_row: impl FnMut(&Prediction),
    ) -> Result<Vec<Prediction>> {
        let (ranks, mut rows) = (self.prepare(sweep)?, Vec::new());
        let links = self.site.links(sweep.lane(&self.site.registry));
        let rivals = sweep.rivals(&mut self.site.registry, &links)?;
        for (index, sweep) in [sweep].into_iter().chain(&rivals).enumerate() {
            for case in sweep.cases(ranks)? {
                let plan = sweep
                    .forcing(case.key, &self.site.registry)?
                    .plan(&mut self.site.registry, &links)?;
                on_row(rows.push_mut(Prediction::new(
                    &case,
                    ranks,
                    self.time(sweep, case)?,
                    plan,
                    index > 0,
                )));
            }
        }
        Ok(rows)
    }

    /// As [`Sweep::explain`], with each candidate's simulated time beside the planner's prediction.
    pub fn explain(&mut self, sweep: &Sweep) -> Result<Vec<Explanation>> {
        let (ranks, mut all) = (self.prepare(sweep)?, Vec::new());
        let links = self.site.links(sweep.lane(&self.site.registry));
        for case in sweep.cases(ranks)? {
            let explanation = all.push_mut(Explanation::new(
                sweep,
                case,
                &mut self.site.registry,
                &links,
            )?);
            for candidate in &explanation.candidates {
                // One that is too long to simulate still has its estimate.
                let time = candidate.outcome.as_ref().ok().and_then(|priced| {
                    let forced = sweep
                        .clone()
                        .algorithm(priced.plan.algorithm.name())
                        .protocol(priced.plan.protocol);
                    self.time(&forced, case).ok()
                });
                explanation.simulated.push(time);
            }
        }
        Ok(all)
    }

    /// Predicts calls one after another.
    pub fn replay(&mut self, calls: Calls<'_>) -> Result<Replay> {
        let workload = self.workload(calls, engine::MOST_SLICES)?;
        let ends = engine::run(&workload, &self.site, None)?;
        let last = (0..ends.len())
            .max_by(|&a, &b| ends[a].total_cmp(&ends[b]))
            .unwrap_or(0);
        Ok(Replay {
            microseconds: ends[last] / MICROSECOND,
            last_rank: last,
            computing_microseconds: workload.ranks[last]
                .iter()
                .map(|group| group.gap)
                .sum::<f64>()
                / MICROSECOND,
        })
    }

    /// Simulates calls, and writes a trace that Perfetto opens.
    pub fn write_trace(&mut self, calls: Calls<'_>, out: impl Write) -> Result<()> {
        let (workload, mut timeline) = (self.workload(calls, timeline::MOST_SLICES)?, Vec::new());
        engine::run(&workload, &self.site, Some(&mut timeline))?;
        timeline::write(&timeline, &workload, &self.site, out).map_err(cannot_write)
    }

    /// Writes calls as a GOAL schedule for LogGOPSim or ATLAHS, without simulating them.
    pub fn write_goal(&mut self, calls: Calls<'_>, out: impl Write) -> Result<()> {
        let workload = self.workload(calls, goal::MOST_SLICES)?;
        if let Some(job) = workload
            .jobs
            .iter()
            .find(|job| job.plan.algorithm.0.needs.network)
        {
            return Err(Error::invalid(format!(
                "GOAL has no reduction in the network, which {} uses",
                job.plan.algorithm
            )));
        }
        goal::write(&workload, &self.site, out).map_err(cannot_write)
    }

    /// Returns the number of ranks.
    fn prepare(&mut self, sweep: &Sweep) -> Result<usize> {
        sweep
            .to_register
            .map_or(Ok(()), |algorithm| self.register(algorithm))?;
        sweep.cases(self.site.ranks).map(|_| self.site.ranks)
    }

    fn workload(&mut self, calls: Calls<'_>, limit: SliceLimit) -> Result<Workload> {
        match calls {
            Calls::Sweep(sweep) => Workload::of_cases(
                sweep,
                sweep.cases(self.prepare(sweep)?)?,
                &mut self.site,
                limit,
            ),
            Calls::Recording(recording) => Workload::of_recording(recording, &mut self.site, limit),
        }
    }

    /// From when all ranks start together until the last ends, in nanoseconds.
    fn time(&mut self, sweep: &Sweep, case: BenchmarkCase) -> Result<f64> {
        let workload = Workload::of_cases(sweep, [case], &mut self.site, engine::MOST_SLICES)?;
        Ok(engine::run(&workload, &self.site, None)?
            .into_iter()
            .fold(0.0, f64::max))
    }
}

pub(crate) fn cannot_write(error: io::Error) -> Error {
    Error::new(
        ErrorKind::System,
        format!("cannot write the output: {error}"),
    )
}
