//! Who has joined, as rank 0 knows it; and who has yet to learn that from this rank.
//!
//! The roster is as long as the job, so rank 0 does not send it to all. It spreads down a tree.

use std::collections::BTreeSet;

use super::member::Member;
use crate::config::Settings;
use crate::fault::{ErrorKind, Fault};

const FAN_OUT: usize = 8;
/// The most ranks that an error names.
const MOST_NAMED: usize = 16;

pub(crate) fn name_ranks(ranks: &[usize]) -> String {
    let named = Vec::from_iter(
        ranks
            .iter()
            .take(MOST_NAMED)
            .map(|rank| format!("rank {rank}")),
    );
    named.join(", ")
        + if ranks.len() > MOST_NAMED {
            " and others"
        } else {
            ""
        }
}

pub(crate) fn claimed_twice(rank: usize) -> Fault {
    Fault::new(
        ErrorKind::Mismatch,
        format!("two processes claim rank {rank}"),
    )
    .blaming(rank)
}

pub(crate) fn parent(rank: usize) -> usize {
    rank.saturating_sub(1) / FAN_OUT
}

#[derive(Debug)]
pub(crate) struct Roster {
    /// Empty but at rank 0, as are the next two.
    members: Vec<Option<Member>>,
    missing: BTreeSet<usize>,
    /// Those that have not been told their parent.
    undirected: BTreeSet<usize>,
    /// Those that have asked since [`Self::take_quiet`].
    heard: BTreeSet<usize>,
    /// The children that have not had the roster.
    unserved: BTreeSet<usize>,
}

impl Roster {
    pub(crate) fn new(rank: usize, ranks: usize) -> Self {
        let known = if rank == 0 { ranks } else { 0 };
        Self {
            members: vec![None; known],
            missing: (0..known).collect(),
            undirected: (1..known).collect(),
            heard: BTreeSet::new(),
            unserved: (rank * FAN_OUT + 1..ranks).take(FAN_OUT).collect(),
        }
    }

    pub(crate) fn join(
        &mut self,
        rank: usize,
        member: Member,
        theirs: &Settings,
        own: &Settings,
    ) -> Result<(), Fault> {
        let mismatch = |message| Fault::new(ErrorKind::Mismatch, message);
        if let Some((name, own, theirs)) = own.difference(theirs) {
            return Err(mismatch(format!(
                "ranks disagree on {name}: rank 0 has {own}, and rank {rank} has {theirs}"
            )));
        }
        let entry = self
            .members
            .get_mut(rank)
            .ok_or_else(|| mismatch(format!("there is no rank {rank}")))?;
        if *entry.get_or_insert_with(|| member.clone()) != member {
            return Err(claimed_twice(rank));
        }
        self.missing.remove(&rank);
        self.heard.insert(rank);
        Ok(())
    }

    /// One member, once all have joined.
    pub(crate) fn whole(&self, rank: usize) -> Option<&Member> {
        self.members
            .get(rank)?
            .as_ref()
            .filter(|_| self.missing.is_empty())
    }

    /// Every member, once all have joined.
    pub(crate) fn all(&self) -> Option<Vec<Member>> {
        (0..self.members.len())
            .map(|rank| self.whole(rank).cloned())
            .collect()
    }

    /// The ranks that have joined and should still be asking, but have not since the last time.
    pub(crate) fn take_quiet(&mut self) -> Vec<usize> {
        let heard = std::mem::take(&mut self.heard);
        let joined = self.undirected.difference(&self.missing);
        joined
            .filter(|rank| !heard.contains(rank))
            .copied()
            .collect()
    }

    /// The children that have yet to have the roster.
    pub(crate) fn unserved(&self) -> Vec<usize> {
        self.unserved.iter().copied().collect()
    }

    pub(crate) fn awaits(&self, rank: usize) -> bool {
        self.undirected.contains(&rank) || self.unserved.contains(&rank)
    }

    pub(crate) fn mark_directed(&mut self, rank: usize) {
        self.undirected.remove(&rank);
    }

    pub(crate) fn mark_served(&mut self, rank: usize) {
        self.unserved.remove(&rank);
    }

    /// The first ranks for which this one must stay, with one more than is named if there are more.
    pub(crate) fn absent(&self) -> Vec<usize> {
        let awaited = [&self.missing, &self.undirected, &self.unserved]
            .into_iter()
            .find(|ranks| !ranks.is_empty());
        awaited
            .into_iter()
            .flatten()
            .copied()
            .take(MOST_NAMED + 1)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_roster_reaches_every_rank_in_logarithmic_rounds() {
        for (ranks, rounds) in [(2, 1), (9, 1), (128, 3), (4096, 4)] {
            let depth = |rank| {
                std::iter::successors(Some(rank), |&rank| (rank > 0).then(|| parent(rank))).count()
                    - 1
            };
            assert_eq!((0..ranks).map(depth).max(), Some(rounds));
            let serves = |rank| {
                Roster::new(rank, ranks)
                    .unserved
                    .into_iter()
                    .map(move |child| (child, rank))
            };
            assert!(
                (0..ranks)
                    .flat_map(serves)
                    .eq((1..ranks).map(|rank| (rank, parent(rank))))
            );
        }
    }
}
