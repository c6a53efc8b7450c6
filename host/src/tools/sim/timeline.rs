//! What happened when in a simulation, for a trace.

use std::io::{self, Write};

use super::cursor::Cursor;
use super::site::Site;
use super::workload::{SliceLimit, Workload};
use crate::tools::recording::{Perfetto, Track};

/// About 300 MB of text, which is as much as a browser opens.
pub(super) const MOST_SLICES: SliceLimit = SliceLimit(3e6, "a trace");

pub(super) struct Span {
    pub rank: usize,
    pub start: f64,
    pub end: f64,
    pub act: Act,
}

pub(super) enum Act {
    PlannedCall(u32),
    Slice(Track, &'static str),
}

impl Act {
    pub(super) fn slice(cursor: &Cursor<'_>) -> Self {
        let track = Track {
            pair: cursor.job.key.lane.pair(),
            channel: Some(cursor.channel),
            role: cursor.role,
        };
        Self::Slice(track, cursor.step().primitive.name().unwrap_or("transfer"))
    }
}

pub(super) fn write(
    timeline: &[Span],
    workload: &Workload,
    site: &Site,
    out: impl Write,
) -> io::Result<()> {
    let mut trace = Perfetto::new(out);
    for rank in 0..site.ranks {
        trace.name_rank(
            rank,
            &format!("rank {rank}, node {} (simulated)", site.node(rank)),
        );
    }
    for Span {
        rank,
        start,
        end,
        act,
    } in timeline
    {
        match *act {
            Act::PlannedCall(job) => {
                let job = &workload.jobs[job as usize];
                let plan = (
                    job.plan.algorithm.name(),
                    job.plan.protocol,
                    job.plan.channels,
                );
                trace.call([*rank; 2], &job.key, Some(plan), [*start, *end]);
            }
            Act::Slice(track, name) => trace.span([*rank; 2], track, name, [*start, *end]),
        }
    }
    trace.finish()
}
