//! A rank's recent calls, kept so that a peer that is stuck can compare them with its own.

use serde::{Deserialize, Serialize};

const KEPT: usize = 128;

/// A stream of calls that two or more ranks must issue in the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Lane {
    /// The communicator's collectives.
    Collectives,
    /// The sends from one rank to another.
    Pair {
        /// The rank that sends.
        sender: u32,
        /// The rank that receives.
        receiver: u32,
    },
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

#[derive(Debug)]
pub(crate) struct History {
    records: Box<[Option<Record>; KEPT]>,
    next: usize,
}

impl Default for History {
    fn default() -> Self {
        Self {
            records: Box::new([None; KEPT]),
            next: 0,
        }
    }
}

impl History {
    #[inline]
    pub fn push(&mut self, record: Record) {
        self.records[self.next % KEPT] = Some(record);
        self.next = self.next.wrapping_add(1);
    }

    pub fn of_lane(&self, lane: Lane) -> Vec<Record> {
        self.records
            .iter()
            .flatten()
            .copied()
            .filter(|record| record.lane == lane)
            .collect()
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
