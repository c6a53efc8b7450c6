//! A one-sided schedule, run in the peers' own buffers with no FIFO.
//!
//! All its offers come first and all its direct receives last, so they amount to a [meeting](meeting) at each end of the
//! work. In between, nothing waits: every thread runs the other primitives on its own offsets in each chunk, in one pass.

mod meeting;
mod mover;
mod runner;

use core::cell::UnsafeCell;

use self::meeting::{Meeting, Verdict};
use super::Uses;
use super::ptx::{self, WARP, any_in_block};
use super::reduction::Reduction;
use super::shared::{self, Shared};
use super::wait::{Outcome, Stop};
use super::work::{InParameter, field};
use crate::launch::Placed;
use crate::launch::rendezvous::{Lent, MAX_RANKS};
use crate::schedule::Schedule;

/// A block's shared memory. The first warp writes it, before the first barrier.
#[repr(C, align(16))]
pub struct Block {
    work: UnsafeCell<Placed>,
    /// By peer: its input and its output. In this rank's own place, their multicast addresses or zeros.
    buffers: [[Shared<u64>; 2]; MAX_RANKS],
    /// By rank, where the work scales.
    factors: [Shared<u64>; MAX_RANKS],
}

#[inline(always)]
fn block() -> &'static Block {
    // SAFETY: shared memory has room for it, and all of it lies in cells.
    unsafe { &*shared::start() }
}

/// Does this thread's part in a work that has a rendezvous, unless a rank declines. The terms are those of
/// [`Protocols::call`](super::driver::Protocols::call).
#[inline(always)]
pub unsafe fn attempt<S: Schedule + Uses, R: Reduction>(work: InParameter) -> Option<Outcome> {
    let is_first_warp = ptx::thread() < WARP;
    // SAFETY: the work names its peer infos, and their mailboxes.
    unsafe {
        if field!(work, work.lent.input) == Lent::NOTHING {
            if is_first_warp {
                Meeting::next(work).decline();
            }
            return None;
        }
        let (mut meeting, mut verdict) = (Meeting::NONE, Verdict::Direct);
        if is_first_warp {
            (meeting, verdict) = meeting::open::<S, R>(work);
        }
        if any_in_block(verdict != Verdict::Direct) {
            return any_in_block(verdict == Verdict::Failed).then_some(Err(Stop));
        }
        let has_written = any_in_block(runner::run::<S, R>());
        Some(if is_first_warp {
            meeting.close(has_written)
        } else {
            Ok(())
        })
    }
}
