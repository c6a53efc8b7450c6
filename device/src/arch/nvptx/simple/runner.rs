//! One primitive, a slice at a time, as a role's control warp runs it.
//!
//! The control warp waits for its peers and writes a manifest. After a barrier the workers move that piece, and after
//! another the control warp publishes the step. The barriers also spread any failure, so a role stops as one.

use core::marker::PhantomData;

use super::control_warp::{self, ControlWarp};
use super::registration;
use crate::arch::nvptx::form::Form;
use crate::arch::nvptx::peers::{tended, wrapped};
use crate::arch::nvptx::range::Range;
use crate::arch::nvptx::reduction::Reduction;
use crate::arch::nvptx::role::Role;
use crate::arch::nvptx::wait::{Outcome, Stop};
use crate::arch::nvptx::work::{Here, InShared, field, geometry};
use crate::arch::nvptx::{Uses, ptx};
use crate::geometry::Pass;
use crate::schedule::{Chunks, Peers, Primitive, Primitives};

/// Runs one role's primitives for one pass, on all the lanes of its control warp.
pub struct Runner<S, R> {
    role: Role,
    pass: Pass,
    /// The primitives so far.
    issued: u32,
    pub outcome: Outcome,
    kind: PhantomData<(S, R)>,
}

impl<S, R> Runner<S, R> {
    /// The block must hold a valid work and route, which the schedule suits, for as long as this is used.
    #[inline(always)]
    pub unsafe fn new(role: Role, pass: Pass) -> Self {
        Self {
            role,
            pass,
            issued: 0,
            outcome: Ok(()),
            kind: PhantomData,
        }
    }
}

impl<S: Uses, R: Reduction> Primitives for Runner<S, R> {
    #[inline(always)]
    fn transfer<From: Peers, To: Peers>(
        &mut self,
        primitive: Primitive,
        chunks: Chunks,
        from: From,
        to: To,
    ) {
        let (role, pass) = (self.role, self.pass);
        if self.outcome.is_ok() {
            // SAFETY: promised to `new`.
            self.outcome = unsafe {
                transfer::<S>(
                    Form::of(primitive).in_turn::<R>(&mut self.issued),
                    (chunks.first, Range::of::<S>(chunks)),
                    tended::<S, _>(&Here::new(InShared), from),
                    tended::<S, _>(&Here::new(InShared), to),
                    (role.index, role.threads),
                    (pass.len, pass.chunk_len),
                    pass.offset,
                )
            };
        }
    }
}

/// All of a schedule's primitives, for all reductions, share this code: that keeps kernels quick to compile.
#[inline(never)]
#[optimize(size)]
unsafe fn transfer<S: Uses>(
    form: Form,
    (first, range): (i32, Range),
    from: (u32, i32),
    to: (u32, i32),
    (role_index, threads): (u32, u32),
    (len, chunk_len): (u32, u32),
    offset: u64,
) -> Outcome {
    let role = Role {
        index: role_index,
        warp: 0,
        threads,
    };
    let pass = Pass {
        offset,
        len,
        chunk_len,
    };
    let (geometry, direct) = (geometry::<S>(InShared), registration::are_used::<S>());
    let count = range.count::<S>();
    let first = wrapped(first, geometry.chunks as i32) as u32;
    let mut control_warp = ControlWarp::<S>::new(form, role, pass);
    control_warp.connect(direct, from, to);
    let (mut outcome, mut skip) = (Ok(()), 0);
    // SAFETY: the work's geometry keeps every piece within its buffers and slots, and the route names the rest.
    unsafe {
        loop {
            control_warp.begin();
            // Registrations are claimed only when nothing is left to wait for, so that their owners can revoke them.
            if direct {
                outcome = control_warp.wait();
                if ptx::ballot(outcome.is_err()) == 0 {
                    outcome = control_warp.claim(first);
                }
            }
            let (mut index, mut chunk) = (0, first);
            let failed = loop {
                let piece = geometry.piece(&pass, chunk, skip);
                control_warp.describe(&piece, index, skip);
                if const { S::ACCUMULATOR } {
                    control_warp.describe_accumulator(&piece);
                }
                if field!(InShared, work.arithmetic.is_mean) {
                    core::hint::cold_path();
                    control_warp.describe_weights(index);
                }
                // Describing first lets it overlap the data's flight.
                if !direct && index == 0 {
                    outcome = control_warp.wait();
                }
                let failed = role.any(outcome.is_err());
                if index == 0 {
                    // The workers copy meanwhile.
                    control_warp::publish_due(role);
                }
                if failed {
                    break true;
                }
                if index == 0 {
                    control_warp.label(first, count, skip);
                }
                index += 1;
                role.sync();
                if index == count {
                    break false;
                }
                chunk = range.next::<S>(chunk, geometry.chunks);
            };
            control_warp.publish(failed, skip);
            if failed {
                return Err(Stop);
            }
            skip += geometry.slice_len;
            if skip >= chunk_len {
                return Ok(());
            }
        }
    }
}
