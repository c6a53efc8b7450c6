//! Runs an algorithm on real buffers, and compares every bit with an independent reference.
//!
//! ```
//! use roundel::conformance::Suite;
//! use roundel::{DataType, collectives};
//!
//! let suite = Suite::new(collectives::tree_all_reduce()).ranks([3]).data_types([DataType::Bf16]);
//! println!("{}", suite.run()?);
//! # Ok::<(), roundel::conformance::Failure>(())
//! ```
//!
//! [`check`] runs the whole suite. Outputs start poisoned, guard bytes surround every buffer, and inputs must
//! come back unchanged.

mod buffer;
mod case;
mod generate;
mod launch;
mod outcome;
mod trial;

use std::time::Duration;

use self::generate::Generator;
use self::launch::Batch;
pub use self::outcome::{Failure, Report};
use crate::{Algorithm, Communicator, DataType, Protocol};

/// Runs the whole suite on an algorithm, which need not be registered.
pub fn check(algorithm: Algorithm) -> Result<Report, Failure> {
    Suite::new(algorithm).run()
}

/// The suite for one algorithm, to narrow or seed. Equal settings give equal cases.
#[derive(Clone, Debug)]
#[must_use]
pub struct Suite {
    algorithm: Algorithm,
    ranks: Vec<usize>,
    protocols: Vec<Protocol>,
    data_types: Vec<DataType>,
    seed: u64,
    timeout: Duration,
}

impl Suite {
    /// The whole suite.
    pub fn new(algorithm: Algorithm) -> Self {
        Self {
            algorithm,
            ranks: (1..=9).chain([16]).collect(),
            protocols: Protocol::ALL.to_vec(),
            data_types: DataType::ALL.to_vec(),
            seed: 0,
            timeout: Duration::from_secs(60),
        }
    }

    /// Tries these numbers of ranks, instead of 1 to 9 and 16.
    pub fn ranks(self, ranks: impl IntoIterator<Item = usize>) -> Self {
        Self {
            ranks: Vec::from_iter(ranks),
            ..self
        }
    }

    /// Tries only these protocols.
    pub fn protocols(self, protocols: impl IntoIterator<Item = Protocol>) -> Self {
        Self {
            protocols: Vec::from_iter(protocols),
            ..self
        }
    }

    /// Tries only these types.
    pub fn data_types(self, data_types: impl IntoIterator<Item = DataType>) -> Self {
        Self {
            data_types: Vec::from_iter(data_types),
            ..self
        }
    }

    /// Draws other data, and other combinations of what is not tried exhaustively. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// How long a call may make no progress before it fails. The default is a minute.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Runs it in this process, on communicators of its own, and stops at the first failure.
    pub fn run(&self) -> Result<Report, Failure> {
        let mut report = Report::new(self.algorithm);
        if self.ranks.is_empty() {
            return Err(Failure::of_suite(self, "the list of rank counts is empty"));
        }
        for &ranks in &self.ranks {
            self.run_among(ranks, &mut report)
                .map_err(|failure| failure.among(ranks))?;
        }
        Ok(report)
    }

    /// Runs one rank's part on an existing communicator, so that ranks can be processes. Every rank must call it,
    /// with an equal suite.
    ///
    /// It registers the algorithm. The communicator's size, links, buffers and timeout replace the suite's. A
    /// failure aborts the communicator, so it fails every rank.
    pub fn run_rank(&self, comm: &Communicator) -> Result<Report, Failure> {
        self.join(comm).map_err(|failure| {
            comm.abort_handle().abort();
            failure.among(comm.ranks())
        })
    }

    fn run_among(&self, ranks: usize, report: &mut Report) -> Result<(), Failure> {
        let mut generator = Generator::new(self, ranks)?;
        if let Some(unmet) = generator.unmet() {
            let comms = launch::start(self, &generator.setups()[0])?;
            launch::expect_refusal(self, &comms[0], unmet)?;
            report.skipped.push(ranks);
            return Ok(());
        }
        for (index, setup) in generator.setups().iter().enumerate() {
            let comms = launch::start(self, setup)?;
            let cases = generator.cases_of(index, &launch::strides(self, &comms[0])?);
            report.cases += cases.len();
            Batch::new(self, ranks, cases)
                .and_then(|batch| batch.run(comms, setup.launch))
                .map_err(|failure| failure.on(setup))?;
        }
        Ok(())
    }

    fn join(&self, comm: &Communicator) -> Result<Report, Failure> {
        let (mut report, ranks) = (Report::new(self.algorithm), comm.ranks());
        let mut generator = Generator::new(self, ranks)?;
        let failed = |error| Failure::of_suite(self, error);
        comm.register(self.algorithm).map_err(failed)?;
        if let Some(unmet) = generator.unmet() {
            launch::expect_refusal(self, comm, unmet)?;
            report.skipped.push(ranks);
        } else {
            let cases = generator.all_cases(&launch::strides(self, comm)?);
            report.cases = cases.len();
            Batch::new(self, ranks, cases)?.run_rank(comm)?;
        }
        // No rank reports success while another may still find a wrong element.
        comm.barrier().map_err(failed)?;
        Ok(report)
    }
}
