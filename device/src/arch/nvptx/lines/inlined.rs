//! A short schedule within a node, with a copy of each primitive from which all that it does not use falls away.
//!
//! The control warp and the workers have a copy of the schedule each, so that neither pays for the other's code.

use core::hint::select_unpredictable as select;
use core::marker::PhantomData;

use super::context::{Context, end_role};
use super::fan::Fan;
use super::format::Lines;
use super::in_lanes::InLanes;
use super::mover::{Kind, Shape};
use super::transfer::transfer;
use crate::arch::nvptx::form::Form;
use crate::arch::nvptx::range::Range;
use crate::arch::nvptx::reduction::Reduction;
use crate::arch::nvptx::role::Role;
use crate::arch::nvptx::work::{self, Here, InParameter, field};
use crate::arch::nvptx::{Uses, ptx};
use crate::geometry::{Geometry, Pass};
use crate::launch::Side;
use crate::schedule::{Chunks, Peers, Primitive, Primitives, Schedule};

/// Whether a kernel has this path at all.
pub const fn suits<S: Schedule + Uses, R: Reduction>() -> bool {
    S::IS_SHORT
        && S::ROLES == 1
        && R::IS_INLINE
        && !(S::RANGES || S::ACCUMULATOR || S::LOCAL_FOLDS || S::DETOURS)
}

/// Reads these fields here, so that they arrive together, and not each when it is needed.
macro_rules! want {
    ($work:expr; $($($path:ident).+),*) => {$(ptx::want(field!($work, $($path).+));)*};
}

/// Whether the work is one for [`run`].
#[inline(always)]
pub fn takes(work: InParameter) -> bool {
    want! { work; is_short, first_block, work.routes.counters, work.routes.counters_len }
    want! { work; work.routes.address, work.routes.len, latch, work.routes.sequences }
    field!(work, is_short) != 0
}

/// Does this thread's part in a [short](crate::launch::Placed::is_short) work.
#[inline(always)]
pub unsafe fn run<S: Schedule + Uses, L: Lines, R: Reduction>(work: InParameter) {
    let (here, role) = (Here::new(work), Role::whole());
    // SAFETY: the work and its route name all this memory, and only this block uses its counters.
    unsafe {
        // Nothing waits for the ends until the first primitive has asked for its own operand. If both kinds of warp shared
        // one load, the assembler would.
        if role.is_control() {
            // It is not rare, but the workers' code should be the first to be fetched.
            core::hint::cold_path();
            want! { work; work.signature_hash }
            let (ends, sequence) = (InLanes::load(here), ptx::load(here.sequence()));
            let context = context::<S>(here, role, true, sequence);
            run_as::<S, L, R>(context, ends.refreshing());
        } else {
            want! { work; work.input.address, plain_blocks }
            let ends = InLanes::load(here);
            run_as::<S, L, R>(context::<S>(here, role, false, 0), ends);
        }
    }
}

/// The work's geometry, with no limit on a slice.
#[inline(always)]
fn one_slice<S: Uses>(work: InParameter) -> Geometry {
    Geometry {
        slice_len: u32::MAX,
        ..work::geometry::<S>(work)
    }
}

/// That of the block's one pass.
#[inline(always)]
fn context<S: Uses>(
    here: Here<InParameter>,
    role: Role,
    is_control: bool,
    sequence: u64,
) -> Context<InParameter> {
    let (work, channel) = (here.work, work::channel(here.work));
    want! { work; work.geometry.channel_len, block_count, work.routes.rank, work.routes.ranks }
    want! { work; usual_pass.len, usual_pass.chunk_len, last_pass.len, last_pass.chunk_len }
    if !S::ONE_CHUNK {
        want! { work; work.geometry.chunks, work.geometry.block_len, work.routes.batch }
    }
    want! { work; work.routes.stride, work.output.address }
    let geometry = one_slice::<S>(work);
    let is_last = channel + 1 == field!(work, block_count);
    let pass = Pass {
        offset: u64::from(channel) * u64::from(geometry.channel_len as u32),
        len: select(
            is_last,
            field!(work, last_pass.len),
            field!(work, usual_pass.len),
        ),
        chunk_len: select(
            is_last,
            field!(work, last_pass.chunk_len),
            field!(work, usual_pass.chunk_len),
        ),
    };
    Context {
        here,
        role,
        is_control,
        geometry,
        pass,
        sequence,
    }
}

#[inline(always)]
unsafe fn run_as<S: Schedule + Uses, L: Lines, R: Reduction>(
    context: Context<InParameter>,
    ends: InLanes,
) {
    let Context {
        here,
        role,
        is_control,
        sequence,
        ..
    } = context;
    let mut runner = Inlined::<S, L, R> {
        context,
        ends,
        has_met: false,
        kind: PhantomData,
    };
    S::pass(0, &here, &mut runner);
    // SAFETY: the caller's promise.
    unsafe {
        end_role(
            here.work,
            role,
            is_control,
            runner.has_met,
            &runner.ends,
            (here.sequence(), sequence),
        )
    };
}

struct Inlined<S, L, R> {
    context: Context<InParameter>,
    ends: InLanes,
    has_met: bool,
    kind: PhantomData<(S, L, R)>,
}

impl<S: Uses, L: Lines, R: Reduction> Inlined<S, L, R> {
    #[inline(always)]
    fn move_chunk(&mut self, shape: Shape, chunk: i32) {
        // SAFETY: promised to `run`.
        self.has_met = unsafe {
            transfer::<S, L, R, _, _>(self.context, &mut self.ends, shape, (chunk, Range::ONE), 0)
        };
        // LL128 has no registers to spare for the work's fields, so each primitive reads them again.
        if L::WORDS > 1 {
            let here = self.context.here.afresh();
            (self.context.here, self.context.geometry) = (here, one_slice::<S>(here.work));
        }
    }
}

impl<S: Uses, L: Lines, R: Reduction> Primitives for Inlined<S, L, R> {
    #[inline(always)]
    fn transfer<From: Peers, To: Peers>(
        &mut self,
        primitive: Primitive,
        Chunks { first, .. }: Chunks,
        from: From,
        to: To,
    ) {
        let (at, form) = (&self.context.here, Form::of(primitive));
        // Only a fold with the local operand polls several peers at once.
        let is_grouped = From::MOST > 1 && form.has_source();
        let from = Fan::of(
            at,
            Side::Receiver,
            from,
            if is_grouped { L::WIDTH } else { 1 },
        );
        let from = from.wrapped(at);
        let place = from.place::<S>(at);
        let shape = Shape {
            form,
            kind: Kind::Inlined,
            from: if is_grouped {
                from.parted(place, L::WIDTH)
            } else {
                from
            },
            to: Fan::of(at, Side::Sender, to, L::WIDTH).twisted(self.context.role),
            place,
        };
        self.move_chunk(shape, first);
    }

    #[inline(always)]
    fn each(
        &mut self,
        primitive: Primitive,
        mut start: i32,
        end: i32,
        turn: impl Fn(i32) -> (i32, i32),
    ) {
        let (here, sends) = (self.context.here, primitive.inbound.is_none());
        while start < end {
            // The host allows a batch only where its peers differ.
            let count = (end.wrapping_sub(start) as u32).min(field!(here.work, work.routes.batch));
            let (chunk, peer) = turn(start + ptx::afresh(ptx::lane()).min(count - 1) as i32);
            let fan = Fan::in_order(L::WIDTH, count, peer as u32);
            let shape = Shape {
                form: Form::of(primitive),
                kind: Kind::Batch,
                from: if sends {
                    Fan::NOBODY
                } else {
                    fan.wrapped(&here)
                },
                to: if sends {
                    fan.twisted(self.context.role)
                } else {
                    Fan::NOBODY
                },
                place: 0,
            };
            self.move_chunk(shape, chunk);
            start += count as i32;
        }
    }
}
