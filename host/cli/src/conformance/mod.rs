//! `roundel conformance`.

mod arguments;
mod launch;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use roundel::conformance::Report;
use roundel::{Config, Op, Transport, cuda};

pub(crate) use self::arguments::Arguments;
pub(crate) use self::launch::run_child;
use crate::backend::{self, Backend, Launch};
use crate::output;
use crate::processes::Job;

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    let (backend, _) = arguments.placement.resolve()?;
    let leads = arguments.placement.launch.leads();
    if leads {
        output::print(header(arguments, &backend))?;
    }

    let start = Instant::now();
    let _loaded = keep_kernels_loaded(arguments, &backend)?;
    let (mut cases, mut seed, mut longest) = (0, arguments.seed, Duration::ZERO);
    loop {
        let round = Instant::now();
        for &ranks in &arguments.ranks {
            let reports = launch::run(arguments, Job::new(ranks, seed)?);
            cases += reports?.iter().map(Report::cases).sum::<usize>();
        }
        longest = longest.max(round.elapsed());
        if is_spent(arguments, start.elapsed() + longest)? {
            break;
        }
        seed = seed.wrapping_add(1);
    }
    ensure!(
        cases > 0,
        "no case ran, since all that was chosen is ruled out"
    );
    if leads {
        output::print(format_args!(
            "# {cases} cases passed in {:.1?}",
            start.elapsed()
        ))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Whether a round that ends at `end` is over the budget. A launcher's ranks each have a clock, and must agree.
fn is_spent(arguments: &Arguments, end: Duration) -> Result<bool> {
    let mut is_spent = [u8::from(end > arguments.budget())];
    if arguments.placement.launch.launcher().is_some() && !arguments.budget().is_zero() {
        let comm = Config::new()
            .timeout(arguments.timeout())
            .init_from_launcher()?;
        comm.all_reduce_in_place(&mut is_spent, Op::Max)?;
    }
    Ok(is_spent != [0])
}

fn header(arguments: &Arguments, backend: &Backend) -> String {
    let placement = arguments.placement;
    let unforced = match placement.launch {
        Launch::Threads => "each",
        Launch::Processes | Launch::By(_) => "default",
    };
    let devices = (0..most_ranks(arguments)).map_while(|rank| {
        let (ordinal, name) = backend.device(rank).filter(|device| device.0 == rank)?;
        Some(format!("#  device {ordinal} {name}\n"))
    });
    format!(
        "# roundel {} conformance\n# backend: {} launch: {} transport: {}\n{}{}#",
        env!("CARGO_PKG_VERSION"),
        backend.name(),
        placement.launch.name(),
        placement.transport.map_or(unforced, Transport::name),
        backend.remarks(),
        String::from_iter(devices),
    )
}

fn most_ranks(arguments: &Arguments) -> usize {
    arguments.ranks.iter().copied().max().unwrap_or(1)
}

/// An idle rank on each GPU of this process. A context's kernels are unloaded when its last rank leaves.
fn keep_kernels_loaded(
    arguments: &Arguments,
    backend: &Backend,
) -> Result<Vec<cuda::Communicator>> {
    let own_ranks = match arguments.placement.launch {
        _ if !backend.is_cuda() => return Ok(Vec::new()),
        Launch::Threads => most_ranks(arguments),
        Launch::Processes => 1,
        Launch::By(launcher) => {
            let context = cuda::context(launcher.local_rank() % cuda::device_count()?)?;
            return Ok(cuda::Communicator::init_all(&[context])?);
        }
    };
    let mut idle = Vec::new();
    for context in backend::contexts(own_ranks)? {
        idle.extend(cuda::Communicator::init_all(&[context])?);
    }
    Ok(idle)
}
