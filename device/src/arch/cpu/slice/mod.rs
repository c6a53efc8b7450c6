//! Runs one slice of one primitive: the body of the inner loop.

mod coded;
mod direct;

use arrayvec::ArrayVec;

use super::cache::copy_string;
use super::cursor::{Stop, Work};
use super::fifo::{Receiver, Sender};
use super::links::{Link, Links};
use super::memory::Mapped;
use super::recording::Step;
use super::reduce::{Mode, Widening};
use super::registration::Span;
use super::stage::MoveCoded;
use crate::geometry::{Pass, Piece};
use crate::schedule::{Buffer, Inbound, MAX_FAN, Outbound};
use crate::wire::{Format, Protocol, simple};

/// The operands of a narrow role: one peer, and the rank itself.
pub(super) const NARROW: usize = 2;
/// The operands of any role.
pub(super) const WIDE: usize = MAX_FAN + 1;

/// `OPERANDS` bounds the sources, and the targets, of its fold. With [`NARROW`], its loops vanish.
pub(super) struct Slice<'a, const OPERANDS: usize> {
    /// The work's, as a constant.
    pub protocol: Protocol,
    pub work: &'a Work,
    pub step: &'a Step,
    pub scratch: Span,
    pub pass: &'a Pass,
    /// Where it starts in each chunk.
    pub skip: u32,
    /// How often to look again for a message before giving up.
    pub spins: u32,
}

impl<const OPERANDS: usize> Slice<'_, OPERANDS> {
    /// Does all of the slice, or none of it.
    ///
    /// # Safety
    ///
    /// As for [`Cursor::advance`](super::Cursor::advance).
    #[inline(always)]
    pub(super) unsafe fn run(&self, links: &mut Links) -> Result<(), Stop> {
        // SAFETY: passed on from the caller.
        unsafe { self.poll(links) }?;
        if self.uses_registrations() {
            self.enter_registrations(links)?;
        }
        for &link in self.to() {
            let end = &mut links.senders[link].end;
            end.begin(self.protocol);
            end.distance.carry(self.lines_len());
        }
        // SAFETY: the caller vouches for its own buffers, and the peers' are registered.
        let moved = unsafe { self.move_pieces(links) };
        if self.uses_registrations() {
            self.leave_registrations(links, usize::MAX)?;
        }
        let result = moved?;
        for &link in self.to() {
            let link = &mut links.senders[link];
            if self.uses_registrations() {
                link.end.offer(self.way(link));
            }
            let skipped = result.filter(|_| skips_slot(link));
            link.end.measure(self.protocol, self.lines_len());
            if self.step.asks_fold {
                link.end
                    .ask_fold(self.lines_len() as u32, &self.work.arithmetic);
            }
            link.end.publish(self.protocol, self.work.digest);
            if let (Some(result), Some(stream)) = (skipped, &link.stream) {
                // SAFETY: these bytes were just read or written, and no slot has been released yet.
                stream.send(unsafe { std::slice::from_raw_parts(result.start(), result.size()) });
            }
        }
        for &link in self.from() {
            links.receivers[link].end.release();
        }
        for &link in self.to() {
            let link = &mut links.senders[link];
            if self.outbound(link) == Outbound::Fifo {
                link.end.claim_next(self.protocol, self.lines_len());
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn from(&self) -> &[usize] {
        &self.step.from[..self.step.from.len().min(OPERANDS - 1)]
    }

    #[inline(always)]
    fn to(&self) -> &[usize] {
        &self.step.to[..self.step.to.len().min(OPERANDS - 1)]
    }

    #[inline(always)]
    fn chunks(&self) -> &[u32] {
        if OPERANDS == NARROW {
            &self.step.chunks[..1]
        } else {
            &self.step.chunks
        }
    }

    #[inline(always)]
    fn drives_sockets(&self) -> bool {
        self.protocol == Protocol::Simple && self.work.drives_sockets
    }

    #[inline(always)]
    fn codec(&self) -> Option<MoveCoded> {
        (self.work.codec).filter(|_| self.protocol == Protocol::Simple)
    }

    /// The bytes of lines that the longest piece needs.
    #[inline(always)]
    fn pitch(&self) -> usize {
        let format = Format::of(self.protocol);
        let mut pitch = self.work.geometry.pitch(self.pass, self.skip);
        if self.codec().is_some() {
            pitch = self.work.arithmetic.packing.on_wire(pitch);
        }
        (format.lines(pitch) * format.line) as usize
    }

    /// The bytes of lines in its slot.
    #[inline(always)]
    fn lines_len(&self) -> usize {
        self.pitch() * self.chunks().len()
    }

    /// The pieces that hold data, each with its place in the slot.
    #[inline(always)]
    fn pieces(&self) -> impl Iterator<Item = (usize, Piece)> {
        let geometry = &self.work.geometry;
        let pitch = self.pitch();
        let placed = move |(index, &chunk): (usize, &u32)| {
            (index * pitch, geometry.piece(self.pass, chunk, self.skip))
        };
        self.chunks()
            .iter()
            .enumerate()
            .map(placed)
            .filter(|(_, piece)| piece.len > 0)
    }

    /// Succeeds when every message is there and every peer has room.
    ///
    /// # Safety
    ///
    /// As for [`Self::run`].
    #[inline(always)]
    unsafe fn poll(&self, links: &mut Links) -> Result<(), Stop> {
        for &link in self.to() {
            let link = &mut links.senders[link];
            if !link.end.has_room() {
                return Err(Stop::Waiting);
            }
        }
        if self.drives_sockets() {
            // SAFETY: passed on from the caller.
            unsafe { self.read_streams(links) }?;
        }
        for &link in self.from() {
            let link = &mut links.receivers[link];
            match link.end.await_digest(self.protocol, self.spins) {
                Some(digest) if digest != self.work.digest => {
                    return Err(Stop::Mismatch { peer: link.peer });
                }
                Some(_) if self.has_arrived(&link.end) => {}
                _ => return Err(Stop::Waiting),
            }
        }
        Ok(())
    }

    /// The target, if the slice's one message can wait there for the fold.
    fn landing(&self) -> Result<Option<Span>, Stop> {
        let (primitive, is_plain) = (
            self.step.primitive,
            self.chunks().len() == 1 && self.from().len() == 1 && !self.step.accumulates,
        );
        let (Some(target), Some((_, piece)), true) =
            (primitive.target, self.pieces().next(), is_plain)
        else {
            return Ok(None);
        };
        let target = self.own(target, &piece)?;
        let source = primitive
            .source
            .map(|source| self.own(source, &piece))
            .transpose()?;
        Ok((source != Some(target)).then(|| Span::new(target, piece.len as usize)))
    }

    /// Reads the messages that are missing.
    ///
    /// # Safety
    ///
    /// As for [`Self::run`].
    #[inline(never)]
    unsafe fn read_streams(&self, links: &mut Links) -> Result<(), Stop> {
        // SAFETY: it is the piece's target. Bytes reach it only after their sender has run, as with any receive.
        let mut landing = (self.landing()?)
            .map(|span| unsafe { std::slice::from_raw_parts_mut(span.start(), span.size()) });
        for &link in self.from() {
            let Link { end, stream, .. } = &mut links.receivers[link];
            if let (Some(stream), None) = (stream, end.digest(self.protocol)) {
                stream.receive(landing.take());
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn has_arrived(&self, end: &Receiver<Mapped>) -> bool {
        end.fetch(self.protocol, self.pitch());
        let mut has_arrived = true;
        for (at, piece) in self.pieces() {
            has_arrived &= end.has_arrived(self.protocol, at, piece.len);
        }
        has_arrived
    }

    /// Where a piece lies in a buffer of this rank's, or of a peer's.
    #[inline(always)]
    fn locate(&self, span: Span, buffer: Buffer, piece: &Piece) -> Result<*mut u8, Stop> {
        let offset = self.work.geometry.locate(piece, buffer) as usize;
        span.part(offset, piece.len as usize)
            .map(Span::start)
            .ok_or(Stop::OutOfBounds)
    }

    #[inline(always)]
    fn own(&self, buffer: Buffer, piece: &Piece) -> Result<*mut u8, Stop> {
        let span = match buffer {
            Buffer::Input => self.work.input,
            Buffer::Output => self.work.output,
            Buffer::Scratch => self.scratch,
            Buffer::Accumulator => return self.accumulator(piece).ok_or(Stop::OutOfBounds),
        };
        self.locate(span, buffer, piece)
    }

    /// A piece's room in the accumulator, which is the end of the scratch.
    fn accumulator(&self, piece: &Piece) -> Option<*mut u8> {
        let geometry = &self.work.geometry;
        let start = (self.scratch.size()).checked_sub(geometry.accumulator_len() as usize)?;
        let offset = start + geometry.locate_total(piece) as usize;
        let room = (self.scratch).part(offset, geometry.accumulator_pitch() as usize)?;
        Some(room.start())
    }

    /// Gives where the result lies, if streams are to send it from there.
    ///
    /// # Safety
    ///
    /// As for [`Self::run`], which has polled the links and entered the registrations.
    #[inline(always)]
    unsafe fn move_pieces(&self, links: &mut Links) -> Result<Option<Span>, Stop> {
        let mut result = None;
        for (at, piece) in self.pieces() {
            // SAFETY: passed on from the caller.
            unsafe {
                match self.codec() {
                    None => result = self.move_piece(links, at, &piece)?,
                    Some(codec) => self.move_coded(codec, links, at, &piece)?,
                }
            }
        }
        Ok(result)
    }

    /// # Safety
    ///
    /// As for [`Self::move_pieces`].
    #[inline(always)]
    unsafe fn move_piece(
        &self,
        links: &mut Links,
        at: usize,
        piece: &Piece,
    ) -> Result<Option<Span>, Stop> {
        let Self { work, step, .. } = *self;
        let Links {
            senders,
            receivers,
            staging,
        } = links;
        let len = piece.len as usize;
        let is_simple = self.protocol == Protocol::Simple;
        let target = step
            .primitive
            .target
            .map(|buffer| self.own(buffer, piece))
            .transpose()?;
        let mut staging = staging.as_mut_slice();
        let mut stage = || staging.split_off_mut(..len).ok_or(Stop::OutOfBounds);

        let mut sources = ArrayVec::<*const u8, OPERANDS>::new();
        for &link in self.from() {
            let link = &receivers[link];
            sources.push(match self.inbound(link) {
                Inbound::Fifo if self.drives_sockets() && link.stream.is_some() => {
                    let payload = link.end.streamed_payload(at, len);
                    payload.or(target).ok_or(Stop::OutOfBounds)?
                }
                Inbound::Fifo if is_simple => link.end.payload(at, len),
                Inbound::Fifo => {
                    let room = stage()?;
                    link.end.read(self.protocol, at, room);
                    room.as_ptr()
                }
                Inbound::Written | Inbound::Held => self.own(Buffer::Output, piece)?,
                Inbound::Read => {
                    let (buffer, chunk) = simple::offered(link.end.offered());
                    let registered = link.peer_registration(work.digest).buffer(buffer as u64);
                    let piece = piece.shifted(chunk.wrapping_sub(self.chunks()[0]));
                    self.locate(link.translate(registered), buffer, &piece)?
                }
            });
        }
        if let Some(buffer) = step.primitive.source {
            let mut local = self.own(buffer, piece)?;
            if work.arithmetic.scaled && buffer == Buffer::Input {
                let scaled = stage()?.as_mut_ptr();
                // SAFETY: both hold `len` bytes.
                unsafe { work.folds.scale(local, scaled, len, work.arithmetic.scale) };
                local = scaled;
            }
            sources.push(local);
            for place in (step.local_place..step.from.len()).rev() {
                sources.swap(place, place + 1);
            }
        }

        if OPERANDS == WIDE && step.primitive.folds_target() {
            sources.extend(target.map(<*mut u8>::cast_const));
        }

        let mut targets = ArrayVec::<*mut u8, OPERANDS>::new();
        let is_copy = sources.len() == 1 && !step.accumulates;
        // In place, or after a direct write, a copy's data is already where it belongs.
        if let Some(target) =
            target.filter(|&target| !(is_copy && target.cast_const() == sources[0]))
        {
            targets.push(target);
        }
        // A peer's buffer is registered only until the pieces have moved.
        let is_outside_slots =
            self.drives_sockets() && self.chunks().len() == 1 && !self.uses_registrations();
        let result = (target.map(<*mut u8>::cast_const))
            .or(is_copy.then(|| sources[0]))
            .filter(|_| is_outside_slots && !self.to().is_empty())
            .map(|start| Span::new(start, len));
        let mut streamed = u32::from(
            result.is_none()
                && work.bypasses_cache
                && step.primitive.target == Some(Buffer::Output)
                && !targets.is_empty(),
        );
        // Where the result will lie in this core's cache, other than in a slot that is being sent.
        let whole = match is_copy {
            true => Some(sources[0]),
            false => {
                (target.map(<*mut u8>::cast_const)).filter(|_| !step.accumulates && streamed == 0)
            }
        };
        let is_in_f32 = step.accumulates || work.arithmetic.is_mean && !is_copy;
        let can_stream = !targets.is_empty() && !is_in_f32 && work.folds.can_stream(sources.len());
        let mut strings = ArrayVec::<*mut u8, OPERANDS>::new();
        if is_simple {
            for &link in self.to() {
                let link = &mut senders[link];
                match self.outbound(link) {
                    Outbound::Fifo if result.is_some() && skips_slot(link) => {}
                    Outbound::Fifo
                        if whole.is_some()
                            && (link.end.distance).prefers_string_to_slot(len, can_stream) =>
                    {
                        strings.push(link.end.payload(at, len));
                    }
                    Outbound::Fifo if link.end.distance.bypasses_cache(len) => {
                        // The first target decides the alignment, and a slot's is the best.
                        targets.insert(0, link.end.payload(at, len));
                        streamed = streamed << 1 | 1;
                    }
                    Outbound::Fifo => targets.push(link.end.payload(at, len)),
                    Outbound::Write => {
                        let output = link
                            .peer_registration(work.digest)
                            .buffer(Buffer::Output as u64);
                        let theirs = self.locate(link.translate(output), Buffer::Output, piece)?;
                        if whole.is_some()
                            && !work.bypasses_cache
                            && link.end.distance.prefers_string(len)
                        {
                            strings.push(theirs);
                            continue;
                        }
                        streamed |=
                            u32::from(work.bypasses_cache).unbounded_shl(targets.len() as u32);
                        targets.push(theirs);
                    }
                    Outbound::Offer => {}
                }
            }
        } else if targets.is_empty() && !is_copy {
            targets.push(stage()?.as_mut_ptr());
        }

        if is_in_f32 && !targets.is_empty() {
            // SAFETY: as below.
            unsafe { self.fold_in_f32(&sources, &targets, len, at / self.pitch()) };
        } else if !targets.is_empty() {
            let mode = Mode {
                wide: step.primitive.wide,
                streamed,
                looks_ahead: work.looks_ahead,
            };
            // SAFETY: each pointer was checked to hold `len` bytes. The checker has shown that nobody else
            // touches them now, and the same chunk of two buffers either coincides or is disjoint.
            unsafe {
                // A tree of three is the fold from left to right.
                match sources.len() > 3 && work.is_pairwise {
                    true => work.folds.fold_pairwise(&sources, &targets, len, mode),
                    false => work.folds.fold(&sources, &targets, len, mode),
                }
            };
        }
        for (&theirs, whole) in strings.iter().zip(whole.into_iter().cycle()) {
            // SAFETY: it holds `len` bytes that were just read or written, and the slot or the peer's output has room for them.
            unsafe { copy_string(whole, theirs, len) };
        }
        if !is_simple && !self.to().is_empty() {
            let result = if is_copy {
                sources[0]
            } else {
                targets[0].cast_const()
            };
            // SAFETY: it holds `len` bytes that were just read or written.
            let result = unsafe { std::slice::from_raw_parts(result, len) };
            for &link in self.to() {
                senders[link].end.write(self.protocol, at, result);
            }
        }
        Ok(result)
    }

    /// Folds the `index`th piece from or into the accumulator, or with weights.
    ///
    /// # Safety
    ///
    /// As for [`Folds::fold_wide`](super::reduce::Folds::fold_wide), with the sources in the fold's order.
    #[inline(never)]
    unsafe fn fold_in_f32(
        &self,
        sources: &[*const u8],
        targets: &[*mut u8],
        len: usize,
        index: usize,
    ) {
        let Self { work, step, .. } = *self;
        let mut weights = ArrayVec::<_, OPERANDS>::new();
        if work.arithmetic.is_mean {
            let own = &step.weights[index * step.operands()..];
            weights.extend(step.fold_order().skip(1).map(|operand| own[operand]));
        }
        let widening = Widening {
            resumes: step.primitive.source == Some(Buffer::Accumulator),
            suspends: step.primitive.target == Some(Buffer::Accumulator),
            rounds_each_step: !(step.primitive.wide || step.accumulates),
            weights: &weights,
        };
        // SAFETY: the caller's promise.
        unsafe { work.folds.fold_wide(sources, targets, len, widening) }
    }
}

/// A stream with nothing queued can take a payload from wherever that lies.
#[inline(always)]
fn skips_slot(link: &mut Link<Sender<Mapped>>) -> bool {
    link.stream.is_some() && link.end.is_drained()
}
