//! One slice of a primitive, or of a batch of sends or of receives, as each warp of a role runs it.

use super::context::Context;
use super::control;
use super::ends::{End, Ends};
use super::fan::Tending;
use super::format::Lines;
use super::mover::{Mover, Shape};
use crate::arch::nvptx::peers::wrapped;
use crate::arch::nvptx::range::Range;
use crate::arch::nvptx::reduction::Reduction;
use crate::arch::nvptx::work::{Fields, field};
use crate::arch::nvptx::{Uses, ptx};
use crate::launch::Side;
use crate::wire;

/// Moves the slice that starts `skip` bytes into each chunk of a range from `first` on, and tells whether the role met
/// after it.
///
/// The work must be valid, with a geometry that keeps every piece within its buffers and slots.
#[inline(always)]
pub unsafe fn transfer<S: Uses, L: Lines, R: Reduction, F: Fields, E: Ends>(
    context: Context<F>,
    ends: &mut E,
    shape: Shape,
    (first, range): (i32, Range),
    skip: u32,
) -> bool {
    let Context {
        here,
        role,
        is_control,
        geometry,
        pass,
        ..
    } = context;
    let first = if S::ONE_CHUNK {
        0
    } else {
        wrapped(first, geometry.chunks as i32) as u32
    };
    let count = range.count::<S>();
    let [receives, sends] = [
        shape.from.tending != Tending::Nobody,
        shape.to.tending != Tending::Nobody,
    ];
    // SAFETY: the caller's promise.
    unsafe {
        let mover = #[inline(always)]
        |chunk: u32| {
            Mover::<S, L, R, F>::new(&context, shape, &geometry.piece(&pass, chunk, skip))
        };
        let mut piece = mover(first);
        let mut operand = if is_control {
            super::unit::EMPTY
        } else {
            piece.begin()
        };
        let spacing = L::lines(geometry.pitch(&pass, skip)) * L::FORMAT.line;
        let outbound = if sends {
            // A peer may have to be read from the route, which the operand should not wait for.
            let to = if shape.is_inlined() {
                shape.to.wrapped(&here)
            } else {
                shape.to
            };
            ends.open(&context, Side::Sender, to)
        } else {
            End::NONE
        };
        let inbound = if receives {
            ends.open(&context, Side::Receiver, shape.from)
        } else {
            End::NONE
        };
        if is_control {
            let digest = wire::digest(field!(here.work, work.signature_hash), context.sequence);
            if receives {
                control::check_headers::<L>(here, role, inbound, digest);
            }
            if sends {
                control::write_headers::<L>(here, outbound, digest, count * spacing);
                ends.look_ahead(outbound);
            }
        } else {
            let (mut chunk, mut index) = (first, 0);
            loop {
                piece.run(
                    operand,
                    [inbound, outbound],
                    L::FORMAT.header + index * spacing,
                    spacing,
                    index,
                );
                index += 1;
                if index >= count {
                    break;
                }
                chunk = range.next::<S>(chunk, geometry.chunks);
                piece = mover(chunk);
                operand = piece.begin();
            }
        }
        let is_relayed = E::MAY_RELAY && field!(here.work, work.routes.relayed);
        let meets = receives && (shape.is_inlined() || !shape.from.is_empty()) || is_relayed;
        if is_control && shape.is_inlined() && receives {
            // So little is left for after the barrier.
            ptx::want(inbound.head);
            ptx::want(inbound.step + 1);
        }
        if meets {
            role.meet(here.work, Ok(()));
        }
        if meets && is_control {
            ptx::store_relaxed_if(inbound.is_tended, inbound.head, inbound.step + 1);
            if is_relayed {
                control::tell_relay::<L>(here, outbound, count * spacing);
            }
        }
        meets
    }
}
