//! One rank of a job, on either backend.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::CudaContext;
use roundel_transports::{DefaultFloatMode, Endpoint, Handle, Lane};

use super::config::LONGEST_TIMEOUT;
use super::cuda::Registration;
use super::{Staging, group, input_copy};
use crate::backend::cpu::Cpu;
use crate::backend::cuda::{Cuda, Resources};
use crate::backend::{Backend, Engine};
use crate::call::summation;
use crate::call::untyped::Buffer;
use crate::plan::{LinkProperties, Registry};
use crate::trace::Recorder;
use crate::{AbortHandle, Algorithm, Call, Config, DataType, Error, Plan, Result, Transport};

pub(super) enum AnyEngine {
    Cpu(Box<Engine<Cpu>>),
    Cuda(Box<Engine<Cuda>>),
}

/// Evaluates `$body` with whichever engine `$any` holds.
macro_rules! with_engine {
    ($any:expr, $engine:ident => $body:expr) => {
        match &mut *$any {
            AnyEngine::Cpu($engine) => $body,
            AnyEngine::Cuda($engine) => $body,
        }
    };
}
pub(super) use with_engine;

/// What a [`Communicator`](crate::Communicator) or a [`cuda::Communicator`](crate::cuda::Communicator) holds. Its
/// methods are theirs.
pub struct Rank {
    handle: Handle,
    ranks: usize,
    /// The config that child communicators inherit.
    pub(super) config: Config,
    /// A group may name one rank many times, so calls take `&self`. No user code runs while this is borrowed.
    pub(super) engine: RefCell<AnyEngine>,
    context: Option<Arc<CudaContext>>,
    /// Whether any of its algorithms is so marked.
    pub(super) has_out_of_place_only: Cell<bool>,
}

#[allow(missing_docs, reason = "each is the communicators' method of its name")]
impl Rank {
    pub(super) fn new(gpu: Option<Resources>, endpoint: Endpoint, config: &Config) -> Result<Self> {
        let (handle, ranks) = (endpoint.handle().clone(), endpoint.settings().ranks);
        let registry = Registry::for_rank(&endpoint, &config.preferred)?;
        let has_out_of_place_only = registry.has_out_of_place_only();
        let recorder = Recorder::for_rank(&endpoint)?;
        let context = gpu
            .as_ref()
            .map(|resources| Arc::clone(resources.context()));
        let engine = match gpu {
            None => AnyEngine::Cpu(Box::new(Engine::new(
                Cpu::new(endpoint, recorder),
                registry,
            ))),
            Some(resources) => {
                let mut cuda = Cuda::new(resources, endpoint, &registry, recorder)?;
                if config.is_foreign {
                    cuda.allow_capture();
                }
                AnyEngine::Cuda(Box::new(Engine::new(cuda, registry)))
            }
        };
        Ok(Self {
            handle,
            ranks,
            config: config.clone(),
            engine: RefCell::new(engine),
            context,
            has_out_of_place_only: Cell::new(has_out_of_place_only),
        })
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.handle.rank()
    }

    #[inline]
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// `None` on the CPU.
    pub fn context(&self) -> Option<&Arc<CudaContext>> {
        self.context.as_ref()
    }

    pub fn transport(&self, peer: usize) -> Option<Transport> {
        (peer < self.ranks && peer != self.rank())
            .then(|| self.with_endpoint(|endpoint| endpoint.path(peer).transport))
    }

    pub fn register(&self, algorithm: Algorithm) -> Result<()> {
        with_engine!(self.engine.borrow_mut(), engine => engine.register(algorithm))?;
        self.has_out_of_place_only
            .set(self.with_registry(Registry::has_out_of_place_only));
        Ok(())
    }

    pub fn register_buffer(&self, address: u64, len: usize) -> Result<Registration> {
        let registered = self.on_gpu(|cuda| cuda.register_buffer(address, len));
        self.error()
            .map_or(Ok(Registration(registered.flatten())), Err)
    }

    /// Runs or enqueues a group of this rank's calls, whose buffers lie in its backend's memory.
    #[inline(always)]
    pub(super) fn run_all<'a>(&self, calls: impl IntoIterator<Item = &'a Call<'a>>) -> Result<()> {
        // Even for a GPU, the host works out an average's factors.
        let _mode = DefaultFloatMode::enter();
        with_engine!(self.engine.borrow_mut(), engine => engine.run(calls))
    }

    /// Runs or enqueues one call.
    pub(super) fn run(&self, call: &Call<'_>) -> Result<()> {
        match self.may_copy_input(call) {
            true => input_copy::run(&mut [(self, call)].into_iter()),
            false => self.run_all([call]),
        }
    }

    /// Runs or enqueues the calls of another language as one group.
    ///
    /// # Safety
    ///
    /// Each is from [`Call::untyped`], for the rank beside it.
    #[inline]
    pub unsafe fn run_untyped(calls: &[(&Self, &Call<'_>)]) -> Result<()> {
        match calls {
            [(rank, call)] => rank.run(call),
            _ => group::run(calls.iter().copied()),
        }
    }

    /// Runs or enqueues [`invariant_sum`](crate::invariant_sum) in the rank's memory. No other rank takes part.
    ///
    /// # Safety
    ///
    /// The buffers and the stream meet the terms of [`Call::untyped`].
    pub unsafe fn invariant_sum(
        &self,
        pieces: &[Buffer],
        output: Buffer,
        data_type: DataType,
        stream: usize,
    ) -> Result<()> {
        summation::check_pieces(pieces, output, Some(data_type))?;
        let addresses = Vec::from_iter(pieces.iter().map(|piece| piece.address as u64));
        let count = output.len / data_type.size();
        // SAFETY: the caller's promise, and the buffers have been checked.
        unsafe {
            let enqueue = |cuda: &mut Cuda| {
                cuda.sum_pieces(
                    (&addresses, output.address as u64),
                    count,
                    data_type,
                    stream,
                )
            };
            self.on_gpu(enqueue).unwrap_or_else(|| {
                summation::sum_on_host(pieces, output, data_type);
                Ok(())
            })
        }
    }

    /// Runs a group of calls on a few bytes of host memory, on either backend, and waits for it.
    pub fn run_on_host(
        &self,
        bytes: &mut [u8],
        calls: impl FnOnce(&mut [u8]) -> Vec<Call<'_>>,
    ) -> Result<()> {
        Staging::new(self)?.exchange(bytes, calls)
    }

    pub(crate) fn plan(&self, call: &Call<'_>) -> Result<Option<Plan>> {
        with_engine!(self.engine.borrow_mut(), engine => engine.plan(call))
    }

    /// The planner's time for a call, which does not run.
    pub fn nanoseconds(&self, call: &Call<'_>) -> Result<f64> {
        with_engine!(self.engine.borrow_mut(), engine => engine.nanoseconds(call))
    }

    pub fn last_plan(&self) -> Option<Plan> {
        with_engine!(self.engine.borrow_mut(), engine => engine.last_plan())
    }

    pub fn synchronize(&self) -> Result<()> {
        with_engine!(self.engine.borrow_mut(), engine => engine.backend.synchronize())
    }

    pub fn error(&self) -> Option<Error> {
        with_engine!(self.engine.borrow_mut(), engine => engine.backend.check()).err()
    }

    pub fn check(&self) -> Result<()> {
        self.error()
            .map_or_else(|| self.handle.poll().map_err(Error::from_fault), Err)
    }

    pub fn set_timeout(&self, timeout: Duration) {
        self.with_endpoint(|endpoint| endpoint.set_timeout(timeout.min(LONGEST_TIMEOUT)));
    }

    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle::of(&self.handle)
    }

    pub fn configure_children(&mut self, config: &Config) {
        let is_foreign = self.config.is_foreign;
        self.config = config.clone();
        self.config.is_foreign = is_foreign;
    }

    pub fn destroy(self) -> Result<()> {
        self.synchronize()?;
        self.with_endpoint(Endpoint::leave)
            .map_err(Error::from_fault)
    }

    pub(crate) fn with_endpoint<T>(&self, act: impl FnOnce(&Endpoint) -> T) -> T {
        with_engine!(self.engine.borrow_mut(), engine => act(engine.backend.endpoint()))
    }

    pub(crate) fn with_planner<T>(
        &self,
        lane: Lane,
        act: impl FnOnce(&mut Registry, &LinkProperties) -> T,
    ) -> T {
        with_engine!(self.engine.borrow_mut(), engine => engine.with_planner(lane, act))
    }

    pub(crate) fn with_registry<T>(&self, act: impl FnOnce(&Registry) -> T) -> T {
        self.with_planner(Lane::COLLECTIVES, |registry, _| act(registry))
    }

    /// Acts on the rank's GPU, if it has one.
    pub(crate) fn on_gpu<T>(&self, act: impl FnOnce(&mut Cuda) -> T) -> Option<T> {
        match &mut *self.engine.borrow_mut() {
            AnyEngine::Cpu(_) => None,
            AnyEngine::Cuda(engine) => Some(act(&mut engine.backend)),
        }
    }

    /// Allows capture while `enqueue` runs.
    ///
    /// # Safety
    ///
    /// As for [`allow_capture`](crate::cuda::Communicator::allow_capture).
    pub(crate) unsafe fn while_capturing(
        &self,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let allow =
            |allows| self.on_gpu(|cuda| std::mem::replace(&mut cuda.allows_capture, allows));
        let was_allowed = allow(true);
        let outcome = enqueue();
        was_allowed.and_then(allow);
        outcome
    }
}

impl fmt::Debug for Rank {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut shown = formatter.debug_struct("Communicator");
        shown
            .field("rank", &self.rank())
            .field("ranks", &self.ranks);
        if let Some(context) = &self.context {
            shown.field("gpu", &context.ordinal());
        }
        shown.finish()
    }
}
