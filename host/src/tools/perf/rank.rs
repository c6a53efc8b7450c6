//! One rank's part in a sweep.

use super::memory::Memory;
use super::rendezvous::Rendezvous;
use super::sweep::Series;
use super::trial::{Placement, Trial};
use super::{Operator, Report, Row, Sweep, Timing};
use crate::call::element::Reduction;
use crate::tools::harness::Harness;
use crate::tools::oracle::{Oracle, Pattern, Rules, Values, Workload, with_element};
use crate::{AnyCommunicator, Element, Error, Op, Result};

impl Sweep {
    /// Runs one rank's part. Every rank of the communicator must run the same sweep, on its own thread or
    /// process. Each gets the figures of all, and hands each row to `on_row` before it measures the next.
    pub fn run_rank(
        &self,
        comm: &impl AnyCommunicator,
        mut on_row: impl FnMut(&Row),
    ) -> Result<Report> {
        self.run_on(&Harness::new(comm)?, None, &mut on_row)
    }

    /// `threads` is where the ranks meet, if they are all threads of one sweep.
    pub(super) fn run_on(
        &self,
        harness: &Harness<'_>,
        threads: Option<&Rendezvous>,
        on_row: &mut dyn FnMut(&Row),
    ) -> Result<Report> {
        self.validate(harness.ranks)?;
        if self.graph_launches > 0 && harness.mirrors.as_ref().is_none() {
            return Err(Error::invalid(
                "only calls on GPUs can be timed in a graph, and these ranks are on the CPU",
            ));
        }
        if let Some(algorithm) = self.to_register {
            harness.comm().register(algorithm)?;
        }
        let rules = harness.comm().with_registry(|registry| {
            match (self.benchmark.pattern(), self.forced().algorithm) {
                (Pattern::Collective(collective), Some(name)) if collective.is_custom() => {
                    Rules::of(
                        registry.program(registry.find(collective, name)?),
                        registry.topology(collective),
                    )
                }
                _ => Ok(Rules::default()),
            }
        })?;
        let mut rank = RankSweep {
            sweep: self,
            harness,
            threads,
            memory: Memory::allocate(
                harness,
                self.largest_size().saturating_mul(rules.blocks()),
                self.shares_buffers,
            )?,
            rules,
            seed: 0,
        };
        // The smallest sizes may need no plan, and would be reported before a refusal to make one.
        for series in self.series() {
            let oracle = rank.oracle(series, self.largest_size());
            with_element!(series.data_type, T => rank.trial::<T>(&oracle, Placement::OutOfPlace).plan())?;
        }
        let rivals = (harness.comm()).with_planner(
            harness.comm().with_registry(|registry| self.lane(registry)),
            |registry, links| {
                self.clone()
                    .summation(self.summation)
                    .rivals(registry, links)
            },
        )?;
        let mut report = Report::default();
        for series in self.series() {
            let rivals = rivals.iter().filter(|rival| rival.series() == [series]);
            if let Some((epilogue, row_len)) = self.epilogue {
                let (count, _) = self.fit(self.largest_size(), series.data_type, harness.ranks);
                let variant = epilogue.variant(series.data_type).map_err(Error::invalid)?;
                (rank.memory).make_tensors(harness, variant, row_len, count / row_len)?;
            }
            let all = Vec::from_iter([self].into_iter().chain(rivals));
            // As in nccl-tests, so that the first row of each plan does not pay for touching its FIFOs.
            for size in self.warm_up_sizes() {
                let oracle = rank.oracle(series, size);
                for &sweep in &all {
                    rank.sweep = sweep;
                    with_element!(series.data_type, T => rank.trial::<T>(&oracle, Placement::OutOfPlace).warm_up())?;
                }
            }
            // Rivals take turns at each size, since a machine's speed drifts.
            for size in self.each_size() {
                for (index, &sweep) in all.iter().enumerate() {
                    rank.sweep = sweep;
                    let row = with_element!(series.data_type, T => rank.row::<T>(series, size, index > 0))?;
                    on_row(&row);
                    report.rows.push(row);
                }
            }
        }
        Ok(report)
    }
}

struct RankSweep<'a> {
    sweep: &'a Sweep,
    harness: &'a Harness<'a>,
    threads: Option<&'a Rendezvous>,
    memory: Memory,
    rules: Rules,
    /// Counts the data sets, in step on all ranks, so that no call's result passes for another's.
    seed: u64,
}

impl RankSweep<'_> {
    fn oracle(&mut self, series: Series, size: usize) -> Oracle {
        let (benchmark, ranks) = (self.sweep.benchmark, self.harness.ranks);
        self.seed += 1;
        Oracle::under(
            &self.rules,
            Workload {
                pattern: benchmark.pattern(),
                data_type: series.data_type,
                reduction: series.operator.map_or(Reduction::None, Operator::reduction),
                summation: self.sweep.summation,
                ranks,
                root: series.root.unwrap_or(0),
                count: self.sweep.fit(size, series.data_type, ranks).0,
                values: Values::Exact,
                seed: self.seed,
            },
        )
    }

    fn trial<'a, T: Element>(
        &'a mut self,
        oracle: &'a Oracle,
        placement: Placement,
    ) -> Trial<'a, T> {
        Trial::new(
            self.sweep,
            self.harness,
            oracle,
            placement,
            &mut self.memory,
        )
    }

    fn row<T: Element>(&mut self, series: Series, size: usize, is_rival: bool) -> Result<Row> {
        let benchmark = self.sweep.benchmark;
        let (count, size) = self.sweep.fit(size, series.data_type, self.harness.ranks);
        let oracle = self.oracle(series, size);
        let (plan, is_shared) = (
            self.trial::<T>(&oracle, Placement::OutOfPlace).plan()?,
            self.sweep.shares_buffers,
        );
        Ok(Row {
            size,
            count,
            data_type: series.data_type,
            operator: series.operator,
            root: series.root,
            is_rival,
            plan: plan.map(|plan| plan.as_run(is_shared)),
            out_of_place: self.measure::<T>(series, size, Placement::OutOfPlace)?,
            in_place: (benchmark.runs_in_place())
                .then(|| self.measure::<T>(series, size, Placement::InPlace))
                .transpose()?,
        })
    }

    fn measure<T: Element>(
        &mut self,
        series: Series,
        size: usize,
        placement: Placement,
    ) -> Result<Timing> {
        let (sweep, ranks) = (self.sweep, self.harness.ranks);
        let oracle = self.oracle(series, size);
        let threads = self.threads;
        let elapsed = self.trial::<T>(&oracle, placement).time(threads)?;
        let mut wrong = 0;
        let checks = sweep.codec.map_or(sweep.checks, |_| 0);
        for _ in 0..checks {
            let oracle = self.oracle(series, size);
            let mut trial = self.trial::<T>(&oracle, placement);
            trial.fill()?;
            let saved = trial.save_tensors();
            trial.run()?;
            trial.collect()?;
            wrong += trial.count_wrong() + trial.count_wrong_tensors(saved);
        }

        let mut totals = [elapsed.as_nanos() as u64, wrong];
        self.harness.agree(&mut totals, Op::Sum)?;
        let [nanoseconds, wrong] = totals;
        let calls = sweep.iterations as f64 * sweep.graph_launches.max(1) as f64;
        let mean = nanoseconds.max(1) as f64 / ranks as f64 / calls;
        let algorithm_bandwidth = size as f64 / mean;
        Ok(Timing {
            microseconds: mean / 1e3,
            algorithm_bandwidth,
            bus_bandwidth: algorithm_bandwidth * sweep.benchmark.bus_factor(ranks),
            wrong: (checks > 0).then_some(wrong),
        })
    }
}
