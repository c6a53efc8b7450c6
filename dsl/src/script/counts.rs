//! How many inputs each operand of a pass holds, which is what a running mean weighs it by.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::outline::{Cursor, Cut};
use crate::error::CheckError;
use crate::ir::{Buffer, Program};
use crate::layout::Layout;
use crate::script::{Script, Step};

/// The inputs that each chunk of a rank's buffers holds. An `input`'s always holds one.
#[derive(Clone, Default)]
struct Buffers {
    output: Vec<u16>,
    scratch: Vec<u16>,
    accumulator: u16,
}

fn rereads(step: &Step) -> bool {
    step.primitive.folds_target()
        || matches!(
            step.primitive.source,
            Some(Buffer::Output | Buffer::Scratch)
        )
}

impl Buffers {
    fn chunk(&mut self, buffer: Buffer, chunk: usize, chunks: usize) -> Option<&mut u16> {
        let counts = match buffer {
            Buffer::Input => return None,
            Buffer::Accumulator => return Some(&mut self.accumulator),
            Buffer::Output => &mut self.output,
            Buffer::Scratch => &mut self.scratch,
        };
        counts.resize(chunks, 0);
        Some(&mut counts[chunk])
    }
}

impl Script {
    /// One that can give [`Self::counts`]. An outline will do unless a chunk that was stored is read again.
    pub fn for_counts(program: &Program, layout: &Layout, root: usize) -> Result<Self, CheckError> {
        let outline = Self::outline(program, layout, root)?;
        match outline.has(rereads) && outline.has(|step| step.turns > 1) {
            true => Self::of(program, layout, root),
            false => Ok(outline),
        }
    }

    /// If all ranks do the same, chunks aside, each receives what it sends. So one that sends to itself counts as
    /// they all do, and a ring's counts take time in step with its ranks.
    fn as_one_rank(&self) -> Option<Self> {
        // Each rank numbers its connections of each direction as it comes to them.
        let mut numbers = vec![[None::<u32>; 2]; self.connections.len()];
        let mut shape_of = |rank| {
            let (mut shape, mut next) = (Vec::new(), [0; 2]);
            for (role, strand) in self.strands_of(rank).iter().enumerate() {
                for step in self.steps(strand) {
                    let sides = <[_; 2]>::from(self.legs(step));
                    let legs = [0, 1].map(|side| {
                        Vec::from_iter(sides[side].iter().map(|&leg| {
                            *numbers[leg as usize][side].get_or_insert_with(|| {
                                next[side] += 1;
                                next[side]
                            })
                        }))
                    });
                    shape.push((
                        role,
                        step.primitive,
                        [step.count, step.turns, step.body],
                        legs,
                    ));
                }
            }
            shape
        };
        let first = shape_of(0);
        if !self.strands_of_network().is_empty()
            || (1..self.ranks).any(|rank| shape_of(rank) != first)
        {
            return None;
        }
        let mut received_as = FxHashMap::default();
        for &[inbound, outbound] in &numbers {
            if *received_as.entry(outbound).or_insert(inbound) != inbound {
                return None;
            }
        }
        let strands = self.strands_of(0).to_vec();
        let steps = self.steps[..strands.last()?.steps.end].to_vec();
        let own_legs = steps
            .iter()
            .map(|step| (step.first_leg + u32::from(step.inbound + step.outbound)) as usize);
        let legs = self.legs[..own_legs.max()?]
            .iter()
            .map(|&leg| numbers[leg as usize][0]);
        Some(Self {
            ranks: 1,
            chunks: self.chunks,
            connections: vec![[0; 2]; received_as.len() + 1],
            legs: legs.collect::<Option<_>>()?,
            strands,
            steps,
            ..Self::default()
        })
    }

    /// For each of one rank's strands: for each chunk of each step in turn, how many inputs its local operand holds,
    /// or 0 if it has none, and then each peer's, or what a `reduce` finds in its target.
    ///
    /// The program has passed the checker, and does not use the switch. Returns `None` if the network would have to
    /// weigh one member's contribution more than another's.
    pub fn counts(&self, rank: usize) -> Option<Vec<Vec<u16>>> {
        let (strands, is_reread) = (self.strands(), self.has(rereads));
        if let Some(alone) = (self.ranks > 1 && self.sampled_turns.is_some() && !is_reread)
            .then(|| self.as_one_rank())
            .flatten()
        {
            return alone.counts(0);
        }
        let mut queues = vec![VecDeque::<u16>::new(); self.connections.len()];
        let mut waiters = vec![None; queues.len()];
        // Once a role has written a chunk no other uses it, so each can have its own buffers.
        let mut states = vec![(Cursor::default(), Buffers::default(), Vec::new()); strands.len()];
        let (mut runnable, mut operands) = (Vec::from_iter(0..strands.len()), Vec::new());
        while let Some(index) = runnable.pop() {
            let (strand, (cursor, buffers, counts)) = (&strands[index], &mut states[index]);
            while let Some(step) = self.steps(strand).get(cursor.index) {
                let (from, to) = self.legs(step);
                if let Some(&leg) = from.iter().find(|&&leg| queues[leg as usize].is_empty()) {
                    waiters[leg as usize] = Some(index);
                    break;
                }
                for chunk in step.chunks().each(self.chunks) {
                    let mut local = |buffer| {
                        buffers
                            .chunk(buffer, chunk, self.chunks)
                            .map_or(1, |count| *count)
                    };
                    operands.clear();
                    operands.push(step.primitive.source.map_or(0, &mut local));
                    let held = step
                        .primitive
                        .target
                        .filter(|_| step.primitive.folds_target());
                    operands.extend(held.map(local));
                    operands.extend(
                        from.iter()
                            .filter_map(|&leg| queues[leg as usize].pop_front()),
                    );
                    if strand.rank == rank {
                        counts.extend(&operands);
                    } else if strand.rank >= self.ranks
                        && operands[1..].iter().any(|&count| count != operands[1])
                    {
                        return None;
                    }
                    // A value that no output needs may hold an input any number of times.
                    let total = operands.iter().copied().fold(0, u16::saturating_add);
                    let is_kept = |&buffer: &Buffer| is_reread || buffer == Buffer::Accumulator;
                    if let Some(buffer) = step.primitive.target.filter(is_kept) {
                        *buffers.chunk(buffer, chunk, self.chunks)? = total;
                    }
                    to.iter()
                        .for_each(|&leg| queues[leg as usize].push_back(total));
                }
                runnable.extend(to.iter().filter_map(|&leg| waiters[leg as usize].take()));
                cursor.pass(step, Cut::Whole);
            }
        }
        let own = (strands.iter().zip(states)).filter(|(strand, _)| strand.rank == rank);
        Some(own.map(|(_, (.., counts))| counts).collect())
    }
}
