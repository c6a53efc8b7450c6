//! The CPU backend. Calls run on the caller's thread, which advances the tasks of every rank that it holds in turn.

mod backoff;
mod bind;
mod epilogue;
mod kernels;
mod profiler;
mod progress;
mod queue;
mod stall;
mod task;

use roundel_device::arch::cpu::registration::Span;
use roundel_device::stage::epilogue::Arguments;
use roundel_transports::{Endpoint, Lane};

use self::epilogue::Finisher;
use self::kernels::Kernels;
use self::profiler::Profiler;
pub(crate) use self::progress::BackgroundRun;
use self::queue::Queue;
use super::{Backend, Invocation};
use crate::call::request::{Request, TOKEN_LEN};
use crate::call::stage::epilogue::EpilogueVariant;
use crate::plan::{Key, LinkProperties, Machine, Plan, Reach, Registry};
use crate::trace::Recorder;
use crate::{Error, Result, Transport};

pub(crate) struct Cpu {
    queue: Queue,
    kernels: Kernels,
    token: Span,
    /// What `token` points to.
    _token: Vec<u8>,
    endpoint: Endpoint,
}

impl Cpu {
    pub(crate) fn new(endpoint: Endpoint, recorder: Option<Recorder>) -> Self {
        let mut token = vec![0; TOKEN_LEN];
        Self {
            queue: Queue::new(endpoint.handle().rank(), endpoint.settings().ranks),
            kernels: Kernels::new(recorder.map(Profiler::new)),
            token: Span::new(token.as_mut_ptr(), TOKEN_LEN),
            _token: token,
            endpoint,
        }
    }

    /// Starts the tasks that have been pushed, beside those that run.
    #[inline(always)]
    pub(crate) fn start(&mut self) {
        self.queue.start(&mut self.kernels, &self.endpoint);
    }

    pub(crate) fn is_running(&self, lane: Lane) -> bool {
        self.queue.running().any(|task| task.record.lane == lane)
    }

    /// Stops every task. On return, no peer can touch their buffers.
    pub(crate) fn cancel(&mut self) {
        self.queue.cancel(&mut self.kernels);
    }
}

impl Backend for Cpu {
    /// Its index in the queue.
    type Task = usize;

    #[inline(always)]
    fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    fn token(&self) -> Span {
        self.token
    }

    fn links(&self, lane: Lane) -> LinkProperties {
        let endpoint = &self.endpoint;
        let (members, settings) = (endpoint.members(), endpoint.settings());
        let reach = match (lane.pair(), members.process_count()) {
            _ if !settings.allows_p2p
                || settings
                    .transport
                    .is_some_and(|forced| forced != Transport::P2p) =>
            {
                Reach::SharedBuffers
            }
            (Some([sender, receiver]), _) if members.path(sender, receiver).allows_direct() => {
                Reach::AllLinks
            }
            (None, 1) => Reach::AllLinks,
            (None, processes) if processes < settings.ranks => Reach::SomeLinks,
            _ => Reach::SharedBuffers,
        };
        LinkProperties::of(lane, endpoint, Machine::Cpu, reach)
    }

    fn bind(
        &mut self,
        key: &Key,
        plan: Option<Plan>,
        request: &Request,
        registry: &mut Registry,
    ) -> Result<usize> {
        let task = self.new_task(key, plan, request, registry)?;
        Ok(self.queue.bind(task))
    }

    fn unbind_all(&mut self) {
        self.queue.unbind_all();
    }

    #[inline(always)]
    fn begin(&mut self) -> Result<()> {
        self.queue.keep_running();
        // Only sends and receives run on in the background.
        self.kernels.finishers.clear();
        self.check()
    }

    #[inline(always)]
    unsafe fn push(&mut self, task: &usize, invocation: &Invocation) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.queue.push(*task, invocation) };
        Ok(())
    }

    unsafe fn push_epilogue(
        &mut self,
        epilogue: &'static EpilogueVariant,
        arguments: Arguments,
    ) -> Result<()> {
        let finishers = &mut self.kernels.finishers;
        self.queue.push_finisher(finishers.len() as u32);
        finishers.push(Finisher::new(epilogue.finish_rows, arguments));
        Ok(())
    }

    #[inline(always)]
    unsafe fn submit(ranks: &mut [&mut Self]) -> Result<()> {
        for rank in ranks.iter_mut() {
            rank.start();
        }
        // SAFETY: passed on from the caller.
        unsafe { progress::finish(ranks) }
    }

    #[inline(always)]
    fn check(&self) -> Result<()> {
        self.endpoint.handle().check().map_err(Error::from_fault)
    }
}
