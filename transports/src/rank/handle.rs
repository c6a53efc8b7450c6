//! A rank's fault: seeing it, setting it, and spreading it.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::RankState;
use crate::control::{Address, BRIEFLY, Envelope, Query, Reply, Request, Response, ask_all};
use crate::fault::{ErrorKind, Fault};
use crate::os::interrupt::is_interrupted;
use crate::os::{Moment, lock};

/// [`BRIEFLY`] across a network, where a request takes three round trips.
const BRIEFLY_AFAR: Duration = Duration::from_millis(400);
/// How long a rank spends passing news on. Those that all miss find out when they wait for one that knows.
const TELLING: Duration = Duration::from_millis(400);
/// A rank that is connected to more leaves them to the flood.
const MOST_PARTNERS_TOLD: usize = 64;

thread_local! {
    /// When this thread was last given a fault.
    static LAST_REPORT: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Lets any thread see or set a rank's fault.
#[derive(Clone, Debug)]
pub struct Handle(pub(crate) Arc<RankState>);

impl Handle {
    /// This rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// Tells its job from others. It is no secret.
    pub fn job_name(&self) -> u128 {
        self.0.id.name
    }

    /// Whether both are ranks of one communicator.
    pub fn is_same_job(&self, other: &Self) -> bool {
        self.0.id == other.0.id
    }

    /// What has ended the communicator, if anything has.
    #[inline]
    pub fn fault(&self) -> Option<&Fault> {
        self.0.fault.get()
    }

    /// The same, for returning to the user.
    #[inline]
    pub fn check(&self) -> Result<(), Fault> {
        self.fault()
            .map_or(Ok(()), |fault| Err(self.report(fault.clone())))
    }

    /// As [`Self::check`], but a rank that has died or is shrinking ends the communicator even if no call has needed it.
    pub fn poll(&self) -> Result<(), Fault> {
        self.poll_deaths()?;
        (self.0.shrinker.get()).map_or(Ok(()), |&rank| Err(self.report(Fault::shrinking(rank))))
    }

    pub(crate) fn poll_deaths(&self) -> Result<(), Fault> {
        match self.0.dead.get() {
            Some(&dead) => Err(self.report(Fault::died(dead))),
            None => self.check(),
        }
    }

    /// [`Self::fail`], for a fault that the program is about to be given.
    #[cold]
    pub fn report(&self, fault: Fault) -> Fault {
        self.0.is_reported.store(true, Relaxed);
        LAST_REPORT.set(Some(Instant::now()));
        self.fail(fault)
    }

    /// Whether the program has been given this rank's fault.
    pub fn is_reported(&self) -> bool {
        self.0.is_reported.load(Relaxed)
    }

    /// When this thread was last given any rank's fault.
    pub fn last_report() -> Option<Instant> {
        LAST_REPORT.get()
    }

    /// Runs a drop, whose faults the thread is not given.
    pub fn unheard<T>(run: impl FnOnce() -> T) -> T {
        let (before, outcome) = (LAST_REPORT.get(), run());
        LAST_REPORT.set(before);
        outcome
    }

    /// How often this process has aborted the rank.
    pub fn aborts(&self) -> u32 {
        self.0.aborts.load(Relaxed)
    }

    /// Ends the communicator on every rank, and returns the cause: this fault, unless another came first.
    ///
    /// A rank that gets an error may well exit. So it first tells its peers, which would otherwise blame it.
    #[cold]
    pub fn fail(&self, fault: Fault) -> Fault {
        let fault = self.0.set_fault(fault);
        self.spread_fault();
        fault
    }

    /// Aborts the rank if this thread, which is in a long wait of its, has been [interrupted](crate::interruptible).
    #[cold]
    pub fn heed_interrupt(&self) {
        if is_interrupted() {
            self.mark_aborted();
            self.spread_fault();
        }
    }

    pub(crate) fn mark_aborted(&self) {
        self.0.aborts.fetch_add(1, Relaxed);
        self.0.set_fault(Fault::aborted(self.rank()));
    }

    pub(crate) fn spread_fault(&self) {
        if let Some(fault) = self.fault() {
            self.0.has_spread.call_once(|| {
                match fault.kind {
                    ErrorKind::Aborted => tracing::info!(rank = self.rank(), %fault),
                    _ => tracing::warn!(rank = self.rank(), %fault, "the communicator has failed"),
                }
                self.flood(&Request::Fail(fault.clone()));
            });
        }
    }

    /// Tells the ranks at each power of two from this one, and those that may be waiting for it. They do the same,
    /// so news goes round dead and silent ranks, and reaches all in about log n rounds.
    pub(crate) fn flood(&self, news: &Request) {
        let (state, ranks, started) = (&self.0, self.0.settings.ranks, Moment::now());
        let hops = (0..ranks.next_power_of_two().ilog2())
            .flat_map(|power| [1 << power, ranks - (1 << power)]);
        let mut peers = BTreeSet::from_iter(hops.map(|hop| (state.rank + hop) % ranks));
        peers.extend(lock(&state.partners).iter().take(MOST_PARTNERS_TOLD));
        let is_starting = state.members.get().is_none();
        if is_starting {
            // Only rank 0 knows where the others are.
            peers.extend(if state.rank == 0 { 0..ranks } else { 0..1 });
        }
        peers.remove(&state.rank);
        while !peers.is_empty() && started.elapsed() < TELLING {
            let queries = Vec::from_iter(
                peers
                    .iter()
                    .map(|&peer| self.query(peer, news.clone(), TELLING)),
            );
            let mut replies =
                ask_all(&state.id, &queries, || started.elapsed() < TELLING).into_iter();
            // A rank that starts a moment late would otherwise wait for the others until its timeout.
            peers.retain(|_| matches!(replies.next(), Some(Ok(Reply::Nobody))) && is_starting);
            std::thread::sleep(if peers.is_empty() {
                Duration::ZERO
            } else {
                BRIEFLY / 2
            });
        }
    }

    pub(crate) fn briefly(&self, peer: usize) -> Duration {
        match self.0.address_of(peer) {
            Address::Local(..) => BRIEFLY,
            Address::Tcp(_) | Address::TcpFrom(..) => BRIEFLY_AFAR,
        }
    }

    pub(crate) fn query(&self, peer: usize, request: Request, patience: Duration) -> Query {
        Query {
            address: self.0.address_of(peer),
            envelope: Envelope {
                from: self.rank(),
                to: peer,
                request,
            },
            patience,
        }
    }

    /// Asks a peer, and takes on its fault if it has one. Gives up at once on an abort.
    pub(crate) fn ask(
        &self,
        query: Query,
        is_wanted: impl FnMut() -> bool,
    ) -> Result<Reply, Fault> {
        self.ask_all(&[query], is_wanted)?.remove(0)
    }

    /// The same for several. The outer error is the communicator's fault.
    pub(crate) fn ask_all(
        &self,
        queries: &[Query],
        mut is_wanted: impl FnMut() -> bool,
    ) -> Result<Vec<Result<Reply, Fault>>, Fault> {
        let replies = ask_all(&self.0.id, queries, || {
            self.fault().is_none() && is_wanted()
        });
        for reply in &replies {
            if let Ok(Reply::Answered(Response::Failed(fault), _)) = reply {
                self.0.set_fault(fault.clone());
            }
        }
        self.fault().cloned().map_or(Ok(replies), Err)
    }

    /// The fault of needing a peer that is gone, unless word soon comes of why it went.
    pub(crate) fn lose(&self, peer: usize) -> Fault {
        let started = Moment::now();
        while self.fault().is_none() && started.elapsed() < 2 * BRIEFLY {
            std::thread::sleep(BRIEFLY / 10);
        }
        (self.fault().cloned())
            .or(self.0.shrinker.get().copied().map(Fault::shrinking))
            .unwrap_or_else(|| Fault::peer_lost(self.rank(), peer))
    }
}
