//! Binds a plan to a kernel, and to the routes that tell its blocks their connections.

use roundel_device::arch::cpu::Role;
use roundel_device::entry::{Entry, Specialisation};
use roundel_device::geometry::{Geometry, PACK};
use roundel_device::launch::rendezvous::Loan;
use roundel_device::launch::{self, Work};
use roundel_device::mean;
use roundel_transports::{Fault, Record};

use super::Cuda;
use super::code::{Code, specialisation_of};
use super::queue::{Kernel, Task};
use super::rendezvous::Terms;
use super::routes::Bound;
use crate::backend::Backend;
use crate::plan::{Key, Plan, Registry};
use crate::{Protocol, Result};

impl Cuda {
    pub(super) fn new_task(
        &mut self,
        key: &Key,
        plan: Option<Plan>,
        registry: &mut Registry,
    ) -> Result<Task> {
        if let Some(plan) = plan {
            self.load_on_request(Code::of(plan.algorithm, key))?;
            self.profiler
                .iter_mut()
                .for_each(|profiler| profiler.recorder.learn(plan.algorithm));
        }
        let arithmetic = key.arithmetic(self.endpoint().settings().ranks);
        let mut work = Work {
            channels: 0,
            routes: launch::Routes::default(),
            root: key.root as i32,
            signature_hash: 0,
            label: 0,
            factor: 0,
            factor_len: arithmetic.data_type.size() as u8,
            lent: Loan::DECLINED,
            input: launch::Span::default(),
            output: launch::Span::default(),
            geometry: Geometry::UNUSED,
            arithmetic,
            direct: false,
            protocol: Protocol::Simple,
        };
        if let Some(plan) = plan.filter(|_| arithmetic.is_mean) {
            work.arithmetic.scale = self.weights(&plan, key, registry)?;
        }
        let kernel = match plan {
            Some(plan) => self.bind_kernel(&plan, key, &mut work, registry).map(Some),
            None if arithmetic.scaled && key.block_len > 0 => {
                self.bind_lone(key, &mut work, registry).map(Some)
            }
            None => Ok(None),
        };
        let kernel = kernel.map_err(|fault| self.fail(fault))?;
        let terms = plan
            .filter(|plan| plan.has_rendezvous)
            .map(|plan| self.bind_rendezvous(&plan, key, registry));
        Ok(Task {
            kernel,
            terms: terms.transpose().map_err(|fault| self.fail(fault))?,
            epilogue: None,
            work,
            record: Record {
                lane: key.lane,
                sequence: 0,
                signature: [0; 4],
            },
        })
    }

    /// The address of a plan's table of weights.
    fn weights(&mut self, plan: &Plan, key: &Key, registry: &mut Registry) -> Result<u64> {
        let (binding, rank) = (plan.binding(key.lane, key.root), self.rank());
        if let Some(&address) = self.routes.weights.get(&binding) {
            return Ok(address);
        }
        let weigh = |channel| {
            let (position, _) = binding.place(registry.topology_of(plan.algorithm), rank, channel);
            let mut roles = plan.algorithm.roles(&position, plan.geometry.chunks);
            registry.weigh(plan, [rank, key.root], channel, roles.iter_mut())?;
            Ok(roles)
        };
        let table = mean::table(&(0..plan.channels).map(weigh).collect::<Result<Vec<_>>>()?);
        let bytes = bytemuck::cast_slice(&table);
        let address =
            (self.routes.allocate(bytes.len(), bytes)).map_err(|fault| self.fail(fault))?;
        self.routes.weights.insert(binding, address);
        Ok(address)
    }

    /// Compiling these at start-up would nearly double its time, for every program that never asks for them.
    fn load_on_request(&mut self, code: Code) -> Result<()> {
        if self.device.has_loaded(code) {
            return Ok(());
        }
        (code.check_stages(self.device.capability)).map_err(crate::Error::from_fault)?;
        self.synchronize()?;
        self.device.load([code]).map_err(|fault| self.fail(fault))
    }

    fn bind_kernel(
        &mut self,
        plan: &Plan,
        key: &Key,
        work: &mut Work,
        registry: &Registry,
    ) -> Result<Kernel, Fault> {
        let (topology, endpoint) = (
            registry.topology_of(plan.algorithm),
            &self.monitor.shared.endpoint,
        );
        let bound = self
            .routes
            .bind(plan, key.lane, key.root, topology, endpoint)?;
        route(work, bound, plan.channels);
        (work.geometry, work.direct, work.protocol) = (
            plan.geometry,
            plan.direct || plan.has_rendezvous,
            plan.protocol,
        );
        let (code, specialisation) = (Code::of(plan.algorithm, key), specialisation_of(key));
        let function = |protocol| {
            let entry = Entry {
                protocol,
                specialisation,
            };
            self.device.function(code, entry)
        };
        Ok(Kernel {
            algorithm: plan.algorithm,
            function: function(Some(plan.protocol))?,
            mixed: key.lane.pair().map(|_| function(None)).transpose()?,
            threads: plan.threads(bound.roles, registry.options.most_threads),
        })
    }

    fn bind_rendezvous(
        &mut self,
        plan: &Plan,
        key: &Key,
        registry: &Registry,
    ) -> Result<Terms, Fault> {
        self.routes
            .introduce(key.lane, &self.monitor.shared.endpoint, &self.device)?;
        let topology = registry.topology_of(plan.algorithm);
        let (position, _) = plan
            .binding(key.lane, key.root)
            .place(topology, self.rank(), 0);
        let roles = plan.algorithm.roles(&position, plan.geometry.chunks);
        Ok(Terms {
            lends: roles.first().map_or([false; 2], Role::lends),
            is_within_process: plan.direct,
            multicasts: plan.multicasts,
        })
    }

    /// A lone rank only scales its input, which the general kernel of any reduction does.
    fn bind_lone(
        &mut self,
        key: &Key,
        work: &mut Work,
        registry: &Registry,
    ) -> Result<Kernel, Fault> {
        const LEAST_SHARE: u64 = 32 << 10;
        let (algorithm, block_len) = (crate::collectives::ring_all_reduce(), key.block_len as u64);
        let share = block_len.div_ceil(self.capabilities.all.blocks.into());
        let channel_len = share.next_multiple_of(PACK.into()).max(LEAST_SHARE);
        let bound = self.routes.lone(registry.topology(key.collective))?;
        route(work, bound, block_len.div_ceil(channel_len) as u32);
        (work.geometry.block_len, work.geometry.channel_len) = (block_len, channel_len);
        let entry = Entry {
            protocol: Some(Protocol::Simple),
            specialisation: Specialisation::Any,
        };
        Ok(Kernel {
            algorithm,
            function: self.device.function(algorithm.into(), entry)?,
            mixed: None,
            threads: registry.options.most_threads,
        })
    }
}

fn route(work: &mut Work, bound: Bound, channels: u32) {
    work.routes = bound.routes;
    work.channels = u64::MAX >> (64 - channels);
}
