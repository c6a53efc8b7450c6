//! The short way for a small collective outside a group. It is queued only if a peer is slow.

use roundel_device::wire;

use super::Engine;
use super::wait::Wait;
use crate::call::Operation;
use crate::plan::Key;
use crate::{Call, request};

/// How far the short way took a call.
pub(crate) enum Progress {
    /// Nowhere: it does not apply.
    Unstarted,
    /// The job is in the queue, and has started.
    Queued,
    Done,
}

impl Engine {
    /// # Safety
    ///
    /// After [`Progress::Queued`], the call stays alive until the queue is idle or cancelled.
    #[inline(always)]
    pub unsafe fn run_express(&mut self, call: &Call<'_>) -> Progress {
        let Operation::Collective { collective, root } = call.operation else {
            return Progress::Unstarted;
        };
        // Whatever is wrong, the long way will find it again, and say so.
        let Ok(request) = request::collective(call, self.caller, collective, root) else {
            return Progress::Unstarted;
        };
        let (Ok(key), None) = (
            Key::new(call, &request, &self.registry),
            self.endpoint.handle().fault(),
        ) else {
            return Progress::Unstarted;
        };
        let known = match self.memo.get(&key) {
            Some(known) => Ok(known),
            None => (self.new_job(&key, &request)).map(|new| self.memo.insert(key, new)),
        };
        let Ok((job, Some(express))) = known else {
            return Progress::Unstarted;
        };
        let (mut work, mut record) = (job.work, job.record);
        record.sequence = self.queue.take_collective_number();
        self.endpoint.record(&record);
        (work.input, work.output) = (request.input, request.output);
        work.digest = wire::digest(work.digest, record.sequence);
        // SAFETY: as in `Job::advance`; and a key decides the lengths of the buffers.
        let outcome =
            unsafe { express.run(&work, &mut self.kernels.links, Wait::default().spins()) };
        let (Err(task), Some(kernel)) = (outcome, job.kernel) else {
            return Progress::Done;
        };
        self.kernels.all[kernel].parts[0].task = Some(task);
        self.queue.clear();
        let queued = self.queue.push(job, None);
        (queued.work, queued.record) = (work, record);
        Progress::Queued
    }
}
