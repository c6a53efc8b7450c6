//! Marks the sends of a gather, scatter or all-to-all, so that they match only those of the same call.

use roundel_transports::Record;

use crate::Call;
use crate::call::Operation;
use crate::signature::Signature;

/// By the number in a signature, less one.
pub(crate) const KINDS: [&str; 3] = ["all_to_all", "gather", "scatter"];

/// Counts a rank's exchanges. Those of a group that is refused do not count.
#[derive(Default)]
pub(crate) struct Exchanges {
    started: u32,
    prepared: u32,
}

/// Which call a request is part of.
#[derive(Clone, Copy)]
pub(crate) struct Mark {
    kind: u8,
    root: usize,
    number: u32,
}

impl Exchanges {
    /// Stands for an exchange among the collectives, where ranks compare their calls even if they only send.
    pub fn placeholder() -> Call<'static> {
        Call::all_gather::<u8>(&[], &mut [])
    }

    #[inline(always)]
    pub fn mark(&mut self, call: &Call<'_>) -> Option<Mark> {
        let (kind, root) = match call.operation {
            Operation::AllToAll { .. } => (1, 0),
            Operation::Gather { root, .. } => (2, root),
            Operation::Scatter { root, .. } => (3, root),
            _ => return None,
        };
        self.prepared = self.prepared.wrapping_add(1);
        Some(Mark {
            kind,
            root,
            number: self.prepared,
        })
    }

    #[inline(always)]
    pub fn forget_unstarted(&mut self) {
        self.prepared = self.started;
    }

    #[inline(always)]
    pub fn start(&mut self) {
        self.started = self.prepared;
    }
}

impl Mark {
    /// Gives the new hash of the signature.
    pub fn put_on(self, record: &mut Record) -> u64 {
        let signature = Signature(record.signature).of_exchange(self.kind, self.root, self.number);
        record.signature = signature.0;
        signature.hash()
    }
}
