//! Any schedule on any route, with one copy of the code for all its primitives.

use core::marker::PhantomData;

use super::context::{Context, end_role};
use super::fan::Fan;
use super::format::Lines;
use super::in_memory::InMemory;
use super::mover::{Kind, Shape};
use super::transfer::transfer;
use crate::arch::nvptx::form::Form;
use crate::arch::nvptx::ptx::{self, WARP, any_in_block};
use crate::arch::nvptx::range::Range;
use crate::arch::nvptx::reduction::Reduction;
use crate::arch::nvptx::role::{Role, quit};
use crate::arch::nvptx::work::{self, Here, InParameter, InShared, field};
use crate::arch::nvptx::{Uses, peers, wait};
use crate::geometry::Pass;
use crate::schedule::{Chunks, Peers, Primitive, Primitives, Schedule};

/// Does this thread's part in a work.
#[inline(always)]
pub unsafe fn run<S: Schedule + Uses, L: Lines, R: Reduction>(work: InParameter) {
    // SAFETY: the work and its route name all this memory, and only this block uses its counters.
    unsafe {
        let latch = ptx::load_relaxed_u32(field!(work, latch));
        let sequence = ptx::load(Here::new(work).sequence());
        InMemory::clear(field!(work, work.routes.link_count));
        if ptx::thread() < WARP {
            work.share(R::FOLDS);
        }
        // No role can advance the sequence number before all have read it.
        if any_in_block(latch != 0) {
            wait::hold(work)
        }
        let here = Here::new(InShared);
        let role = Role::join::<S, R>(&here).unwrap_or_else(|_| quit(work));
        let (mut offset, end) = work::geometry::<S>(InShared).share(work::channel(InShared));
        let has_met = loop {
            let pass = work::geometry::<S>(InShared).pass(offset, end);
            let mut runner = Called::<S, L, R> {
                role,
                pass,
                sequence,
                issued: 0,
                has_met: false,
                kind: PhantomData,
            };
            S::pass(role.index, &here, &mut runner);
            offset += u64::from(pass.len);
            if offset >= end {
                break runner.has_met;
            }
        };
        end_role(
            work,
            role,
            role.is_control(),
            has_met,
            &InMemory,
            (here.sequence(), sequence),
        );
        let is_awaited = role.is_control() && field!(InShared, work.routes.relayed);
        // Another role may be quitting.
        if any_in_block(is_awaited && InMemory::await_relays(role.index).is_err()) {
            wait::hold(work)
        }
    }
}

struct Called<S, L, R> {
    role: Role,
    pass: Pass,
    sequence: u64,
    /// The primitives so far.
    issued: u32,
    has_met: bool,
    kind: PhantomData<(S, L, R)>,
}

impl<S: Schedule + Uses, L: Lines, R: Reduction> Primitives for Called<S, L, R> {
    #[inline(always)]
    fn transfer<From: Peers, To: Peers>(
        &mut self,
        primitive: Primitive,
        chunks: Chunks,
        from: From,
        to: To,
    ) {
        let (here, role, pass, sequence) =
            (Here::new(InShared), self.role, self.pass, self.sequence);
        // SAFETY: promised to `run`.
        self.has_met = unsafe {
            call::<S, L, R>(
                (
                    Form::of(primitive).in_turn::<R>(&mut self.issued),
                    role.index,
                ),
                (chunks.first, Range::of::<S>(chunks)),
                peers::tended::<S, _>(&here, from),
                peers::tended::<S, _>(&here, to),
                (role.warp, role.threads),
                (pass.len, pass.chunk_len),
                (pass.offset, sequence),
            )
        };
    }
}

/// Each side has a count of peers, and the number of the one that this lane tends.
#[inline(never)]
#[optimize(size)]
unsafe fn call<S: Schedule + Uses, L: Lines, R: Reduction>(
    (form, role_index): (Form, u32),
    (first, range): (i32, Range),
    from: (u32, i32),
    to: (u32, i32),
    (warp, threads): (u32, u32),
    (len, chunk_len): (u32, u32),
    (offset, sequence): (u64, u64),
) -> bool {
    let role_index = if S::ROLES == 1 { 0 } else { role_index };
    let mut skip = 0;
    let mut run_as = #[inline(always)]
    |is_control: bool| loop {
        // Whatever LLVM hoisted out of this loop would take registers for the whole of it.
        let warp = ptx::afresh(warp);
        let role = Role {
            index: role_index,
            warp,
            threads,
        };
        let context = Context {
            here: Here::new(InShared),
            role,
            is_control: is_control,
            geometry: work::geometry::<S>(InShared),
            pass: Pass {
                offset,
                len,
                chunk_len,
            },
            sequence,
        };
        let from = Fan::in_order(1, ptx::afresh(from.0), ptx::afresh(from.1 as u32));
        let shape = Shape {
            form: form.afresh(),
            kind: Kind::Called,
            from,
            to: Fan::in_order(1, ptx::afresh(to.0), ptx::afresh(to.1 as u32)),
            place: from.place::<S>(&context.here),
        };
        // SAFETY: the caller's promise.
        let has_met = unsafe {
            transfer::<S, L, R, _, _>(context, &mut InMemory, shape, (first, range), skip)
        };
        skip += field!(InShared, work.geometry.slice_len);
        if skip >= chunk_len {
            return has_met;
        }
    };
    // With a loop each, neither kind of warp holds registers for the other.
    if warp != 0 {
        run_as(false)
    } else {
        run_as(true)
    }
}
