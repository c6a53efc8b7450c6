//! One rank's presence in a job, from joining it to leaving.

mod child;
mod connect;

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, Weak};
use std::time::{Duration, Instant};

use rustix::io::Errno;

pub use self::child::Notice;
use crate::connection::{Settings, Transport};
use crate::control::{Address, Answer, Desk, Listener, Question, Reply, Server};
use crate::fault::{ErrorKind, Fault};
use crate::handle::{BRIEFLY, Handle};
use crate::history::{History, Lane, Record, first_difference};
use crate::id::JobId;
use crate::inbox::Inbox;
use crate::join::Joining;
use crate::lock;
use crate::members::{Members, Path};
use crate::memory::Memory;
use crate::network::{Network, interface};
use crate::options::Options;
use crate::roster::Roster;
use crate::seat::Seat;

/// The ranks that live in this process, whose memory P2P reaches with no message.
fn neighbours() -> MutexGuard<'static, HashMap<(JobId, usize), Weak<Desk>>> {
    type Table = Mutex<HashMap<(JobId, usize), Weak<Desk>>>;
    static TABLE: LazyLock<Table> = LazyLock::new(Table::default);
    lock(&TABLE)
}

/// What a rank brings to a job.
#[derive(Clone, Debug)]
pub struct Terms {
    /// What all ranks must agree on.
    pub settings: Settings,
    /// What they need not.
    pub options: Options,
    /// How long any one wait may last.
    pub timeout: Duration,
}

/// A rank that listens to its peers. Dropping it leaves the job.
#[derive(Debug)]
struct Presence {
    handle: Handle,
    server: Option<Server>,
}

impl Presence {
    fn new(
        id: JobId,
        rank: usize,
        seat: &Seat,
        Terms {
            settings, options, ..
        }: &Terms,
    ) -> Result<Self, Fault> {
        let local = Listener::new(Address::Local(id.name, rank)).map_err(|error| match error {
            Errno::ADDRINUSE => Fault::new(
                ErrorKind::InvalidArgument,
                format!("rank {rank} of this unique id is already taken"),
            ),
            error => Fault::system("open the control socket", error),
        })?;
        let (mut listeners, mut address) = (vec![local], None);
        if id.spans_machines()
            || options.node.is_some()
            || settings.transport.is_some_and(Transport::is_network)
        {
            let host = interface::own_address(options, id.directory)?;
            let failed = |error| Fault::system(&format!("listen at {host}"), error);
            let listener =
                listeners.push_mut(Listener::new(Address::Tcp((host, 0).into())).map_err(failed)?);
            address = Some(listener.address().map_err(failed)?);
        }
        let network = Network::new(rank, options, seat.gpu.as_ref(), address.is_some())?;
        let desk = Arc::new(Desk {
            id,
            rank,
            settings: *settings,
            own: seat.member(options, &network, address)?,
            fault: OnceLock::new(),
            history: History::default(),
            members: OnceLock::new(),
            contacts: Mutex::default(),
            roster: Mutex::new(Roster::new(rank, settings.ranks)),
            is_ready: AtomicBool::new(false),
            inbox: Inbox::new(Arc::clone(&seat.memory)),
            network,
        });
        let server = Server::start(format!("roundel-ctl-{rank}"), Arc::clone(&desk), listeners)?;
        neighbours().insert((id, rank), Arc::downgrade(&desk));
        Ok(Self {
            handle: Handle(desk),
            server: Some(server),
        })
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        let desk = &self.handle.0;
        // First, so that a peer which finds its streams closed also finds this rank gone.
        self.server = None;
        neighbours().remove(&(desk.id, desk.rank));
        // A handle may outlive the rank, and should not keep its FIFOs mapped.
        desk.inbox.close();
        desk.network.close();
    }
}

/// A rank that has joined its job. Dropping it leaves.
#[derive(Debug)]
pub struct Endpoint {
    presence: Presence,
    timeout: Duration,
    members: Arc<Members>,
    memory: Arc<dyn Memory>,
}

impl Endpoint {
    fn new(presence: Presence, seat: &Seat, timeout: Duration, members: Arc<Members>) -> Self {
        let desk = &presence.handle.0;
        desk.members.get_or_init(|| Arc::clone(&members));
        let is_by_socket = |&peer: &usize| members.path(0, peer).transport == Transport::Socket;
        if desk.rank == 0
            && let Some(peer) = (1..desk.settings.ranks).find(is_by_socket)
        {
            tracing::warn!(
                "rank 0 reaches rank {peer} over sockets: {}",
                members.explain(0, peer)
            );
        }
        Self {
            presence,
            timeout,
            members,
            memory: Arc::clone(&seat.memory),
        }
    }

    /// Every rank of a new job, in this process. There is a seat for each.
    pub fn all(seats: &[Seat], terms: &Terms) -> Result<Vec<Self>, Fault> {
        let id = JobId::local()?;
        let present = seats
            .iter()
            .enumerate()
            .map(|(rank, seat)| Presence::new(id, rank, seat, terms));
        let present = present.collect::<Result<Vec<_>, _>>()?;
        let all = present
            .iter()
            .map(|presence| presence.handle.0.own.clone())
            .collect();
        let members = Arc::new(Members::new(all, &terms.settings)?);
        let finish =
            |(presence, seat)| Self::new(presence, seat, terms.timeout, Arc::clone(&members));
        Ok(present.into_iter().zip(seats).map(finish).collect())
    }

    /// Joins a job as one rank, and waits for the others.
    pub fn join(id: JobId, rank: usize, seat: &Seat, terms: &Terms) -> Result<Self, Fault> {
        let presence = Presence::new(id, rank, seat, terms)?;
        let handle = &presence.handle;
        let members = Joining::new(handle, terms.timeout).run().map_err(|fault| {
            // Rank 0's control thread may have found the fault, and that thread tells nobody unasked.
            let fault = handle.0.fault.get_or_init(|| fault).clone();
            handle.tell_everyone(&fault);
            fault
        })?;
        Ok(Self::new(presence, seat, terms.timeout, members))
    }

    fn neighbour(&self, peer: usize) -> Option<Arc<Desk>> {
        neighbours()
            .get(&(self.handle().0.id, peer))
            .and_then(Weak::upgrade)
    }

    /// Waits until every other rank of this process has come this far, or has left.
    pub fn await_neighbours(&self) -> Result<(), Fault> {
        self.handle().0.is_ready.store(true, Release);
        let is_late = |&peer: &usize| {
            self.neighbour(peer)
                .is_some_and(|desk| !desk.is_ready.load(Acquire))
        };
        Joining::new(self.handle(), self.timeout).until(|| {
            Ok((0..self.settings().ranks)
                .find(is_late)
                .map_or(Ok(()), |peer| Err(vec![peer])))
        })
    }

    /// The rank's fault, for any thread.
    #[inline]
    pub fn handle(&self) -> &Handle {
        &self.presence.handle
    }

    /// What all ranks agreed on.
    #[inline]
    pub fn settings(&self) -> &Settings {
        self.members.settings()
    }

    /// How long any one wait may last.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Where the ranks live.
    pub fn members(&self) -> &Members {
        &self.members
    }

    /// The path to and from a peer.
    pub fn path(&self, peer: usize) -> Path {
        self.members.path(self.handle().rank(), peer)
    }

    /// Notes a call, for peers that ask.
    #[inline]
    pub fn record(&self, record: &Record) {
        self.handle().0.history.push(record);
    }

    /// This rank's and a peer's versions of the first call of a lane in which they differ, `current` included.
    /// Nothing if they agree as far as both remember, or if the peer does not answer soon.
    ///
    /// An error does not yet fail the communicator: a peer that has left may have sent all that was needed.
    pub fn compare(
        &self,
        peer: usize,
        lane: Lane,
        current: Option<Record>,
        waited: Duration,
    ) -> Result<Option<[Record; 2]>, Fault> {
        let desk = &self.handle().0;
        // Before asking, since a peer that is leaving stops answering first.
        let breakage = desk.network.breakage(peer);
        // Patience grows with the wait, since this thread may have data to pump.
        let patience = (waited / 2).clamp(BRIEFLY, self.handle().briefly(peer));
        let reply = match self.handle().ask(peer, Question::Compare(lane), patience) {
            // That no socket could be had says nothing of the peer.
            Err(fault) if fault.kind == ErrorKind::System && desk.fault.get().is_none() => {
                Reply::Silence
            }
            reply => reply?,
        };
        match (reply, breakage) {
            (Reply::Nobody, _) => Err(Fault::peer_lost(desk.rank, peer)),
            (_, Some(fault)) => Err(fault),
            (Reply::Answered(Answer::Calls(theirs), _), _) => {
                let mut own = desk.history.of_lane(lane);
                // A large group may have pushed it out of the history.
                own.extend(current);
                Ok(first_difference(&own, &theirs))
            }
            _ => Ok(None),
        }
    }

    /// Waits until `awaited` names no peer that has yet to take this rank's data. It names this rank if it
    /// cannot tell yet.
    pub fn await_delivery(&self, mut awaited: impl FnMut() -> Option<usize>) -> Result<(), Fault> {
        let (started, mut next_inquiry, mut verdict) = (Instant::now(), BRIEFLY, Ok(()));
        while let Some(peer) = awaited() {
            verdict?;
            self.handle().fault().cloned().map_or(Ok(()), Err)?;
            let waited = started.elapsed();
            verdict = Ok(());
            if waited >= self.timeout {
                let (rank, timeout) = (self.handle().rank(), self.timeout);
                let message =
                    format!("rank {rank} waited {timeout:?} for rank {peer} to take its data");
                return Err(Fault::new(ErrorKind::Timeout, message));
            } else if waited >= next_inquiry && peer != self.handle().rank() {
                next_inquiry = waited + 2 * BRIEFLY;
                verdict = self
                    .compare(peer, Lane::COLLECTIVES, None, waited)
                    .map(drop);
            }
            std::thread::sleep((waited / 16).min(Duration::from_millis(1)));
        }
        Ok(())
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // A peer that found this rank gone would give up on data that is still on its way.
        if !std::thread::panicking()
            && let Err(fault) = self.await_delivery(|| self.handle().0.network.undelivered())
        {
            tracing::debug!(%fault, "leaving with data undelivered");
        }
    }
}
