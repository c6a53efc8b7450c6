//! How the ranks of a one-sided schedule find each other's buffers, with no word between their hosts.
//!
//! A plan cannot depend on whose buffers are registered. So each block tells its peers' blocks, through their
//! [mailboxes](crate::wire::mailbox), what its rank lends. If all lend, they read and write each other's buffers. If any
//! declines, they all use the FIFOs, and the one that declines waits for nobody.

use super::MAX_CHANNELS;

/// The most ranks that can meet: a lane of a warp tends each.
pub const MAX_RANKS: usize = 32;
/// Where a lane's [`PeerInfo`]s start, from its [sequence numbers](super::Routes::sequences): one for each rank of each channel.
pub const PEER_INFOS: usize = MAX_CHANNELS * size_of::<u64>();
/// Where a rank's guards start, from its latch. A guard is a byte that the host makes nonzero when a captured buffer is
/// no longer lent, so that replays decline. The first stays zero.
pub const GUARDS: usize = 128;
/// How many guards there are.
pub const GUARD_COUNT: usize = 4096;
/// The most blocks that move data through the switch. It does the folding and the copying, so these fill the link.
pub const MULTICAST_BLOCKS: u32 = 16;

/// What a block knows of one rank.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, align(16))]
pub struct PeerInfo {
    /// The mailbox in which that rank writes to this one.
    pub inbox: u64,
    /// The one in which this rank writes to it.
    pub outbox: u64,
    /// Where that rank's window is mapped. In this rank's own peer info, the multicast address of all their windows.
    pub window: u64,
    /// How often the block has met it.
    pub count: u64,
}

/// What a rank lends for one call.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs, reason = "they are the call's buffers")]
pub struct Loan {
    pub input: Lent,
    pub output: Lent,
}

impl Loan {
    /// That of a rank that declines.
    pub const DECLINED: Self = Self {
        input: Lent::NOTHING,
        output: Lent::NOTHING,
    };
}

/// How peers reach one buffer, which starts at a multiple of 16.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Lent(pub(crate) u64);

impl Lent {
    /// They cannot, so the rank declines.
    pub(crate) const NOTHING: Self = Self(0);
    /// They have no need to.
    pub const UNUSED: Self = Self(8);

    const ANYWHERE: u64 = 1;
    const IN_WINDOW: u64 = 2;
    const BOUND: u64 = 4;
    const GUARD: u32 = 48;

    /// At the address that the rank itself uses.
    pub const fn at(address: u64) -> Self {
        Self(address | Self::ANYWHERE)
    }

    /// At an offset in the rank's window, for as long as a guard is zero. The switch reaches it too if it `is_bound`.
    pub const fn in_window(offset: u64, is_bound: bool, guard: u16) -> Self {
        Self(
            (guard as u64) << Self::GUARD
                | offset
                | Self::IN_WINDOW
                | if is_bound { Self::BOUND } else { 0 },
        )
    }
}

#[cfg(target_arch = "nvptx64")]
impl Lent {
    /// The same without its guard, and that guard.
    #[inline(always)]
    pub(crate) fn unguarded(self) -> (Self, u64) {
        let guard = if self.0 & Self::IN_WINDOW == 0 {
            0
        } else {
            self.0 >> Self::GUARD
        };
        (Self(self.0 ^ guard << Self::GUARD), guard)
    }

    /// Whether the switch reaches it, or need not.
    #[inline(always)]
    pub(crate) fn suits_switch(self) -> bool {
        self.0 & (Self::BOUND | Self::UNUSED.0) != 0
    }

    /// Its address, given that of its rank's window. It must have no guard.
    #[inline(always)]
    pub(crate) fn locate(self, window: u64) -> u64 {
        (self.0 & !15)
            + if self.0 & Self::IN_WINDOW == 0 {
                0
            } else {
                window
            }
    }
}
