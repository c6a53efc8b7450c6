//! A long wait: looks for a reason why it will never end, warns of it, and ends it at the deadline.

#[cfg(test)]
mod tests;
mod wait_graph;

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use self::wait_graph::WaitGraph;
use super::collnet::ResolvedWaits;
use super::inspect::Finding;
use crate::control::{BRIEFLY, Need, Wait, WaitState};
use crate::fault::{ErrorKind, Fault};
use crate::os::Warnings;
use crate::os::{Moment, lock};
use crate::rank::Handle;

/// Most waits end by themselves before this, and spare their peers a search for a cycle.
const BEFORE_SEARCHING: Duration = Duration::from_millis(200);
/// How long a rank has to answer before it is called silent.
const BEFORE_BLAMING: Duration = Duration::from_millis(500);
/// A rank that is nearer the cause finds it in less.
const LONGEST_SURVEY: Duration = Duration::from_secs(2);

/// One stretch without progress. Peers can see it until it is dropped.
#[derive(Debug)]
pub struct Stall {
    handle: Handle,
    timeout: Duration,
    since: Moment,
    wait_state: WaitState,
    warnings: Warnings,
    /// The waits whose peers were found lost last time. A peer may do its part and leave between a poll and an
    /// inquiry, and word of why it left may be on its way, so it takes two findings.
    suspects: Vec<Wait>,
    next_search: Duration,
    /// Ranks that all waited for each other, when that was first seen.
    cycle: Option<WaitGraph>,
}

impl Stall {
    /// How long to leave between inquiries.
    pub const PAUSE: Duration = Duration::from_millis(100);

    pub(crate) fn new(handle: &Handle, timeout: Duration, since: Moment) -> Self {
        Self {
            handle: handle.clone(),
            timeout,
            since,
            wait_state: WaitState::default(),
            warnings: Warnings::before(timeout),
            suspects: Vec::new(),
            next_search: BEFORE_SEARCHING,
            cycle: None,
        }
    }

    /// Leaves out the warnings that an earlier stall has given, in the first so much of the same wait.
    pub fn warned_until(mut self, waited: Duration) -> Self {
        self.warnings.skip(waited);
        self
    }

    /// Fails if the rank's waits, which it has polled since the last inquiry, can never end or have lasted too long.
    /// `are_all` tells whether nothing else of the rank can move.
    pub fn inquire(&mut self, waits: &[Wait], are_all: bool) -> Result<(), Fault> {
        self.handle.heed_interrupt();
        let waited = self.since.elapsed();
        let patience = match waited < self.timeout {
            true => (waited / 2).clamp(BRIEFLY, BEFORE_BLAMING),
            false => BEFORE_BLAMING,
        };
        let ResolvedWaits { waits, losses } = self.handle.resolve_reducer_waits(waits, patience)?;
        self.publish(&waits, are_all);
        let is_tangled = self.inspect_peers(waited, losses)?;
        if !self.suspects.is_empty() || waits.is_empty() {
            return Ok(());
        }
        if is_tangled && (self.cycle.is_some() || waited >= self.next_search) {
            self.search_for_cycle()?;
        }
        if waited >= self.timeout {
            let cause = self
                .wait_graph(BEFORE_BLAMING, |_| true)?
                .cause(self.handle.0.call_formatter, self.timeout);
            return Err(Fault {
                kind: ErrorKind::Timeout,
                message: cause.message,
                culprit: cause.culprit,
            });
        }
        if let Some(due) = self.warnings.due(waited) {
            let cause = self
                .wait_graph(BEFORE_BLAMING, |_| true)?
                .cause(self.handle.0.call_formatter, due);
            // Every rank of a large job would say much the same.
            if cause.is_adjacent || self.handle.rank() == 0 {
                crate::os::warn(&format!(
                    "{}; the timeout is {:?}",
                    cause.message, self.timeout
                ));
            }
        }
        Ok(())
    }

    /// [`Self::inquire`], for a rank that sees its waits so seldom that a stall may end between two findings. `suspects`
    /// takes the waits whose peers were found lost from one stall to the next.
    pub fn inquire_remembering(
        &mut self,
        waits: &[Wait],
        are_all: bool,
        suspects: &mut Vec<Wait>,
    ) -> Result<(), Fault> {
        self.suspects.clone_from(suspects);
        self.inquire(waits, are_all)?;
        suspects.retain(|wait| !waits.contains(wait));
        suspects.extend(&self.suspects);
        Ok(())
    }

    fn publish(&mut self, waits: &[Wait], are_all: bool) {
        let state = &self.handle.0;
        if self.wait_state.waits != waits || !are_all || state.network.is_in_flight() {
            self.wait_state = WaitState {
                waits: waits.to_vec(),
                number: state.wait_states.fetch_add(1, Relaxed),
                polls: 0,
            };
        }
        self.wait_state.polls += 1;
        *lock(&state.wait_state) = Some(self.wait_state.clone()).filter(|_| !waits.is_empty());
    }

    /// Tells whether a peer waits in another call in a way that could be part of a cycle. Collectives alone cannot
    /// make one, since all ranks number them alike and each has passed the checker. `losses` are those of reducers.
    fn inspect_peers(
        &mut self,
        waited: Duration,
        losses: Vec<(Wait, Fault)>,
    ) -> Result<bool, Fault> {
        let (handle, state) = (&self.handle, &self.handle.0);
        let mut waits = self.wait_state.waits.clone();
        waits.retain(|wait| !state.reducers.has(wait.peer));
        let key = |wait: &Wait| (wait.peer, wait.call.map(|call| call.lane.index(state.rank)));
        waits.sort_by_key(key);
        waits.dedup_by_key(|wait| key(wait));
        // Before asking, since a peer that is leaving stops answering first.
        let breakages = Vec::from_iter(waits.iter().map(|wait| state.network.breakage(wait.peer)));
        // Patience grows with the wait, since this thread may have data to pump.
        let queries = Vec::from_iter(waits.iter().map(|wait| {
            let patience = (waited / 2).clamp(BRIEFLY, handle.briefly(wait.peer));
            handle.inspection(wait.peer, wait.call.as_ref(), patience)
        }));
        let findings = handle.inspect(&queries, || true)?;
        let (suspects, mut is_tangled) = (std::mem::take(&mut self.suspects), false);
        for ((wait, finding), breakage) in waits.into_iter().zip(findings).zip(breakages) {
            let loss = match (finding, wait.call) {
                (Finding::Gone, _) => {
                    handle.compare_with_leavers()?;
                    // The system goes on sending for a process that has exited.
                    let is_arriving =
                        wait.need == Need::Data && state.network.is_arriving(wait.peer);
                    (!is_arriving).then(|| Fault::peer_lost(state.rank, wait.peer))
                }
                (Finding::Status(status), call) if status.is_shrinking => {
                    handle.compare(wait.peer, &status.calls, call.as_ref())?;
                    Some(Fault::shrinking(wait.peer))
                }
                (Finding::Status(status), Some(call)) => {
                    handle.compare(wait.peer, &status.calls, Some(&call))?;
                    // The dead rank cannot have finished a call that needs a rank which has not begun it.
                    if let Some(&dead) = state.dead.get()
                        && state.call_formatter.needs_all(&call)
                        && !status.has_begun(&call)
                    {
                        return Err(Fault::peer_lost(state.rank, dead));
                    }
                    is_tangled |= status.wait_state.is_some_and(|theirs| {
                        !theirs.is_in(&call)
                            && theirs.waits.iter().chain([&wait]).any(Wait::is_of_a_pair)
                    });
                    breakage
                }
                (Finding::Status(status), None) => handle
                    .compare(wait.peer, &status.calls, None)
                    .map(|()| breakage)?,
                (Finding::Silent, _) => breakage,
            };
            match loss {
                Some(fault) if suspects.contains(&wait) => return Err(fault),
                Some(_) => self.suspects.push(wait),
                None => {}
            }
        }
        for (wait, fault) in losses {
            if suspects.contains(&wait) {
                return Err(fault);
            }
            self.suspects.push(wait);
        }
        Ok(is_tangled)
    }

    fn search_for_cycle(&mut self) -> Result<(), Fault> {
        let started = Moment::now();
        let wait_graph = self.wait_graph(BRIEFLY, WaitGraph::all_wait)?;
        self.next_search = self.since.elapsed() + BEFORE_SEARCHING + 4 * started.elapsed();
        match self
            .cycle
            .take()
            .filter(|cycle| wait_graph.is_same_as(cycle))
        {
            Some(cycle) if wait_graph.has_outlasted(&cycle) => {
                return Err(Fault::new(
                    ErrorKind::Mismatch,
                    wait_graph.cycle(self.handle.0.call_formatter),
                ));
            }
            earlier => self.cycle = earlier.or(Some(wait_graph).filter(WaitGraph::is_closed)),
        }
        Ok(())
    }

    /// Follows the waits from rank to rank, for as long as it `is_useful`.
    fn wait_graph(
        &self,
        patience: Duration,
        is_useful: impl Fn(&WaitGraph) -> bool,
    ) -> Result<WaitGraph, Fault> {
        let (handle, started) = (&self.handle, Moment::now());
        let mut wait_graph = WaitGraph::new(handle.rank(), self.wait_state.clone());
        let reducers = &handle.0.reducers;
        wait_graph.reducers = reducers.names();
        while is_useful(&wait_graph)
            && started.elapsed() < LONGEST_SURVEY
            && wait_graph.extend(|waits| {
                let inspection = |wait: &Wait| {
                    handle.inspection(
                        wait.peer,
                        wait.call.as_ref(),
                        patience.max(handle.briefly(wait.peer)),
                    )
                };
                let of_ranks = waits.iter().filter(|wait| !reducers.has(wait.peer));
                let queries = Vec::from_iter(of_ranks.map(inspection));
                let mut of_ranks = handle.inspect(&queries, || true)?.into_iter();
                let mut of_reducers = handle.inspect_reducers(waits, patience)?.into_iter();
                let finding = |wait: &Wait| match reducers.has(wait.peer) {
                    true => of_reducers.next(),
                    false => of_ranks.next(),
                };
                Ok(waits.iter().filter_map(finding).collect())
            })?
        {}
        Ok(wait_graph)
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        // A GPU's rank can have two: its kernels', and its own thread's.
        lock(&self.handle.0.wait_state)
            .take_if(|shown| self.wait_state.polls > 0 && shown.number == self.wait_state.number);
    }
}
