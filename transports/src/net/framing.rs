//! Slots as a stream of bytes: each is a prefix that holds its length and its lead, and then that many of its own.
//! No I/O happens here.
//!
//! Credits need no messages. A receiver reads only into free slots, and its socket's window grants room ahead.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::ops::Range;

use roundel_device::wire::simple::{LANDED, LEADS};
use roundel_device::wire::{Format, Protocol, SLOTS};

use crate::connection::Staging;

/// Prefixes and lengths are whole cache lines. The system's copies in and out of a socket take twice as long on
/// some processors if their two sides are aligned differently.
const PREFIX: usize = 64;

/// Linux takes two packets of one length, from 536 bytes, to be full. Within one machine it then acknowledges them on
/// the sender's core, which slows a stream of short ones by a tenth. So every other slot of these lengths is a line longer.
const UNEVEN: Range<usize> = 512..4096;

/// How far ahead of its place a payload must start, to be aligned in the stream as it is in memory.
fn lead_of(payload: &[u8]) -> usize {
    payload.as_ptr().addr().wrapping_neg() % LEADS
}

/// Where Simple's payload lies in a slot.
fn place(lead: usize, len: usize) -> Range<usize> {
    let start = Format::of(Protocol::Simple).header as usize - lead;
    start..start + len
}

fn prefix(len: usize, lead: usize) -> [u8; PREFIX] {
    let mut prefix = [0; PREFIX];
    prefix[..4].copy_from_slice(&(len as u32).to_le_bytes());
    prefix[4] = lead as u8;
    prefix
}

impl Staging {
    fn padded_len(&self, step: u64) -> usize {
        let len = self.len(step).next_multiple_of(PREFIX);
        let is_longer = step % 2 == 1 && UNEVEN.contains(&len) && len < self.stride();
        len + PREFIX * usize::from(is_longer)
    }

    fn start_of(&self, step: u64) -> *mut u8 {
        assert!(self.on_gpu.is_none());
        std::ptr::with_exposed_provenance_mut(self.slot(step) as usize)
    }
}

#[derive(Debug)]
pub(super) struct Packer {
    staging: Staging,
    step: u64,
    /// Of that step's frame.
    sent: usize,
    lead: usize,
}

impl Packer {
    pub(super) fn new(staging: Staging) -> Self {
        Self {
            step: staging.first_step,
            sent: 0,
            lead: 0,
            staging,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.step == self.staging.tail()
    }

    /// Offers `write` all that has been published, and tells whether it took any.
    pub(super) fn drain(
        &mut self,
        write: impl FnOnce(&[IoSlice<'_>]) -> io::Result<usize>,
    ) -> io::Result<bool> {
        let (staging, steps) = (
            &self.staging,
            self.step..self.staging.tail().min(self.step + SLOTS),
        );
        if steps.is_empty() {
            return Ok(false);
        }
        let mut prefixes = [[0; PREFIX]; SLOTS as usize];
        let mut parts = [[IoSlice::new(&[]); 2]; SLOTS as usize];
        for ((step, own), parts) in steps.clone().zip(&mut prefixes).zip(&mut parts) {
            let len = staging.padded_len(step);
            *own = prefix(len, if step == self.step { self.lead } else { 0 });
            // SAFETY: the length is within the slot, which the kernel has published and not yet had back.
            let slot = unsafe { std::slice::from_raw_parts(staging.start_of(step), len) };
            *parts = [IoSlice::new(own), IoSlice::new(slot)];
        }
        let mut parts = parts[..steps.count()].as_flattened_mut();
        IoSlice::advance_slices(&mut parts, self.sent);
        write(parts).map(|taken| self.advance(taken))
    }

    /// As [`Self::drain`], for one published step whose slot lacks its payload.
    pub(super) fn drain_from(
        &mut self,
        payload: &[u8],
        write: impl FnOnce(&[IoSlice<'_>]) -> io::Result<usize>,
    ) -> io::Result<bool> {
        debug_assert_eq!((self.step + 1, 0), (self.staging.tail(), self.sent));
        self.lead = lead_of(payload);
        let (len, place) = (
            self.staging.padded_len(self.step),
            place(self.lead, payload.len()),
        );
        // SAFETY: as in `drain`; and the kernel is this thread.
        let slot = unsafe { std::slice::from_raw_parts_mut(self.staging.start_of(self.step), len) };
        let prefix = prefix(len, self.lead);
        let parts = [&prefix, &slot[..place.start], payload, &slot[place.end..]];
        let taken = write(&parts.map(IoSlice::new))?;
        let sent = taken
            .saturating_sub(PREFIX + place.start)
            .min(payload.len());
        slot[place][sent..].copy_from_slice(&payload[sent..]);
        Ok(self.advance(taken))
    }

    fn advance(&mut self, taken: usize) -> bool {
        self.sent += taken;
        while self.sent > 0 && self.sent >= PREFIX + self.staging.padded_len(self.step) {
            self.sent -= PREFIX + self.staging.padded_len(self.step);
            (self.step, self.lead) = (self.step + 1, 0);
        }
        self.staging.set_head(self.step);
        taken > 0
    }
}

/// How far an [`Unpacker`] reads.
pub(super) enum Goal<'a> {
    FreeSlots,
    /// With a place for its payload, if it has one.
    NextStep(Option<&'a mut [u8]>),
}

#[derive(Debug)]
pub(super) struct Unpacker {
    staging: Staging,
    step: u64,
    prefix: [u8; PREFIX],
    /// Of that step's frame.
    filled: usize,
    /// Whether its payload has begun to go elsewhere than its slot.
    is_landing: bool,
    /// A frame may be read in one go, before its length is known, so bytes of later ones can come with it.
    surplus: io::Cursor<Vec<u8>>,
}

impl Unpacker {
    pub(super) fn new(staging: Staging) -> Self {
        Self {
            step: staging.first_step,
            prefix: [0; PREFIX],
            filled: 0,
            is_landing: false,
            surplus: io::Cursor::default(),
            staging,
        }
    }

    pub(super) fn has_room(&self) -> bool {
        self.step < self.staging.head() + SLOTS
    }

    fn has_surplus(&self) -> bool {
        self.surplus.position() < self.surplus.get_ref().len() as u64
    }

    fn len(&self) -> Option<usize> {
        let [a, b, c, d, ..] = self.prefix;
        (self.filled >= PREFIX).then_some(u32::from_le_bytes([a, b, c, d]) as usize)
    }

    fn lead(&self) -> usize {
        usize::from(self.prefix[4]) % LEADS
    }

    /// Whether the frame's payload is still to come, fills this buffer, and is aligned as that is.
    fn suits(&self, landing: &[u8]) -> bool {
        let end = place(self.lead(), landing.len()).end;
        self.filled == PREFIX
            && self.len().is_some_and(|len| end <= len)
            && (lead_of(landing) ^ self.lead()).is_multiple_of(LEADS / 2)
    }

    /// Reads towards a goal until `read` gives less than it could, and tells whether anything came.
    pub(super) fn fill(
        &mut self,
        goal: Goal<'_>,
        mut read: impl FnMut(&mut [IoSliceMut<'_>]) -> io::Result<usize>,
    ) -> io::Result<bool> {
        let (stride, mut has_moved, mut is_dry) = (self.staging.stride(), false, false);
        let (reads_ahead, mut landing) = match goal {
            Goal::FreeSlots => (true, None),
            Goal::NextStep(landing) => (false, landing),
        };
        while self.has_room() && (self.has_surplus() || !is_dry) {
            self.is_landing |= landing.as_ref().is_some_and(|landing| self.suits(landing));
            let (place, payload) = match (self.is_landing, &mut landing) {
                (true, Some(landing)) => (place(self.lead(), landing.len()), &mut **landing),
                (true, None) => break,
                (false, _) => (0..0, &mut [][..]),
            };
            let has_surplus = self.has_surplus();
            let guess = if reads_ahead && !has_surplus {
                stride
            } else {
                0
            };
            let room = self.len().unwrap_or(guess);
            // SAFETY: the kernel has handed back this slot, and is not shown it until the tail moves.
            let slot =
                unsafe { std::slice::from_raw_parts_mut(self.staging.start_of(self.step), stride) };
            let (before, after) = slot[..room].split_at_mut(place.end);
            let mut parts =
                [&mut self.prefix, &mut before[..place.start], payload, after].map(IoSliceMut::new);
            let mut parts = &mut parts[..];
            IoSliceMut::advance_slices(&mut parts, self.filled);
            let got = if has_surplus {
                self.surplus.read_vectored(parts)
            } else {
                read(parts)
            }?;
            self.filled += got;
            is_dry |= !has_surplus && self.filled < PREFIX + room;
            has_moved |= got > 0;
            match self.len() {
                Some(len) if len > stride => {
                    return Err(io::Error::new(
                        io::ErrorKind::InvalidData,
                        format!("a slot of {stride} bytes was sent {len}"),
                    ));
                }
                Some(len) if self.filled >= PREFIX + len => {
                    self.finish(&slot[len..self.filled - PREFIX]);
                    if !reads_ahead {
                        break;
                    }
                }
                _ => {}
            }
        }
        Ok(has_moved)
    }

    fn finish(&mut self, surplus: &[u8]) {
        if !surplus.is_empty() {
            self.surplus.set_position(0);
            surplus.clone_into(self.surplus.get_mut());
        }
        let lead = if self.is_landing {
            LANDED
        } else {
            self.lead() as u64
        };
        self.staging.set_lead(self.step, lead);
        (self.step, self.filled, self.is_landing) = (self.step + 1, 0, false);
        self.staging.set_tail(self.step);
    }
}

#[cfg(test)]
mod fuzzing;
#[cfg(test)]
pub(super) mod tests;
