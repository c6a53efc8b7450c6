//! One Roundel rank. It does exactly what `peers/all_reduce.c` does, with default settings.

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use roundel::{Communicator, Config, Op, Transport, UniqueId};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

const VARIABLE: &str = "SIDE_BY_SIDE_WORKER";

pub struct Worker {
    pub id: UniqueId,
    pub rank: usize,
    pub ranks: usize,
    pub pinned: bool,
    pub over_tcp: bool,
}

impl Worker {
    /// Starts this executable as the worker.
    pub fn command(&self) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.env(
            VARIABLE,
            format!(
                "{} {} {} {} {}",
                self.id, self.rank, self.ranks, self.pinned, self.over_tcp
            ),
        );
        Ok(command)
    }

    pub fn from_environment() -> Result<Option<Self>> {
        let Ok(text) = std::env::var(VARIABLE) else {
            return Ok(None);
        };
        let [id, rank, ranks, pinned, over_tcp] = text.split(' ').collect::<Vec<_>>()[..] else {
            bail!("{VARIABLE} is malformed")
        };
        Ok(Some(Self {
            id: id.parse()?,
            rank: rank.parse()?,
            ranks: ranks.parse()?,
            pinned: pinned.parse()?,
            over_tcp: over_tcp.parse()?,
        }))
    }

    pub fn run(&self) -> Result<()> {
        if self.pinned {
            self.pin()?;
        }
        let config = match self.over_tcp {
            true => Config::new()
                .transport(Transport::Socket)
                .variable("ROUNDEL_SOCKET_IFNAME", "lo"),
            false => Config::new(),
        };
        let comm = config.init_rank(&self.id, self.rank, self.ranks)?;
        for point in std::env::args().skip(1) {
            let (bytes, calls) = point.split_once(':').context("expected BYTES:CALLS")?;
            let microseconds = measure(&comm, bytes.parse::<usize>()? / 4, calls.parse()?)?;
            if self.rank == 0 {
                println!("microseconds {microseconds}");
            }
        }
        Ok(())
    }

    fn pin(&self) -> Result<()> {
        let allowed = sched_getaffinity(None)?;
        let mut own = CpuSet::new();
        own.set(
            (0..CpuSet::MAX_CPU)
                .filter(|&cpu| allowed.is_set(cpu))
                .nth(self.rank)
                .context("too few cores")?,
        );
        Ok(sched_setaffinity(None, &own)?)
    }
}

fn measure(comm: &Communicator, count: usize, calls: usize) -> Result<f64> {
    let values = |factor: usize| (0..count).map(move |index| (index % 1021 * factor) as f32);
    let input: Vec<_> = values(comm.rank() + 1).collect();
    let mut output = vec![-1.0; count];
    let mut all_reduce =
        |calls| (0..calls).try_for_each(|_| comm.all_reduce(&input, &mut output, Op::Sum));

    all_reduce(calls / 4 + 1)?;
    comm.barrier()?;
    let start = Instant::now();
    all_reduce(calls)?;
    let mut slowest = [start.elapsed().as_secs_f64() * 1e6 / calls as f64];
    comm.all_reduce_in_place(&mut slowest, Op::Max)?;

    ensure!(
        output
            .into_iter()
            .eq(values(comm.ranks() * (comm.ranks() + 1) / 2)),
        "a wrong sum of {count} elements"
    );
    Ok(slowest[0])
}
