//! Every rank's calls, planned and connected.

use std::rc::Rc;

use roundel_device::geometry::Blocks;
use rustc_hash::FxHashMap;

use super::fabric::{Fabric, Wiring};
use super::site::Site;
use crate::plan::rates::{MICROSECOND, Rates};
use crate::plan::{Key, Plan};
use crate::tools::perf::{BenchmarkCase, Sweep, check_imagined_len};
use crate::tools::recording::Recording;
use crate::{Error, Result};

/// Over all ranks. An all-to-all on 1,024 ranks has two million.
const MOST_REQUESTS: usize = 1 << 22;

/// One collective or send, whichever ranks make it and however often.
pub(super) struct PlannedCall {
    pub key: Key,
    pub plan: Plan,
    pub channels: Rc<[Wiring]>,
}

/// Jobs that a rank starts together. Those of one lane are adjacent, and run in order.
pub(super) struct CallGroup {
    /// The nanoseconds since the last group ended.
    pub gap: f64,
    pub jobs: Box<[u32]>,
    /// By job: how long after the group it starts, at the earliest.
    pub delays: Box<[f64]>,
}

/// The most slices that some use of a workload can take, and that use in words.
#[derive(Clone, Copy)]
pub(super) struct SliceLimit(pub f64, pub &'static str);

impl SliceLimit {
    fn check(self, slices: f64) -> Result<()> {
        let Self(most, purpose) = self;
        match slices <= most {
            true => Ok(()),
            false => Err(Error::invalid(format!(
                "these calls have about {slices:.0} slices, and {purpose} can have {most:.0}"
            ))),
        }
    }
}

pub(super) struct Workload {
    limit: SliceLimit,
    pub jobs: Vec<PlannedCall>,
    pub ranks: Vec<Vec<CallGroup>>,
    pub fabric: Fabric,
    /// `None` for a request that needs no other rank.
    places: FxHashMap<Key, Option<u32>>,
    requests: usize,
}

impl Workload {
    fn new(ranks: usize, limit: SliceLimit) -> Self {
        Self {
            ranks: (0..ranks).map(|_| Vec::new()).collect(),
            limit,
            jobs: Vec::new(),
            fabric: Fabric::default(),
            places: FxHashMap::default(),
            requests: 0,
        }
    }

    pub(super) fn of_cases(
        sweep: &Sweep,
        cases: impl IntoIterator<Item = BenchmarkCase>,
        site: &mut Site,
        limit: SliceLimit,
    ) -> Result<Self> {
        let mut workload = Self::new(site.ranks, limit);
        for mut case in cases {
            case.key = sweep.forcing(case.key, &site.registry)?;
            // Before any is connected, which takes far more memory.
            (0..site.ranks).try_for_each(|rank| workload.count(case.keys(rank).len()))?;
            for rank in 0..site.ranks {
                workload.push(
                    rank,
                    0.0,
                    case.keys(rank).into_iter().map(|key| (0.0, key)).collect(),
                    site,
                )?;
            }
        }
        workload.check_slices().map(|()| workload)
    }

    pub(super) fn of_recording(
        recording: &Recording,
        site: &mut Site,
        limit: SliceLimit,
    ) -> Result<Self> {
        if recording.ranks() != site.ranks {
            return Err(Error::invalid(format!(
                "the run has {} ranks, but the cluster has {}",
                recording.ranks(),
                site.ranks
            )));
        }
        let mut workload = Self::new(site.ranks, limit);
        workload.count(recording.calls())?;
        for (rank, groups) in recording.groups(&site.registry)?.into_iter().enumerate() {
            groups
                .into_iter()
                .try_for_each(|(gap, keys)| workload.push(rank, gap, keys, site))?;
        }
        workload.check_slices().map(|()| workload)
    }

    /// The nanoseconds before a group's first slice. Those of a rendezvous stand for its last fence too.
    pub(super) fn start_of(&self, group: &CallGroup, rates: &Rates) -> f64 {
        let start = |&job: &u32| match self.jobs[job as usize].plan {
            Plan {
                direct: true,
                has_rendezvous: true,
                ..
            } => rates.start(false) + rates.worker.slice_us.simple * MICROSECOND,
            plan => rates.start(plan.direct),
        };
        // An epilogue delays its group's end as much as if it ran first.
        let epilogue = |&job: &u32| rates.epilogue(&self.jobs[job as usize].plan);
        let jobs = group.jobs.iter();
        jobs.clone().map(start).fold(rates.start(false), f64::max) + jobs.map(epilogue).sum::<f64>()
    }

    fn count(&mut self, requests: usize) -> Result<()> {
        self.requests += requests;
        match self.requests <= MOST_REQUESTS {
            true => Ok(()),
            false => Err(Error::invalid(format!(
                "a simulation has at most {MOST_REQUESTS} collectives, sends and receives, over all ranks"
            ))),
        }
    }

    /// Each key comes with its delay.
    fn push(
        &mut self,
        rank: usize,
        gap: f64,
        mut keys: Vec<(f64, Key)>,
        site: &mut Site,
    ) -> Result<()> {
        keys.sort_by_key(|(_, key)| key.lane.index(rank));
        let (mut jobs, mut delays) = (Vec::new(), Vec::new());
        for (delay, key) in keys {
            jobs.extend(self.job(&key, site)?);
            delays.resize(jobs.len(), delay);
        }
        self.ranks[rank].push(CallGroup {
            gap,
            jobs: jobs.into(),
            delays: delays.into(),
        });
        Ok(())
    }

    fn job(&mut self, key: &Key, site: &mut Site) -> Result<Option<u32>> {
        if let Some(&known) = self.places.get(key) {
            return Ok(known);
        }
        check_imagined_len(key.block_len)?;
        let (links, mut place) = (site.links(key.lane), None);
        if let Some(plan) = key.plan(&mut site.registry, &links)? {
            place = Some(self.jobs.len() as u32);
            // Unrolling a large job takes seconds and gigabytes, so one call that is too long by itself is refused first.
            let geometry = plan.geometry;
            let in_slice = u64::from(geometry.slice_len)
                * u64::from(if geometry.blocks == Blocks::One {
                    geometry.chunks
                } else {
                    1
                });
            let primitives = site.registry.primitives(plan.algorithm, key.root);
            self.limit
                .check(primitives as f64 * geometry.block_len as f64 / in_slice as f64)?;
            self.jobs.push(PlannedCall {
                key: *key,
                plan,
                channels: self.fabric.wire(&plan, key, site)?,
            });
        }
        self.places.insert(*key, place);
        Ok(place)
    }

    /// Refuses at once what would take too long.
    fn check_slices(&self) -> Result<()> {
        let mut slices = 0.0;
        for (rank, groups) in self.ranks.iter().enumerate() {
            for &job in groups.iter().flat_map(|group| &group.jobs) {
                slices += self.jobs[job as usize]
                    .cursors(rank)
                    .map(|cursor| cursor.slices())
                    .sum::<f64>();
            }
        }
        self.limit.check(slices)
    }
}
