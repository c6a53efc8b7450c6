//! Launches a group's kernels in the streams of its calls.

use cudarc::driver::{CudaContext, sys};
use roundel_transports::{Fault, Proxy};

use super::capture::capture_id;
use super::driver::{Attempt, Current, Handle};
use super::{Cuda, retire};
use crate::backend::Backend;
use crate::{Call, Error, Result};

impl Cuda {
    /// Checks that the rank can launch in a call's stream, and notes it.
    pub(super) fn admit_stream(&mut self, call: &Call<'_>) -> Result<()> {
        let (rank, stream) = (self.rank(), call.stream.handle as sys::CUstream);
        let refuse = |why: &str| Err(Error::invalid(format!("a call on rank {rank} {why}")));
        // Null and 1 both name it.
        if self.capabilities.shares_context && stream.addr() <= 1 {
            return refuse(
                "has the default stream, where it would wait behind a rank that shares its GPU; give each rank a stream",
            );
        }
        let capture = Current::enter(&self.device.context).and_then(|_current| capture_id(stream));
        let capture = capture.map_err(|fault| self.fail(fault))?;
        if call.stream.was_capturing && capture.is_none() {
            return refuse("was made during a capture that has since ended");
        }
        if capture.is_some() && !self.allows_capture {
            return refuse("has a stream that is capturing a graph, which needs `allow_capture`");
        }
        if !self.streams.is_empty() && capture != self.capture {
            return refuse(
                "has a stream that is not in the same capture as the others of its group",
            );
        }
        self.capture = capture;
        if !self.uses(stream) {
            self.streams.push(Handle(stream));
        }
        Ok(())
    }

    /// cudarc keeps any failure to order a buffer's use until it is asked.
    pub(crate) fn check_ordered(&self, context: &CudaContext) -> Result<()> {
        let ordered = context.check_err().trying_to("order the use of a buffer");
        ordered.map_err(|fault| self.fail(fault))
    }

    fn uses(&self, stream: sys::CUstream) -> bool {
        self.streams.iter().any(|known| known.0 == stream)
    }

    /// Refuses two ranks whose kernels need each other, but would run in turn.
    pub(crate) fn check_apart(&self, other: &Self) -> Result<()> {
        if self
            .endpoint()
            .handle()
            .is_same_job(other.endpoint().handle())
            && self.device.context == other.device.context
            && other.streams.iter().any(|stream| self.uses(stream.0))
        {
            let (first, second) = (self.rank(), other.rank());
            return Err(Error::invalid(format!(
                "ranks {first} and {second} have one stream, where each would wait for the other; give each rank a stream"
            )));
        }
        Ok(())
    }

    /// Lays out the sealed tasks, and makes the first stream wait for all that must come before them.
    fn open(&mut self) -> Result<(), Fault> {
        let _current = Current::enter(&self.device.context)?;
        let endpoint = &self.monitor.shared.endpoint;
        self.queue.lay_out(|record| endpoint.record(record));
        self.proxy.iter().for_each(Proxy::wake);
        self.order.enter(&self.streams, self.capture)?;
        if let (Some(profiler), Some(stream), None) =
            (&mut self.profiler, self.streams.first(), self.capture)
        {
            profiler.open(stream.0);
        }
        Ok(())
    }

    /// Enqueues the `index`th command, and tells whether there was one.
    ///
    /// # Safety
    ///
    /// It follows [`Self::open`], and the calls that the tasks came from are still alive.
    unsafe fn issue(&self, index: usize) -> Result<bool, Fault> {
        let Some((command, stream)) = self.queue.commands.get(index).zip(self.streams.first())
        else {
            return Ok(false);
        };
        let _current = Current::enter(&self.device.context)?;
        // SAFETY: the calls lend their buffers in the order of their streams, and routes last as long as the rank.
        unsafe { command.issue(&self.device, self.capabilities.all.blocks, stream.0) }
            .map(|()| true)
    }

    /// Makes the rank's streams, and its later calls, wait for what has been issued.
    fn close(&mut self) -> Result<(), Fault> {
        let _current = Current::enter(&self.device.context)?;
        if let (Some(profiler), Some(stream)) = (&mut self.profiler, self.streams.first()) {
            profiler.close(stream.0, self.queue.records());
        }
        let is_empty = self.queue.commands.is_empty();
        let left = self.order.leave(&self.streams, self.capture, is_empty);
        self.loans.note_launch();
        self.proxy.iter().for_each(Proxy::note_issued);
        left
    }
}

/// Enqueues the tasks that these ranks have queued.
///
/// # Safety
///
/// The calls that they came from are still alive.
pub(super) unsafe fn launch(ranks: &mut [&mut Cuda]) -> Result<()> {
    let _no_sweep = retire::launching();
    let mut issue_all = || {
        ranks.iter_mut().try_for_each(|cuda| cuda.open())?;
        // Ranks take turns, since the driver's queue could fill behind a kernel that waits for a later rank's.
        for index in 0.. {
            let mut any = false;
            for cuda in &*ranks {
                // SAFETY: it is open, and the rest is the caller's promise.
                any |= unsafe { cuda.issue(index) }?;
            }
            if !any {
                break;
            }
        }
        Ok(())
    };
    // Even after a failure, each rank must show what it has launched.
    let issued = issue_all();
    let outcome = (ranks.iter_mut().map(|cuda| cuda.close())).fold(issued, Result::and);
    // A rank that has missed a launch can never rejoin its peers.
    outcome.map_err(|fault| {
        Vec::from_iter(ranks.iter().map(|cuda| cuda.fail(fault.clone()))).remove(0)
    })
}
