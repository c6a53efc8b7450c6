//! Runs the chosen suites for one number of ranks and one seed, and prints each report as it comes.

use std::process::ExitCode;
use std::thread;

use anyhow::{Context, Result, anyhow, bail};
use roundel::Config;
use roundel::conformance::{Report, Suite};
use roundel::raw::Rank;

use super::Arguments;
use crate::backend::{self, Backend, Launch};
use crate::output;
use crate::processes::{self, Job};

pub(super) fn run(arguments: &Arguments, job: Job) -> Result<Vec<Report>> {
    let (backend, config) = arguments.placement.resolve()?;
    let config = config.timeout(arguments.timeout());
    let suites = arguments.suites(job.ranks, job.seed);
    match (arguments.placement.launch, arguments.placement.transport) {
        (Launch::By(launcher), _) => {
            let comm = backend.launched(&config)?;
            let run = |suite: &Suite| match suite.run_rank(&comm)? {
                report if launcher.rank() == 0 => announce(report, job),
                report => Ok(report),
            };
            let reports = suites.iter().map(run).collect::<Result<_>>();
            reports.with_context(|| format!("rank {}", launcher.rank()))
        }
        (Launch::Processes, _) => on_processes(backend, config, suites, job),
        (Launch::Threads, Some(_)) => on_threads(backend.all(&config, job.ranks)?, &suites, job),
        // The suite then makes its own communicators, and so also varies links, buffers and step counters.
        (Launch::Threads, None) => {
            let contexts = backend.is_cuda().then(|| backend::contexts(job.ranks));
            let contexts = contexts.transpose()?;
            let run = |suite: Suite| match &contexts {
                Some(contexts) => announce(suite.on_gpus(contexts.clone()).run()?, job),
                None => announce(suite.run()?, job),
            };
            suites.into_iter().map(run).collect()
        }
    }
}

/// The whole life of a child.
pub(crate) fn run_child(arguments: &Arguments, rank: usize) -> Result<ExitCode> {
    let job = processes::adopt(rank)?;
    let (backend, config) = arguments.placement.resolve()?;
    let comm = backend.join(&config.timeout(arguments.timeout()), job, rank)?;
    let outcome = follow(&comm, &arguments.suites(job.ranks, job.seed));
    Ok(outcome.map_or_else(processes::stand_by, |()| ExitCode::SUCCESS))
}

fn on_processes(
    backend: Backend,
    config: Config,
    suites: Vec<Suite>,
    job: Job,
) -> Result<Vec<Report>> {
    let mut children = processes::start(job)?;
    let outcome = children.beside(move || {
        let comm = backend.join(&config, job, 0)?;
        anyhow::Ok(lead(&comm, &suites, job))
    })??;
    verdict(outcome, children.finish()?)
}

fn on_threads(comms: Vec<Rank>, suites: &[Suite], job: Job) -> Result<Vec<Report>> {
    // Each communicator is dropped as its rank ends, so a rank that fails leaves no other waiting.
    thread::scope(|scope| {
        let mut comms = comms.into_iter();
        let first = comms.next().context("there is no rank 0")?;
        let spawn =
            |comm: Rank| thread::Builder::new().spawn_scoped(scope, move || follow(&comm, suites));
        let others = comms.map(spawn).collect::<Result<Vec<_>, _>>();
        let others = others.context("cannot start a thread")?;
        let outcome = lead(&first, suites, job);
        drop(first);
        let complaints = (1..).zip(others).filter_map(|(rank, thread)| {
            let outcome = thread
                .join()
                .unwrap_or_else(|_| Err(anyhow!("it panicked")));
            Some((rank, outcome.err()?.to_string()))
        });
        verdict(outcome, complaints.collect())
    })
}

/// Rank 0's part.
fn lead(comm: &Rank, suites: &[Suite], job: Job) -> Result<Vec<Report>> {
    let run = |suite: &Suite| announce(suite.run_rank(comm)?, job);
    suites.iter().map(run).collect()
}

/// Any other rank's part.
fn follow(comm: &Rank, suites: &[Suite]) -> Result<()> {
    for suite in suites {
        suite.run_rank(comm)?;
    }
    Ok(())
}

/// The run goes on when nobody reads it, since its exit status must speak for every case.
fn announce(report: Report, job: Job) -> Result<Report> {
    output::print(format_args!(
        "ranks {}, seed {}: {report}",
        job.ranks, job.seed
    ))?;
    Ok(report)
}

/// One rank's failure aborts the rest, so the cause may be in any rank's message.
fn verdict(own: Result<Vec<Report>>, mut complaints: Vec<(usize, String)>) -> Result<Vec<Report>> {
    if complaints.is_empty() {
        return own;
    }
    complaints.extend(own.err().map(|error| (0, format!("{error:#}"))));
    complaints.sort();
    let lines = complaints
        .iter()
        .map(|(rank, said)| format!("\nrank {rank}: {said}"));
    bail!("the suite failed{}", String::from_iter(lines))
}

#[cfg(test)]
mod tests {
    use roundel::collectives;

    use super::*;

    /// With another seed, rank 1 makes other calls than rank 0.
    #[test]
    fn a_failure_gives_every_ranks_account() {
        let suite = Suite::new(collectives::ring_all_reduce());
        let [first, second] = Rank::init_all(&Config::new(), &[], 2)
            .unwrap()
            .try_into()
            .unwrap();
        let rogue = [suite.clone().seed(1)];
        let rank_1 = thread::spawn(move || follow(&second, &rogue).unwrap_err().to_string());
        let own = lead(&first, &[suite], Job::new(2, 0).unwrap());
        let error = verdict(own, vec![(1, rank_1.join().unwrap())])
            .unwrap_err()
            .to_string();
        for rank in 0..2 {
            let line = format!("\nrank {rank}: all_reduce `ring` failed with seed {rank}");
            assert!(error.contains(&line), "{error}");
        }
    }
}
