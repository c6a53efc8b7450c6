//! A job whose ranks one thread drives.

use std::sync::Arc;
use std::time::Instant;
use std::{ptr, slice, thread};

use roundel_device::element::{DataType, Fold};
use roundel_device::wire::simple::{DIGEST, FOLD, fold_word};
use roundel_device::wire::{Format, Protocol, SLOTS};

use crate::connection::Staging;
pub(super) use crate::tests::*;
use crate::*;

pub(super) const HEADER: usize = Format::of(Protocol::Simple).header as usize;

pub(super) const CALL: Record = Record {
    lane: Lane::COLLECTIVES,
    sequence: 0,
    signature: [0; 4],
};

pub(super) fn reducer() -> Reducer {
    Reducer::start("127.0.0.1:0", &options(&[])).unwrap()
}

/// As [`join`], with these reducers, where nothing goes wrong.
pub(super) fn job_with(
    nodes: &str,
    reducers: &[impl ToString + Sync],
    adjust: impl Fn(&mut InitParams) + Sync,
) -> Vec<Endpoint> {
    let joined = join(nodes, |_, params| {
        adjust(params);
        Arc::make_mut(&mut params.options).reducers =
            reducers.iter().map(ToString::to_string).collect();
    });
    joined.into_iter().map(Result::unwrap).collect()
}

pub(super) fn job(nodes: &str, reducer: &Reducer) -> Vec<Endpoint> {
    job_with(nodes, &[reducer.address()], |_| {})
}

pub(super) fn route(channel: u32) -> ConnectionKey {
    ConnectionKey {
        point_to_point: false,
        channel,
        protocol: Protocol::Simple,
    }
}

pub(super) fn until(what: &str, mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + LONG;
    while !is_done() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::yield_now();
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Slice {
    pub digest: u64,
    pub word: u64,
    pub payload: Vec<u8>,
}

impl Slice {
    pub(super) fn new(digest: u64, data_type: DataType, fold: Fold, payload: Vec<u8>) -> Self {
        Self {
            digest,
            word: fold_word(payload.len() as u32, data_type, fold, false),
            payload,
        }
    }

    pub(super) fn of_sum(digest: u64, values: impl IntoIterator<Item = u32>) -> Self {
        let payload = values.into_iter().flat_map(u32::to_le_bytes).collect();
        Self::new(digest, DataType::U32, Fold::Sum, payload)
    }
}

/// A rank's kernel on one channel.
pub(super) struct Kernel {
    channel: u32,
    peer: usize,
    pub out: Staging,
    back: Staging,
    /// To the reducer, and from it.
    pub relays: [Relayed; 2],
}

impl Kernel {
    pub(super) fn connect(rank: &Endpoint, channel: u32) -> Result<Self, Fault> {
        let peer = rank.reducer(channel).unwrap();
        let ends = [
            rank.connect_to(peer, route(channel))?,
            rank.connect_from(peer, route(channel))?,
        ];
        let [out, back] = ends.each_ref().map(|end| Staging {
            counters: end.start.clone(),
            slots: end.slots.clone(),
            on_gpu: None,
            slot_len: rank.settings().fifo(Protocol::Simple).slot_len,
            first_step: FIRST_STEP,
        });
        Ok(Self {
            channel,
            peer,
            out,
            back,
            relays: ends.map(|end| end.relay.unwrap()),
        })
    }

    pub(super) fn all(ranks: &[Endpoint], channel: u32) -> Vec<Self> {
        let connect = |rank| Self::connect(rank, channel).unwrap();
        ranks.iter().map(connect).collect()
    }

    pub(super) fn pump(&self) {
        Relayed::pump(&self.relays, true);
    }

    pub(super) fn has_room(&self) -> bool {
        self.out.tail() < self.out.head() + SLOTS
    }

    /// Publishes a slice of `len` bytes, whose payload may be left to the stream.
    pub(super) fn publish(&self, slice: &Slice, len: usize) {
        assert!(self.has_room());
        let step = self.out.tail();
        with_slot(&self.out, step, |slot| {
            slot[DIGEST..][..8].copy_from_slice(&slice.digest.to_le_bytes());
            slot[FOLD..][..8].copy_from_slice(&slice.word.to_le_bytes());
            slot[HEADER..][..slice.payload.len()].copy_from_slice(&slice.payload);
        });
        self.out.publish(step, HEADER + len);
    }

    pub(super) fn send(&self, slice: &Slice) {
        self.publish(slice, slice.payload.len());
        self.pump();
    }

    pub(super) fn try_receive(&self) -> Option<Slice> {
        self.pump();
        let step = Some(self.back.head()).filter(|&step| step < self.back.tail())?;
        let slice = with_slot(&self.back, step, |slot| {
            let [digest, word] =
                [DIGEST, FOLD].map(|at| u64::from_le_bytes(slot[at..].as_chunks().0[0]));
            Slice {
                digest,
                word,
                payload: slot[HEADER..][..word as u32 as usize].to_vec(),
            }
        });
        self.back.set_head(step + 1);
        Some(slice)
    }

    /// Waits for an answer that never comes, as an engine does.
    pub(super) fn failure(&self, rank: &Endpoint) -> Fault {
        rank.record(&CALL);
        let mut stall = rank.stall(crate::Moment::now());
        let wait = Wait {
            peer: self.peer,
            need: Need::Data,
            call: Some(CALL),
            place: Some((self.channel, self.back.head())),
        };
        loop {
            assert_eq!(self.try_receive(), None);
            if let Err(fault) = stall.inquire(&[wait], true) {
                return rank.handle().fail(fault);
            }
            thread::sleep(Stall::PAUSE / 10);
        }
    }
}

fn with_slot<T>(staging: &Staging, step: u64, use_it: impl FnOnce(&mut [u8]) -> T) -> T {
    let start = ptr::with_exposed_provenance_mut(staging.slot(step) as usize);
    // SAFETY: the staging keeps the slot, and the counters have given it to the kernel that the caller plays.
    use_it(unsafe { slice::from_raw_parts_mut(start, staging.stride()) })
}

/// Streams `slice(member, index)` from each kernel of a group, and gives the answers, which must be alike for all.
pub(super) fn exchange(
    kernels: &[Kernel],
    count: usize,
    slice: impl Fn(usize, usize) -> Slice,
) -> Vec<Slice> {
    let mut all = vec![(0, Vec::new()); kernels.len()];
    until("every answer has come", || {
        for (member, (kernel, (sent, answers))) in kernels.iter().zip(&mut all).enumerate() {
            while *sent < count && kernel.has_room() {
                kernel.send(&slice(member, *sent));
                *sent += 1;
            }
            answers.extend(kernel.try_receive());
        }
        all.iter().all(|(_, answers)| answers.len() == count)
    });
    assert!(all.iter().all(|other| *other == all[0]), "members differ");
    all.swap_remove(0).1
}

/// Checks that a group sums several laps of slices, of many lengths.
pub(super) fn assert_sums(kernels: &[Kernel]) {
    const LENS: [u32; 7] = [SLOT_LEN / 4, 0, 1, 15, 16, 17, 2049];
    let slice = |factor: u32, index: usize| {
        let values = (0..LENS[index % LENS.len()]).map(|at| factor * (at + index as u32));
        Slice::of_sum(index as u64, values)
    };
    let answers = exchange(kernels, 30, |member, index| slice(member as u32 + 1, index));
    let total = (1..=kernels.len() as u32).sum();
    for (index, answer) in answers.iter().enumerate() {
        assert!(*answer == slice(total, index), "slice {index}");
    }
}

#[track_caller]
pub(super) fn assert_fault(fault: &Fault, kind: ErrorKind, words: &str) {
    assert!(
        fault.kind == kind && fault.message.contains(words),
        "expected {kind:?} and `{words}` in {fault:?}"
    );
}
