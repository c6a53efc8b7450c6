//! What a rank that is kept waiting tells its peers, and what it makes of a task that cannot go on.

use roundel_device::arch::cpu::{Stop, WaitReason};
use roundel_transports::{ErrorKind, Fault, Need, Wait};

use super::Cpu;
use super::kernels::Kernels;
use super::queue::Failure;
use crate::plan::signature::{Signature, describe};

impl Cpu {
    /// All that its running tasks wait for.
    #[cold]
    pub(super) fn waits(&mut self) -> Vec<Wait> {
        self.queue.leave_fast_paths(&mut self.kernels);
        let (Kernels { all, links, .. }, mut waits) = (&mut self.kernels, Vec::new());
        for (task, kernel) in self
            .queue
            .running()
            .filter_map(|task| Some((task, &all[task.kernel?])))
        {
            let call = Some(task.record);
            for (each, cursor) in kernel
                .roles
                .iter()
                .filter_map(|each| Some((each, each.cursor.as_ref()?)))
            {
                for (peer, reason, step) in cursor.wait_reasons(&each.role, &task.work, links) {
                    let need = match reason {
                        WaitReason::Data => Need::Data,
                        WaitReason::Credit => Need::Credit,
                        WaitReason::Registration => Need::Registration,
                    };
                    waits.push(Wait {
                        peer,
                        need,
                        call,
                        place: Some((each.channel, step)),
                    });
                }
            }
            waits.extend(kernel.unflushed.map(|peer| Wait {
                peer,
                need: Need::Delivery,
                call,
                place: None,
            }));
        }
        waits
    }

    #[cold]
    pub(super) fn explain(&self, Failure { call, stop }: &Failure) -> Fault {
        match *stop {
            Stop::Mismatch { peer } => self.endpoint.handle().explain_refusal(peer, Some(call)),
            Stop::Seized { peer } => {
                let (rank, call) = (self.endpoint.handle().rank(), describe(call));
                Fault::new(
                    ErrorKind::PeerLost,
                    format!("rank {peer} gave up {call} while rank {rank} was stopped in it"),
                )
            }
            Stop::Panicked => {
                let function = match Signature(call.signature).has_stages() {
                    true => "the function of a stage or of the reduction",
                    false => "the reduction's function",
                };
                let (rank, call) = (self.endpoint.handle().rank(), describe(call));
                Fault::new(
                    ErrorKind::InvalidArgument,
                    format!("{function} panicked on rank {rank}, in {call}"),
                )
            }
            _ => {
                let message = format!(
                    "rank {} was about to leave a buffer in {}",
                    self.endpoint.handle().rank(),
                    describe(call)
                );
                Fault::new(ErrorKind::Internal, message)
            }
        }
    }
}
