//! LL: a thread takes a line at a time. Each flag shares a 64-bit element with its data, so no fence is needed.

use super::super::ptx;
use super::super::reduction::{Reduction, Total};
use super::super::wait::{self, Outcome};
use super::super::word::{self, WORD};
use super::{Carrier, Job};
use crate::launch::Cause;
use crate::wire::{Protocol, ll};

/// The LL protocol.
pub struct Ll;

impl Carrier for Ll {
    const PROTOCOL: Protocol = Protocol::Ll;

    #[inline(always)]
    unsafe fn carry<R: Reduction, T: Total, const WORDS: usize>(job: Job<R>) -> Outcome {
        let mut at = job.worker * WORD;
        while at < job.len {
            let (left, on_wire) = ((job.len - at) as i32, u64::from(2 * at));
            // SAFETY: the piece has `left` more bytes in the buffers, and this whole line in each slot.
            unsafe {
                let mut local = [0];
                if job.source != 0 {
                    local = job.scale([word::load(job.source + u64::from(at), left)]);
                }
                let mut outcome = Ok(());
                let [result] = job.fold::<T, 1>(
                    |_| (true, at),
                    || local,
                    #[inline(always)]
                    |port| {
                        let (address, flag) =
                            (port.address.get() + on_wire, port.flag.get() as u32);
                        let mut line = [0; 2];
                        let arrived = wait::until(
                            job.role,
                            port.link.get(),
                            Cause::AwaitsData,
                            #[inline(always)]
                            || {
                                line = ptx::load_pair_relaxed(address);
                                ll::has_arrived(line, flag)
                            },
                        );
                        outcome = outcome.and(arrived);
                        [ll::decode(line)]
                    },
                );
                outcome?;
                if job.target != 0 {
                    word::store(job.target + u64::from(at), left, result);
                }
                job.send(
                    #[inline(always)]
                    |port| {
                        let line = ll::encode(result, port.flag.get() as u32);
                        ptx::store_pair_relaxed(port.address.get() + on_wire, line);
                    },
                );
            }
            at += job.workers * WORD;
        }
        Ok(())
    }
}
