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
mod scope;
mod site;
mod stages;
mod trial;

use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::CudaContext;

use self::case::Setup;
use self::generate::Generator;
use self::launch::Batch;
pub use self::outcome::{Failure, Report};
use self::scope::Scope;
use self::site::Site;
use super::harness::Harness;
use crate::backend::cuda::Device;
use crate::call::custom::{Custom, to_bits};
use crate::plan::{BackendKind, MOST_RANKS};
use crate::{
    Algorithm, AnyCommunicator, Codec, Config, DataType, Element, Epilogue, Error, Op, Protocol,
    Transport,
};

const MOST_RANK_COUNTS: usize = MOST_RANKS;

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
    one_in: usize,
    transport: Option<Transport>,
    nodes: Option<usize>,
    /// A user's, with the bits of elements to give it; or why that cannot be.
    function: Option<Result<Sampled, &'static str>>,
    epilogue: Option<Epilogue>,
    codec: Option<Codec>,
    /// `None` for the CPU.
    contexts: Option<Vec<Arc<CudaContext>>>,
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
            one_in: 1,
            transport: None,
            nodes: None,
            function: None,
            epilogue: None,
            codec: None,
            contexts: None,
        }
    }

    /// Tries these numbers of ranks, instead of 1 to 9 and 16.
    pub fn ranks(self, ranks: impl IntoIterator<Item = usize>) -> Self {
        Self {
            // One too many, so that an endless range is refused and not collected.
            ranks: Vec::from_iter(ranks.into_iter().take(MOST_RANK_COUNTS + 1)),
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

    /// Runs only about one case in so many, drawn by the seed. Every set-up still runs each protocol.
    pub fn sample(self, one_in: NonZero<usize>) -> Self {
        Self {
            one_in: one_in.get(),
            ..self
        }
    }

    /// Forces one transport on every set-up, where the default is to try P2P and SHM.
    pub fn transport(self, transport: Transport) -> Self {
        Self {
            transport: Some(transport),
            ..self
        }
    }

    /// Spreads the ranks evenly over so many nodes, which talk over the loopback interface. The default is one if the
    /// algorithm admits that, and otherwise the fewest and the most that it admits.
    pub fn nodes(self, nodes: usize) -> Self {
        Self {
            nodes: Some(nodes),
            ..self
        }
    }

    /// Tries a [user's reduction](crate::reduction) in place of the built-in ones, on elements drawn from `samples`.
    pub fn reduction<T: Element>(self, op: Op<T>, samples: &[T]) -> Self {
        let function = match op {
            _ if samples.is_empty() => Err("the list of samples is empty"),
            _ if !self.algorithm.collective().reduces() => Err("it has no reduction"),
            Op::Custom(op) => Ok((op.0, samples.iter().copied().map(to_bits).collect())),
            _ => Err("the reduction is a built-in one, and the suite tries those by default"),
        };
        Self {
            function: Some(function),
            data_types: vec![T::DATA_TYPE],
            ..self
        }
    }

    /// Gives every call an epilogue, on rows of many lengths. Its tensors must end as if it had run by itself on the CPU.
    pub fn epilogue(self, epilogue: Epilogue) -> Self {
        Self {
            epilogue: Some(epilogue),
            ..self
        }
    }

    /// Gives every call a codec. The results must be those of a scalar run of the schedule.
    pub fn codec(self, codec: Codec) -> Self {
        Self {
            codec: Some(codec),
            ..self
        }
    }

    fn has_stages(&self) -> bool {
        self.epilogue.is_some() || self.codec.is_some()
    }

    /// Runs on the CUDA backend, with ranks taking these contexts in turn. The report names what the GPUs rule out.
    pub fn on_gpus(self, contexts: impl IntoIterator<Item = Arc<CudaContext>>) -> Self {
        Self {
            contexts: Some(Vec::from_iter(contexts)),
            ..self
        }
    }

    /// Runs it in this process, on communicators of its own, and stops at the first failure.
    pub fn run(&self) -> Result<Report, Failure> {
        let mut report = Report::new(self.algorithm);
        if self.ranks.is_empty() {
            return Err(Failure::of_suite(self, "the list of rank counts is empty"));
        }
        if self.ranks.len() > MOST_RANK_COUNTS {
            let why = format!("the list has more than {MOST_RANK_COUNTS} rank counts");
            return Err(Failure::of_suite(self, why));
        }
        if self.contexts.as_ref().is_some_and(Vec::is_empty) {
            return Err(Failure::of_suite(self, "the list of contexts is empty"));
        }
        // Keeps the kernels loaded from one communicator to the next.
        let devices = self.contexts.iter().flatten().map(Device::of);
        let _devices = (devices.collect::<Result<Vec<_>, _>>())
            .map_err(|fault| Failure::of_suite(self, fault))?;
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
    pub fn run_rank(&self, comm: &impl AnyCommunicator) -> Result<Report, Failure> {
        let comm_ranks = comm.inner().ranks();
        self.harness(comm)
            .and_then(|harness| self.join(&harness))
            .map_err(|failure| {
                comm.inner().abort_handle().abort();
                failure.among(comm_ranks)
            })
    }

    fn harness<'a>(&self, comm: &'a impl AnyCommunicator) -> Result<Harness<'a>, Failure> {
        Harness::new(comm).map_err(|error| Failure::of_suite(self, error))
    }

    fn run_among(&self, ranks: usize, report: &mut Report) -> Result<(), Failure> {
        Config::new()
            .params(BackendKind::Cpu, ranks)
            .map_err(|error| Failure::of_suite(self, error))?;
        let sites = Site::choose(self, ranks).map_err(|error| Failure::of_suite(self, error))?;
        (sites.iter()).try_for_each(|site| {
            self.run_at(site, report)
                .map_err(|failure| failure.across(site.nodes))
        })
    }

    fn run_at(&self, site: &Site, report: &mut Report) -> Result<(), Failure> {
        let (mut generator, ranks) = (Generator::new(self, &site.topology())?, site.ranks);
        for (index, setup) in generator.setups().iter().enumerate() {
            let config = self.config(setup);
            match &self.contexts {
                None => {
                    let comms = site.communicators(
                        config,
                        |config| config.init_all(ranks),
                        |config, id, rank| config.init_rank(id, rank, ranks),
                    );
                    self.run_setup(comms, index, &mut generator, report)
                }
                Some(contexts) => {
                    let contexts = Vec::from_iter(contexts.iter().cycle().take(ranks).cloned());
                    let comms = site.communicators(
                        config,
                        |config| config.init_all_cuda(&contexts),
                        |config, id, rank| config.init_rank_cuda(&contexts[rank], id, rank, ranks),
                    );
                    self.run_setup(comms, index, &mut generator, report)
                }
            }
            .map_err(|failure| failure.on(setup))?;
            if generator.unmet().is_some() {
                break;
            }
        }
        Ok(())
    }

    fn config(&self, setup: &Setup) -> Config {
        let mut config = Config::new()
            .direct(setup.direct)
            .only_shared_buffers(setup.needs_sharing)
            .nvls(self.algorithm.0.needs.switch || setup.needs_sharing)
            .first_step(setup.first_step)
            .timeout(self.timeout);
        // P2P is the default wherever it works.
        if setup.transport != Transport::P2p || self.transport.is_some() {
            config = config.transport(setup.transport);
        }
        for (&protocol, size) in Protocol::ALL.iter().zip(setup.buffer_size.iter().cycle()) {
            // A slot must hold a codec's longest block for each chunk of a range.
            let least = self.codec.map_or(0, |_| 32 << 10);
            config = config.buffer_size(protocol, least.max(*size));
        }
        config
    }

    fn run_setup(
        &self,
        comms: Result<Vec<impl AnyCommunicator>, Error>,
        index: usize,
        generator: &mut Generator<'_>,
        report: &mut Report,
    ) -> Result<(), Failure> {
        let failed = |error| Failure::of_suite(self, error);
        let (comms, setup) = (comms.map_err(failed)?, generator.setups()[index]);
        for comm in &comms {
            comm.inner().register(self.algorithm).map_err(failed)?;
        }
        let harness = self.harness(&comms[0])?;
        generator.heed(harness.hubs(), report);
        if let Some(unmet) = generator.unmet() {
            report.skipped.push(setup.ranks);
            return launch::expect_refusal(self, &harness, unmet);
        }
        let scope = Scope::new(self, &harness, Some(setup.transport), report);
        if self.has_stages() {
            let harnesses = comms.iter().map(|comm| self.harness(comm));
            report.cases +=
                self.run_stages(&harnesses.collect::<Result<Vec<_>, _>>()?, &scope, index)?;
            return Ok(());
        }
        let strides = launch::strides(self, &harness, &scope)?;
        let topology = harness.topology();
        drop(harness);
        let cases = generator.cases_of(index, scope, &strides);
        report.cases += cases.len();
        Batch::new(self, &topology, cases)?.run(comms, setup.launch)
    }

    fn join(&self, harness: &Harness<'_>) -> Result<Report, Failure> {
        let (mut report, ranks) = (Report::new(self.algorithm), harness.ranks);
        let topology = harness.topology();
        let mut generator = Generator::new(self, &topology)?;
        let failed = |error| Failure::of_suite(self, error);
        harness.comm().register(self.algorithm).map_err(failed)?;
        generator.heed(harness.hubs(), &mut report);
        if let Some(unmet) = generator.unmet() {
            launch::expect_refusal(self, harness, unmet)?;
            report.skipped.push(ranks);
        } else if self.has_stages() {
            let scope = Scope::new(self, harness, None, &mut report);
            report.cases = self.run_stages(std::slice::from_ref(harness), &scope, 0)?;
        } else {
            let scope = Scope::new(self, harness, None, &mut report);
            let strides = launch::strides(self, harness, &scope)?;
            let cases = generator.all_cases(scope, &strides);
            report.cases = cases.len();
            Batch::new(self, &topology, cases)?.drive(std::slice::from_ref(harness))?;
        }
        // No rank reports success while another may still find a wrong element.
        harness.barrier().map_err(failed)?;
        Ok(report)
    }
}

/// A user's reduction, and the bits of the elements that it is tried on.
type Sampled = (Custom, Arc<[u64]>);
