use std::collections::VecDeque;

use roundel_device::wire::FIRST_SLOT;

use super::*;
use crate::local::memory::{HostMemory, Memory};

pub(super) const FIRST: u64 = (1 << 32) - 20;

pub(in crate::net) fn staging() -> Staging {
    staging_of(256)
}

fn staging_of(slot_len: u32) -> Staging {
    let counters = HostMemory
        .allocate(Format::connection_len(slot_len), &[])
        .unwrap();
    let staging = Staging {
        slots: counters.after(FIRST_SLOT),
        counters,
        on_gpu: None,
        slot_len,
        first_step: FIRST,
    };
    staging.set_head(FIRST);
    staging.set_tail(FIRST);
    staging
}

fn message(step: u64) -> Vec<u8> {
    let len = [16, 768, 0, 17, 767, 1, 128, 449, 704, 768, 768][step as usize % 11];
    (0..len).map(|at| (at * 7 + step) as u8).collect()
}

#[test]
fn slots_survive_any_fragments_and_a_slow_receiver() {
    for (most_written, most_read, laziness) in [
        (1, 1, 1),
        (3, 1000, 5),
        (5000, 7, 2),
        (5000, 5000, 13),
        (773, 771, 1),
    ] {
        let (near, far, mut wire) = (staging_of(640), staging_of(640), VecDeque::<u8>::new());
        let (mut packer, mut unpacker) = (Packer::new(near.clone()), Unpacker::new(far.clone()));
        for round in (0..100_000).take_while(|_| far.head() < FIRST + 100) {
            for step in near.tail()..near.head() + SLOTS {
                let bytes = message(step);
                // SAFETY: the slot is free.
                unsafe { near.start_of(step).copy_from(bytes.as_ptr(), bytes.len()) };
                near.publish(step, bytes.len());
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
            unpacker.fill(Goal::FreeSlots, read).unwrap();
            assert!(far.tail() <= far.head() + SLOTS);
            for step in (far.head()..far.tail()).filter(|_| round % laziness == 0) {
                // SAFETY: the slot has been published.
                let found =
                    unsafe { std::slice::from_raw_parts(far.start_of(step), message(step).len()) };
                assert_eq!(found, message(step), "step {step}");
                far.set_head(step + 1);
            }
        }
        assert!(far.head() >= FIRST + 100);
    }
}

#[test]
fn short_frames_differ_from_their_neighbours_and_fit_their_slots() {
    let frames = |slot_len, len| {
        let near = staging_of(slot_len);
        let mut packer = Packer::new(near.clone());
        [0, 1, 2].map(|step| {
            near.publish(FIRST + step, len);
            let mut written = 0;
            let write = |parts: &[IoSlice<'_>]| {
                written = parts.iter().map(|part| part.len()).sum();
                Ok(written)
            };
            assert!(packer.drain(write).unwrap() && packer.is_empty());
            written
        })
    };
    assert_eq!(frames(8192, 448), [512; 3]);
    assert_eq!(frames(8192, 449), [576, 640, 576]);
    assert_eq!(frames(8192, 4096), [4160; 3]);
    assert_eq!(frames(512, 640), [704; 3]);
}

#[test]
fn a_frame_longer_than_a_slot_is_refused() {
    let error = Unpacker::new(staging())
        .fill(Goal::FreeSlots, |parts| {
            [385_u32.to_le_bytes(); PREFIX / 4]
                .as_flattened()
                .read_vectored(parts)
        })
        .unwrap_err();
    assert_eq!(error.to_string(), "a slot of 384 bytes was sent 385");
}

#[test]
fn a_payload_skips_the_slots_at_any_alignment_and_in_any_fragments() {
    let source = Vec::from_iter((0..800).map(|at| (at * 7 + 1) as u8));
    let (near, far, mut wire) = (staging_of(640), staging_of(640), VecDeque::<u8>::new());
    let (mut packer, mut unpacker) = (Packer::new(near.clone()), Unpacker::new(far.clone()));
    let mut landed = 0;
    for (step, case) in (FIRST..).zip(0..4000_usize) {
        let (payload, fragment) = (&source[case % 67..][..1 + case % 640], 1 + case * 13 % 500);
        near.publish(step, 128 + payload.len().next_multiple_of(16));
        let mut write = |parts: &[IoSlice<'_>]| {
            let before = wire.len();
            wire.extend(parts.iter().flat_map(|part| part.iter()).take(fragment));
            Ok(wire.len() - before)
        };
        packer.drain_from(payload, &mut write).unwrap();
        while packer.drain(&mut write).unwrap() {}

        let (mut room, offset) = ([0; 800], case / 3 % 64);
        while far.tail() == step {
            let landing = &mut room[offset..][..payload.len()];
            let mut read = |parts: &mut [IoSliceMut<'_>]| {
                let len = wire.len().min(fragment);
                let got = (&wire.make_contiguous()[..len]).read_vectored(parts)?;
                Ok(wire.drain(..got).len())
            };
            assert!(
                unpacker
                    .fill(Goal::NextStep(Some(landing)), &mut read)
                    .unwrap()
            );
            unpacker
                .fill(Goal::FreeSlots, |parts| {
                    if case % 2 == 0 { read(parts) } else { Ok(0) }
                })
                .unwrap();
        }
        let found = match far.len(step) as u64 {
            LANDED => {
                landed += 1;
                &room[offset..][..payload.len()]
            }
            // SAFETY: the step has been published, with its lead.
            lead => unsafe {
                std::slice::from_raw_parts(
                    far.start_of(step).add(128 - lead as usize),
                    payload.len(),
                )
            },
        };
        assert_eq!(found, payload, "case {case}");
        assert!(
            room[..offset]
                .iter()
                .chain(&room[offset + payload.len()..])
                .all(|&byte| byte == 0)
        );
        far.set_head(step + 1);
    }
    assert!((50..1000).contains(&landed), "{landed}");
}
