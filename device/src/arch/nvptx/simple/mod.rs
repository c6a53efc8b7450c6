//! Simple: a role's first warp, its control warp, runs the schedule, and describes each piece to the role's other warps.
//!
//! A slice is long, and costs a fence, so what matters is that the workers keep copying. All the primitives of a
//! schedule therefore share one copy of the code.

mod block;
mod codec;
mod control_warp;
mod copy;
mod end;
mod registration;
mod runner;
mod switch;
mod worker;

pub use self::block::Block;
use self::block::{LinkId, block};
use self::runner::Runner;
use super::Uses;
use super::driver::{Protocols, is_alone};
use super::ptx::{self, WARP, any_in_block};
use super::reduction::Reduction;
use super::role::Role;
use super::shared::{self, read};
use super::wait::{Outcome, Stop};
use super::work::{self, Here, InParameter, InShared, field};
use crate::geometry::PACK;
use crate::launch::{Cause, Link, Side};
use crate::schedule::Schedule;
use crate::wire;

/// The Simple protocol.
pub struct Simple;

impl Protocols for Simple {
    #[inline(always)]
    unsafe fn call<S: Schedule + Uses, R: Reduction>(work: InParameter) -> Outcome {
        let has_registration = #[inline(always)]
        |link: LinkId| {
            registration::are_used::<S>() && read(&link.link().own_registration) != 0
        };
        // SAFETY: the work and its route name all this memory, and only this block uses its counters.
        unsafe {
            let here = Here::new(work);
            let latch = ptx::load_relaxed_u32(field!(work, latch));
            let sequence = ptx::load(here.sequence());
            load(here);
            if ptx::thread() < WARP {
                work.share(R::FOLDS);
                (block().digest).set(wire::digest(field!(work, work.signature_hash), sequence));
            }
            if any_in_block(latch != 0) {
                return Err(Stop);
            }
            for_own_links(
                #[inline(always)]
                |link| {
                    let [step, seen] = ptx::load_pair(read(&link.link().counters));
                    link.progress().step.set(step);
                    link.progress().seen.set(seen);
                    if has_registration(link) {
                        link.progress().offered.set(0);
                        registration::open(link, block().digest.get());
                    }
                },
            );
            if ptx::thread() == 0 {
                ptx::store(here.sequence(), sequence + 1);
            }
            any_in_block(false);

            let mut failed = any_in_block(!is_alone::<R>() && run_role::<S, R>().is_err());

            for_own_links(
                #[inline(always)]
                |link| {
                    let progress = link.progress();
                    ptx::store_pair(
                        read(&link.link().counters),
                        [progress.step.get(), progress.seen.get()],
                    );
                    if has_registration(link) {
                        failed = registration::close(link, failed).is_err();
                    }
                    let is_staged =
                        read(&link.link().relayed) != 0 || S::SWITCH && switch::is_member(link);
                    if is_staged && !failed && read(&link.link().side) == Side::Sender {
                        failed = drain(link).is_err();
                    }
                },
            );
            if failed { Err(Stop) } else { Ok(()) }
        }
    }
}

/// Waits until all that this end has sent has left the rank's own memory, for a relay or through the switch. The
/// program may exit once its kernel ends, and takes that memory with it.
#[inline(always)]
unsafe fn drain(id: LinkId) -> Outcome {
    let (head, step) = (read(&id.link().head), id.progress().step.get());
    // SAFETY: the link names the head.
    let is_read = #[inline(always)]
    || unsafe { ptx::load_acquire(head) } >= step;
    id.wait(0, Cause::AwaitsCredit, is_read)
}

/// Copies the route's links into shared memory, which no thread is reading.
#[inline(always)]
unsafe fn load(here: Here<InParameter>) {
    let len = field!(here.work, work.routes.link_count) * size_of::<Link>() as u32;
    let mut at = ptx::thread() * PACK;
    block().link_count.set(here.link_count());
    block().scratch.set(here.scratch());
    while at < len {
        // SAFETY: every route of the work has room for so many links, and so has the block.
        unsafe {
            let copy = block().links.get().cast::<u64>().byte_add(at as usize);
            let pack = ptx::load_pair(here.link(1) + u64::from(at));
            unroll!(word < 2, shared::write(copy.add(word), pack[word]));
        }
        at += ptx::threads() * PACK;
    }
}

/// Visits the links that fall to this thread.
#[inline(always)]
fn for_own_links(mut visit: impl FnMut(LinkId)) {
    let mut index = ptx::thread();
    while LinkId::at(index).exists() {
        visit(LinkId::at(index));
        index += ptx::threads();
    }
}

/// This thread's part in its role. For a control warp, that is the outer loop.
#[inline(always)]
unsafe fn run_role<S: Schedule + Uses, R: Reduction>() -> Outcome {
    let here = Here::new(InShared);
    let role = Role::join::<S, R>(&here)?;
    if !role.is_control() {
        // SAFETY: the control warp describes only pieces of the work, which stays until every role has ended.
        unsafe { worker::work::<S, R>(role) };
        return Ok(());
    }
    block::manifest(role.index).due(role.thread()).tail.set(0);
    let (mut offset, end) = work::geometry::<S>(InShared).share(work::channel(InShared));
    loop {
        let pass = work::geometry::<S>(InShared).pass(offset, end);
        // SAFETY: the work and route stay until every role has ended.
        let mut runner = unsafe { Runner::<S, R>::new(role, pass) };
        S::pass(role.index, &here, &mut runner);
        runner.outcome?;
        offset += u64::from(pass.len);
        if offset >= end {
            // SAFETY: as above.
            unsafe { control_warp::publish_due(role) };
            // This dismisses the workers, which a failure has done already.
            role.any(true);
            return Ok(());
        }
    }
}
