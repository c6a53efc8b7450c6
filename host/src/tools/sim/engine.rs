//! The event loop. Times are in nanoseconds.
//!
//! A slice starts when each message that it needs has arrived and each FIFO that it fills has a free slot. It holds its
//! worker, and within a node its links, since a worker's stores are what cross those. Across a network it only fills
//! a slot at its own end, which a relay sends on when the other end has room.

use roundel_dsl::ir::SLOTS;

use super::agenda::{Agenda, Event};
use super::cursor::Cursor;
use super::fabric::Link;
use super::port::Port;
use super::site::Site;
use super::timeline::{Act, Span};
use super::workload::{CallGroup, SliceLimit, Workload};
use crate::plan::rates::{MICROSECOND, Rates};
use crate::{Error, Protocol, Result};

/// A few minutes' work.
pub(super) const MOST_SLICES: SliceLimit = SliceLimit(1e9, "a simulation");
/// Sets a link apart from a strand, as the owner of a message in a port.
const RELAYED: u32 = 1 << 31;

/// A role on a channel, while it runs.
struct Strand<'a> {
    cursor: Cursor<'a>,
    rank: usize,
    /// Its job's place in the rank's group.
    place: usize,
    /// When its slice began, when the worker is done with that, and how many ports are not.
    began: f64,
    worked: f64,
    ports: u32,
}

#[derive(Clone, Default)]
struct Fifo {
    /// Steps that the sender has filled, that have left it, and that the receiver has read.
    filled: usize,
    sent: usize,
    read: usize,
    /// By slot: the bytes of its message, when that arrives, and when the sender hears that the slot is free.
    bytes: [f32; SLOTS],
    arrival: [f64; SLOTS],
    credit: [f64; SLOTS],
    /// The sender and the receiver, if they wait for this FIFO.
    waiting: [Option<u32>; 2],
    /// The ports and events for which its relay waits.
    relaying: u8,
}

#[derive(Clone, Default)]
struct Rank {
    group: usize,
    began: f64,
    /// By place in the group, the strands that are running; and the jobs that have yet to end.
    strands: Vec<u32>,
    jobs: usize,
    /// When its thread is next free, on the CPU.
    busy_until: f64,
    ended: Option<f64>,
}

struct Engine<'a> {
    workload: &'a Workload,
    links: &'a [Link],
    rates: &'a Rates,
    now: f64,
    agenda: Agenda,
    strands: Vec<Strand<'a>>,
    spare_strands: Vec<u32>,
    fifos: Vec<Fifo>,
    ports: Vec<Port>,
    ranks: Vec<Rank>,
    timeline: Option<&'a mut Vec<Span>>,
}

/// When each rank ends.
pub(super) fn run(
    workload: &Workload,
    site: &Site,
    timeline: Option<&mut Vec<Span>>,
) -> Result<Vec<f64>> {
    let fabric = &workload.fabric;
    let mut engine = Engine {
        workload,
        links: &fabric.links,
        rates: &site.rates,
        now: 0.0,
        agenda: Agenda::default(),
        strands: Vec::new(),
        spare_strands: Vec::new(),
        fifos: vec![Fifo::default(); fabric.links.len()],
        ports: fabric.ports.clone(),
        ranks: vec![Rank::default(); site.ranks],
        timeline,
    };
    (0..site.ranks).for_each(|rank| engine.await_group(rank));
    while let Some((time, event)) = engine.agenda.pop() {
        engine.now = time;
        match event {
            Event::CallGroup(rank) => engine.start_group(rank as usize),
            Event::Start(strand) => engine.start_slice(strand),
            Event::Monitored(strand) => engine.await_slice(strand),
            Event::End(strand) => engine.end_slice(strand),
            Event::Port(port) => engine.drain(port),
            Event::Relay(link) => {
                engine.fifos[link as usize].relaying = 0;
                engine.relay(link as usize);
            }
        }
    }
    let end = |(rank, state): (usize, &Rank)| {
        state.ended.ok_or_else(|| {
            Error::invalid(format!(
                "rank {rank} would wait for ever in its call {}: these calls rely on more buffering than this cluster has, or on another communicator",
                state.group + 1
            ))
        })
    };
    engine.ranks.iter().enumerate().map(end).collect()
}

impl<'a> Engine<'a> {
    fn note(&mut self, rank: usize, start: f64, act: impl FnOnce() -> Act) {
        if let Some(timeline) = &mut self.timeline {
            timeline.push(Span {
                rank,
                start,
                end: self.now,
                act: act(),
            });
        }
    }

    fn group(&self, rank: usize) -> &'a CallGroup {
        &self.workload.ranks[rank][self.ranks[rank].group]
    }

    fn await_group(&mut self, rank: usize) {
        let Some(group) = self.workload.ranks[rank].get(self.ranks[rank].group) else {
            self.ranks[rank].ended = Some(self.now);
            return;
        };
        let start = self.workload.start_of(group, self.rates);
        self.ranks[rank].began = self.now + group.gap;
        self.agenda
            .push(self.now + group.gap + start, Event::CallGroup(rank as u32));
    }

    /// Whether the job at a place in a rank's group waits for the one before it.
    fn follows(&self, rank: usize, place: usize) -> bool {
        let lane = |place: usize| {
            self.group(rank)
                .jobs
                .get(place)
                .map(|&job| self.workload.jobs[job as usize].key.lane)
        };
        place > 0 && lane(place) == lane(place - 1)
    }

    fn posted(&self, rank: usize, place: usize) -> f64 {
        self.ranks[rank].began + self.group(rank).delays[place]
    }

    fn start_group(&mut self, rank: usize) {
        let jobs = self.group(rank).jobs.len();
        // One more, so that the group cannot end before all its lanes have started.
        self.ranks[rank].jobs = jobs + 1;
        self.ranks[rank].strands = vec![0; jobs];
        for place in 0..jobs {
            if !self.follows(rank, place) {
                self.start_job(rank, place);
            }
        }
        self.count_off(rank);
    }

    fn start_job(&mut self, rank: usize, place: usize) {
        for cursor in self.workload.jobs[self.group(rank).jobs[place] as usize].cursors(rank) {
            let strand = Strand {
                cursor,
                rank,
                place,
                began: 0.0,
                worked: 0.0,
                ports: 0,
            };
            let index = self
                .spare_strands
                .pop()
                .unwrap_or(self.strands.len() as u32);
            match self.strands.get_mut(index as usize) {
                Some(spare) => *spare = strand,
                None => self.strands.push(strand),
            }
            self.ranks[rank].strands[place] += 1;
            match self.posted(rank, place) + self.rates.start(false) {
                due if due > self.now => self.agenda.push(due, Event::Monitored(index)),
                _ => self.await_slice(index),
            }
        }
        if self.ranks[rank].strands[place] == 0 {
            self.end_job(rank, place);
        }
    }

    fn end_job(&mut self, rank: usize, place: usize) {
        let job = self.group(rank).jobs[place];
        self.note(rank, self.posted(rank, place), || Act::PlannedCall(job));
        if self.follows(rank, place + 1) {
            self.start_job(rank, place + 1);
        }
        self.count_off(rank);
    }

    fn count_off(&mut self, rank: usize) {
        self.ranks[rank].jobs -= 1;
        if self.ranks[rank].jobs == 0 {
            self.ranks[rank].group += 1;
            self.await_group(rank);
        }
    }

    fn await_slice(&mut self, strand: u32) {
        let ([from, to], mut ready) = (self.strands[strand as usize].cursor.links(), self.now);
        for link in from {
            let fifo = &mut self.fifos[link];
            if fifo.read == fifo.sent {
                fifo.waiting[1] = Some(strand);
                return;
            }
            ready = ready.max(fifo.arrival[fifo.read % SLOTS]);
        }
        for link in to {
            let (fifo, is_far) = (&mut self.fifos[link], self.links[link].is_far);
            if fifo.filled == SLOTS + if is_far { fifo.sent } else { fifo.read } {
                fifo.waiting[0] = Some(strand);
                return;
            }
            if !is_far {
                ready = ready.max(fifo.credit[fifo.filled % SLOTS]);
            }
        }
        match ready > self.now {
            true => self.agenda.push(ready, Event::Start(strand)),
            false => self.start_slice(strand),
        }
    }

    fn wake(&mut self, link: usize, end: usize) {
        if let Some(strand) = self.fifos[link].waiting[end].take() {
            self.await_slice(strand);
        }
    }

    fn start_slice(&mut self, index: u32) {
        let strand = &mut self.strands[index as usize];
        let (cost, [from, to]) = (
            strand.cursor.cost(self.links, self.rates),
            strand.cursor.links(),
        );
        let thread = &mut self.ranks[strand.rank].busy_until;
        let takes_turns = !self.rates.is_gpu() && !strand.cursor.is_reducer;
        strand.began = if takes_turns {
            self.now.max(*thread)
        } else {
            self.now
        };
        strand.worked = strand.began + cost.work;
        if takes_turns {
            *thread = strand.worked;
        }
        let (mut ports, links) = (0, self.links);
        for link in from.filter(|&link| cost.pulls && !links[link].is_far) {
            ports += self.admit(link, cost.bytes, index);
        }
        for link in to {
            let fifo = &mut self.fifos[link];
            fifo.bytes[fifo.filled % SLOTS] = cost.bytes as f32;
            if !links[link].is_far && !cost.offers {
                ports += self.admit(link, cost.bytes, index);
            }
        }
        let strand = &mut self.strands[index as usize];
        strand.ports = ports;
        if ports == 0 {
            let worked = strand.worked;
            self.agenda.push(worked, Event::End(index));
        }
    }

    fn end_slice(&mut self, index: u32) {
        let Strand {
            cursor,
            rank,
            place,
            began,
            ..
        } = self.strands[index as usize];
        if !cursor.is_reducer {
            self.note(rank, began, || Act::slice(&cursor));
        }
        let [from, to] = cursor.links();
        for link in to {
            self.fifos[link].filled += 1;
            match self.links[link].is_far {
                true => self.relay(link),
                false => self.deliver(link),
            }
        }
        for link in from {
            // A credit is one word, with no fence behind it.
            let (heard, fifo) = (
                self.now + self.latency(link, Protocol::Ll),
                &mut self.fifos[link],
            );
            fifo.credit[fifo.read % SLOTS] = heard;
            fifo.read += 1;
            match self.links[link].is_far {
                true => self.relay(link),
                false => self.wake(link, 0),
            }
        }
        if self.strands[index as usize].cursor.advance() {
            return self.await_slice(index);
        }
        self.spare_strands.push(index);
        self.ranks[rank].strands[place] -= 1;
        if self.ranks[rank].strands[place] == 0 {
            self.end_job(rank, place);
        }
    }

    fn latency(&self, link: usize, protocol: Protocol) -> f64 {
        let Rates { local, network, .. } = self.rates;
        MICROSECOND
            * if self.links[link].is_far {
                network.latency_us[protocol]
            } else {
                local.latency_us[protocol]
            }
    }

    /// The link's next message has left its sender.
    fn deliver(&mut self, link: usize) {
        let (arrival, fifo) = (
            self.now + self.latency(link, self.links[link].route.protocol),
            &mut self.fifos[link],
        );
        fifo.arrival[fifo.sent % SLOTS] = arrival;
        fifo.sent += 1;
        self.wake(link, 1);
    }

    fn relay(&mut self, link: usize) {
        loop {
            let fifo = &mut self.fifos[link];
            if fifo.relaying > 0 || fifo.sent == fifo.filled || fifo.sent == fifo.read + SLOTS {
                return;
            }
            let (credit, bytes) = (
                fifo.credit[fifo.sent % SLOTS],
                fifo.bytes[fifo.sent % SLOTS],
            );
            if credit > self.now {
                fifo.relaying = 1;
                return self.agenda.push(credit, Event::Relay(link as u32));
            }
            match self.admit(link, bytes.into(), link as u32 | RELAYED) {
                0 => self.relayed(link),
                ports => self.fifos[link].relaying = ports as u8,
            }
        }
    }

    fn relayed(&mut self, link: usize) {
        self.deliver(link);
        self.wake(link, 0);
    }

    /// Puts a message into each of a link's ports at once, and counts them.
    fn admit(&mut self, link: usize, bytes: f64, owner: u32) -> u32 {
        let mut count = 0;
        for port in self.links[link].ports.into_iter().flatten() {
            self.ports[port as usize].admit(self.now, bytes, owner);
            self.watch(port);
            count += 1;
        }
        count
    }

    fn watch(&mut self, port: u32) {
        if let Some(end) = self.ports[port as usize].next_end() {
            self.agenda.push(end, Event::Port(port));
        }
    }

    /// The event is stale if a message has come since it was scheduled.
    fn drain(&mut self, index: u32) {
        let port = &mut self.ports[index as usize];
        let Some(owner) = (port.next_end())
            .filter(|&end| end <= self.now)
            .and_then(|_| port.release(self.now))
        else {
            return;
        };
        self.watch(index);
        if owner & RELAYED != 0 {
            let link = (owner & !RELAYED) as usize;
            self.fifos[link].relaying -= 1;
            if self.fifos[link].relaying == 0 {
                self.relayed(link);
                self.relay(link);
            }
            return;
        }
        let strand = &mut self.strands[owner as usize];
        strand.ports -= 1;
        match (strand.ports, strand.worked) {
            (0, worked) if worked > self.now => self.agenda.push(worked, Event::End(owner)),
            (0, _) => self.end_slice(owner),
            _ => {}
        }
    }
}
