//! A role's whole part in a small call, with every offset worked out beforehand.
//!
//! It does what a [`Cursor`](super::Cursor) would, in a fraction of the instructions. A cursor can take over between any
//! two primitives.

use super::cache::copy_string;
use super::cursor::{Stop, Turn, Work};
use super::links::{Link, Links};
use super::recording::{Role, Step};
use super::reduce::Mode;
use crate::schedule::Buffer;
use crate::wire::{Format, Protocol};

/// One primitive, which is one slice.
#[derive(Clone, Copy, Debug)]
struct Move {
    from: Option<usize>,
    to: Option<usize>,
    /// 0 for the input or 1 for the output, and an offset there.
    source: Option<(usize, usize)>,
    /// An offset in the output.
    target: Option<usize>,
    len: u32,
    wide: bool,
    /// Whether it is the role's only one, so that its sender can run ahead.
    is_alone: bool,
}

/// The moves of one role, for one geometry and protocol.
#[derive(Clone, Debug)]
pub struct FastPath(Box<[Move]>);

impl FastPath {
    /// Returns `None` if the call needs scaling or direct access, or if a primitive has several peers on one side or
    /// takes several slices. No link may be relayed.
    pub fn new(role: &Role, work: &Work) -> Option<Self> {
        let (geometry, arithmetic) = (&work.geometry, &work.arithmetic);
        let pass = geometry.pass(0, geometry.block_len);
        let is_plain = !(work.direct
            || work.ipc_registrations.is_some()
            || work.bypasses_cache
            || work.looks_ahead
            || arithmetic.scaled
            || arithmetic.is_mean);
        let is_short =
            u64::from(pass.len) == geometry.block_len && pass.chunk_len <= geometry.slice_len;
        // An empty send's buffer may be null, of which a cursor never makes a slice.
        let is_empty = geometry.block_len == 0;
        if !(role.is_narrow && is_plain && is_short && arithmetic.divisor == 1) || is_empty {
            return None;
        }
        let to_move = |step: &Step| {
            let piece = geometry.piece(&pass, step.chunks[0], 0);
            let place = |buffer: Option<Buffer>| {
                let (index, span) = match buffer {
                    None => return Some(None),
                    Some(Buffer::Input) => (0, work.input),
                    Some(Buffer::Output) => (1, work.output),
                    Some(Buffer::Scratch | Buffer::Accumulator) => return None,
                };
                let offset = geometry.locate(&piece, buffer?) as usize;
                span.part(offset, piece.len as usize)
                    .map(|_| Some((index, offset)))
            };
            Some(Move {
                from: step.from.first().copied(),
                to: step.to.first().copied(),
                source: place(step.primitive.source)?,
                target: place(step.primitive.target)?.map(|(_, offset)| offset),
                len: piece.len,
                wide: step.primitive.wide,
                is_alone: role.steps.len() == 1,
            })
        };
        role.steps
            .iter()
            .map(to_move)
            .collect::<Option<_>>()
            .map(Self)
    }

    /// Runs the primitives from number `next` on, until the role ends or must wait.
    ///
    /// # Safety
    ///
    /// As for [`Cursor::advance`](super::Cursor::advance). The work differs from that of [`Self::new`] only in its digest
    /// and in where its buffers lie.
    #[inline]
    pub unsafe fn advance(
        &self,
        next: &mut usize,
        work: &Work,
        links: &mut Links,
        turn: &mut Turn,
    ) -> Result<(), Stop> {
        let specialised = match work.protocol {
            Protocol::Simple => Self::advance_as::<{ Protocol::Simple as usize }>,
            Protocol::Ll => Self::advance_as::<{ Protocol::Ll as usize }>,
            Protocol::Ll128 => Self::advance_as::<{ Protocol::Ll128 as usize }>,
        };
        // SAFETY: passed on from the caller.
        unsafe { specialised(self, next, work, links, turn) }
    }

    /// # Safety
    ///
    /// As for [`Self::advance`].
    unsafe fn advance_as<const PROTOCOL: usize>(
        &self,
        next: &mut usize,
        work: &Work,
        links: &mut Links,
        turn: &mut Turn,
    ) -> Result<(), Stop> {
        while let Some(each) = self.0.get(*next) {
            // SAFETY: passed on from the caller.
            unsafe { each.run(Protocol::ALL[PROTOCOL], work, links, turn.spins) }?;
            *next += 1;
            turn.progress += 1;
        }
        Ok(())
    }
}

impl Move {
    /// Does all of the primitive or none of it. `protocol` is the work's, as a constant.
    ///
    /// # Safety
    ///
    /// As for [`FastPath::advance`].
    #[inline(always)]
    unsafe fn run(
        &self,
        protocol: Protocol,
        work: &Work,
        links: &mut Links,
        spins: u32,
    ) -> Result<(), Stop> {
        let (len, is_simple) = (self.len as usize, protocol == Protocol::Simple);
        let format = Format::of(protocol);
        let on_wire = (format.lines(self.len) * format.line) as usize;
        let mut to = self.to.map(|link| &mut links.senders[link].end);
        if to.as_mut().is_some_and(|to| !to.has_room()) {
            return Err(Stop::Waiting);
        }
        let mut from = self.from.map(|link| &mut links.receivers[link]);
        let mut received = None;
        if let Some(Link {
            end: from, peer, ..
        }) = &mut from
        {
            if from.await_digest(protocol, spins).ok_or(Stop::Waiting)? != work.digest {
                return Err(Stop::Mismatch { peer: *peer });
            }
            from.fetch(protocol, on_wire);
            if !from.has_arrived(protocol, 0, self.len) {
                return Err(Stop::Waiting);
            }
            received = Some(if is_simple {
                from.payload(0, len)
            } else {
                from.read(protocol, 0, &mut links.staging[..len]);
                links.staging.as_mut_ptr()
            });
        }

        let buffers = [work.input.start(), work.output.start()];
        let local = (self.source).map(|(buffer, offset)| buffers[buffer & 1].wrapping_add(offset));
        let target = self.target.map(|offset| buffers[1].wrapping_add(offset));
        if let Some(to) = &mut to {
            to.begin(protocol);
            to.distance.carry(len);
            to.reclaim(protocol, on_wire);
        }
        let slot = (to.as_ref().filter(|_| is_simple)).map(|to| to.payload(0, len));
        // The order of two operands does not matter.
        let first = received.or(local).ok_or(Stop::OutOfBounds)?;
        let second = received.and(local);
        let operands = 1 + usize::from(second.is_some());
        let can_stream = target.is_some_and(|target| second.is_some() || target != first)
            && work.folds.can_stream(operands);
        let is_string = (second.is_none() || target.is_some())
            && (to.as_ref()).is_some_and(|to| to.distance.prefers_string_to_slot(len, can_stream));
        let (slot, string) = (slot.filter(|_| !is_string), slot.filter(|_| is_string));
        let sources = [first.cast_const(), second.unwrap_or(first)];
        // With nowhere else to go, the result of a fold replaces the lines' payload.
        let result = target.or(slot).unwrap_or(first);
        let targets = [slot.unwrap_or(result), result];
        if second.is_some() || result != targets[0] || result != first {
            let mode = Mode {
                wide: self.wide,
                streamed: (!is_string
                    && (to.as_ref()).is_some_and(|to| to.distance.bypasses_cache(len)))
                .into(),
                ..Mode::default()
            };
            let (sources, targets) = (
                &sources[..operands],
                &targets[..1 + usize::from(targets[0] != result)],
            );
            // SAFETY: `FastPath::new` found `len` bytes at each offset, and a slot or the staging holds as many.
            unsafe { work.folds.fold(sources, targets, len, mode) };
        }

        if let Some(slot) = string {
            // SAFETY: the result has `len` bytes, and lies outside the slot.
            unsafe { copy_string(result, slot, len) };
        }
        if let Some(to) = &mut to {
            if !is_simple {
                // SAFETY: it holds the `len` bytes that were just read or written.
                to.write(protocol, 0, unsafe {
                    std::slice::from_raw_parts(result, len)
                });
            }
            to.publish(protocol, work.digest);
        }
        if let Some(Link { end: from, .. }) = from {
            from.release();
            if self.is_alone {
                from.fetch_header(protocol);
            }
        }
        if let Some(to) = to {
            to.claim_next(protocol, on_wire);
        }
        Ok(())
    }
}
