//! A connection whose kernels the test plays.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{fs, io, ptr, slice, thread};

use roundel_device::wire::{self, Format, SLOTS};

use crate::config::Options;
use crate::connection::{Relay, Staging};
use crate::local::memory::{HostMemory, Memory};
use crate::net::ib::verbs::ends::{Receiver, Sender};
use crate::net::ib::{EndParams, Verbs};

pub(super) const SLOT_LEN: u32 = 16 << 10;
pub(super) const STRIDE: usize = Format::stride(SLOT_LEN) as usize;

thread_local! {
    pub static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it only counts, and leaves the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: passed on from the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}

pub(super) fn open(variables: &[(&str, &str)]) -> Result<Verbs, String> {
    let find = |wanted: &str| {
        let found = variables.iter().find(|(name, _)| *name == wanted);
        found.map(|(_, value)| value.to_string())
    };
    Verbs::open(&Options::read(find).unwrap())
}

pub(super) fn staging(first_step: u64) -> Staging {
    let staging = Staging {
        counters: HostMemory.allocate(wire::FIRST_SLOT, &[]).unwrap(),
        slots: HostMemory.allocate(SLOTS as usize * STRIDE, &[]).unwrap(),
        on_gpu: None,
        slot_len: SLOT_LEN,
        first_step,
    };
    staging.set_head(first_step);
    staging.set_tail(first_step);
    staging
}

pub(super) fn params(is_sender: bool) -> EndParams {
    EndParams {
        port: 0,
        is_sender,
        lanes: 2,
        flushes: false,
    }
}

/// One of the counters that Soft-RoCE keeps.
pub(super) fn counter(device: &str, name: &str) -> u64 {
    let folder = format!("/sys/class/infiniband/{device}/ports/1/hw_counters");
    // Otherwise the kernel serves a reading for 10 ms.
    fs::write(format!("{folder}/lifespan"), "0").unwrap();
    fs::read_to_string(format!("{folder}/{name}"))
        .unwrap()
        .trim()
        .parse()
        .unwrap()
}

pub(super) fn until(what: &str, mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !is_done() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::yield_now();
    }
}

/// Pumps until the relay fails.
pub(super) fn failure(relay: &mut dyn Relay) -> io::Error {
    let mut failure = None;
    until("the relay fails", || {
        failure = relay.pump().err();
        failure.is_some()
    });
    failure.unwrap()
}

/// Stands in a slot wherever nothing should have been written.
const UNTOUCHED: u8 = 0;

fn byte(step: u64, offset: usize) -> u8 {
    1 + ((step % 251 * 31 + offset as u64 + offset as u64 / 256) % 255) as u8
}

fn with_slot(staging: &Staging, step: u64, use_it: impl FnOnce(&mut [u8])) {
    let start = ptr::with_exposed_provenance_mut(staging.slot(step) as usize);
    // SAFETY: the staging keeps the slot, and the counters have given it to the kernel that the caller plays.
    use_it(unsafe { slice::from_raw_parts_mut(start, STRIDE) })
}

/// Plays the sending kernel for one step, if there is room.
pub(super) fn produce(staging: &Staging, len: usize) -> bool {
    let step = staging.tail();
    if step == staging.head() + SLOTS {
        return false;
    }
    with_slot(staging, step, |slot| {
        slot.fill(!UNTOUCHED);
        (0..len).for_each(|offset| slot[offset] = byte(step, offset));
    });
    let word = staging.counters.address as usize + wire::length_of(step);
    // SAFETY: the staging keeps the counters, whose words are used only atomically.
    unsafe { AtomicU64::from_ptr(ptr::with_exposed_provenance_mut(word)) }
        .store(len as u64, Relaxed);
    staging.set_tail(step + 1);
    true
}

/// Plays the receiving kernel for one step, if it has come. Exactly `len` bytes must have.
pub(super) fn consume(staging: &Staging, len: usize) -> bool {
    let step = staging.head();
    if step == staging.tail() {
        return false;
    }
    with_slot(staging, step, |slot| {
        let wrong = (0..len).find(|&offset| slot[offset] != byte(step, offset));
        assert_eq!(wrong, None, "step {step}, of {len} bytes");
        assert!(
            slot[len..] == [UNTOUCHED; STRIDE][len..],
            "step {step} wrote past {len} bytes"
        );
        slot.fill(UNTOUCHED);
    });
    staging.set_head(step + 1);
    true
}

#[derive(Clone, Copy)]
pub(super) struct Plan {
    /// The sender's, then the receiver's.
    pub ports: [usize; 2],
    pub lanes: usize,
    pub flushes: bool,
    pub first_step: u64,
}

pub(super) const PLAIN: Plan = Plan {
    ports: [0, 0],
    lanes: 2,
    flushes: false,
    first_step: 0,
};

pub(super) struct Harness {
    pub sender: Sender,
    pub receiver: Receiver,
    pub source: Staging,
    pub sink: Staging,
}

impl Harness {
    pub(super) fn new(verbs: &Verbs, plan: Plan) -> Self {
        let Plan {
            ports,
            lanes,
            flushes,
            first_step,
        } = plan;
        let (source, sink) = (staging(first_step), staging(first_step));
        let prepare = |staging: &Staging, port, is_sender| {
            verbs
                .prepare(
                    staging.clone(),
                    EndParams {
                        port,
                        is_sender,
                        lanes,
                        flushes,
                    },
                )
                .unwrap()
        };
        let (mut sender, mut receiver) = (
            prepare(&source, ports[0], true),
            prepare(&sink, ports[1], false),
        );
        receiver.meet(&sender.greeting()).unwrap();
        let target = sender.meet(&receiver.greeting()).unwrap().unwrap();
        Self {
            sender: Sender::new(sender, target),
            receiver: Receiver::new(receiver),
            source,
            sink,
        }
    }

    /// Carries a step of each length, and checks it.
    pub(super) fn carry(&mut self, lens: &[usize]) {
        let (mut sent, mut received) = (0, 0);
        until("every step has come", || {
            while sent < lens.len() && produce(&self.source, lens[sent]) {
                sent += 1;
            }
            self.sender.pump().unwrap();
            self.receiver.pump().unwrap();
            while received < lens.len() && consume(&self.sink, lens[received]) {
                received += 1;
            }
            received == lens.len() && self.sender.is_delivered()
        });
        assert_eq!(self.source.head(), self.sink.tail());
    }
}
