//! Rank 0's list of who has joined. Other ranks ask it again and again until the list is whole.

use crate::connection::Settings;
use crate::control::Answer;
use crate::fault::{ErrorKind, Fault};
use crate::members::Member;

#[derive(Debug)]
pub(crate) struct Roster {
    members: Vec<Option<Member>>,
    /// Rank 0 must stay until every rank has the list.
    informed: Vec<bool>,
}

impl Roster {
    pub fn new(ranks: usize) -> Self {
        Self {
            members: vec![None; ranks],
            informed: vec![false; ranks],
        }
    }

    pub fn join(
        &mut self,
        rank: usize,
        member: Member,
        theirs: &Settings,
        own: &Settings,
    ) -> Result<Answer, Fault> {
        let mismatch = |message| Fault::new(ErrorKind::Mismatch, message);
        if let Some((name, own, theirs)) = own.difference(theirs) {
            return Err(mismatch(format!(
                "ranks disagree on {name}: rank 0 has {own}, and rank {rank} has {theirs}"
            )));
        }
        let seat = self
            .members
            .get_mut(rank)
            .ok_or_else(|| mismatch(format!("there is no rank {rank}")))?;
        if *seat.get_or_insert_with(|| member.clone()) != member {
            return Err(mismatch(format!("two processes claim rank {rank}")));
        }
        let whole = self.members.iter().cloned().collect::<Option<Vec<_>>>();
        Ok(whole.map_or_else(|| Answer::Absent(self.absent()), Answer::Roster))
    }

    pub fn mark_informed(&mut self, rank: usize) {
        self.informed[rank] = true;
    }

    /// The ranks that rank 0 still waits for: those that never came or, if all did, those that lack the list.
    pub fn absent(&self) -> Vec<usize> {
        let ranks = 0..self.members.len();
        if self.members.contains(&None) {
            ranks.filter(|&rank| self.members[rank].is_none()).collect()
        } else {
            ranks
                .filter(|&rank| rank != 0 && !self.informed[rank])
                .collect()
        }
    }
}
