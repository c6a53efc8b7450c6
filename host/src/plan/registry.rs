//! The algorithms that a communicator can run.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use roundel_device::launch::MAX_LINKS;
use roundel_dsl::ir::Program;
use roundel_dsl::script::Script;
use roundel_dsl::{CheckError, Layout, Report, Shape};
use roundel_transports::{Endpoint, Fault, Options};
use rustc_hash::FxHashMap;

use super::profile::AlgorithmProfile;
use super::rates::Rates;
use super::signature::SignatureFormatter;
use super::topology::Topology;
use super::tuning::TuningTable;
use super::weights::Counts;
use super::{BackendKind, Folding, Hubs, LinkProperties, Machine, Problem};
use crate::collectives::is_reserved;
use crate::{Algorithm, Collective, Error, Plugin, Result, Transport};

struct Registered {
    algorithm: Algorithm,
    program: Program,
    /// What holds of it on this communicator, with a sample of roots.
    report: Report,
    /// What holds of a user's with each root that a call has had.
    reports: FxHashMap<usize, Report>,
    /// The rings and trees that it runs on, if the communicator's do not suit it.
    own_topology: Option<Topology>,
    /// By root and by whether a network is crossed, on first use; or the precondition that this communicator fails.
    profiles: FxHashMap<(usize, bool), Result<AlgorithmProfile, String>>,
}

pub(crate) struct Registry {
    everyone: Topology,
    /// How the two ends of a send see each other.
    pair: Topology,
    /// The built-ins come first.
    algorithms: Vec<Registered>,
    built_ins: usize,
    /// Whether the settings ask for an algorithm of all-to-all that can run here.
    pub prefers_all_to_all: bool,
    pub options: Arc<Options>,
    pub preferred: Vec<Algorithm>,
    /// This rank's, by an algorithm's hash, the root and the layout, on first use.
    pub(super) counts: FxHashMap<(u64, usize, u32), Counts>,
    pub tuned: TuningTable,
}

fn wrong_here(algorithm: Algorithm, error: impl std::fmt::Display) -> Error {
    Error::invalid(format!(
        "{algorithm} is wrong for this communicator: {error}"
    ))
}

impl Registry {
    /// Holds the built-ins, the preferred and the plugins'. The project's tests check the first on more shapes than the compiler does, which spares
    /// every large job that work at start-up.
    pub(crate) fn new(
        everyone: Topology,
        backend: BackendKind,
        options: Arc<Options>,
        preferred: &[Algorithm],
        tuned: TuningTable,
    ) -> Result<Self> {
        let built_ins = crate::collectives::every();
        let mut registry = Self {
            everyone,
            pair: Topology::single_node(2),
            algorithms: Vec::new(),
            built_ins: built_ins.len(),
            prefers_all_to_all: false,
            options,
            preferred: preferred.to_vec(),
            counts: FxHashMap::default(),
            tuned,
        };
        for algorithm in built_ins {
            registry.push(algorithm, algorithm.program()?, algorithm.0.report, None);
        }
        for &algorithm in preferred {
            registry.register(algorithm)?;
        }
        for plugin in Plugin::from_environment()? {
            for algorithm in plugin.algorithms_on(backend == BackendKind::Cuda) {
                registry
                    .preferred
                    .extend((!algorithm.is_on_request()).then_some(algorithm));
                registry
                    .register(algorithm)
                    .map_err(|error| plugin.blame(&error))?;
            }
        }
        Ok(registry)
    }

    /// That of a rank which has joined. If there can be none, its peers hear why.
    pub(crate) fn for_rank(endpoint: &Endpoint, preferred: &[Algorithm]) -> Result<Self> {
        let topology = Topology::of(endpoint.members());
        let backend = endpoint
            .members()
            .gpu(0)
            .map_or(BackendKind::Cpu, |_| BackendKind::Cuda);
        let made = TuningTable::for_job(endpoint.members(), &topology).and_then(|tuned| {
            Self::new(
                topology,
                backend,
                Arc::clone(endpoint.options()),
                preferred,
                tuned,
            )
        });
        made.inspect_err(|error| {
            _ = endpoint
                .handle()
                .fail(Fault::new(error.kind(), error.to_string()))
        })
    }

    fn push(
        &mut self,
        algorithm: Algorithm,
        program: Program,
        report: Report,
        own_topology: Option<Topology>,
    ) {
        SignatureFormatter::learn(algorithm);
        self.prefers_all_to_all |= algorithm.collective() == Collective::AllToAll
            && self.is_named(algorithm)
            && program.admits(self.everyone.layout(0)).is_ok();
        self.algorithms.push(Registered {
            algorithm,
            program,
            report,
            reports: FxHashMap::default(),
            own_topology,
            profiles: FxHashMap::default(),
        });
    }

    /// Adds an algorithm, having checked it on this communicator's shape if the compiler did not.
    ///
    /// It may take the name of a built-in that is not basic. That one then runs only where a summation needs it.
    pub(crate) fn register(&mut self, algorithm: Algorithm) -> Result<()> {
        if let Some(index) = self.position(algorithm.collective(), algorithm.name()) {
            if self.algorithm(index).0.hash == algorithm.0.hash {
                return Ok(());
            }
            if index >= self.built_ins || is_reserved(algorithm.collective(), algorithm.name()) {
                return Err(Error::invalid(format!(
                    "another {algorithm} is already registered; give this one another `name`"
                )));
            }
        }
        let (program, topology) = (algorithm.program()?, self.topology(algorithm.collective()));
        let checked = topology.check(&program, algorithm.0.report);
        let (report, own_topology) = checked.map_err(|error| wrong_here(algorithm, error))?;
        self.push(algorithm, program, report, own_topology);
        Ok(())
    }

    pub(crate) fn has_out_of_place_only(&self) -> bool {
        self.all().any(|algorithm| algorithm.0.needs.separate_input)
    }

    pub(crate) fn len(&self) -> usize {
        self.algorithms.len()
    }

    pub(crate) fn algorithm(&self, index: usize) -> Algorithm {
        self.algorithms[index].algorithm
    }

    pub(crate) fn program(&self, index: usize) -> &Program {
        &self.algorithms[index].program
    }

    /// Whether a user's algorithm has taken its name.
    pub(super) fn is_shadowed(&self, index: usize) -> bool {
        let algorithm = self.algorithm(index);
        index < self.built_ins
            && self.position(algorithm.collective(), algorithm.name()) != Some(index)
    }

    /// Those that some call could run here.
    pub(crate) fn usable(&self, hubs: Hubs) -> impl Iterator<Item = Algorithm> {
        let is_usable = move |Registered {
                                  algorithm, program, ..
                              }: &&Registered| {
            let topology = self.topology(algorithm.collective());
            topology.ranks() > 1
                && hubs.lack(algorithm.0.needs, Folding::Nothing).is_none()
                && program.admits(topology.layout(0)).is_ok()
        };
        self.algorithms
            .iter()
            .filter(is_usable)
            .map(|registered| registered.algorithm)
    }

    /// Checks a user's algorithm with a call's root. Most programs use few, so none pays for them all.
    pub(super) fn check_root(&mut self, index: usize, root: usize) -> Result<()> {
        let Registered {
            algorithm,
            program,
            report,
            reports,
            ..
        } = &self.algorithms[index];
        if index < self.built_ins || !program.collective.is_rooted() || reports.contains_key(&root)
        {
            return Ok(());
        }
        let checked = self
            .topology_of(*algorithm)
            .check_root(program, *report, root);
        let report = checked.map_err(|error| wrong_here(*algorithm, error))?;
        self.algorithms[index].reports.insert(root, report);
        Ok(())
    }

    /// What holds of an algorithm with a root that has been [checked](Self::check_root).
    pub(super) fn report(&self, index: usize, root: usize) -> Report {
        let Registered {
            report, reports, ..
        } = &self.algorithms[index];
        *reports.get(&root).unwrap_or(report)
    }

    pub(super) fn all(&self) -> impl Iterator<Item = Algorithm> {
        self.algorithms
            .iter()
            .map(|registered| registered.algorithm)
    }

    pub(crate) fn position(&self, collective: Collective, name: &str) -> Option<usize> {
        self.algorithms
            .iter()
            .rposition(|Registered { algorithm, .. }| {
                algorithm.collective() == collective && algorithm.name().eq_ignore_ascii_case(name)
            })
    }

    pub(crate) fn find(&self, collective: Collective, name: &str) -> Result<usize> {
        self.position(collective, name).ok_or_else(|| {
            let known: Vec<_> = self
                .all()
                .filter(|known| known.collective() == collective)
                .map(Algorithm::name)
                .collect();
            Error::invalid(format!(
                "{collective} has no algorithm `{name}`; it has {}",
                if known.is_empty() {
                    "none until one is registered".to_owned()
                } else {
                    known.join(", ")
                }
            ))
        })
    }

    pub(crate) fn with_hash(&self, hash: u64) -> Option<usize> {
        self.all().position(|algorithm| algorithm.0.hash == hash)
    }

    /// Those that were measured or described, and otherwise those that are assumed.
    pub(crate) fn rates(&self, links: &LinkProperties) -> Rates {
        let (backend, is_coherent) = match links.machine {
            Machine::Cpu => (BackendKind::Cpu, true),
            Machine::Gpus(gpus) => (BackendKind::Cuda, gpus.are_near),
        };
        let network = links
            .network
            .map_or(Transport::Socket, |network| network.transport);
        (self.tuned.description).map_or_else(
            || Rates::assumed(backend, is_coherent, network),
            |known| known.rates(),
        )
    }

    /// What an algorithm's ranks do in one pass on a channel, as one of [`Script`]'s constructors gives it.
    pub(crate) fn script(
        &self,
        algorithm: Algorithm,
        root: usize,
        channel: u32,
        make: fn(&Program, &Layout, usize) -> Result<Script, CheckError>,
    ) -> Result<Script> {
        let layout = self.topology_of(algorithm).layout(channel);
        make(&algorithm.program()?, layout, root).map_err(|error| wrong_here(algorithm, error))
    }

    /// How many all ranks issue in one pass of an algorithm that has been priced for this root.
    pub(crate) fn primitives(&self, algorithm: Algorithm, root: usize) -> usize {
        let profiles = self
            .with_hash(algorithm.0.hash)
            .map(|index| &self.algorithms[index].profiles);
        let find = |is_far| profiles?.get(&(root, is_far))?.as_ref().ok();
        find(true)
            .or(find(false))
            .map_or(0, |profile| profile.primitives)
    }

    /// The first channel whose layout is the same as this one's, as far as an algorithm can tell.
    pub(crate) fn first_alike(&self, algorithm: Algorithm, channel: u32) -> u32 {
        let shape = (self.with_hash(algorithm.0.hash))
            .map_or(Shape::Tree, |index| self.program(index).shape);
        channel % self.topology_of(algorithm).layouts(shape).len() as u32
    }

    pub(crate) fn topology_of(&self, algorithm: Algorithm) -> &Topology {
        let index = self.with_hash(algorithm.0.hash);
        let own = index.and_then(|index| self.algorithms[index].own_topology.as_ref());
        own.unwrap_or(self.topology(algorithm.collective()))
    }

    /// Its trees may not be those of [some algorithm](Self::topology_of).
    pub(crate) fn topology(&self, collective: Collective) -> &Topology {
        if collective == Collective::SendRecv {
            &self.pair
        } else {
            &self.everyone
        }
    }

    pub(super) fn profile(
        &mut self,
        index: usize,
        problem: &Problem,
    ) -> Result<Result<AlgorithmProfile, String>> {
        let report = self.report(index, problem.root);
        let Registered {
            algorithm,
            program,
            own_topology,
            profiles,
            ..
        } = &mut self.algorithms[index];
        let (root, is_far) = (problem.root, problem.links.network.is_some());
        let vacancy = match profiles.entry((root, is_far)) {
            Entry::Occupied(known) => return Ok(known.get().clone()),
            Entry::Vacant(vacancy) => vacancy,
        };
        let topology = match program.collective {
            Collective::SendRecv => &self.pair.clone().all_far(is_far),
            _ => own_topology.as_ref().unwrap_or(&self.everyone),
        };
        let fits_kernel = |()| {
            let links = Script::root_connections(program, topology.layout(0), root).unwrap_or(0);
            match matches!(problem.links.machine, Machine::Gpus(_))
                && links > MAX_LINKS
                && !algorithm.0.needs.switch
            {
                true => Err(format!(
                    "a rank would have {links} connections on a channel, and a kernel can tend {MAX_LINKS}"
                )),
                false => Ok(()),
            }
        };
        let found = match program.admits(topology.layout(0)).and_then(fits_kernel) {
            Ok(()) => Ok(AlgorithmProfile::of(program, topology, root, report)
                .map_err(|why| wrong_here(*algorithm, why))?),
            Err(unmet) => Err(unmet),
        };
        Ok(vacancy.insert(found).clone())
    }
}

#[cfg(test)]
mod tests {
    use roundel_dsl::check_layout;

    use super::*;

    /// A last block of one rank, and more ranks than one transfer has chunks.
    #[test]
    fn the_pairwise_built_ins_are_balanced_in_large_jobs() {
        use crate::collectives::{pairwise_all_reduce, pairwise_reduce, pairwise_reduce_scatter};
        for algorithm in [
            pairwise_all_reduce(),
            pairwise_reduce_scatter(),
            pairwise_reduce(),
        ] {
            for (ranks, size) in [(100, 4), (256, 2), (513, 8)] {
                let topology =
                    Topology::across(&Vec::from_iter((0..ranks).map(|rank| rank / size)));
                let (program, claimed) = (algorithm.program().unwrap(), algorithm.0.report);
                assert_eq!(
                    topology.check(&program, claimed).unwrap().0,
                    claimed,
                    "{algorithm} with {ranks} ranks"
                );
                assert!(claimed.is_balanced(ranks));
            }
        }
    }

    #[test]
    fn built_ins_are_right_beyond_the_shapes_that_the_compiler_checks() {
        for algorithm in crate::collectives::every()
            .into_iter()
            .filter(|known| known.collective() != Collective::SendRecv)
        {
            let program = algorithm.program().unwrap();
            for ranks in [17, 24, 31, 32, 33, 64] {
                let uneven =
                    Topology::across(&Vec::from_iter((0..ranks).map(|rank| rank * rank % 7)));
                let even = [2, 8].map(|size| {
                    Topology::across(&Vec::from_iter((0..ranks).map(|rank| rank / size)))
                });
                let specialised = even.into_iter().filter(|_| {
                    !crate::collectives::all()
                        .iter()
                        .any(|own| own.0.hash == algorithm.0.hash)
                });
                for layout in
                    Vec::from_iter(specialised.chain([Topology::single_node(ranks), uneven]))
                        .iter()
                        .flat_map(|topology| topology.layouts(program.shape))
                        .filter(|layout| program.admits(layout).is_ok())
                {
                    let report = check_layout(&program, layout)
                        .unwrap_or_else(|error| panic!("{algorithm}: {error}"));
                    let claimed = algorithm.0.report;
                    let here = claimed.and(report);
                    assert!(
                        here.is_like(claimed, ranks),
                        "{algorithm} with {ranks} ranks: {here:?}"
                    );
                }
            }
        }
    }
}
