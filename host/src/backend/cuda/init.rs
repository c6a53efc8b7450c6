//! Starts a rank on its GPU, in an order in which no step can wait for a kernel that waits for it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::CudaContext;
use roundel_device::launch::Launch;
use roundel_device::launch::rendezvous::{GUARD_COUNT, GUARDS};
use roundel_transports::{Endpoint, Fault, Lane, LocalDevice};

use super::capabilities::can_meet;
use super::code::Code;
use super::hold::Hold;
use super::loans::Loans;
use super::memory::DeviceMemory;
use super::monitor::{Monitor, StatusMemory};
use super::order::Order;
use super::profiler::Profiler;
use super::queue::Queue;
use super::retire::{self, Sweeper};
use super::routes::Routes;
use super::switch::Switch;
use super::{Cuda, Device, GpuCapabilities, device_span};
use crate::DataType;
use crate::backend::Backend;
use crate::call::element::Reduction;
use crate::call::request::TOKEN_LEN;
use crate::call::summation::in_effect;
use crate::plan::Registry;
use crate::trace::Recorder;
use crate::{Algorithm, Error, Result, Summation};

/// All of a rank that may wait for the GPU to make. It comes before joining, while no peer's kernel can be spinning.
pub(crate) struct Resources {
    pub local_device: LocalDevice,
    status_memory: StatusMemory,
    order: Order,
    memory: Arc<DeviceMemory>,
    device: Arc<Device>,
    /// It needs the node's other ranks, so it alone comes after joining.
    switch: Option<Switch>,
}

impl Resources {
    pub(crate) fn new(context: &Arc<CudaContext>) -> Result<Self, Fault> {
        retire::sweep();
        let device = Device::of(context)?;
        let memory = Arc::new(DeviceMemory::new(&device));
        Ok(Self {
            local_device: LocalDevice {
                gpu: Some(device.describe()?),
                memory: memory.clone(),
            },
            status_memory: device.between_kernels(|| StatusMemory::new(context))?,
            order: Order::new(context)?,
            memory,
            device,
            switch: None,
        })
    }

    pub(crate) fn context(&self) -> &Arc<CudaContext> {
        &self.device.context
    }

    /// Gives these ranks of one job their switches, if it has any.
    pub(crate) fn add_switches(all: &mut [Self], endpoints: &[Endpoint]) -> Result<()> {
        let own_ranks =
            Vec::from_iter(all.iter().map(|resources| &resources.device).zip(endpoints));
        let switches = Switch::set_up(&own_ranks).map_err(Error::from_fault)?;
        for (resources, switch) in all.iter_mut().zip(switches) {
            resources.switch = switch;
        }
        Ok(())
    }
}

impl Cuda {
    pub(crate) fn new(
        resources: Resources,
        endpoint: Endpoint,
        registry: &Registry,
        recorder: Option<Recorder>,
    ) -> Result<Self> {
        let handle = endpoint.handle().clone();
        Self::assemble(resources, endpoint, registry, recorder)
            .map_err(|fault| Error::from_fault(handle.fail(fault)))
    }

    fn assemble(
        resources: Resources,
        endpoint: Endpoint,
        registry: &Registry,
        recorder: Option<Recorder>,
    ) -> Result<Self, Fault> {
        let (rank, ranks) = (endpoint.handle().rank(), endpoint.settings().ranks);
        let capabilities = GpuCapabilities::new(&endpoint)?;
        (resources.device.is_shared).fetch_or(capabilities.shares_context, Relaxed);
        // Once calls run, a load could keep a rank that shares the context from launching what it waits for.
        let usual = registry.options.summation;
        let in_use =
            [Reduction::Sum, Reduction::Avg].map(|op| in_effect(usual, op, DataType::Bf16));
        let is_due = |algorithm: &Algorithm| {
            !algorithm.is_on_request()
                || registry.is_named(*algorithm)
                || capabilities.shares_context
                || usual != Summation::Fastest && in_use.iter().any(|&own| algorithm.serves(own))
        };
        let usable = registry.usable(capabilities.links(Lane::COLLECTIVES, &endpoint).hubs);
        let preferred =
            (registry.preferred.iter().copied()).filter(|algorithm| !algorithm.0.needs.switch);
        (resources.device).load(usable.filter(is_due).chain(preferred).map(Code::from))?;
        let direct = GpuCapabilities::reach_neighbours(&resources.device, &endpoint)?;
        if capabilities.shares_context {
            resources.memory.reserve_for_sharing(endpoint.settings())?;
        }
        endpoint.reserve_memory()?;
        let team = resources
            .switch
            .as_ref()
            .filter(|_| capabilities.all.can_meet)
            .map(Switch::team);
        let routes = Routes::new(resources.memory, resources.switch);
        let (latch, token) = (
            routes.allocate(GUARDS + GUARD_COUNT, &[])?,
            routes.allocate(TOKEN_LEN, &[])?,
        );
        let borrowers = (0..ranks).filter(|&peer| {
            peer != rank && endpoint.settings().direct && can_meet(endpoint.path(peer))
        });
        let loans = Loans::new(
            endpoint.handle(),
            borrowers.collect(),
            &resources.device,
            resources.order.activity(),
            latch + GUARDS as u64,
            team,
        );
        let is_neighbour = |peer| peer != rank && endpoint.path(peer).is_within_process;
        resources
            .order
            .set_has_neighbours((0..ranks).any(is_neighbour));
        let hold = Hold::new(
            endpoint.handle(),
            resources.order.activity(),
            endpoint.options().fault_grace,
        );
        let activity = resources.order.activity();
        let blank = Launch::new(resources.status_memory.address, latch);
        Ok(Self {
            queue: Queue::new(rank, ranks, capabilities.all.blocks, blank),
            streams: Vec::new(),
            capture: None,
            allows_capture: false,
            capabilities,
            token: device_span(token, TOKEN_LEN),
            proxy: endpoint.start_proxy(move || activity.state())?,
            monitor: Monitor::start(endpoint, resources.status_memory, hold)?,
            loans,
            routes,
            direct,
            order: resources.order,
            profiler: recorder
                .map(|recorder| Profiler::new(recorder, &resources.device))
                .transpose()?,
            device: resources.device,
            _sweeper: Sweeper,
        })
    }

    /// Enabling peer access may wait for a kernel of this rank's, which would be waiting for that peer.
    pub(crate) fn await_neighbours(&self) -> Result<()> {
        self.endpoint()
            .await_neighbours()
            .map_err(|fault| self.fail(fault))
    }

    /// Waits until the ranks that share this one's context have come as far. Starting a communicator can wait for the
    /// context's kernels, so none of them may launch one that needs a rank which is still starting.
    pub(crate) fn await_sharers(&self) -> Result<()> {
        let (endpoint, rank) = (self.endpoint(), self.rank());
        endpoint.step(None);
        (0..endpoint.settings().ranks)
            .filter(|&peer| peer != rank && endpoint.members().have_one_context(rank, peer))
            .try_for_each(|peer| endpoint.meet(peer, &[]).map(drop))
            .map_err(|fault| self.fail(fault))
    }
}
