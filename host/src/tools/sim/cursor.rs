//! Steps through one role's slices on one channel, by the kernels' own arithmetic.

use roundel_device::geometry::Pass;
use roundel_device::wire::Format;
use roundel_dsl::ir::{Inbound, Outbound};
use roundel_dsl::script::Step;

use super::fabric::{Link, Wiring};
use super::workload::PlannedCall;
use crate::Protocol;
use crate::plan::rates::Rates;

#[derive(Clone, Copy)]
pub(super) struct Cursor<'a> {
    pub job: &'a PlannedCall,
    pub channel: u32,
    /// Whether it is a reducer's, which has no worker to wait for.
    pub is_reducer: bool,
    /// `None` if the rank has only one.
    pub role: Option<u8>,
    wiring: &'a Wiring,
    steps: &'a [Step],
    share: f64,
    step: usize,
    pass: Pass,
    end: u64,
    skip: u32,
}

/// What a slice takes.
pub(super) struct Cost {
    /// Of its worker, in nanoseconds.
    pub work: f64,
    /// The bytes of each of its messages, with header and flags.
    pub bytes: f64,
    /// Whether it fetches its inbound data, and whether its outbound data stays for the peers to fetch.
    pub pulls: bool,
    pub offers: bool,
}

impl PlannedCall {
    /// One for each of a rank's roles on each channel. The reducers' groups count as more roles of rank 0.
    pub(super) fn cursors(&self, rank: usize) -> impl Iterator<Item = Cursor<'_>> {
        let place =
            (self.key.lane.pair()).map_or(rank, |[_, receiver]| usize::from(receiver == rank));
        (0..)
            .zip(&*self.channels)
            .flat_map(move |(channel, wiring)| {
                let (script, (start, end)) = (&*wiring.script, self.plan.geometry.share(channel));
                let own = script.strands_of(place);
                let groups = if place == 0 {
                    script.strands_of_network()
                } else {
                    &[]
                };
                (0..)
                    .zip(own.iter().chain(groups))
                    .map(move |(role, strand): (usize, _)| Cursor {
                        job: self,
                        channel,
                        is_reducer: role >= own.len(),
                        role: (own.len() > 1).then_some(role as u8),
                        wiring,
                        steps: script.steps(strand),
                        share: script.share(strand),
                        step: 0,
                        pass: self.plan.geometry.pass(start, end),
                        end,
                        skip: 0,
                    })
            })
    }
}

impl<'a> Cursor<'a> {
    #[inline]
    pub(super) fn step(&self) -> &'a Step {
        &self.steps[self.step]
    }

    /// The links from which the slice receives, and those on which it sends.
    #[inline]
    pub(super) fn links(&self) -> [impl Iterator<Item = usize> + use<'a>; 2] {
        let (wiring, (from, to)) = (self.wiring, self.wiring.script.legs(self.step()));
        [from, to].map(move |legs| {
            legs.iter()
                .map(move |&leg| wiring.links[leg as usize] as usize)
        })
    }

    #[inline]
    pub(super) fn cost(&self, links: &[Link], rates: &Rates) -> Cost {
        let (step, plan, wiring) = (self.step(), &self.job.plan, self.wiring);
        // After a rendezvous there are no lines, and no slices to pay for.
        let meets = plan.direct && plan.has_rendezvous;
        let (geometry, format, count) = (
            &plan.geometry,
            Format::of(if meets {
                Protocol::Simple
            } else {
                plan.protocol
            }),
            u32::from(step.count),
        );
        let pieces = (step.chunks().each(geometry.chunks as usize))
            .map(|chunk| geometry.piece(&self.pass, chunk as u32, self.skip));
        let len = f64::from(pieces.map(|piece| piece.len).sum::<u32>()) / f64::from(count);
        let load = wiring.script.load(step, |leg| {
            links[wiring.links[leg as usize] as usize].is_far
        });
        Cost {
            work: if self.is_reducer {
                0.0
            } else if meets {
                load.direct_touches as f64 * len / rates.worker.direct_gb_per_s
            } else {
                rates.work(&load, len, plan.protocol, plan.direct, self.share)
            },
            bytes: f64::from(
                format.header
                    + format.lines(plan.packing.on_wire(geometry.pitch(&self.pass, self.skip)))
                        * format.line
                        * count,
            ),
            pulls: plan.direct && step.primitive.inbound == Some(Inbound::Read),
            offers: plan.direct && step.primitive.outbound == Some(Outbound::Offer),
        }
    }

    /// Moves to the next slice, and tells whether there is one.
    #[inline]
    pub(super) fn advance(&mut self) -> bool {
        let geometry = &self.job.plan.geometry;
        self.skip += geometry.slice_len;
        if self.skip < self.pass.chunk_len {
            return true;
        }
        (self.skip, self.step) = (0, self.step + 1);
        if self.step < self.steps.len() {
            return true;
        }
        let offset = self.pass.offset + u64::from(self.pass.len);
        (self.step, self.pass) = (0, geometry.pass(offset, self.end));
        offset < self.end
    }

    /// About how many there are, from the start.
    pub(super) fn slices(&self) -> f64 {
        let passes =
            ((self.end - self.pass.offset) as f64 / f64::from(self.pass.len.max(1))).max(1.0);
        passes
            * self.steps.len() as f64
            * f64::from(
                self.pass
                    .chunk_len
                    .div_ceil(self.job.plan.geometry.slice_len)
                    .max(1),
            )
    }
}
