//! Binds a plan to kernels and connections, and gives a short one its fast path.

use roundel_device::arch::cpu::reduce::Folds;
use roundel_device::arch::cpu::{FastPath, Work, bypasses_cache, looks_ahead};
use roundel_device::element::Packing;
use roundel_device::geometry::Geometry;
use roundel_transports::Record;

use super::Cpu;
use super::task::Task;
use crate::call::custom::Custom;
use crate::call::request::Request;
use crate::plan::{Key, Plan, Registry};
use crate::{Error, Protocol, Result};

impl Cpu {
    pub(super) fn new_task(
        &mut self,
        key: &Key,
        plan: Option<Plan>,
        request: &Request,
        registry: &mut Registry,
    ) -> Result<Task> {
        let (rank, lens) = (
            self.endpoint.handle().rank(),
            [request.input.size(), request.output.size()],
        );
        let kernel = plan
            .map(|plan| {
                self.kernels.bind(
                    &plan,
                    request,
                    registry.topology_of(plan.algorithm),
                    &self.endpoint,
                )
            })
            .transpose();
        let kernel =
            kernel.map_err(|fault| Error::from_fault(self.endpoint.handle().fail(fault)))?;
        let arithmetic = key.arithmetic(self.endpoint.settings().ranks);
        if let (Some(plan), Some(kernel), true) = (plan, kernel, arithmetic.is_mean) {
            let kernel = &mut self.kernels.all[kernel];
            if !kernel.is_weighed {
                for channel in 0..plan.channels {
                    let roles = kernel
                        .roles
                        .iter_mut()
                        .filter(|each| each.channel == channel);
                    let roles = roles.map(|each| &mut each.role);
                    registry.weigh(&plan, [rank, key.root], channel, roles)?;
                }
                kernel.is_weighed = true;
            }
        }
        let work = Work {
            input: request.input,
            output: request.output,
            geometry: plan.map_or(Geometry::UNUSED, |plan| plan.geometry),
            protocol: plan.map_or(Protocol::Simple, |plan| plan.protocol),
            arithmetic,
            folds: (key.custom).map_or_else(
                || Folds::new(arithmetic.data_type, arithmetic.fold),
                Custom::folds,
            ),
            codec: key.stages.codec.map(|codec| codec.move_coded),
            is_pairwise: plan.is_some_and(|plan| plan.algorithm.0.needs.pairwise),
            digest: 0,
            direct: plan.is_some_and(|plan| plan.direct),
            ipc_registrations: plan
                .filter(|plan| plan.uses_shared_buffers)
                .map(|_| Default::default()),
            // An epilogue reads the result at once.
            bypasses_cache: key.stages.epilogue.is_none()
                && bypasses_cache(lens, plan.is_some_and(|plan| !plan.direct)),
            looks_ahead: looks_ahead(key.block_len),
            drives_sockets: plan.is_some_and(|plan| has_long_slices(&plan))
                && kernel.is_some_and(|kernel| !self.kernels.all[kernel].relays.is_empty()),
        };
        let may_panic = key.custom.is_some() || key.stages.codec.is_some();
        // The fast path has nowhere to time its slices, or to catch a panic.
        let fast_path = kernel
            .filter(|_| self.kernels.profiler.is_none() && !may_panic)
            .and_then(|kernel| match &self.kernels.all[kernel].roles[..] {
                [each] if self.kernels.all[kernel].relays.is_empty() => {
                    FastPath::new(&each.role, &work)
                }
                _ => None,
            });
        Ok(Task {
            kernel,
            work,
            record: Record {
                lane: key.lane,
                sequence: 0,
                signature: [0; 4],
            },
            may_panic,
            finisher: None,
            may_bypass_cache: work.bypasses_cache,
            fast_path,
            step: None,
        })
    }
}

/// Whether a copy through a slot costs more than the system calls that it saves.
fn has_long_slices(plan: &Plan) -> bool {
    const LONG: u32 = 32 << 10;
    let geometry = &plan.geometry;
    // A reducer's connections have no stream to drive.
    plan.protocol == Protocol::Simple
        && !plan.algorithm.0.needs.network
        && plan.packing == Packing::PLAIN
        && geometry.pass(0, geometry.channel_len).chunk_len >= LONG.min(geometry.slice_len)
}
