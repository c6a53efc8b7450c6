//! From a call to its kernels: one [`Engine`] validates, plans, caches and numbers, and a [`Backend`] moves the data.

mod call_cache;
pub(crate) mod cpu;
pub(crate) mod cuda;
mod engine;

use roundel_device::arch::cpu::registration::Span;
use roundel_device::stage::epilogue::Arguments;
use roundel_transports::{Endpoint, Lane, Record};

pub(crate) use self::engine::Engine;
use crate::call::element::Factor;
use crate::call::request::Request;
use crate::call::stage::epilogue::EpilogueVariant;
use crate::plan::{Key, LinkProperties, Plan, Registry};
use crate::{Algorithm, Call, Result};

/// What differs between the requests that share a bound plan.
#[derive(Clone, Copy)]
pub(crate) struct Invocation {
    pub input: Span,
    pub output: Span,
    /// Whether a reduction's output lies within its input.
    pub is_in_place: bool,
    /// Only a pre-multiplied sum has one.
    pub factor: Option<Factor>,
    /// Its lane, its number there and its signature.
    pub record: Record,
    /// What its digests start from.
    pub signature_hash: u64,
}

/// One rank's kernels and connections.
///
/// A group is [`begin`](Self::begin), a [`push`](Self::push) for each request, [`seal`](Self::seal) and
/// [`submit`](Self::submit). No data moves before the last, so until then an error may leave the communicator alive.
pub(crate) trait Backend {
    /// A plan that is bound to its kernels and connections. The engine keeps it for later requests with the same key.
    type Task: Copy;

    fn endpoint(&self) -> &Endpoint;

    /// A few bytes where the rank's buffers lie, for a barrier to reduce.
    fn token(&self) -> Span;

    /// What the planner must know of a lane.
    fn links(&self, lane: Lane) -> LinkProperties;

    /// Readies an algorithm that is about to be registered.
    fn load(&mut self, _algorithm: Algorithm) -> Result<()> {
        Ok(())
    }

    /// Makes a plan's connections. A request that needs no other rank has no plan.
    fn bind(
        &mut self,
        key: &Key,
        plan: Option<Plan>,
        request: &Request,
        registry: &mut Registry,
    ) -> Result<Self::Task>;

    /// No task that has been bound will be pushed again.
    fn unbind_all(&mut self) {}

    /// Forgets what an earlier group left unsubmitted, and refuses to go on after a fault.
    fn begin(&mut self) -> Result<()>;

    /// Checks what only this backend knows of a call, before its requests are pushed.
    fn admit(&mut self, _call: &Call<'_>) -> Result<()> {
        Ok(())
    }

    /// Queues a task.
    ///
    /// # Safety
    ///
    /// The invocation's buffers and factor are those of a live call, and lie in this backend's memory.
    unsafe fn push(&mut self, task: &Self::Task, invocation: &Invocation) -> Result<()>;

    /// Gives the task that was pushed last its epilogue, which has at least one row.
    ///
    /// # Safety
    ///
    /// The task was bound with this epilogue. The arguments are its call's, and lie in this backend's memory.
    unsafe fn push_epilogue(
        &mut self,
        epilogue: &'static EpilogueVariant,
        arguments: Arguments,
    ) -> Result<()>;

    /// Checks what only the whole group can show.
    fn seal(&mut self) -> Result<()> {
        Ok(())
    }

    /// Runs or enqueues what these ranks have queued, so that none has to end before another can start.
    ///
    /// # Safety
    ///
    /// The calls that the tasks came from are still alive.
    unsafe fn submit(ranks: &mut [&mut Self]) -> Result<()>;

    /// Whether all that was submitted has ended.
    fn is_done(&self) -> bool {
        true
    }

    /// Waits until then.
    fn synchronize(&mut self) -> Result<()> {
        Ok(())
    }

    /// The fault that has ended the communicator, if there is one.
    fn check(&self) -> Result<()>;
}
