//! A sweep's calls without their buffers, for what explains or predicts them.

use roundel_transports::Lane;

use super::sweep::Series;
use super::{Benchmark, Operator, Sweep};
use crate::call::element::Reduction;
use crate::plan::{Forced, Key, LinkProperties, Registry, candidates};
use crate::tools::oracle::Pattern;
use crate::{Collective, Error, Result};

/// No buffer limits a call that is only described, and its offsets must stay far from overflowing.
pub(crate) fn check_imagined_len(bytes: usize) -> Result<()> {
    match bytes <= 1 << 50 {
        true => Ok(()),
        false => Err(Error::invalid(format!(
            "a call that is explained or simulated has at most 2^50 bytes, not {bytes}"
        ))),
    }
}

/// The call of one row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BenchmarkCase {
    pub benchmark: Benchmark,
    /// The bytes of the larger buffer.
    pub size: usize,
    /// It forces nothing. For a call made of sends, it is that of one between the first rank and the last.
    pub key: Key,
    root: usize,
    ranks: usize,
}

impl BenchmarkCase {
    /// One rank's requests, apart from its copy to itself.
    pub(crate) fn keys(&self, rank: usize) -> Vec<Key> {
        let (ranks, root) = (self.ranks, self.root);
        let others = (1..ranks).map(|hop| (rank + hop) % ranks);
        let (to, from) = (
            |peer| Lane::between(rank, peer),
            |peer| Lane::between(peer, rank),
        );
        let lanes = match self.benchmark {
            _ if self.key.lane == Lane::COLLECTIVES => vec![Lane::COLLECTIVES],
            Benchmark::SendRecv => vec![to((rank + 1) % ranks), from((rank + ranks - 1) % ranks)],
            Benchmark::AllToAll => others.flat_map(|peer| [to(peer), from(peer)]).collect(),
            Benchmark::Gather if rank == root => others.map(from).collect(),
            Benchmark::Gather => vec![to(root)],
            Benchmark::Scatter if rank == root => others.map(to).collect(),
            Benchmark::Scatter => vec![from(root)],
            _ => vec![Lane::COLLECTIVES],
        };
        lanes
            .into_iter()
            .map(|lane| Key { lane, ..self.key })
            .collect()
    }
}

impl Sweep {
    pub(crate) fn cases(&self, ranks: usize) -> Result<impl Iterator<Item = BenchmarkCase>> {
        self.validate(ranks)?;
        check_imagined_len(self.largest_size())?;
        let series = self.series().into_iter();
        Ok(series.flat_map(move |series| {
            self.each_size()
                .map(move |size| self.case(series, size, ranks))
        }))
    }

    /// The lane on which its calls are planned.
    pub(crate) fn lane(&self, registry: &Registry) -> Lane {
        match self.is_whole_all_to_all(registry) {
            true => Lane::COLLECTIVES,
            false => self.usual_lane(registry.topology(Collective::AllReduce).ranks()),
        }
    }

    fn is_whole_all_to_all(&self, registry: &Registry) -> bool {
        self.benchmark == Benchmark::AllToAll && registry.has_all_to_all(self.forced())
    }

    fn usual_lane(&self, ranks: usize) -> Lane {
        match self.collective() {
            Collective::SendRecv => Lane::between(0, ranks - 1),
            _ => Lane::COLLECTIVES,
        }
    }

    fn collective(&self) -> Collective {
        match self.benchmark.pattern() {
            Pattern::Collective(collective) => collective,
            _ => Collective::SendRecv,
        }
    }

    fn case(&self, series: Series, size: usize, ranks: usize) -> BenchmarkCase {
        let (count, size) = self.fit(size, series.data_type, ranks);
        let (collective, root) = (self.collective(), series.root.unwrap_or(0));
        let key = Key {
            block_len: count * series.data_type.size(),
            lane: self.usual_lane(ranks),
            root: if collective.is_rooted() { root } else { 0 },
            collective,
            data_type: series.data_type,
            reduction: series.operator.map_or(Reduction::None, Operator::reduction),
            summation: self.summation,
            custom: None,
            stages: Default::default(),
            force: None,
        };
        BenchmarkCase {
            benchmark: self.benchmark,
            size,
            key,
            root,
            ranks,
        }
    }

    /// A key with what this sweep forces.
    pub(crate) fn forcing(&self, mut key: Key, registry: &Registry) -> Result<Key> {
        if self.is_whole_all_to_all(registry) {
            (key.collective, key.lane) = (Collective::AllToAll, Lane::COLLECTIVES);
        }
        Ok(Key {
            stages: self.stages(key.data_type, key.reduction)?,
            force: Forced::new(self.forced(), key.collective, registry)?,
            summation: if self.has_summation {
                self.summation
            } else {
                registry.options.summation
            },
            ..key
        })
    }

    /// The sweeps that [`Self::compare`] adds to a valid one. `links` is that of its lane.
    pub(crate) fn rivals(
        &self,
        registry: &mut Registry,
        links: &LinkProperties,
    ) -> Result<Vec<Self>> {
        let mut rivals = Vec::new();
        for series in self.series().into_iter().filter(|_| self.compares) {
            let key = self.forcing(
                self.case(series, self.largest_size(), links.ranks).key,
                registry,
            )?;
            let Some(problem) = key.problem(registry, links)? else {
                continue;
            };
            for priced in candidates(registry, &problem)?
                .into_iter()
                .flat_map(|candidate| candidate.outcome)
            {
                let forced = self
                    .clone()
                    .algorithm(priced.plan.algorithm.name())
                    .protocol(priced.plan.protocol);
                rivals.push(
                    forced
                        .data_types([series.data_type])
                        .operators(series.operator)
                        .roots(series.root),
                );
            }
        }
        Ok(rivals)
    }
}
