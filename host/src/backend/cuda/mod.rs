//! The CUDA backend. A call only enqueues its kernels; a thread for each rank watches them, and another relays its network.

mod arena;
mod bind;
mod bindings;
mod capabilities;
mod capture;
mod code;
mod command;
mod copy;
mod device;
mod direct;
mod discovery;
mod driver;
mod epilogue;
mod hold;
mod init;
mod jit;
mod launch;
mod library;
mod loans;
mod local_sum;
mod memory;
mod mirrors;
mod monitor;
mod multicast;
mod nvml;
mod order;
mod pool;
mod profiler;
mod ptx_linker;
mod queue;
mod rendezvous;
mod replay;
mod retire;
mod routes;
mod shared_memory;
mod streams;
mod switch;
mod virtual_memory;
mod waits;
mod windows;

use std::sync::Arc;

use cudarc::driver::sys;
use roundel_device::arch::cpu::registration::Span;
use roundel_device::stage::epilogue::Arguments;
use roundel_transports::{AbortFlag, Endpoint, Fault, Lane, Proxy};

pub(crate) use self::capabilities::GpuCapabilities;
pub(crate) use self::device::Device;
use self::direct::DirectAccess;
use self::driver::Handle;
pub use self::driver::{context, device_count, driver_version, is_present};
use self::hold::Waiter;
pub(crate) use self::init::Resources;
pub use self::jit::newest_target;
pub(crate) use self::loans::Registered;
use self::loans::{Loans, Occasion};
pub(crate) use self::mirrors::{Mirrors, StreamMemory};
use self::monitor::Monitor;
use self::order::Order;
use self::profiler::Profiler;
use self::queue::{Queue, Task};
pub(crate) use self::replay::Replay;
use self::retire::Sweeper;
pub(crate) use self::retire::Visit;
use self::routes::Routes;
pub use self::shared_memory::SharedMemory;
pub use self::streams::{Marker, OwnStream, is_capturing};
use super::{Backend, Invocation};
use crate::call::element::Factor;
use crate::call::request::Request;
use crate::call::stage::epilogue::EpilogueVariant;
use crate::plan::{Key, LinkProperties, Plan, Registry, is_fused};
use crate::{Algorithm, Call, Error, Result};

pub(crate) struct Cuda {
    queue: Queue,
    /// The queued calls' streams, and the capture that they are in.
    streams: Vec<Handle<sys::CUstream_st>>,
    capture: Option<u64>,
    pub allows_capture: bool,
    pub capabilities: GpuCapabilities,
    token: Span,
    /// Declared before `monitor`, so that the proxy stops before the endpoint is dropped.
    proxy: Option<Proxy>,
    monitor: Monitor,
    loans: Arc<Loans>,
    routes: Routes,
    direct: DirectAccess,
    order: Order,
    /// While calls are recorded.
    profiler: Option<Profiler>,
    device: Arc<Device>,
    /// Last, so that it finds the others' memory retired.
    _sweeper: Sweeper,
}

impl Cuda {
    fn rank(&self) -> usize {
        self.endpoint().handle().rank()
    }

    /// Ends the communicator on every rank.
    fn fail(&self, fault: Fault) -> Error {
        Error::from_fault(self.endpoint().handle().report(fault))
    }

    pub(crate) fn allow_capture(&mut self) {
        self.allows_capture = true;
        if let Err(fault) = self.direct.expose_current_pool(&self.device.context) {
            self.fail(fault);
        }
    }

    fn finish(&mut self, waiter: Waiter) -> Result<()> {
        self.order.claim();
        let wait = || self.order.wait(self.endpoint().handle());
        let waited = (self.monitor.shared).while_waiting(waiter, wait);
        waited.map_err(|fault| self.fail(fault))?;
        self.profiler.iter_mut().for_each(Profiler::write_ended);
        retire::sweep();
        self.check()?;
        self.loans.attend(Occasion::Synchronization);
        let flush = |proxy: &Proxy| self.endpoint().flush(proxy);
        self.proxy
            .iter()
            .try_for_each(flush)
            .map_err(|fault| self.fail(fault))
    }
}

impl Backend for Cuda {
    type Task = Task;

    fn endpoint(&self) -> &Endpoint {
        &self.monitor.shared.endpoint
    }

    fn token(&self) -> Span {
        self.token
    }

    fn links(&self, lane: Lane) -> LinkProperties {
        self.capabilities.links(lane, self.endpoint())
    }

    fn load(&mut self, algorithm: Algorithm) -> Result<()> {
        // Loading may wait for running kernels while it keeps other ranks of this context from launching theirs.
        self.synchronize()?;
        // Where it can never run, its PTX may be too new.
        let can_run = !algorithm.0.needs.switch || self.capabilities.has_switch;
        (self.device.load(can_run.then(|| algorithm.into()))).map_err(Error::from_fault)
    }

    fn bind(
        &mut self,
        key: &Key,
        plan: Option<Plan>,
        _: &Request,
        registry: &mut Registry,
    ) -> Result<Task> {
        self.new_task(key, plan, registry)
    }

    fn begin(&mut self) -> Result<()> {
        self.queue.clear();
        self.streams.clear();
        self.monitor.shared.hold.note_call();
        self.loans.note_launch();
        self.loans.attend(Occasion::Call);
        self.check()
    }

    fn admit(&mut self, call: &Call<'_>) -> Result<()> {
        self.admit_stream(call)
    }

    unsafe fn push(&mut self, task: &Task, invocation: &Invocation) -> Result<()> {
        let (mut work, record) = (task.work, invocation.record);
        let on_device = |address: usize, len: usize| roundel_device::launch::Span {
            address: address as u64,
            len: len as u64,
        };
        let buffers = [invocation.input, invocation.output]
            .map(|span| on_device(span.start().addr(), span.size()));
        [work.input, work.output] = buffers;
        work.signature_hash = invocation.signature_hash;
        if let Some(terms) = task.terms {
            work.lent = self
                .loan(terms, buffers)
                .map_err(|fault| self.fail(fault))?;
        } else if work.direct {
            let exposed = self.direct.expose(&self.device.context, &buffers);
            exposed.map_err(|fault| self.fail(fault))?;
        }
        match invocation.factor {
            None => {}
            Some(Factor::Bits(bits)) => work.arithmetic.scale = bits,
            Some(Factor::At(address)) => work.factor = address as u64,
        }
        self.queue.push(Task {
            work,
            record,
            ..*task
        });
        Ok(())
    }

    unsafe fn push_epilogue(
        &mut self,
        epilogue: &'static EpilogueVariant,
        mut arguments: Arguments,
    ) -> Result<()> {
        let len =
            arguments.rows * arguments.row_len * epilogue.parameters[0].data_type.size() as u64;
        if self.endpoint().settings().ranks > 1 && is_fused(len) {
            arguments.arrivals = self.arrivals()?;
            self.queue.push_epilogue(arguments, None);
        } else {
            let function = self.epilogue_alone(epilogue)?;
            self.queue.push_epilogue(arguments, Some(function));
        }
        Ok(())
    }

    fn seal(&mut self) -> Result<()> {
        self.queue.seal()
    }

    unsafe fn submit(ranks: &mut [&mut Self]) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { launch::launch(ranks) }
    }

    fn is_done(&self) -> bool {
        self.order.is_done()
    }

    fn synchronize(&mut self) -> Result<()> {
        self.finish(Waiter::listening())
    }

    fn check(&self) -> Result<()> {
        self.monitor.shared.check().map_err(Error::from_fault)
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        // Its kernels may be waiting for a launch that this thread will now never make.
        if std::thread::panicking() {
            AbortFlag::of(self.endpoint().handle()).set();
        }
        // Kernels use the rank's memory, and need its monitor to end if a peer never comes.
        let waiter = (self.monitor.shared.hold).of_a_drop(self.order.has_graphs());
        if let Err(error) = roundel_transports::Handle::unheard(|| self.finish(waiter)) {
            tracing::debug!(%error, "dropping a failed communicator");
        }
    }
}

/// Device memory, in the form in which a call's buffers are checked and split.
pub(crate) fn device_span(address: u64, len: usize) -> Span {
    Span::new(std::ptr::without_provenance(address as usize), len)
}
