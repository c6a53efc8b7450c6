//! How a block's warps divide among a rank's roles.

use super::block::Here;
use super::ptx::{self, WARP};
use crate::schedule::{MAX_ROLES, Schedule};

/// The fewest warps of a team.
const SMALLEST: u32 = 2;

/// The warps that run one role. The first is its keeper, and the others are its workers.
#[derive(Clone, Copy)]
pub struct Team {
    pub role: u32,
    /// This thread's number within the team.
    pub thread: u32,
    pub threads: u32,
}

impl Team {
    /// This thread's team, unless there are too few warps. Spare warps go by weight.
    #[inline(always)]
    pub fn join<S: Schedule>() -> Option<Self> {
        let (thread, threads) = (ptx::thread(), ptx::threads());
        let mut team = Self {
            role: 0,
            thread,
            threads,
        };
        if S::ROLES == 1 {
            return (threads >= SMALLEST * WARP).then_some(team);
        }
        let shares = S::shares(&Here);
        let (mut roles, mut total) = (0, 0);
        unroll!(role < MAX_ROLES, {
            roles += u32::from(shares[role] > 0);
            total += shares[role];
        });
        let spare = (threads / WARP).checked_sub(SMALLEST * roles)?;
        let (mut end, mut roles, mut weight) = (0, 0, 0);
        unroll!(role < S::ROLES, {
            roles += u32::from(shares[role] > 0);
            weight += shares[role];
            let start = end;
            end = (SMALLEST * roles + spare * weight / total.max(1)) * WARP;
            if (start..end).contains(&thread) {
                team = Self {
                    role: role as u32,
                    thread: thread - start,
                    threads: end - start,
                };
            }
        });
        Some(team)
    }

    /// Meets the team at its own barrier, and tells whether any of it brought `true`.
    #[inline(always)]
    pub fn any(self, value: bool) -> bool {
        ptx::barrier_any(1 + self.role, self.threads, value)
    }
}

/// Meets the whole block, and tells whether any of it brought `true`.
#[inline(always)]
pub fn any_in_block(value: bool) -> bool {
    ptx::barrier_any(0, ptx::threads(), value)
}
