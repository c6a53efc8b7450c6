//! GOAL, the language of LogGOPSim and ATLAHS: each rank's sends, receives and work, and what each must wait for.
//!
//! Those simulators know only a network, so a GOAL rank is a node, as in ATLAHS. A message within a node is work that
//! takes its link's time. Slots and credits are left out, since their sends never wait for room.

use std::fmt::Write as _;
use std::io::{self, BufWriter, Write};

use rustc_hash::FxHashMap;

use super::cursor::Cursor;
use super::fabric::Link;
use super::site::Site;
use super::workload::{SliceLimit, Workload};
use crate::plan::rates::MICROSECOND;

/// About 20 GB of text.
pub(super) const MOST_SLICES: SliceLimit = SliceLimit(1e8, "a schedule");
/// LogGOPSim numbers a rank's CPUs in a byte. Beyond that, streams share them.
const MOST_CPUS: usize = 255;

/// Something that does one thing at a time.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Stream {
    Rank(usize),
    /// A rank's role on a channel, in a lane.
    Block(usize, usize, u32, Option<u8>),
    /// What a local message shares with others, and its flight.
    Port(u32),
    Link(usize),
    Delay(usize),
}

/// One node's block of the file.
struct Node<'a, W> {
    out: &'a mut W,
    site: &'a Site,
    links: &'a [Link],
    labels: usize,
    cpus: FxHashMap<Stream, usize>,
    /// By link, the messages so far at each end.
    counts: FxHashMap<usize, [usize; 2]>,
    /// A label must be defined before it is needed, and a receiver may be written before its sender.
    needs: String,
}

pub(super) fn write(workload: &Workload, site: &Site, out: impl Write) -> io::Result<()> {
    let mut out = BufWriter::new(out);
    writeln!(out, "num_ranks {}", site.nodes())?;
    for index in 0..site.nodes() {
        writeln!(out, "\nrank {index} {{")?;
        let mut node = Node {
            out: &mut out,
            site,
            links: &workload.fabric.links,
            labels: 0,
            cpus: FxHashMap::default(),
            counts: FxHashMap::default(),
            needs: String::new(),
        };
        (0..site.ranks)
            .filter(|&rank| site.node(rank) == index)
            .try_for_each(|rank| node.rank(workload, rank))?;
        let needs = node.needs;
        writeln!(out, "{needs}}}")?;
    }
    out.flush()
}

impl<W: Write> Node<'_, W> {
    fn cpu(&mut self, stream: Stream) -> usize {
        let next = self.cpus.len() % MOST_CPUS;
        *self.cpus.entry(stream).or_insert(next)
    }

    fn label(&mut self) -> String {
        self.labels += 1;
        format!("l{}", self.labels)
    }

    fn need(&mut self, label: &str, earlier: &[String]) {
        earlier
            .iter()
            .for_each(|earlier| _ = writeln!(self.needs, "{label} requires {earlier}"));
    }

    fn calc(
        &mut self,
        label: String,
        nanoseconds: f64,
        stream: Stream,
        after: &[String],
    ) -> io::Result<String> {
        let cpu = self.cpu(stream);
        writeln!(self.out, "{label}: calc {nanoseconds:.0} cpu {cpu}")?;
        self.need(&label, after);
        Ok(label)
    }

    fn rank(&mut self, workload: &Workload, rank: usize) -> io::Result<()> {
        let mut ends = Vec::new();
        for group in &workload.ranks[rank] {
            let jobs = Vec::from_iter(group.jobs.iter().map(|&job| &workload.jobs[job as usize]));
            let (label, starting) = (self.label(), workload.start_of(group, &self.site.rates));
            let start = self.calc(label, group.gap + starting, Stream::Rank(rank), &ends)?;
            ends = vec![start.clone()];
            let jobs = Vec::from_iter(jobs.into_iter().zip(&group.delays));
            for lane in jobs.chunk_by(|(a, _), (b, _)| a.key.lane == b.key.lane) {
                let mut last = vec![start.clone()];
                for &(job, &delay) in lane {
                    if delay > 0.0 {
                        let label = self.label();
                        let stream = Stream::Delay(self.labels);
                        last.push(self.calc(label, delay, stream, std::slice::from_ref(&start))?);
                    }
                    last = job
                        .cursors(rank)
                        .map(|cursor| self.strand(cursor, rank, last.clone()))
                        .collect::<io::Result<_>>()?;
                }
                ends.extend(last);
            }
        }
        Ok(())
    }

    /// Returns the label of its last slice.
    fn strand(
        &mut self,
        mut cursor: Cursor<'_>,
        rank: usize,
        mut after: Vec<String>,
    ) -> io::Result<String> {
        let stream = match self.site.rates.is_gpu() {
            true => Stream::Block(
                rank,
                cursor.job.key.lane.index(rank),
                cursor.channel,
                cursor.role,
            ),
            false => Stream::Rank(rank),
        };
        loop {
            let (cost, [from, to]) = (cursor.cost(self.links, &self.site.rates), cursor.links());
            let arrivals = from
                .map(|link| self.message(link, 1, cost.bytes, stream, &after))
                .collect::<io::Result<Vec<_>>>()?;
            let label = self.label();
            after = vec![self.calc(label, cost.work, stream, &[after, arrivals].concat())?];
            for link in to {
                self.message(link, 0, cost.bytes, stream, &after)?;
            }
            if !cursor.advance() {
                return Ok(after.swap_remove(0));
            }
        }
    }

    /// One end of a link's next message: 0 sends, and 1 receives.
    fn message(
        &mut self,
        index: usize,
        end: usize,
        bytes: f64,
        stream: Stream,
        after: &[String],
    ) -> io::Result<String> {
        let (
            Link {
                ends,
                route,
                is_far,
                ports,
            },
            site,
        ) = (&self.links[index], self.site);
        let count = &mut self.counts.entry(index).or_default()[end];
        let step = std::mem::replace(count, *count + 1);
        if !is_far {
            let (label, local) = (format!("m{index}_{step}"), site.rates.local);
            if end == 1 {
                return Ok(label);
            }
            let (leaving, port) = (
                self.label(),
                ports[0].map_or(Stream::Link(index), Stream::Port),
            );
            let left = self.calc(leaving, bytes / local.gb_per_s, port, after)?;
            return self.calc(
                label,
                local.latency_us[route.protocol] * MICROSECOND,
                Stream::Link(index),
                &[left],
            );
        }
        let (label, cpu, nic) = (self.label(), self.cpu(stream), site.nic(ends[end], *route));
        let ([verb, word], peer) = (
            [["send", "to"], ["recv", "from"]][end],
            site.node(ends[1 - end]),
        );
        // Messages with one tag keep their order, as a connection's do.
        writeln!(
            self.out,
            "{label}: {verb} {bytes:.0}b {word} {peer} tag {index} cpu {cpu} nic {nic}"
        )?;
        self.need(&label, after);
        Ok(label)
    }
}
