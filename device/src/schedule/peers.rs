//! Whom a primitive receives from, or sends to.

use super::{MAX_FAN, Place};
use crate::integer::wrap;

/// What lies at the other end of a connection.
///
/// A rank tells its connections apart by a *peer number*. A rank's is the rank, and the others follow the ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    /// This rank.
    Rank(i32),
    /// The network, which folds.
    Network,
    /// The switch, whose folds this rank reads and whose multicasts it writes.
    Switch,
    /// The switch, on the way to or from the rank with this local rank.
    SwitchOf(i32),
    /// This rank, over a second connection.
    Second(i32),
}

impl Peer {
    const FIRST_SWITCH_OF: i32 = 2;
    const FIRST_SECOND: i32 = Self::FIRST_SWITCH_OF + MAX_FAN as i32;

    /// [`Self::SwitchOf`] a local rank that wraps.
    #[inline(always)]
    pub fn switch_of(at: &impl Place, local_rank: i32) -> Self {
        Self::SwitchOf(wrap(local_rank, at.local_len()))
    }

    /// Its number, among `len` ranks.
    #[inline(always)]
    pub const fn number(self, len: i32) -> i32 {
        match self {
            Self::Rank(rank) => rank,
            Self::Network => len,
            Self::Switch => len + 1,
            Self::SwitchOf(local) => len + Self::FIRST_SWITCH_OF + local,
            Self::Second(rank) => len + Self::FIRST_SECOND + rank,
        }
    }

    /// The one with a number.
    #[inline(always)]
    pub const fn numbered(number: i32, len: i32) -> Self {
        match number - len {
            ..0 => Self::Rank(number),
            0 => Self::Network,
            1 => Self::Switch,
            past @ Self::FIRST_SECOND.. => Self::Second(past - Self::FIRST_SECOND),
            past => Self::SwitchOf(past - Self::FIRST_SWITCH_OF),
        }
    }

    /// Whether a rank's own operand comes before this peer's in a fold.
    #[inline(always)]
    pub const fn follows(self, rank: i32) -> bool {
        match self {
            Self::Rank(peer) | Self::Second(peer) => peer > rank,
            _ => true,
        }
    }
}

/// An ordered list of ranks.
pub trait Peers: Copy {
    /// A bound on [`Self::count`] that lets a kernel unroll, or drop, its loop over peers.
    const MOST: usize;
    /// Whether no rank among them needs to be wrapped.
    const IS_IN_RANGE: bool = false;
    /// Whether they are all the other ranks, ascending.
    const ARE_OTHERS: bool = false;

    /// How many there are.
    fn count(self) -> i32;

    /// The rank at an index below the count.
    fn get(self, index: i32) -> i32;

    /// The peer at such an index, given how to wrap a rank.
    #[inline(always)]
    fn peer(self, index: i32, wrapped: impl Fn(i32) -> i32) -> Peer {
        Peer::Rank(wrapped(self.get(index)))
    }
}

impl<const N: usize> Peers for [i32; N] {
    const MOST: usize = N;

    #[inline(always)]
    fn count(self) -> i32 {
        N as i32
    }

    #[inline(always)]
    fn get(self, index: i32) -> i32 {
        // Indexing by a variable would put the array on the GPU's stack.
        let mut found = 0;
        let mut place = 0;
        while place < N {
            if place == 0 || place as i32 == index {
                found = self[place];
            }
            place += 1;
        }
        found
    }
}

/// The ranks from the first up to, but without, the second.
#[derive(Clone, Copy)]
pub struct Between(pub i32, pub i32);

impl Peers for Between {
    const MOST: usize = MAX_FAN;

    #[inline(always)]
    fn count(self) -> i32 {
        (self.1 - self.0).max(0)
    }

    #[inline(always)]
    fn get(self, index: i32) -> i32 {
        self.0 + index
    }
}

/// A rank's children in the tree.
pub struct Children<'a, P>(pub &'a P);

/// Deriving these would ask the same of the place.
macro_rules! copy {
    ($($name:ident)*) => {$(
        impl<P> Clone for $name<'_, P> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<P> Copy for $name<'_, P> {}
    )*};
}

copy!(Children Local Rail);

impl<P: Place> Peers for Children<'_, P> {
    /// Two nodes below, and the next rank of its own node.
    const MOST: usize = 3;
    const IS_IN_RANGE: bool = true;

    #[inline(always)]
    fn count(self) -> i32 {
        self.0.child_count()
    }

    #[inline(always)]
    fn get(self, index: i32) -> i32 {
        self.0.child(index)
    }
}

/// Every rank but one, ascending.
#[derive(Clone, Copy)]
pub struct Others {
    rank: i32,
    len: i32,
}

impl Others {
    /// The ranks other than this one.
    #[inline(always)]
    pub fn of(at: &impl Place) -> Self {
        Self {
            rank: at.rank(),
            len: at.len(),
        }
    }
}

impl Peers for Others {
    const MOST: usize = MAX_FAN;
    const ARE_OTHERS: bool = true;
    const IS_IN_RANGE: bool = true;

    #[inline(always)]
    fn count(self) -> i32 {
        self.len - 1
    }

    #[inline(always)]
    fn get(self, index: i32) -> i32 {
        index + i32::from(index >= self.rank)
    }
}

/// The ranks of a range but the one within it, ascending.
#[derive(Clone, Copy)]
pub struct Around(pub i32, pub Between);

impl Peers for Around {
    const MOST: usize = MAX_FAN;
    const IS_IN_RANGE: bool = true;

    #[inline(always)]
    fn count(self) -> i32 {
        self.1.count() - 1
    }

    #[inline(always)]
    fn get(self, index: i32) -> i32 {
        let rank = self.1.get(index);
        rank + i32::from(rank >= self.0)
    }
}

/// The ranks of this node whose local ranks, which wrap, are in a range.
pub struct Local<'a, P>(pub &'a P, pub Between);

impl<P: Place> Peers for Local<'_, P> {
    const MOST: usize = MAX_FAN;
    const IS_IN_RANGE: bool = true;

    #[inline(always)]
    fn count(self) -> i32 {
        self.1.count()
    }

    #[inline(always)]
    fn get(self, index: i32) -> i32 {
        self.0.rank_of(self.0.node(), self.1.get(index))
    }
}

/// On each node of a range, which wraps, the rank with this one's local rank.
pub struct Rail<'a, P>(pub &'a P, pub Between);

impl<P: Place> Peers for Rail<'_, P> {
    const MOST: usize = MAX_FAN;
    const IS_IN_RANGE: bool = true;

    #[inline(always)]
    fn count(self) -> i32 {
        self.1.count()
    }

    #[inline(always)]
    fn get(self, index: i32) -> i32 {
        self.0.rank_of(self.1.get(index), self.0.local_rank())
    }
}

/// The same ranks, over second connections.
#[derive(Clone, Copy)]
pub struct Second<P>(pub P);

impl<P: Peers> Peers for Second<P> {
    const MOST: usize = P::MOST;
    const IS_IN_RANGE: bool = P::IS_IN_RANGE;

    #[inline(always)]
    fn count(self) -> i32 {
        self.0.count()
    }

    #[inline(always)]
    fn get(self, index: i32) -> i32 {
        self.0.get(index)
    }

    #[inline(always)]
    fn peer(self, index: i32, wrapped: impl Fn(i32) -> i32) -> Peer {
        Peer::Second(wrapped(self.get(index)))
    }
}

/// The network or the switch.
impl Peers for Peer {
    const MOST: usize = 1;

    #[inline(always)]
    fn count(self) -> i32 {
        1
    }

    #[inline(always)]
    fn get(self, _: i32) -> i32 {
        0
    }

    #[inline(always)]
    fn peer(self, _: i32, _: impl Fn(i32) -> i32) -> Peer {
        self
    }
}
