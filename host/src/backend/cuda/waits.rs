//! The long waits of a rank's kernels. A kernel that still waits writes its word again, each time after polling afresh.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use roundel_device::launch::{Cause, Report, Status};
use roundel_transports::{Endpoint, Fault, Moment, Need, Stall, Wait};

/// A wait that has not shown itself for so long is taken to have ended.
const FORGOTTEN: Duration = Duration::from_secs(2);
/// One that has shown itself more lately than this may be a sign of progress.
const RECENT: Duration = Duration::from_millis(300);
/// A kernel that was not running may not have seen what a peer has sent. So a wait must show itself this often before
/// each inquiry.
const SIGHTINGS_TO_INQUIRE: u32 = 5;
/// Only an inquiry that covers all of a rank's waits can find a cycle. So the oldest wait shows itself up to this often
/// while the others catch up.
const SIGHTINGS_TO_GO_ALONE: u32 = 3 * SIGHTINGS_TO_INQUIRE;

struct Sighted {
    report: Report,
    label: u64,
    since: Moment,
    last_seen: Moment,
    sightings: u32,
}

#[derive(Default)]
pub(super) struct Waits {
    /// By word.
    all: BTreeMap<u64, Sighted>,
    /// That of the oldest wait, with its word and the time of the last inquiry.
    stall: Option<(u64, Stall, Moment)>,
    /// The waits whose peers have been found lost once. A kernel that gets little time shows them again only in a later stall.
    suspects: Vec<Wait>,
}

impl Waits {
    /// Looks for a reason why one of them will never end.
    pub(super) fn survey(&mut self, status: &Status, endpoint: &Endpoint) -> Result<(), Fault> {
        let now = Moment::now();
        self.sight(status, now);
        self.stall.take_if(|(word, ..)| {
            self.all
                .get(word)
                .is_none_or(|wait| now - wait.last_seen > RECENT + Stall::PAUSE)
        });
        let is_steady = |wait: &Sighted| {
            wait.sightings >= SIGHTINGS_TO_INQUIRE && now - wait.last_seen < RECENT
        };
        let steady = self.all.iter().filter(|(_, wait)| is_steady(wait));
        let Some((&oldest, since)) = steady
            .clone()
            .map(|(word, wait)| (word, wait.since))
            .min_by_key(|&(_, since)| since)
        else {
            return Ok(());
        };
        let is_early = |(word, _, last): &(u64, Stall, Moment)| {
            now - *last < Stall::PAUSE || !is_steady(&self.all[word])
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
        let (_, stall, last) = self
            .stall
            .get_or_insert_with(|| (oldest, endpoint.stall(since), now));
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
            for (word, report) in words.filter_map(|word| Some((word, Report::decode(word)?))) {
                let fresh = Sighted {
                    report,
                    label: 0,
                    since: now,
                    last_seen: now,
                    sightings: 0,
                };
                let wait = self.all.entry(word).or_insert(fresh);
                (wait.label, wait.last_seen, wait.sightings) =
                    (label.load(Relaxed), now, wait.sightings + 1);
            }
        }
        self.all.retain(|_, wait| now - wait.last_seen < FORGOTTEN);
        if self.all.is_empty() {
            self.suspects.clear();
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
