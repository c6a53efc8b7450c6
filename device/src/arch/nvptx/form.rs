//! A [`Primitive`] in one register.

use super::ptx;
use super::reduction::Reduction;
use super::work::{Fields, field};
use crate::schedule::{Buffer, Inbound, Outbound, Primitive};

#[derive(Clone, Copy)]
pub struct Form(u32);

impl Form {
    pub const WRITTEN: Self = Self(1 << 6);
    pub const READ: Self = Self(1 << 7);
    pub const WRITE: Self = Self(1 << 8);
    pub const OFFER: Self = Self(1 << 9);
    pub const WIDE: Self = Self(1 << 10);
    /// It reads the accumulator.
    pub const RESUMES: Self = Self(1 << 11);
    /// It writes the accumulator.
    pub const SUSPENDS: Self = Self(1 << 12);
    /// It reads the switch's fold.
    pub const PULLS: Self = Self(1 << 13);
    /// It writes to all the ranks behind the switch.
    pub const CASTS: Self = Self(1 << 14);
    /// What its target holds is an operand.
    pub const HELD: Self = Self(1 << 15);
    /// The first bit of its turn. The language allows a pass fewer primitives than the rest can count.
    const TURN: u32 = 16;

    #[inline(always)]
    pub const fn source(buffer: Buffer) -> Self {
        match buffer {
            Buffer::Accumulator => Self::RESUMES,
            _ => Self(1 << buffer as u32),
        }
    }

    #[inline(always)]
    pub const fn target(buffer: Buffer) -> Self {
        match buffer {
            Buffer::Accumulator => Self::SUSPENDS,
            _ => Self(8 << buffer as u32),
        }
    }

    #[inline(always)]
    pub fn of(primitive: Primitive) -> Self {
        let only = |condition: bool, part: Self| if condition { part.0 } else { 0 };
        Self(
            primitive.source.map_or(0, |buffer| Self::source(buffer).0)
                | primitive.target.map_or(0, |buffer| Self::target(buffer).0)
                | only(primitive.inbound == Some(Inbound::Written), Self::WRITTEN)
                | only(primitive.inbound == Some(Inbound::Read), Self::READ)
                | only(primitive.inbound == Some(Inbound::Held), Self::HELD)
                | only(primitive.outbound == Some(Outbound::Write), Self::WRITE)
                | only(primitive.outbound == Some(Outbound::Offer), Self::OFFER)
                | only(primitive.wide, Self::WIDE),
        )
    }

    /// With its place among its role's primitives in a pass, which `issued` counts. Only weights need that.
    #[inline(always)]
    pub fn in_turn<R: Reduction>(self, issued: &mut u32) -> Self {
        if R::MOST_PAIRS == 0 {
            return self;
        }
        *issued += 1;
        Self(self.0 | (*issued - 1) << Self::TURN)
    }

    #[inline(always)]
    pub fn turn(self) -> u32 {
        self.0 >> Self::TURN
    }

    /// As [`ptx::afresh`].
    #[inline(always)]
    pub fn afresh(self) -> Self {
        Self(ptx::afresh(self.0))
    }

    /// Whether it has a target other than the accumulator.
    #[inline(always)]
    pub fn has_target(self) -> bool {
        self.has(Self(0b111 << 3))
    }

    #[inline(always)]
    pub fn with_if(self, condition: bool, part: Self) -> Self {
        Self(self.0 | if condition { part.0 } else { 0 })
    }

    #[inline(always)]
    pub fn has(self, part: Self) -> bool {
        self.0 & part.0 != 0
    }

    /// Whether it has a local operand other than the accumulator.
    #[inline(always)]
    pub fn has_source(self) -> bool {
        self.has(Self(0b111))
    }

    /// Whether the rank's scale factor applies to the local operand, in the current work.
    #[inline(always)]
    pub fn is_scaled(self, work: impl Fields) -> bool {
        self.has(Self::source(Buffer::Input)) & field!(work, work.arithmetic.scaled)
    }
}
