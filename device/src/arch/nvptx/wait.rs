//! Waiting for a peer, and giving up.

use core::mem::offset_of;

use super::block::{LinkId, work};
use super::ptx;
use super::shared::{block, read};
use crate::launch::{Cause, Report, Status};
use crate::schedule::MAX_ROLES;

/// The polls between looks at the abort flag, which is across the bus in host memory.
const PATIENCE: u32 = 1024;

/// The call has failed, and whichever thread found out has told the host.
#[derive(Clone, Copy)]
pub struct Stop;

pub type Outcome = Result<(), Stop>;

/// Polls until `is_ready`, unless the host aborts or the latch is set.
#[inline(always)]
pub fn until(role: u32, link: LinkId, cause: Cause, mut is_ready: impl FnMut() -> bool) -> Outcome {
    let mut polls = 0_u32;
    while !is_ready() {
        polls = polls.wrapping_add(1);
        if polls.is_multiple_of(PATIENCE) {
            record(role, link, Some(cause))?;
        }
    }
    if polls >= PATIENCE {
        record(role, link, None)?;
    }
    Ok(())
}

/// Shows the host a long wait, or its end, and looks whether the kernel must stop.
#[cold]
#[inline(never)]
fn record(role: u32, link: LinkId, cause: Option<Cause>) -> Outcome {
    let (status, channel) = (block().status.get(), block().channel.get());
    let (peer, step) = (read(&link.link().rank), link.progress().step.get() as u32);
    let word = cause.map_or(0, |cause| {
        Report {
            cause,
            channel,
            peer,
            step,
        }
        .encode()
    });
    let at = offset_of!(Status, waits) as u32 + (channel * MAX_ROLES as u32 + role) * 8;
    // SAFETY: the launch names the latch, and the status, which has a word for each channel and role.
    let must_stop = unsafe {
        let label = offset_of!(Status, labels) as u32 + channel * 8;
        ptx::store_relaxed(status + u64::from(label), read(&work().label));
        ptx::store_relaxed(status + u64::from(at), word);
        let abort = ptx::load_relaxed_u32(status + offset_of!(Status, abort) as u64);
        abort | ptx::load_relaxed_u32(block().latch.get()) != 0
    };
    if must_stop {
        Err(fault(Cause::Aborted, peer, step))
    } else {
        Ok(())
    }
}

/// A [`fault`] at a link's current step.
#[inline(always)]
pub fn blame(link: LinkId, cause: Cause) -> Stop {
    fault(
        cause,
        read(&link.link().rank),
        link.progress().step.get() as u32,
    )
}

/// Sets the latch, which ends every other wait, and tells the host why if this is the first fault.
#[cold]
#[inline(never)]
pub fn fault(cause: Cause, peer: u32, step: u32) -> Stop {
    let (status, channel) = (block().status.get(), block().channel.get());
    // SAFETY: the launch names the status and the latch.
    unsafe {
        if ptx::is_first_to_set(block().latch.get()) {
            let field = |offset: usize| status + offset as u64;
            let report = Report {
                cause,
                channel,
                peer,
                step,
            };
            ptx::store_relaxed(field(offset_of!(Status, fault_label)), read(&work().label));
            ptx::store_relaxed(field(offset_of!(Status, fault)), report.encode());
        }
    }
    Stop
}
