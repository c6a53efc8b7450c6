//! One rank's presence in a job: joining, connecting, and spreading faults.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

use crate::connection::{Route, Settings, Transport};
use crate::control::{Answer, Desk, Question, Reply, Server, ask};
use crate::fault::{ErrorKind, Fault};
use crate::history::{Lane, Record, first_difference};
use crate::id::{JobId, random};
use crate::members::{Gpu, Member, Members, Path, ProcessToken};
use crate::memory::{Allocation, HostMemory, Memory};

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

    /// Whether both are ranks of one communicator.
    pub fn is_same_job(&self, other: &Self) -> bool {
        self.0.id == other.0.id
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

/// Where a rank runs.
#[derive(Clone, Debug)]
pub struct Seat {
    /// Nothing on the CPU backend.
    pub gpu: Option<Gpu>,
    /// Where its connections lie.
    pub memory: Arc<dyn Memory>,
}

impl Seat {
    /// On the CPU.
    pub fn host() -> Self {
        Self {
            gpu: None,
            memory: Arc::new(HostMemory),
        }
    }

    fn member(&self) -> Result<Member, Fault> {
        Ok(Member {
            process: process_token()?,
            gpu: self.gpu.clone(),
        })
    }
}

/// A rank that has joined its job. Dropping it leaves.
#[derive(Debug)]
pub struct Endpoint {
    handle: Handle,
    timeout: Duration,
    members: Arc<Members>,
    memory: Arc<dyn Memory>,
    _server: Server,
}

impl Endpoint {
    fn open(
        id: JobId,
        rank: usize,
        seat: &Seat,
        settings: Settings,
        timeout: Duration,
    ) -> Result<Self, Fault> {
        let desk = Arc::new(Desk::new(id, rank, settings, Arc::clone(&seat.memory)));
        let server = Server::start(Arc::clone(&desk))?;
        neighbours().insert((id, rank), Arc::downgrade(&desk));
        Ok(Self {
            handle: Handle(desk),
            timeout,
            members: Arc::default(),
            memory: Arc::clone(&seat.memory),
            _server: server,
        })
    }

    /// Every rank of a new job, in this process. There is a seat for each.
    pub fn all(seats: &[Seat], settings: Settings, timeout: Duration) -> Result<Vec<Self>, Fault> {
        let all = seats.iter().map(Seat::member).collect::<Result<_, _>>()?;
        let (id, members) = (
            JobId::new()?,
            Arc::new(Members::new(all, settings.transport)?),
        );
        let open = |(rank, seat)| {
            let mut endpoint = Self::open(id, rank, seat, settings, timeout)?;
            endpoint.members = Arc::clone(&members);
            Ok(endpoint)
        };
        seats.iter().enumerate().map(open).collect()
    }

    /// Joins a job as one rank, and waits for the others.
    pub fn join(
        id: JobId,
        rank: usize,
        seat: &Seat,
        settings: Settings,
        timeout: Duration,
    ) -> Result<Self, Fault> {
        let mut endpoint = Self::open(id, rank, seat, settings, timeout)?;
        let all = endpoint.gather(seat).map_err(|fault| {
            // Rank 0's control thread may have found the fault, and that thread tells nobody unasked.
            let fault = endpoint.handle.0.fault.get_or_init(|| fault).clone();
            endpoint.handle.tell_everyone(&fault);
            fault
        })?;
        endpoint.members = Arc::new(Members::new(all, settings.transport)?);
        Ok(endpoint)
    }

    fn gather(&self, seat: &Seat) -> Result<Vec<Member>, Fault> {
        let (desk, started) = (&self.handle.0, Instant::now());
        let question = Question::Join {
            member: seat.member()?,
            settings: desk.settings,
        };
        let mut absent = None;
        loop {
            match self.handle.ask(
                0,
                question.clone(),
                self.timeout.saturating_sub(started.elapsed()),
            )? {
                Reply::Answered(Answer::Roster(members), _)
                    if members.len() == desk.settings.ranks =>
                {
                    let uninformed = desk.roster().absent();
                    if uninformed.is_empty() {
                        return Ok(members);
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

    /// Where the ranks live.
    pub fn members(&self) -> &Members {
        &self.members
    }

    /// The path to and from a peer.
    pub fn path(&self, peer: usize) -> Path {
        self.members.path(self.handle.rank(), peer)
    }

    /// The connection from a peer. It needs nothing of that peer.
    pub fn connect_from(&self, peer: usize, route: Route) -> Result<Allocation, Fault> {
        let mut inbox = self.handle.0.inbox();
        Ok(inbox.open(peer, route, self.path(peer))?.allocation.clone())
    }

    /// The connection to a peer, to be asked for once. The peer's own thread need not be in a call.
    pub fn connect_to(&self, peer: usize, route: Route) -> Result<Allocation, Fault> {
        let (rank, path) = (self.handle.rank(), self.path(peer));
        tracing::debug!(rank, peer, ?route, ?path, "connecting");
        if path.transport == Transport::P2p && path.is_within_process {
            let desk = neighbours()
                .get(&(self.handle.0.id, peer))
                .and_then(Weak::upgrade);
            let desk = desk.ok_or_else(|| Fault::peer_lost(rank, peer))?;
            return Ok(desk.inbox().open(rank, route, path)?.allocation.clone());
        }
        let len = self.settings().connection_len(route.protocol);
        match self
            .handle
            .ask(peer, Question::Connect(route, path), self.timeout)?
        {
            Reply::Answered(Answer::Connected(ticket), Some(file)) => match path.transport {
                Transport::P2p => self.memory.import(&ticket, file, len),
                Transport::Shm => self
                    .memory
                    .adopt(HostMemory.import(&ticket, file, len)?, len),
            },
            Reply::Answered(..) => {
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

    /// This rank's and a peer's versions of the first call of a lane in which they differ, `current` included.
    /// Nothing if they agree as far as both remember, or if the peer does not answer soon.
    ///
    /// An error does not yet fail the communicator: a peer that has left may have sent all that was needed.
    pub fn compare(
        &self,
        peer: usize,
        lane: Lane,
        current: Option<Record>,
    ) -> Result<Option<[Record; 2]>, Fault> {
        match self.handle.ask(peer, Question::Compare(lane), BRIEFLY)? {
            Reply::Answered(Answer::Calls(theirs), _) => {
                let mut own = self.handle.0.history.of_lane(lane);
                // A large group may have pushed it out of the history.
                own.extend(current);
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
        self.handle.0.inbox().close();
    }
}
