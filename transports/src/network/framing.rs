//! Slots as a stream of bytes: each is a prefix that holds its length, and then that many of its own. No I/O happens here.
//!
//! Credits need no messages. A receiver reads only into free slots, and its socket's window grants room ahead.

use std::io::{self, IoSlice, IoSliceMut, Read};

use roundel_device::wire::SLOTS;

use super::relay::Staging;

/// Prefixes and lengths are whole cache lines. The system's copies in and out of a socket take twice as long on
/// some processors if their two sides are aligned differently.
const PREFIX: usize = 64;

impl Staging {
    fn padded_len(&self, step: u64) -> usize {
        self.len(step).next_multiple_of(PREFIX)
    }

    fn start_of(&self, step: u64) -> *mut u8 {
        assert!(!self.is_on_gpu);
        std::ptr::with_exposed_provenance_mut(self.slot(step) as usize)
    }
}

#[derive(Debug)]
pub(super) struct Packer {
    staging: Staging,
    step: u64,
    /// Of that step's frame.
    sent: usize,
}

impl Packer {
    pub fn new(staging: Staging) -> Self {
        Self {
            step: staging.first_step,
            sent: 0,
            staging,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.step == self.staging.tail()
    }

    /// Offers `write` all that has been published, and tells whether it took any.
    pub fn drain(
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
        for ((step, prefix), parts) in steps.clone().zip(&mut prefixes).zip(&mut parts) {
            let len = staging.padded_len(step);
            prefix[..4].copy_from_slice(&(len as u32).to_le_bytes());
            // SAFETY: the length is within the slot, which the kernel has published and not yet had back.
            *parts = [
                IoSlice::new(prefix),
                IoSlice::new(unsafe { std::slice::from_raw_parts(staging.start_of(step), len) }),
            ];
        }
        let mut parts = parts[..steps.count()].as_flattened_mut();
        IoSlice::advance_slices(&mut parts, self.sent);
        let taken = write(parts)?;
        self.sent += taken;
        while self.sent > 0 && self.sent >= PREFIX + staging.padded_len(self.step) {
            self.sent -= PREFIX + staging.padded_len(self.step);
            self.step += 1;
        }
        staging.set_head(self.step);
        Ok(taken > 0)
    }
}

#[derive(Debug)]
pub(super) struct Unpacker {
    staging: Staging,
    step: u64,
    prefix: [u8; PREFIX],
    /// Of that step's frame.
    filled: usize,
    /// A frame is read in one go, before its length is known, so bytes of later ones can come with it.
    surplus: io::Cursor<Vec<u8>>,
}

impl Unpacker {
    pub fn new(staging: Staging) -> Self {
        Self {
            step: staging.first_step,
            prefix: [0; PREFIX],
            filled: 0,
            surplus: io::Cursor::default(),
            staging,
        }
    }

    pub fn has_room(&self) -> bool {
        self.step < self.staging.head() + SLOTS
    }

    fn has_surplus(&self) -> bool {
        self.surplus.position() < self.surplus.get_ref().len() as u64
    }

    fn len(&self) -> Option<usize> {
        let [a, b, c, d, ..] = self.prefix;
        (self.filled >= PREFIX).then_some(u32::from_le_bytes([a, b, c, d]) as usize)
    }

    /// Fills free slots from `read` until it gives less than it could, and tells whether anything came.
    pub fn fill(
        &mut self,
        mut read: impl FnMut(&mut [IoSliceMut<'_>]) -> io::Result<usize>,
    ) -> io::Result<bool> {
        let (stride, mut has_moved, mut is_dry) = (self.staging.stride(), false, false);
        while self.has_room() && (self.has_surplus() || !is_dry) {
            let has_surplus = self.has_surplus();
            let room = self.len().unwrap_or(if has_surplus { 0 } else { stride });
            // SAFETY: the kernel has handed back this slot, and is not shown it until the tail moves.
            let slot =
                unsafe { std::slice::from_raw_parts_mut(self.staging.start_of(self.step), stride) };
            let mut parts = [
                IoSliceMut::new(&mut self.prefix[self.filled.min(PREFIX)..]),
                IoSliceMut::new(&mut slot[self.filled.saturating_sub(PREFIX)..room]),
            ];
            let got = if has_surplus {
                self.surplus.read_vectored(&mut parts)
            } else {
                read(&mut parts)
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
                    if self.filled > PREFIX + len {
                        self.surplus.set_position(0);
                        slot[len..self.filled - PREFIX].clone_into(self.surplus.get_mut());
                    }
                    (self.step, self.filled) = (self.step + 1, 0);
                    self.staging.set_tail(self.step);
                }
                _ => {}
            }
        }
        Ok(has_moved)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use roundel_device::wire::{self, FIRST_SLOT, Format};

    use super::*;
    use crate::memory::{HostMemory, Memory};

    const FIRST: u64 = (1 << 32) - 20;

    fn staging() -> Staging {
        let counters = HostMemory
            .allocate(Format::connection_len(256), &[])
            .unwrap();
        let staging = Staging {
            slots: counters.after(FIRST_SLOT),
            counters,
            is_on_gpu: false,
            slot_len: 256,
            first_step: FIRST,
        };
        staging.set_head(FIRST);
        staging.set_tail(FIRST);
        staging
    }

    fn message(step: u64) -> Vec<u8> {
        let len = [16, 384, 0, 17, 383, 1, 128, 16, 16, 384, 384][step as usize % 11];
        (0..len).map(|at| (at * 7 + step) as u8).collect()
    }

    #[test]
    fn slots_survive_any_fragments_and_a_slow_receiver() {
        for (most_written, most_read, laziness) in [
            (1, 1, 1),
            (3, 1000, 5),
            (5000, 7, 2),
            (5000, 5000, 13),
            (389, 387, 1),
        ] {
            let (near, far, mut wire) = (staging(), staging(), VecDeque::<u8>::new());
            let (mut packer, mut unpacker) =
                (Packer::new(near.clone()), Unpacker::new(far.clone()));
            for round in (0..100_000).take_while(|_| far.head() < FIRST + 100) {
                for step in near.tail()..near.head() + SLOTS {
                    let bytes = message(step);
                    // SAFETY: the slot is free, and the word is that of its length.
                    unsafe {
                        near.start_of(step).copy_from(bytes.as_ptr(), bytes.len());
                        let word = near.counters.address as usize + wire::length_of(step);
                        std::ptr::with_exposed_provenance_mut::<u64>(word)
                            .write(bytes.len() as u64);
                    }
                    near.set_tail(step + 1);
                }
                let write = |parts: &[IoSlice<'_>]| {
                    let bytes = Vec::from_iter(
                        parts
                            .iter()
                            .flat_map(|part| part.iter().copied())
                            .take(most_written),
                    );
                    wire.extend(&bytes);
                    Ok(bytes.len())
                };
                packer.drain(write).unwrap();
                let read = |parts: &mut [IoSliceMut<'_>]| {
                    let len = wire.len().min(most_read);
                    let got = (&wire.make_contiguous()[..len]).read_vectored(parts)?;
                    Ok(wire.drain(..got).len())
                };
                unpacker.fill(read).unwrap();
                assert!(far.tail() <= far.head() + SLOTS);
                for step in (far.head()..far.tail()).filter(|_| round % laziness == 0) {
                    // SAFETY: the slot has been published.
                    let found = unsafe {
                        std::slice::from_raw_parts(far.start_of(step), message(step).len())
                    };
                    assert_eq!(found, message(step), "step {step}");
                    far.set_head(step + 1);
                }
            }
            assert!(far.head() >= FIRST + 100);
        }
    }

    #[test]
    fn a_frame_longer_than_a_slot_is_refused() {
        let error = Unpacker::new(staging())
            .fill(|parts| {
                [385_u32.to_le_bytes(); PREFIX / 4]
                    .as_flattened()
                    .read_vectored(parts)
            })
            .unwrap_err();
        assert_eq!(error.to_string(), "a slot of 384 bytes was sent 385");
    }
}
