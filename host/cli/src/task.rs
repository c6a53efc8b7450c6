//! Starts a job or joins one, and has each of its ranks do the same thing.

use std::path::Path;
use std::process::ExitCode;
use std::{panic, thread};

use anyhow::{Context, Result};
use roundel::raw::Rank;
use roundel::{Algorithm, Config, ErrorKind};

use crate::backend::{Backend, Launch, Placement};
use crate::processes::{self, Job};

pub(crate) trait Task: Send + Sync + 'static {
    type Output: Send + 'static;

    /// Rank 0 `leads`.
    fn run(&self, comm: &Rank, leads: bool) -> roundel::Result<Self::Output>;
}

/// A task whose ranks first register some algorithms.
struct WithOwn<T>(T, Vec<Algorithm>);

impl<T: Task> Task for WithOwn<T> {
    type Output = T::Output;

    fn run(&self, comm: &Rank, leads: bool) -> roundel::Result<T::Output> {
        (self.1.iter()).try_for_each(|&algorithm| comm.register(algorithm))?;
        self.0.run(comm, leads)
    }
}

pub(crate) enum Outcome<T> {
    /// Rank 0's.
    Leader(T, Backend),
    /// This process has nothing to print.
    Follower(ExitCode),
}

/// Whether an error may only tell of another rank's.
pub(crate) fn is_echo(error: &roundel::Error) -> bool {
    matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Aborted)
}

pub(crate) fn run<T: Task>(
    task: T,
    placement: Placement,
    file: Option<&Path>,
    ranks: usize,
    child_rank: Option<usize>,
) -> Result<Outcome<T::Output>> {
    let (backend, config) = placement.resolve()?;
    let task = WithOwn(task, crate::own::load(file, Some(&backend))?);
    let launch = placement.launch;
    let own = backend.clone();
    let join = move |task: WithOwn<T>, config: Config, job, rank| {
        task.run(&own.join(&config, job, rank)?, rank == 0)
    };
    let outcome = match (launch, child_rank) {
        (_, Some(rank)) => match join(task, config, processes::adopt(rank)?, rank) {
            Err(error) if is_echo(&error) => Err(processes::stand_by(error)),
            outcome => outcome.map(|_| Err(ExitCode::SUCCESS))?,
        },
        (Launch::Threads, _) => Ok(on_threads(&task, backend.all(&config, ranks)?)?),
        (Launch::By(_), _) => {
            let output = task.run(&backend.launched(&config)?, launch.leads())?;
            Some(output)
                .filter(|_| launch.leads())
                .ok_or(ExitCode::SUCCESS)
        }
        (Launch::Processes, _) => {
            let job = Job::new(ranks, 0)?;
            let mut children = processes::start(job)?;
            let outcome = children.beside(move || join(task, config, job, 0))?;
            if outcome.as_ref().err().is_none_or(is_echo) {
                children.finish()?;
            }
            Ok(outcome?)
        }
    };
    Ok(outcome.map_or_else(Outcome::Follower, |output| Outcome::Leader(output, backend)))
}

/// Each communicator is dropped as its rank ends, so a rank that fails leaves no other waiting.
fn on_threads<T: Task>(task: &T, comms: Vec<Rank>) -> Result<T::Output> {
    let mut outcomes = thread::scope(|scope| -> Result<Vec<_>> {
        let spawn = |(rank, comm)| {
            let thread =
                thread::Builder::new().spawn_scoped(scope, move || task.run(&comm, rank == 0));
            thread.with_context(|| format!("cannot start the thread of rank {rank}"))
        };
        let threads = comms
            .into_iter()
            .enumerate()
            .map(spawn)
            .collect::<Result<Vec<_>>>()?;
        Ok(threads
            .into_iter()
            .map(|thread| {
                thread
                    .join()
                    .unwrap_or_else(|payload| panic::resume_unwind(payload))
            })
            .collect())
    })?;
    let cause = outcomes
        .iter()
        .position(|outcome| outcome.as_ref().is_err_and(|error| !is_echo(error)));
    Ok(outcomes.swap_remove(cause.unwrap_or(0))?)
}
