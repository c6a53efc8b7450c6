//! The contenders, and how one is timed and checked. One thread drives every rank, as in nccl-tests by default.

use std::time::Instant;

use anyhow::{Context, Result};
use roundel::{Op, cuda};

use crate::nccl::Nccl;
use crate::rank::Rank;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contender {
    Roundel,
    /// Each rank copies its input to its output, which is the least that an all-reduce must do.
    Copy,
    Nccl,
}

/// Its fields are dropped in order, so the buffers go last.
pub struct Field {
    pub nccl: Option<Nccl>,
    comms: Vec<cuda::Communicator>,
    pub ranks: Vec<Rank>,
}

impl Field {
    /// Ranks take the GPUs in turn, each with buffers of `count` floats.
    pub fn new(ranks: usize, count: usize) -> Result<Self> {
        let gpus = (0..ranks.min(cuda::device_count()?)).map(cuda::context);
        let gpus = gpus.collect::<Result<Vec<_>, _>>()?;
        for context in &gpus {
            // SAFETY: each buffer stays on one stream. cudarc's events would slow only some contenders.
            unsafe { context.disable_event_tracking() };
        }
        let contexts = Vec::from_iter(gpus.into_iter().cycle().take(ranks));
        let ranks = contexts.iter().enumerate().map(|(rank, context)| {
            Rank::new(context, rank, count).with_context(|| format!("cannot set up rank {rank}"))
        });
        Ok(Self {
            ranks: ranks.collect::<Result<_>>()?,
            comms: cuda::Communicator::init_all(&contexts)?,
            nccl: None,
        })
    }

    pub fn contenders(&self) -> Vec<Contender> {
        let nccl = self.nccl.as_ref().map(|_| Contender::Nccl);
        [Contender::Roundel, Contender::Copy]
            .into_iter()
            .chain(nccl)
            .collect()
    }

    /// Makes one call, which also connects and warms up, and checks every rank's output.
    pub fn check(&mut self, contender: Contender, count: usize) -> Result<()> {
        self.ranks
            .iter_mut()
            .try_for_each(|rank| rank.clear(count))?;
        self.wait()?;
        self.enqueue(contender, count)?;
        self.wait()?;
        let ranks = self.ranks.len();
        self.ranks.iter().enumerate().try_for_each(|(index, rank)| {
            let factor = match contender {
                Contender::Copy => index + 1,
                _ => ranks * (ranks + 1) / 2,
            };
            (rank.check(count, factor))
                .with_context(|| format!("{contender:?} of {count} floats, on rank {index}"))
        })
    }

    /// Microseconds per call, over calls made back to back.
    pub fn time(&mut self, contender: Contender, count: usize, calls: u32) -> Result<f64> {
        let start = Instant::now();
        (0..calls).try_for_each(|_| self.enqueue(contender, count))?;
        (self.ranks.iter()).try_for_each(|rank| rank.stream.synchronize())?;
        let elapsed = start.elapsed();
        self.wait()?;
        Ok(elapsed.as_secs_f64() * 1e6 / f64::from(calls))
    }

    fn enqueue(&mut self, contender: Contender, count: usize) -> Result<()> {
        match contender {
            Contender::Roundel => {
                let mut views = Vec::from_iter(self.ranks.iter_mut().map(|rank| {
                    (
                        rank.input.slice(..count),
                        rank.output.slice_mut(..count),
                        &rank.stream,
                    )
                }));
                let mut group = cuda::Group::new();
                for (comm, (input, output, stream)) in self.comms.iter().zip(&mut views) {
                    group.push(comm, cuda::Call::all_reduce(input, output, Op::Sum, stream));
                }
                Ok(group.run()?)
            }
            Contender::Copy => self.ranks.iter_mut().try_for_each(|rank| rank.copy(count)),
            Contender::Nccl => {
                let nccl = self.nccl.as_ref().context("NCCL is not loaded")?;
                nccl.all_reduce(&mut self.ranks, count)
            }
        }
    }

    fn wait(&self) -> Result<()> {
        self.comms
            .iter()
            .try_for_each(cuda::Communicator::synchronize)?;
        Ok((self.ranks.iter()).try_for_each(|rank| rank.stream.synchronize())?)
    }
}
