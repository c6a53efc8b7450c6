//! The long waits of a rank's kernels. A kernel that still waits writes its word again, each time after polling afresh.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use roundel_device::launch::{Cause, Report, Status};
use roundel_transports::{Endpoint, Fault, Moment, Need, Stall, Wait};

/// A wait that has not shown itself for so long has ended, or else its kernel gets little time. No more of a gap than this
/// counts towards the timeout, since a graph's later replay could by chance show the same word.
const LONGEST_GAP: Duration = Duration::from_secs(2);
/// Waits are forgotten only when there are more than this. A rank that is stuck makes no new ones, so it reaches its
/// deadline however seldom they show.
const MOST_REMEMBERED: usize = 1024;
/// A wait that has shown itself more lately than this may be a sign of progress.
const RECENT: Duration = Duration::from_millis(300);
/// A kernel that was not running may not have seen what a peer has sent. So a wait must show itself this often before
/// each inquiry.
const SIGHTINGS_TO_INQUIRE: u32 = 5;
/// Only an inquiry that covers all of a rank's waits can find a cycle. So the oldest wait shows itself up to this often
/// while the others catch up.
const SIGHTINGS_TO_GO_ALONE: u32 = 3 * SIGHTINGS_TO_INQUIRE;

/// A wait's word, and the label of its call.
type WaitId = (u64, u64);

struct Sighted {
    report: Report,
    label: u64,
    since: Moment,
    last_seen: Moment,
    sightings: u32,
    /// How long it had lasted when it was last the oldest of an inquiry.
    inquired_until: Duration,
}

#[derive(Default)]
pub(super) struct Waits {
    all: BTreeMap<WaitId, Sighted>,
    /// That of the oldest wait, with the time of the last inquiry.
    stall: Option<(WaitId, Stall, Moment)>,
    /// The waits whose peers have been found lost once. A kernel that gets little time shows them again only in a later stall.
    suspects: Vec<Wait>,
}

impl Waits {
    /// Looks for a reason why one of them will never end.
    pub(super) fn survey(&mut self, status: &Status, endpoint: &Endpoint) -> Result<(), Fault> {
        let now = Moment::now();
        self.sight(status, now);
        self.forget(now);
        self.stall.take_if(|(id, ..)| {
            self.all
                .get(id)
                .is_none_or(|wait| now - wait.last_seen > RECENT + Stall::PAUSE)
        });
        let is_steady = |wait: &Sighted| {
            wait.sightings >= SIGHTINGS_TO_INQUIRE && now - wait.last_seen < RECENT
        };
        let steady = self.all.iter().filter(|(_, wait)| is_steady(wait));
        let Some((&oldest, since)) = steady
            .clone()
            .map(|(id, wait)| (id, wait.since))
            .min_by_key(|&(_, since)| since)
        else {
            return Ok(());
        };
        let is_early = |(id, _, last): &(WaitId, Stall, Moment)| {
            now - *last < Stall::PAUSE || !is_steady(&self.all[id])
        };
        let are_all = self
            .all
            .values()
            .all(|wait| is_steady(wait) || now - wait.last_seen >= RECENT);
        let others_lag = !are_all && self.all[&oldest].sightings < SIGHTINGS_TO_GO_ALONE;
        if others_lag || self.stall.as_ref().is_some_and(is_early) {
            return Ok(());
        }
        let waits = steady.map(|(_, wait)| wait.describe(endpoint));
        // Through the switch, one role may wait for another of its own rank, whose wait then says why.
        let waits = Vec::from_iter(waits.filter(|wait| wait.peer != endpoint.handle().rank()));
        let (id, stall, last) = self.stall.get_or_insert_with(|| {
            let inquired_until = self.all[&oldest].inquired_until;
            (
                oldest,
                endpoint.stall(since).warned_until(inquired_until),
                now,
            )
        });
        (self.all.entry(*id)).and_modify(|wait| wait.inquired_until = now - wait.since);
        stall.inquire_remembering(&waits, are_all, &mut self.suspects)?;
        *last = Moment::now();
        for wait in self.all.values_mut() {
            // Nothing was looking meanwhile.
            (wait.sightings, wait.last_seen) = (0, wait.last_seen + (*last - now));
        }
        Ok(())
    }

    fn sight(&mut self, status: &Status, now: Moment) {
        for (cells, label) in status.waits.iter().zip(&status.labels) {
            let words = cells
                .iter()
                .filter(|cell| cell.load(Relaxed) != 0)
                .map(|cell| cell.swap(0, Relaxed));
            words.for_each(|word| self.note((word, label.load(Relaxed)), now));
        }
    }

    fn note(&mut self, id @ (word, label): WaitId, now: Moment) {
        let Some(report) = Report::decode(word) else {
            return;
        };
        let wait = self.all.entry(id).or_insert(Sighted {
            report,
            label,
            since: now,
            last_seen: now,
            sightings: 0,
            inquired_until: Duration::ZERO,
        });
        wait.since += (now - wait.last_seen).saturating_sub(LONGEST_GAP);
        (wait.last_seen, wait.sightings) = (now, wait.sightings + 1);
    }

    fn forget(&mut self, now: Moment) {
        if self.all.len() > MOST_REMEMBERED {
            (self.all).retain(|_, wait| now - wait.last_seen < LONGEST_GAP);
        }
    }
}

impl Sighted {
    fn describe(&self, endpoint: &Endpoint) -> Wait {
        let Report {
            cause,
            channel,
            peer,
            step,
        } = self.report;
        Wait {
            peer: peer as usize,
            need: match cause {
                Cause::AwaitsCredit => Need::Credit,
                Cause::AwaitsRegistration => Need::Registration,
                _ => Need::Data,
            },
            call: endpoint.recall(self.label),
            place: Some((channel, step.into())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn word(step: u32) -> u64 {
        let report = Report {
            cause: Cause::AwaitsData,
            channel: 0,
            peer: 1,
            step,
        };
        report.encode()
    }

    #[test]
    fn a_wait_that_seldom_shows_itself_still_nears_its_deadline() {
        let (mut waits, mut now) = (Waits::default(), Moment::now());
        for _ in 0..SIGHTINGS_TO_INQUIRE {
            now += Duration::from_secs(60);
            waits.forget(now);
            waits.note((word(7), 1), now);
        }
        let wait = &waits.all[&(word(7), 1)];
        assert_eq!(wait.sightings, SIGHTINGS_TO_INQUIRE);
        assert_eq!(now - wait.since, (SIGHTINGS_TO_INQUIRE - 1) * LONGEST_GAP);
    }

    #[test]
    fn waits_that_have_ended_do_not_pile_up() {
        let (mut waits, mut now) = (Waits::default(), Moment::now());
        for step in 0..5000 {
            now += Duration::from_millis(10);
            waits.note((word(step), 1), now);
            waits.forget(now);
            assert!((1..=MOST_REMEMBERED).contains(&waits.all.len()));
        }
    }
}
