//! Which accesses to the ranks' buffers are safe.
//!
//! Any link may be direct or fall back to its FIFO. So a direct write may land at its send or at its receive,
//! and an offer be read when made or when taken: each counts as both accesses, with a claim in between.
//!
//! Passes cannot race with each other. Only scratch and the accumulator outlive a pass, no peer reaches them,
//! and the rules here leave each of their cells to one role, which writes it before reading it.

use super::clock::Clocks;
use super::pass::{Event, Pass};
use crate::case::Case;
use crate::error::{Fault, fault};
use crate::ir::Buffer;
use crate::script::Script;

/// Whether the input and the output are the same memory.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Placement {
    OutOfPlace,
    InPlace,
}

/// One chunk of one buffer of one rank.
#[derive(Clone, Copy)]
pub(super) struct Address {
    pub rank: usize,
    pub buffer: Buffer,
    pub chunk: usize,
}

impl Address {
    /// How many there are among the buffers that a pass reaches.
    pub(super) fn count(script: &Script) -> usize {
        let reaches = |buffer| script.has(|step| step.primitive.uses(buffer));
        let last = [Buffer::Accumulator, Buffer::Scratch]
            .into_iter()
            .find(|&buffer| reaches(buffer));
        (last.unwrap_or(Buffer::Output) as usize + 1) * script.ranks * script.chunks
    }

    /// A number below [`Self::count`].
    pub(super) fn index(self, script: &Script) -> usize {
        (self.buffer as usize * script.ranks + self.rank) * script.chunks + self.chunk
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "chunk {} of rank {}'s {}",
            self.chunk, self.rank, self.buffer
        )
    }
}

#[derive(Clone, Default)]
struct Cell {
    last_write: Option<Event>,
    /// Since the last write.
    reads: Vec<Event>,
    /// The strand of the cell's own rank that has written it.
    writing_role: Option<usize>,
    /// A direct write that its receive has yet to meet.
    landing: Option<Event>,
    /// How many peers have yet to read an offer of it.
    offers: usize,
    /// Whether it counts as the output too, by a copy in place.
    is_copied: bool,
}

pub(super) struct Memory<'a> {
    case: Case<'a>,
    pass: &'a Pass<'a>,
    placement: Placement,
    clocks: Clocks,
    cells: Vec<Cell>,
}

impl<'a> Memory<'a> {
    pub(super) fn new(case: Case<'a>, pass: &'a Pass<'a>, placement: Placement) -> Self {
        Self {
            case,
            pass,
            placement,
            clocks: Clocks::new(pass),
            cells: vec![Cell::default(); Address::count(pass.script)],
        }
    }

    /// Comes before a step's accesses.
    pub(super) fn start(&mut self, event: Event) {
        self.clocks.start(self.pass, event);
    }

    pub(super) fn read(&mut self, address: Address, event: Event) -> Result<(), Fault> {
        let index = self.access(address, event, "reads")?;
        let (rank, site) = (self.pass.rank(event), self.pass.step(event).site);
        let cell = &mut self.cells[index];
        match (address.buffer, cell.last_write) {
            (Buffer::Input, Some(_)) => fault!(
                site,
                "rank {rank} reads {address} after it was overwritten as output"
            ),
            (Buffer::Output | Buffer::Scratch | Buffer::Accumulator, None) if !cell.is_copied => {
                fault!(site, "rank {rank} reads {address} before it is written")
            }
            (Buffer::Accumulator, Some(write))
                if self.pass.step(write).chunks().first != address.chunk =>
            {
                let held = self.pass.step(write).chunks();
                fault!(site, "rank {rank} reads {address}, which holds {held}")
            }
            _ if self.clocks.are_kept() => cell.reads.push(event),
            _ => {}
        }
        Ok(())
    }

    pub(super) fn write(&mut self, address: Address, event: Event) -> Result<(), Fault> {
        let index = self.access(address, event, "writes")?;
        let (rank, site) = (self.pass.rank(event), self.pass.step(event).site);
        let cell = &mut self.cells[index];
        if cell.offers > 0 {
            fault!(
                site,
                "rank {rank} writes {address} while an offer of it may still be unread"
            );
        }
        for &read in &cell.reads {
            if !self.clocks.ordered(read, event) {
                fault!(
                    site,
                    "rank {rank} writes {address} while {} may still be reading it",
                    other(self.pass, read, event)
                );
            }
        }
        cell.reads.clear();
        cell.last_write = Some(event);
        if rank == address.rank {
            cell.writing_role = Some(event.strand);
        }
        Ok(())
    }

    /// Stores the chunk of the input that was just read, unscaled, in the output. In place that changes no byte.
    pub(super) fn copy_input(&mut self, address: Address, event: Event) -> Result<(), Fault> {
        match self.placement {
            Placement::OutOfPlace => self.write(address, event)?,
            Placement::InPlace => self.cell(address).is_copied = true,
        }
        Ok(())
    }

    /// The sender's half of a direct write.
    pub(super) fn send_direct(&mut self, address: Address, event: Event) -> Result<(), Fault> {
        self.write(address, event)?;
        self.cell(address).landing = Some(event);
        Ok(())
    }

    /// The receiver's half of a direct write.
    pub(super) fn receive_direct(&mut self, address: Address, event: Event) -> Result<(), Fault> {
        self.cell(address).landing = None;
        self.write(address, event)
    }

    /// Lends a cell that was just read to so many peers.
    pub(super) fn offer(&mut self, address: Address, peers: usize) {
        self.cell(address).offers += peers;
    }

    /// A peer's half of an offer.
    pub(super) fn read_offered(&mut self, address: Address, event: Event) -> Result<(), Fault> {
        self.cell(address).offers -= 1;
        self.read(address, event)
    }

    fn index(&self, mut address: Address) -> usize {
        if let (Placement::InPlace, Buffer::Input) = (self.placement, address.buffer) {
            address.buffer = Buffer::Output;
        }
        if address.buffer == Buffer::Accumulator {
            address.chunk = 0;
        }
        address.index(self.pass.script)
    }

    fn cell(&mut self, address: Address) -> &mut Cell {
        let index = self.index(address);
        &mut self.cells[index]
    }

    /// Applies the rules that reads and writes share, and finds the cell.
    fn access(&self, address: Address, event: Event, verb: &str) -> Result<usize, Fault> {
        let (rank, site) = (self.pass.rank(event), self.pass.step(event).site);
        let collective = self.case.program.collective;
        if let Some(reason) =
            collective.lack(address.buffer, address.rank, address.chunk, self.case.root)
        {
            fault!(site, "rank {rank} {verb} {address}, but {reason}");
        }
        let index = self.index(address);
        let cell = &self.cells[index];
        if let Some(landing) = cell.landing {
            let writer = self.pass.rank(landing);
            fault!(
                site,
                "rank {rank} {verb} {address} while a direct write from rank {writer} may be landing there"
            );
        }
        if rank == address.rank && cell.writing_role.is_some_and(|role| role != event.strand) {
            fault!(
                site,
                "rank {rank} {verb} {address}, which another of its roles writes"
            );
        }
        if let Some(write) = cell.last_write
            && !self.clocks.ordered(write, event)
        {
            fault!(
                site,
                "rank {rank} {verb} {address} while {} may still be writing it",
                other(self.pass, write, event)
            );
        }
        Ok(index)
    }
}

/// Who made an earlier access, as seen from the current one.
fn other(pass: &Pass<'_>, earlier: Event, current: Event) -> String {
    match pass.rank(earlier) {
        rank if rank == pass.rank(current) => "another of its roles".to_owned(),
        rank => format!("rank {rank}"),
    }
}
