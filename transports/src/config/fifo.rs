//! The sizes of FIFOs. Those of sends shrink as a job grows, since an all-to-all has some for every peer.

use std::ptr::NonNull;

use roundel_device::arch::cpu::Mapped;
use roundel_device::arch::cpu::fifo::Fifo;
use roundel_device::wire::{Format, Protocol, SLOTS};

use super::Settings;

/// By protocol, the bytes that one rank's sends and receives may take with all its peers of one kind. A host's
/// memory serves many ranks, and its LL carries so little that a page for each peer will do.
const GPU_BUDGETS: [usize; 3] = [256 << 20, 64 << 20, 256 << 20];
const CPU_BUDGETS: [usize; 3] = [64 << 20, 768 << 10, 4 << 20];
/// So few get FIFOs of the size that the settings ask for, whatever that is.
const FEW_PEERS: usize = 7;
/// It takes about so many of a GPU's blocks to fill a NIC.
const CHANNELS_FOR_A_NIC: usize = 4;
/// A longer slot gains less than another channel does.
const AMPLE_SLOT_LEN: usize = 128 << 10;
const SHORTEST_SLOT_LEN: usize = 256;

/// What both ends of a connection must agree on.
#[derive(Clone, Copy, Debug)]
pub struct FifoLayout {
    pub(crate) protocol: Protocol,
    /// The bytes of lines in a slot.
    pub slot_len: u32,
    pub(crate) first_step: u64,
}

impl FifoLayout {
    /// The bytes of the connection.
    pub fn size(self) -> usize {
        Format::connection_len(self.slot_len)
    }

    /// The FIFO, before its first step.
    ///
    /// # Safety
    ///
    /// `start` is the connection's host memory, at a multiple of 8. It outlives the FIFO, which makes one end.
    pub unsafe fn at(self, start: *mut u8) -> Fifo<Mapped> {
        Fifo {
            // SAFETY: passed on from the caller.
            memory: unsafe { Mapped::new(NonNull::new_unchecked(start), self.size()) },
            slot_len: self.slot_len,
            step: self.first_step,
            is_relayed: false,
        }
    }

    /// What a new connection holds; empty for zeros.
    pub(crate) fn initial_bytes(self) -> Vec<u8> {
        if self.first_step == 0 {
            return Vec::new();
        }
        let mut words = vec![0_u64; self.size() / 8];
        // SAFETY: the words are as long as a connection, and outlive this statement.
        unsafe { self.at(words.as_mut_ptr().cast()) }.prepare(self.protocol);
        words.into_iter().flat_map(u64::to_ne_bytes).collect()
    }
}

/// What keeps the memory of an all-to-all within bounds. Each array is by protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendLimits {
    /// The bytes of lines in a slot.
    pub slot_lens: [u32; 3],
    /// The most channels that may be chosen.
    pub channels: [u32; 3],
}

impl Settings {
    /// Those of a send across a network if it `is_far`, and otherwise within a node, of which the largest has `node_len` ranks.
    pub fn send_limits(&self, is_far: bool, node_len: usize) -> SendLimits {
        // Across a network a rank has a FIFO for each direction, and within a node only for what it receives.
        let (peers, ends) = if is_far {
            (self.ranks - 1, 2)
        } else {
            (node_len - 1, 1)
        };
        let shares_budget = !is_far && node_len < self.ranks && self.ranks - 1 > FEW_PEERS;
        let budgets = self.max_blocks.map_or(CPU_BUDGETS, |_| GPU_BUDGETS);
        let limits = [0, 1, 2].map(|protocol| {
            let usual = self.slot_lens[protocol];
            let room = (budgets[protocol] >> usize::from(shares_budget)) / (ends * peers).max(1);
            let fitting = |channels: usize| {
                let len =
                    (room / channels).saturating_sub(Format::connection_len(0)) / SLOTS as usize;
                let grain = if len < 4 << 10 { 128 } else { 1 << 10 };
                (len / grain * grain).max(SHORTEST_SLOT_LEN)
            };
            let longest = match is_far {
                _ if peers <= FEW_PEERS => usize::MAX,
                true => fitting(CHANNELS_FOR_A_NIC).max(fitting(1).min(AMPLE_SLOT_LEN)),
                false => fitting(1),
            };
            let slot_len = longest.min(usual as usize) as u32;
            let channels = match peers <= FEW_PEERS && !shares_budget {
                true => u32::MAX,
                false => (room / Format::connection_len(slot_len)).max(1) as u32,
            };
            (slot_len, channels)
        });
        SendLimits {
            slot_lens: limits.map(|(slot_len, _)| slot_len),
            channels: limits.map(|(_, channels)| channels),
        }
    }
}
