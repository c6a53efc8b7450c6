//! One process of Roundel's. It does exactly what `peers/collectives.c` does, with default settings.

use std::ops::DerefMut;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use bytemuck::Pod;
use roundel::{Call, Communicator, Config, Element, Group, Op, SharedBuffer, Transport, UniqueId};
use roundel::{bf16, f16};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::{Deserialize, Serialize};

use crate::case::{Case, Kind, Operator, Point, Type, value};
use crate::timing::{look_at, rewrite};

const VARIABLE: &str = "SIDE_BY_SIDE_WORKER";

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Style {
    pub is_pinned: bool,
    pub over_tcp: bool,
    pub buffers: Buffers,
    /// In place of the case's.
    pub element: Option<Type>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Buffers {
    Heap,
    /// On the heap of one process.
    Threads,
    Shared,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Worker {
    style: Style,
    id: String,
    own_ranks: Vec<usize>,
    case: Case,
    points: Vec<Point>,
}

impl Worker {
    /// They start this executable as each worker of a job.
    pub(crate) fn commands(style: Style, case: Case, points: &[Point]) -> Result<Vec<Command>> {
        let (id, ranks) = (UniqueId::local()?, case.ranks);
        let command = |own_ranks: &[usize]| {
            let worker = Self {
                style,
                id: id.to_string(),
                own_ranks: own_ranks.to_vec(),
                case,
                points: points.to_vec(),
            };
            let mut command = Command::new(std::env::current_exe()?);
            command.env(VARIABLE, serde_json::to_string(&worker)?);
            Ok(command)
        };
        let each = if style.buffers == Buffers::Threads {
            ranks
        } else {
            1
        };
        Vec::from_iter(0..ranks).chunks(each).map(command).collect()
    }

    pub(crate) fn from_environment() -> Result<Option<Self>> {
        let text = std::env::var(VARIABLE).ok();
        Ok(text.as_deref().map(serde_json::from_str).transpose()?)
    }

    pub(crate) fn run(&self) -> Result<()> {
        std::thread::scope(|scope| {
            let start = |&rank: &usize| scope.spawn(move || self.run_rank(rank));
            Vec::from_iter(self.own_ranks.iter().map(start))
                .into_iter()
                .try_for_each(|thread| thread.join().map_err(|_| anyhow!("a rank panicked"))?)
        })
    }

    fn run_rank(&self, rank: usize) -> Result<()> {
        if self.style.is_pinned {
            pin(rank)?;
        }
        let config = match self.style.over_tcp {
            true => Config::new().transport(Transport::Socket),
            false => Config::new(),
        };
        let comm = config.init_rank(&self.id.parse()?, rank, self.case.ranks)?;
        for &point in &self.points {
            let microseconds = match self.style.element.unwrap_or(self.case.element) {
                Type::F32 => self.measure(&comm, point, |value| value),
                Type::I32 => self.measure(&comm, point, |value| value as i32),
                Type::F16 => self.measure(&comm, point, f16::from_f32),
                Type::Bf16 => self.measure(&comm, point, bf16::from_f32),
            }?;
            if rank == 0 {
                println!("microseconds {microseconds}");
            }
        }
        Ok(())
    }

    fn measure<T: Element + Pod + PartialEq>(
        &self,
        comm: &Communicator,
        point: Point,
        from: impl Fn(f32) -> T,
    ) -> Result<f64> {
        let (case, count, rank) = (self.case, point.bytes / size_of::<T>(), comm.rank());
        let allocate = || -> Result<Box<dyn DerefMut<Target = [T]>>> {
            Ok(match self.style.buffers {
                Buffers::Shared => Box::new(SharedBuffer::zeroed(count)?),
                _ => Box::new(vec![from(-1.0); count]),
            })
        };
        let (mut first, mut second) = (allocate()?, allocate()?);
        let (first, second): (&mut [T], &mut [T]) = (&mut first, &mut second);
        let parts = Vec::from_iter((0..case.ranks).map(|root| case.parts(count, rank, root)));

        let [input, output] = parts[0].clone();
        for (index, element) in first[input].iter_mut().enumerate() {
            *element = from(value(index, rank + 1));
        }
        self.call(comm, first, second, 0)?;
        let found = &(if case.is_in_place { &*first } else { &*second })[output];
        let expected = (0..found.len()).map(|index| from(case.expected(count, rank, index)));
        ensure!(
            found.iter().copied().eq(expected),
            "a wrong result of {count} elements"
        );

        let mut repeat = |calls: usize, is_called: bool| -> Result<f64> {
            comm.barrier()?;
            let start = Instant::now();
            for (call, root) in (0..calls).zip((0..case.ranks).cycle()) {
                let [input, output] = parts[root].clone();
                rewrite(&mut first[input], call);
                if is_called {
                    self.call(comm, first, second, root)?;
                }
                look_at(&(if case.is_in_place { &*first } else { &*second })[output]);
            }
            let mut slowest = [start.elapsed().as_secs_f64() * 1e6 / calls as f64];
            comm.all_reduce_in_place(&mut slowest, Op::Max)?;
            Ok(slowest[0])
        };
        repeat(point.calls / 4 + 1, true)?;
        Ok(repeat(point.calls, true)? - repeat(point.calls, false)?)
    }

    /// A call in place uses only the input.
    fn call<T: Element>(
        &self,
        comm: &Communicator,
        input: &mut [T],
        output: &mut [T],
        root: usize,
    ) -> roundel::Result<()> {
        let (rank, ranks, len) = (comm.rank(), self.case.ranks, input.len());
        let block = || ..len / ranks;
        let op = match self.case.op {
            Operator::Sum => Op::Sum,
            Operator::Max => Op::Max,
        };
        match (self.case.kind, self.case.is_in_place) {
            (Kind::AllReduce, false) => comm.all_reduce(input, output, op),
            (Kind::AllReduce, true) => comm.all_reduce_in_place(input, op),
            (Kind::AllGather, false) => comm.all_gather(&input[block()], output),
            (Kind::AllGather, true) => comm.all_gather_in_place(input),
            (Kind::ReduceScatter, false) => comm.reduce_scatter(input, &mut output[block()], op),
            (Kind::ReduceScatter, true) => comm.reduce_scatter_in_place(input, op),
            (Kind::Broadcast, _) => comm.broadcast_in_place(input, root),
            (Kind::Reduce, false) => comm.reduce(input, output, op, root),
            (Kind::Reduce, true) => comm.reduce_in_place(input, op, root),
            (Kind::AllToAll, false) => comm.all_to_all(input, output),
            // Rust has no such call, so its users copy.
            (Kind::AllToAll, true) => {
                output.copy_from_slice(input);
                comm.all_to_all(output, input)
            }
            (Kind::SendRecv, _) => {
                let mut group = Group::new();
                group.push(comm, Call::send(input, (rank + 1) % ranks));
                group.push(comm, Call::recv(output, (rank + ranks - 1) % ranks));
                group.run()
            }
        }
    }
}

pub(crate) fn pin(rank: usize) -> Result<()> {
    let (allowed, mut own) = (sched_getaffinity(None)?, CpuSet::new());
    let mut cores = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    own.set(cores.nth(rank).context("too few cores")?);
    Ok(sched_setaffinity(None, &own)?)
}
