//! A rank's recent calls, kept so that a peer that is stuck can compare them with its own.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use serde::{Deserialize, Serialize};

/// The most calls that are shown to a peer, and all that a CPU's rank keeps.
const SHOWN: usize = 128;
/// A GPU's rank may have enqueued this many calls beyond the one that its kernels are in, or a few all-to-alls.
const KEPT_FOR_A_GPU: usize = 4096;

/// Reads signatures, which are the host's own.
pub trait CallFormatter: std::fmt::Debug + Send + Sync {
    /// A call in words.
    fn describe(&self, call: &Record) -> String;

    /// How two ranks' calls at one place differ, if they do.
    fn disagreement(&self, calls: [(usize, Record); 2]) -> Option<String>;

    /// Whether it ends on no rank before every rank has begun it.
    fn needs_all(&self, call: &Record) -> bool;
}

/// A stream of calls that two or more ranks must issue in the same order.
///
/// It is one word, not an enum, because every call copies and compares it several times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Lane(u64);

impl Lane {
    /// The communicator's collectives.
    pub const COLLECTIVES: Self = Self(u64::MAX);

    /// The sends from one rank to another.
    #[inline]
    pub const fn between(sender: usize, receiver: usize) -> Self {
        Self((sender as u64) << 32 | receiver as u64)
    }

    /// The sender and the receiver, unless it is the lane of collectives.
    #[inline]
    pub fn pair(self) -> Option<[usize; 2]> {
        (self != Self::COLLECTIVES).then_some([(self.0 >> 32) as usize, self.0 as u32 as usize])
    }

    /// Its number among one rank's lanes, below `1 + 2 * ranks`.
    #[inline(always)]
    pub fn index(self, rank: usize) -> usize {
        match self.pair() {
            None => 0,
            Some([sender, receiver]) if sender == rank => 1 + 2 * receiver,
            Some([sender, _]) => 2 + 2 * sender,
        }
    }
}

/// One call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// Its lane.
    pub lane: Lane,
    /// Its place in the lane.
    pub sequence: u64,
    /// Its signature, which only the host can read.
    pub signature: [u64; 4],
}

/// A ring that the rank's thread writes on every call, with no lock, and that the control thread reads.
#[derive(Debug)]
pub(crate) struct History {
    /// Their number is a power of two.
    entries: Box<[Entry]>,
    count: AtomicU64,
}

/// A sequence lock: a reader that sees the same stamp before and after has read one whole record.
#[derive(Debug, Default)]
#[repr(align(64))]
struct Entry {
    /// The record's number from 1, or 0 while there is none.
    stamp: AtomicU64,
    words: [AtomicU64; 6],
}

impl Entry {
    fn read(&self) -> Option<(u64, Record)> {
        let stamp = self.stamp.load(Acquire);
        let [lane, sequence, signature @ ..] = self.words.each_ref().map(|word| word.load(Relaxed));
        fence(Acquire);
        let is_whole = stamp != 0 && self.stamp.load(Relaxed) == stamp;
        is_whole.then_some((
            stamp,
            Record {
                lane: Lane(lane),
                sequence,
                signature,
            },
        ))
    }
}

impl History {
    pub(crate) fn new(is_for_a_gpu: bool, ranks: usize) -> Self {
        let kept = if is_for_a_gpu {
            KEPT_FOR_A_GPU.max(8 * ranks).next_power_of_two()
        } else {
            SHOWN
        };
        Self {
            entries: (0..kept).map(|_| Entry::default()).collect(),
            count: AtomicU64::new(0),
        }
    }

    #[inline]
    fn entry(&self, number: u64) -> &Entry {
        &self.entries[number as usize & (self.entries.len() - 1)]
    }

    /// The number of the last record, to the thread that pushes.
    pub(crate) fn count(&self) -> u64 {
        self.count.load(Relaxed)
    }

    /// One thread at a time may call this.
    #[inline]
    pub(crate) fn push(&self, record: &Record) -> u64 {
        let count = self.count.load(Relaxed) + 1;
        self.count.store(count, Relaxed);
        let (entry, [a, b, c, d]) = (self.entry(count), record.signature);
        entry.stamp.store(0, Relaxed);
        fence(Release);
        for (word, value) in entry
            .words
            .iter()
            .zip([record.lane.0, record.sequence, a, b, c, d])
        {
            word.store(value, Relaxed);
        }
        entry.stamp.store(count, Release);
        count
    }

    pub(crate) fn get(&self, number: u64) -> Option<Record> {
        self.entry(number)
            .read()
            .filter(|&(stamp, _)| stamp == number)
            .map(|(_, record)| record)
    }

    /// In order.
    pub(crate) fn of_lane(&self, lane: Lane) -> Vec<Record> {
        let records = self
            .entries
            .iter()
            .filter_map(Entry::read)
            .map(|(_, record)| record);
        let mut records = Vec::from_iter(records.filter(|record| record.lane == lane));
        records.sort_by_key(|record| record.sequence);
        records
    }

    /// The last calls of a lane, up to the one after `sequence`; or if those are forgotten, the next.
    pub(crate) fn window(&self, lane: Lane, sequence: u64) -> Vec<Record> {
        let mut records = self.of_lane(lane);
        records.truncate(
            records
                .partition_point(|record| record.sequence <= sequence.saturating_add(1))
                .max(1),
        );
        records.split_off(records.len().saturating_sub(SHOWN))
    }
}

/// The earliest call that two ranks both remember and made differently, and whether each made the other's next.
pub(crate) fn first_difference(own: &[Record], theirs: &[Record]) -> Option<([Record; 2], bool)> {
    let at = |calls: &[Record], sequence: u64| {
        calls.iter().find(|call| call.sequence == sequence).copied()
    };
    let pairs = theirs
        .iter()
        .filter_map(|&theirs| Some([at(own, theirs.sequence)?, theirs]));
    let [first, second] = pairs
        .filter(|[own, theirs]| own != theirs)
        .min_by_key(|[own, _]| own.sequence)?;
    let next = |calls| at(calls, first.sequence + 1).map(|call| call.signature);
    Some((
        [first, second],
        next(own) == Some(second.signature) && next(theirs) == Some(first.signature),
    ))
}
