//! What a rank's threads share.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, Once, OnceLock, Weak};
use std::thread::Thread;

use super::LocalDevice;
use super::borrowing::Borrowing;
use super::heartbeat::Heartbeats;
use super::inbox::Inbox;
use super::lending::Lending;
use crate::collnet::{Client, Reducers};
use crate::config::Settings;
use crate::config::id::JobId;
use crate::control::{Address, Stage, WaitState};
use crate::fault::Fault;
use crate::job::history::{CallFormatter, History, Record};
use crate::job::member::Member;
use crate::job::members::Members;
use crate::job::roster::Roster;
use crate::net::Network;
use crate::os::lock;

#[derive(Debug)]
pub(crate) struct RankState {
    pub id: JobId,
    pub rank: usize,
    pub settings: Settings,
    pub own: Member,
    /// The abort flag. The first fault is the cause, and stays.
    pub fault: OnceLock<Fault>,
    pub has_spread: Once,
    /// Counts the user's aborts, which can also end a shrinking that an earlier fault led to.
    pub aborts: AtomicU32,
    /// The first rank that is known to have died. That is no fault until it is needed, or the user asks.
    pub dead: OnceLock<usize>,
    /// The first rank that is known to be shrinking. That too is no fault, so that others can finish their calls.
    pub shrinker: OnceLock<usize>,
    pub is_shrinking: AtomicBool,
    /// Whether the program has been given the fault.
    pub is_reported: AtomicBool,
    pub history: History,
    pub call_formatter: &'static dyn CallFormatter,
    /// The last collectives of neighbours that have left.
    pub leavers: Mutex<BTreeMap<usize, Vec<Record>>>,
    pub wait_state: Mutex<Option<WaitState>>,
    /// Numbers them.
    pub wait_states: AtomicU64,
    /// The ranks that it has a connection with.
    pub partners: Mutex<BTreeSet<usize>>,
    pub heartbeats: Heartbeats,
    pub watchdog: OnceLock<Thread>,
    pub is_leaving: AtomicBool,
    pub stage: Mutex<Stage>,
    pub members: OnceLock<Arc<Members>>,
    /// Until then: the ranks known to be on other machines.
    pub contacts: Mutex<HashMap<usize, SocketAddr>>,
    pub roster: Mutex<Roster>,
    /// The ranks for which its start-up waits.
    pub awaited: Mutex<Vec<usize>>,
    /// Whether its backend has finished starting.
    pub is_ready: AtomicBool,
    pub steps: Mutex<Steps>,
    pub inbox: Inbox,
    pub lending: Mutex<Lending>,
    pub borrowing: Borrowing,
    pub network: Network,
    pub reducers: Reducers,
}

/// How far a rank and its node have come in the steps of start-up that they take together.
#[derive(Debug, Default)]
pub(crate) struct Steps {
    pub own: u32,
    pub file: Option<Arc<OwnedFd>>,
    /// By rank.
    pub heard: BTreeMap<usize, u32>,
}

impl RankState {
    pub(crate) fn new(
        id: JobId,
        rank: usize,
        own: Member,
        (network, reducers): (Network, Reducers),
        device: &LocalDevice,
        settings: Settings,
        call_formatter: &'static dyn CallFormatter,
    ) -> Self {
        Self {
            id,
            rank,
            settings,
            own,
            fault: OnceLock::new(),
            has_spread: Once::new(),
            aborts: AtomicU32::new(0),
            dead: OnceLock::new(),
            shrinker: OnceLock::new(),
            is_shrinking: AtomicBool::new(false),
            is_reported: AtomicBool::new(false),
            history: History::new(device.gpu.is_some(), settings.ranks),
            call_formatter,
            leavers: Mutex::default(),
            wait_state: Mutex::default(),
            wait_states: AtomicU64::new(0),
            partners: Mutex::default(),
            heartbeats: Heartbeats::default(),
            watchdog: OnceLock::new(),
            is_leaving: AtomicBool::new(false),
            stage: Mutex::default(),
            members: OnceLock::new(),
            contacts: Mutex::default(),
            roster: Mutex::new(Roster::new(rank, settings.ranks)),
            awaited: Mutex::default(),
            is_ready: AtomicBool::new(false),
            steps: Mutex::default(),
            inbox: Inbox::new(Arc::clone(&device.memory)),
            lending: Mutex::default(),
            borrowing: Borrowing::default(),
            network,
            reducers,
        }
    }

    /// Where a peer's control thread listens.
    pub(crate) fn address_of(&self, peer: usize) -> Address {
        let (remote, socket) = match self.members.get().map(|members| &members.all()[peer]) {
            Some(member) => (member.address_from(&self.own), member.socket),
            None => (lock(&self.contacts).get(&peer).copied(), peer),
        };
        remote.map_or(Address::Local(self.id.name, socket), Address::Tcp)
    }

    pub(crate) fn wake_watchdog(&self) {
        self.watchdog.get().into_iter().for_each(Thread::unpark);
    }

    /// Takes on a fault unless it has one, and returns the one that it has.
    pub(crate) fn set_fault(&self, fault: Fault) -> Fault {
        let fault = self.fault.get_or_init(|| fault).clone();
        self.wake_watchdog();
        fault
    }

    pub(crate) fn note_death(&self, dead: usize) {
        self.dead.get_or_init(|| dead);
        self.wake_watchdog();
    }

    pub(crate) fn meet(&self, rank: usize, member: &Member) {
        lock(&self.contacts).extend(
            member
                .address_from(&self.own)
                .map(|address| (rank, address)),
        );
    }

    pub(crate) fn client(&self) -> Client<'_> {
        Client {
            rank: self.rank,
            fault: &self.fault,
        }
    }
}

/// The ranks that live in this process, whose memory P2P reaches with no message.
pub(crate) fn neighbours() -> MutexGuard<'static, HashMap<(JobId, usize), Weak<RankState>>> {
    type Table = Mutex<HashMap<(JobId, usize), Weak<RankState>>>;
    static TABLE: LazyLock<Table> = LazyLock::new(Table::default);
    lock(&TABLE)
}
