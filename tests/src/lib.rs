//! What the tests share.

mod allocations;
pub mod arithmetic;
pub mod averages;
pub mod campaign;
pub mod custom;
pub mod invariant;
mod nodes;
mod processes;
mod ranks;
pub mod stages;

pub use allocations::Counting;
pub use nodes::Nodes;
pub use processes::{Process, here, in_processes, try_in_processes};
pub use ranks::{How, Ranks};
use roundel::{Algorithm, Communicator, Config};

/// The built-ins that can run unasked. The others use links in no new way, so the slow tests of links leave them out.
pub fn usual_built_ins() -> Vec<Algorithm> {
    let mut all = roundel::collectives::all();
    all.retain(|algorithm| !algorithm.is_on_request());
    all
}

/// The longest sweeps take one in so many of their cases: all of them under `ROUNDEL_TEST_THOROUGH`, which CI sets.
pub fn thinning() -> usize {
    if cfg!(is_thorough) { 1 } else { 8 }
}

/// Runs `body` for each rank on a thread of its own, and returns the results in rank order.
pub fn on_threads<R: Send>(
    config: &Config,
    ranks: usize,
    body: impl Fn(Communicator) -> R + Sync,
) -> Vec<R> {
    let comms = config.init_all(ranks).expect("the communicator starts");
    std::thread::scope(|scope| {
        let threads: Vec<_> = comms
            .into_iter()
            .map(|comm| scope.spawn(|| body(comm)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("no rank panics"))
            .collect()
    })
}

/// Compiles the manual's examples.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/algorithms.md")]
#[doc = include_str!("../../docs/api.md")]
#[doc = include_str!("../../docs/arithmetic.md")]
#[doc = include_str!("../../docs/cuda.md")]
#[doc = include_str!("../../docs/extending.md")]
#[doc = include_str!("../../docs/faults.md")]
#[doc = include_str!("../../docs/jobs.md")]
#[doc = include_str!("../../docs/language.md")]
#[doc = include_str!("../../docs/network.md")]
#[doc = include_str!("../../docs/simulator.md")]
#[doc = include_str!("../../docs/stages.md")]
#[doc = include_str!("../../docs/testing.md")]
#[doc = include_str!("../../docs/tutorial.md")]
struct Manual;
