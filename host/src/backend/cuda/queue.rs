//! The tasks of one rank in one group, and the order of their launches. It makes no driver call.

use roundel_device::launch::{Launch, Work};
use roundel_device::stage::epilogue::Arguments;
use roundel_device::wire;
use roundel_transports::{Lane, Record};

use super::command::Command;
use super::device::Function;
use super::epilogue::EpilogueLaunch;
use super::rendezvous::Terms;
use crate::{Algorithm, Error, Result};

/// One request, ready to launch.
#[derive(Clone, Copy)]
pub(crate) struct Task {
    /// `None` where the input only has to reach this rank's output.
    pub(super) kernel: Option<Kernel>,
    /// Its mask of channels starts at bit 0, until `place_transfers` shifts it.
    pub work: Work,
    pub record: Record,
    /// If the work has a rendezvous.
    pub(super) terms: Option<Terms>,
    /// Its epilogue, by its index among the queue's.
    pub(super) epilogue: Option<u32>,
}

#[derive(Clone, Copy)]
pub(super) struct Kernel {
    pub algorithm: Algorithm,
    pub function: Function,
    /// The one that a launch takes if its works differ in `function`, where there is one.
    pub mixed: Option<Function>,
    pub threads: u32,
}

/// Its vectors keep their room, so a call allocates nothing once its like has run.
pub(super) struct Queue {
    rank: usize,
    ranks: usize,
    blocks: u32,
    /// With no work.
    blank: Launch,
    /// The collectives that needed no kernel, which the kernels' own sequence numbers therefore miss.
    skipped: u64,
    /// Collectives and copies.
    ordered: Vec<Task>,
    transfers: Vec<Task>,
    /// Each with its own kernel, unless it is part of its task's.
    epilogues: Vec<(Arguments, Option<Function>)>,
    /// What [`Self::lay_out`] has made of them.
    pub commands: Vec<Command>,
}

impl Queue {
    pub(super) fn new(rank: usize, ranks: usize, blocks: u32, blank: Launch) -> Self {
        Self {
            rank,
            ranks,
            blocks,
            blank,
            skipped: 0,
            ordered: Vec::new(),
            transfers: Vec::new(),
            epilogues: Vec::new(),
            commands: Vec::new(),
        }
    }

    pub(super) fn clear(&mut self) {
        self.commands.clear();
        self.ordered.clear();
        self.transfers.clear();
        self.epilogues.clear();
    }

    pub(super) fn push(&mut self, task: Task) {
        match task.record.lane.pair() {
            Some([sender, receiver]) if sender != receiver => self.transfers.push(task),
            _ => self.ordered.push(task),
        }
    }

    /// Gives the last collective its epilogue.
    pub(super) fn push_epilogue(&mut self, arguments: Arguments, alone: Option<Function>) {
        if let Some(task) = self.ordered.last_mut() {
            task.epilogue = Some(self.epilogues.len() as u32);
            self.epilogues.push((arguments, alone));
        }
    }

    /// Checks what only the whole group can show.
    pub(super) fn seal(&self) -> Result<()> {
        let mut algorithms = self
            .transfers
            .iter()
            .filter_map(|task| Some(task.kernel?.algorithm));
        if let Some(first) = algorithms.next()
            && let Some(other) = algorithms.find(|other| other.0.hash != first.0.hash)
        {
            return Err(Error::invalid(format!(
                "a group's sends and receives share a kernel, so they cannot mix {first} and {other}"
            )));
        }
        Ok(())
    }

    /// Has `note` label each task, and makes their commands.
    pub(super) fn lay_out(&mut self, note: impl Fn(&Record) -> u64) {
        for task in self.ordered.iter_mut().chain(&mut self.transfers) {
            task.work.label = note(&task.record);
            if task.record.lane == Lane::COLLECTIVES {
                self.skipped += u64::from(task.kernel.is_none());
                task.work.signature_hash =
                    wire::digest(task.work.signature_hash, self.skipped.rotate_left(32));
            }
        }
        for task in &self.ordered {
            let Work { input, output, .. } = task.work;
            let epilogue = task.epilogue.map(|index| self.epilogues[index as usize]);
            if let (Some(kernel), Some((arguments, None))) = (task.kernel, epilogue) {
                let fused = EpilogueLaunch::fused(kernel, self.blank, task.work, arguments);
                self.commands.push(Command::Epilogue(fused));
            } else if task.kernel.is_some() {
                Command::append(&mut self.commands, &self.blank, std::slice::from_ref(task));
            } else if output.len > 0 && input.address != output.address {
                self.commands.push(Command::Copy {
                    from: input,
                    to: output,
                });
            }
            if let Some((arguments, Some(function))) = epilogue {
                self.commands.push(Command::Epilogue(EpilogueLaunch::alone(
                    function, arguments,
                )));
            }
        }

        self.place_transfers();
        let ranks = self.ranks;
        for together in self
            .transfers
            .chunk_by(|a, b| transfer_order(a, ranks) == transfer_order(b, ranks))
        {
            Command::append(&mut self.commands, &self.blank, together);
        }
    }

    /// The tasks' records, after [`Self::lay_out`].
    pub(super) fn records(&self) -> Vec<Record> {
        self.ordered
            .iter()
            .chain(&self.transfers)
            .map(|task| task.record)
            .collect()
    }

    /// Puts the transfers in turn, and gives each lane blocks: its own while they last, among the lower half for
    /// sends and the upper for receives. A lane keeps its blocks, since they hold its connections' counters.
    fn place_transfers(&mut self) {
        let (rank, ranks, half) = (self.rank, self.ranks, self.blocks / 2);
        self.transfers
            .sort_unstable_by_key(|task| transfer_order(task, ranks));
        for (is_send, lowest) in [(true, 0), (false, half)] {
            let is_due = |task: &Task| {
                (task.record.lane.pair()).is_some_and(|[sender, _]| (sender == rank) == is_send)
            };
            let mut next = 0;
            for round in self
                .transfers
                .chunk_by_mut(|a, b| transfer_order(a, ranks).0 == transfer_order(b, ranks).0)
            {
                let lane = round.iter().filter(|task| is_due(task));
                let width = lane
                    .map(|task| task.work.channels.count_ones())
                    .max()
                    .unwrap_or(0);
                let first = if next + width <= half { next } else { 0 };
                next = first + width;
                for task in round.iter_mut().filter(|task| is_due(task)) {
                    task.work.channels <<= lowest + first;
                }
            }
        }
    }
}

/// A transfer's place in an order on which both its ends agree: the distance between them, and then its number.
///
/// Blocks and launches follow this order, so the first unfinished transfer is running at both ends. A rank's send
/// and receive can tie, and must then share a launch.
fn transfer_order(task: &Task, ranks: usize) -> (usize, u64) {
    let [sender, receiver] = task.record.lane.pair().unwrap_or_default();
    ((receiver + ranks - sender) % ranks, task.record.sequence)
}
