//! What every transport makes: one end of a one-way FIFO, with a [`Relay`] if the other end is across a network.

mod relay;
mod relayed;

use roundel_device::launch::MAX_CHANNELS;
use roundel_device::wire::{FIRST_SLOT, Protocol, mailbox};
use serde::{Deserialize, Serialize};

pub(crate) use self::relay::{Relay, Staging};
pub use self::relayed::{Pumped, Relayed};
use crate::config::FifoLayout;
use crate::job::members::Members;
use crate::local::memory::Allocation;

/// One end of a connection, as its kernel sees it.
#[derive(Clone, Debug)]
pub struct Connection {
    /// Laid out as a connection, perhaps without the slots.
    pub start: Allocation,
    /// The first slot.
    pub slots: Allocation,
    /// What moves its data, if the other end is across a network.
    pub relay: Option<Relayed>,
}

impl From<Allocation> for Connection {
    fn from(start: Allocation) -> Self {
        Self {
            slots: start.after(FIRST_SLOT),
            start,
            relay: None,
        }
    }
}

/// Which of the connections between two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ConnectionKey {
    /// Sends and receives are ordered per pair, not with the collectives, so they have FIFOs of their own.
    pub point_to_point: bool,
    /// The channel.
    pub channel: u32,
    /// The protocol.
    pub protocol: Protocol,
}

impl ConnectionKey {
    /// No FIFO, but the memory in which the sender's blocks write their [mailboxes](mailbox) to the receiver's: one for each
    /// channel of the collectives, and of the sends each way.
    pub const MAILBOXES: Self = Self {
        point_to_point: false,
        channel: u32::MAX,
        protocol: Protocol::Simple,
    };

    /// That of this connection between two ranks, or a rank and a reducer.
    pub fn fifo(self, members: &Members, ends: [usize; 2]) -> FifoLayout {
        let mut fifo = members.settings().fifo(self.protocol);
        if self.point_to_point {
            fifo.slot_len = members.send_limits(ends).slot_lens[self.protocol as usize];
        }
        fifo
    }

    /// The bytes of its memory.
    pub fn len(self, members: &Members, ends: [usize; 2]) -> usize {
        match self {
            Self::MAILBOXES => 3 * MAX_CHANNELS * mailbox::LEN,
            _ => self.fifo(members, ends).size(),
        }
    }

    /// What that memory starts with; empty for zeros.
    pub(crate) fn initial_bytes(self, members: &Members, ends: [usize; 2]) -> Vec<u8> {
        match self {
            Self::MAILBOXES => Vec::new(),
            _ => self.fifo(members, ends).initial_bytes(),
        }
    }
}
