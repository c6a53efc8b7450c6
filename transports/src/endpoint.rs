//! One rank's presence in a job: joining, connecting, and spreading faults.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

use roundel_device::wire::Format;

use crate::bootstrap::ProcessToken;
use crate::connection::{Connection, Route, Settings, Transport};
use crate::control::{Answer, Desk, Question, Reply, Server, ask};
use crate::fault::{ErrorKind, Fault};
use crate::history::{Record, first_difference};
use crate::id::{JobId, random};
use crate::region::Region;

/// How long a question that is only a courtesy, or will be asked again, waits for its answer.
const BRIEFLY: Duration = Duration::from_millis(50);
/// How long a failing rank spends telling the others. Those that it misses find out when they wait for it.
const FAREWELL: Duration = Duration::from_millis(500);

/// The ranks that live in this process, whose memory P2P reaches with no message.
fn neighbours() -> MutexGuard<'static, HashMap<(JobId, usize), Weak<Desk>>> {
    type Table = Mutex<HashMap<(JobId, usize), Weak<Desk>>>;
    static TABLE: LazyLock<Table> = LazyLock::new(Table::default);
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn process_token() -> Result<ProcessToken, Fault> {
    static SEED: OnceLock<u128> = OnceLock::new();
    let fresh = random()?;
    // A forked child inherits the seed, but not the process id.
    Ok(SEED.get_or_init(|| fresh) ^ u128::from(std::process::id()))
}

/// Lets any thread see or set a rank's fault.
#[derive(Clone, Debug)]
pub struct Handle(Arc<Desk>);

impl Handle {
    /// This rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// What has ended the communicator, if anything has.
    #[inline]
    pub fn fault(&self) -> Option<&Fault> {
        self.0.fault.get()
    }

    /// Ends the communicator on every rank, and returns the cause: this fault, unless another came first.
    pub fn fail(&self, fault: Fault) -> Fault {
        if self.0.fault.set(fault.clone()).is_ok() {
            tracing::warn!(rank = self.rank(), %fault, "the communicator has failed");
            self.tell_everyone(&fault);
        }
        self.fault().cloned().unwrap_or(fault)
    }

    fn tell_everyone(&self, fault: &Fault) {
        let farewell = Instant::now();
        for peer in (0..self.0.settings.ranks).filter(|&peer| peer != self.rank()) {
            let asked = Instant::now();
            let is_patient = || asked.elapsed() < BRIEFLY && farewell.elapsed() < FAREWELL;
            drop(ask(
                &self.0,
                peer,
                Question::Fail(fault.clone()),
                is_patient,
            ));
            if farewell.elapsed() >= FAREWELL {
                return;
            }
        }
    }

    /// Asks a peer, and takes on its fault if it has one. Gives up at once on an abort.
    fn ask(&self, peer: usize, question: Question, patience: Duration) -> Result<Reply, Fault> {
        let asked = Instant::now();
        match ask(&self.0, peer, question, || {
            self.fault().is_none() && asked.elapsed() < patience
        })? {
            Reply::Answered(Answer::Failed(fault), _) => {
                Err(self.0.fault.get_or_init(|| fault).clone())
            }
            reply => self.fault().cloned().map_or(Ok(reply), Err),
        }
    }
}

/// A rank that has joined its job. Dropping it leaves.
#[derive(Debug)]
pub struct Endpoint {
    handle: Handle,
    timeout: Duration,
    processes: Vec<ProcessToken>,
    process_count: usize,
    _server: Server,
}

impl Endpoint {
    fn open(id: JobId, rank: usize, settings: Settings, timeout: Duration) -> Result<Self, Fault> {
        let desk = Arc::new(Desk::new(id, rank, settings));
        let server = Server::start(Arc::clone(&desk))?;
        neighbours().insert((id, rank), Arc::downgrade(&desk));
        Ok(Self {
            handle: Handle(desk),
            timeout,
            processes: Vec::new(),
            process_count: 1,
            _server: server,
        })
    }

    /// Every rank of a new job, in this process.
    pub fn all(settings: Settings, timeout: Duration) -> Result<Vec<Self>, Fault> {
        let (id, process) = (JobId::new()?, process_token()?);
        let open = |rank| {
            let mut endpoint = Self::open(id, rank, settings, timeout)?;
            endpoint.processes = vec![process; settings.ranks];
            Ok(endpoint)
        };
        (0..settings.ranks).map(open).collect()
    }

    /// Joins a job as one rank, and waits for the others.
    pub fn join(
        id: JobId,
        rank: usize,
        settings: Settings,
        timeout: Duration,
    ) -> Result<Self, Fault> {
        let mut endpoint = Self::open(id, rank, settings, timeout)?;
        endpoint.processes = endpoint.gather().map_err(|fault| {
            // Rank 0's control thread may have found the fault, and that thread tells nobody unasked.
            let fault = endpoint.handle.0.fault.get_or_init(|| fault).clone();
            endpoint.handle.tell_everyone(&fault);
            fault
        })?;
        endpoint.process_count = endpoint.processes.iter().collect::<HashSet<_>>().len();
        if settings.transport == Some(Transport::P2p) && endpoint.process_count > 1 {
            let message =
                "the P2P transport was forced, but on the CPU it needs all ranks in one process";
            return Err(Fault::new(ErrorKind::InvalidArgument, message));
        }
        Ok(endpoint)
    }

    fn gather(&self) -> Result<Vec<ProcessToken>, Fault> {
        let (desk, started) = (&self.handle.0, Instant::now());
        let question = Question::Join {
            process: process_token()?,
            settings: desk.settings,
        };
        let mut absent = None;
        loop {
            match self.handle.ask(
                0,
                question.clone(),
                self.timeout.saturating_sub(started.elapsed()),
            )? {
                Reply::Answered(Answer::Roster(processes), _)
                    if processes.len() == desk.settings.ranks =>
                {
                    let uninformed = desk.roster().absent();
                    if uninformed.is_empty() {
                        return Ok(processes);
                    }
                    absent = Some(uninformed);
                }
                Reply::Answered(Answer::Absent(ranks), _) => absent = Some(ranks),
                Reply::Nobody if absent.is_some() => return Err(Fault::peer_lost(desk.rank, 0)),
                _ => {}
            }
            if started.elapsed() >= self.timeout {
                let absent: Vec<_> = absent
                    .unwrap_or(vec![0])
                    .iter()
                    .map(|rank| format!("rank {rank}"))
                    .collect();
                let message = format!(
                    "{} did not join within {:?}",
                    absent.join(", "),
                    self.timeout
                );
                return Err(Fault::new(ErrorKind::Timeout, message));
            }
            std::thread::sleep((started.elapsed() / 8).clamp(Duration::from_micros(200), BRIEFLY));
        }
    }

    /// The rank's fault, for any thread.
    #[inline]
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// What all ranks agreed on.
    #[inline]
    pub fn settings(&self) -> &Settings {
        &self.handle.0.settings
    }

    /// How long any one wait may last.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// How many address spaces the ranks live in.
    pub fn process_count(&self) -> usize {
        self.process_count
    }

    /// The transport of the links to and from a peer.
    pub fn transport(&self, peer: usize) -> Transport {
        let is_neighbour = self.processes[peer] == self.processes[self.handle.rank()];
        self.settings().transport.unwrap_or(if is_neighbour {
            Transport::P2p
        } else {
            Transport::Shm
        })
    }

    /// The connection from a peer. It needs nothing of that peer.
    pub fn connect_from(&self, peer: usize, route: Route) -> Result<Connection, Fault> {
        let mut inbox = self.handle.0.inbox();
        Ok(inbox
            .open(peer, route, self.transport(peer), self.settings())?
            .connection
            .clone())
    }

    /// The connection to a peer, to be asked for once. The peer's own thread need not be in a call.
    pub fn connect_to(&self, peer: usize, route: Route) -> Result<Connection, Fault> {
        let (rank, settings, transport) =
            (self.handle.rank(), self.settings(), self.transport(peer));
        tracing::debug!(
            rank,
            peer,
            ?route,
            transport = transport.name(),
            "connecting"
        );
        if transport == Transport::P2p {
            let desk = neighbours()
                .get(&(self.handle.0.id, peer))
                .and_then(Weak::upgrade);
            let desk = desk.ok_or_else(|| Fault::peer_lost(rank, peer))?;
            return Ok(desk
                .inbox()
                .open(rank, route, transport, settings)?
                .connection
                .clone());
        }
        match self
            .handle
            .ask(peer, Question::Connect(route), self.timeout)?
        {
            Reply::Answered(_, Some(file)) => {
                let region = Region::import(
                    &file,
                    Format::connection_len(settings.slot_len(route.protocol)),
                )?;
                Ok(Connection::new(region, route.protocol, settings))
            }
            Reply::Answered(_, None) => {
                let message = format!(
                    "rank {rank} got no shared memory from rank {peer}; is it out of file descriptors?"
                );
                Err(Fault::new(ErrorKind::System, message))
            }
            Reply::Nobody => Err(Fault::peer_lost(rank, peer)),
            Reply::Silence => {
                let message = format!(
                    "rank {peer} did not answer rank {rank} within {:?}",
                    self.timeout
                );
                Err(Fault::new(ErrorKind::Timeout, message))
            }
        }
    }

    /// Notes a call, for peers that ask.
    #[inline]
    pub fn record(&self, record: &Record) {
        self.handle.0.history.push(record);
    }

    /// This rank's and a peer's versions of the first call in which they differ, up to `current` in its lane.
    /// Nothing if they agree as far as both remember, or if the peer does not answer soon.
    ///
    /// An error does not yet fail the communicator: a peer that has left may have sent all that was needed.
    pub fn compare(&self, peer: usize, current: Record) -> Result<Option<[Record; 2]>, Fault> {
        match self
            .handle
            .ask(peer, Question::Compare(current.lane), BRIEFLY)?
        {
            Reply::Answered(Answer::Calls(theirs), _) => {
                let mut own = self.handle.0.history.of_lane(current.lane);
                // A large group may have pushed it out of the history.
                own.push(current);
                Ok(first_difference(&own, &theirs))
            }
            Reply::Nobody => Err(Fault::peer_lost(self.handle.rank(), peer)),
            _ => Ok(None),
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        neighbours().remove(&(self.handle.0.id, self.handle.rank()));
        // A handle may outlive the rank, and should not keep its FIFOs mapped.
        drop(std::mem::take(&mut *self.handle.0.inbox()));
    }
}
