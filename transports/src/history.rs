//! A rank's recent calls, kept so that a peer that is stuck can compare them with its own.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use serde::{Deserialize, Serialize};

const KEPT: usize = 128;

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
    entries: Box<[Entry; KEPT]>,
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

impl Default for History {
    fn default() -> Self {
        Self {
            entries: Box::new(std::array::from_fn(|_| Entry::default())),
            count: AtomicU64::new(0),
        }
    }
}

impl History {
    /// One thread at a time may call this.
    #[inline]
    pub fn push(&self, record: &Record) {
        let count = self.count.load(Relaxed) + 1;
        self.count.store(count, Relaxed);
        let (entry, [a, b, c, d]) = (&self.entries[count as usize % KEPT], record.signature);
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
    }

    pub fn of_lane(&self, lane: Lane) -> Vec<Record> {
        let read = |entry: &Entry| {
            let stamp = entry.stamp.load(Acquire);
            let [lane_word, sequence, signature @ ..] =
                entry.words.each_ref().map(|word| word.load(Relaxed));
            fence(Acquire);
            let is_whole = stamp != 0 && entry.stamp.load(Relaxed) == stamp;
            (is_whole && lane_word == lane.0).then_some(Record {
                lane,
                sequence,
                signature,
            })
        };
        self.entries.iter().filter_map(read).collect()
    }
}

/// The earliest call that two ranks both remember, and made differently.
pub(crate) fn first_difference(own: &[Record], theirs: &[Record]) -> Option<[Record; 2]> {
    let rival = |own: &Record| {
        theirs
            .iter()
            .find(|theirs| theirs.sequence == own.sequence && *theirs != own)
    };
    own.iter()
        .filter_map(|own| Some([*own, *rival(own)?]))
        .min_by_key(|[own, _]| own.sequence)
}
