//! One rank's presence in a job, from joining it to leaving.

mod child;
mod connect;
mod control_plane;
mod leave;
mod meeting;
mod pinning;
mod shrink;

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

pub use self::child::ChildInfo;
use self::control_plane::ControlPlane;
use self::pinning::Pinned;
use self::shrink::OldServer;
pub use self::shrink::ShrinkState;
use crate::bootstrap::InitParams;
use crate::bootstrap::join::Joining;
use crate::config::id::JobId;
use crate::config::{Options, Settings, Transport};
use crate::fault::{ErrorKind, Fault};
use crate::health::stall::Stall;
use crate::health::watchdog::Watchdog;
use crate::job::history::Record;
use crate::job::members::{Members, Path};
use crate::local::memory::Memory;
use crate::os::{Moment, lock, warn_once};
use crate::rank::{Handle, LocalDevice, RankState, neighbours};

/// By the names of this rank's interface and its peers': the addresses that it has reached, or `None` once one has failed.
type Probed = HashMap<[String; 2], Option<HashSet<IpAddr>>>;

/// In the order in which they stop.
#[derive(Debug)]
struct Threads {
    _watchdog: Option<Watchdog>,
    control_plane: ControlPlane,
    old_servers: Vec<OldServer>,
}

/// A rank that has joined its job. Dropping it leaves.
#[derive(Debug)]
pub struct Endpoint {
    handle: Handle,
    threads: Option<Threads>,
    process: u32,
    has_left: AtomicBool,
    timeout: Mutex<Duration>,
    options: Arc<Options>,
    members: Arc<Members>,
    memory: Arc<dyn Memory>,
    pinned: Mutex<Pinned>,
    probed: Mutex<Probed>,
}

impl Endpoint {
    fn new(
        control_plane: ControlPlane,
        old_servers: Vec<OldServer>,
        device: &LocalDevice,
        params: &InitParams,
        members: Arc<Members>,
    ) -> Result<Self, Fault> {
        let state = &control_plane.handle.0;
        state.members.get_or_init(|| Arc::clone(&members));
        if params.options.network == Some(Transport::Ib)
            && members.network().is_some()
            && state.settings.transport != Some(Transport::Socket)
            && let Some(why) = members.why_not_all_ib()
        {
            let message = format!("{} is IB, but {why}", params.options.name("ROUNDEL_NET"));
            return Err(control_plane
                .handle
                .fail(Fault::new(ErrorKind::InvalidArgument, message)));
        }
        let is_by_socket = |&peer: &usize| members.path(0, peer).transport == Transport::Socket;
        if state.rank == 0
            && let Some(peer) = (1..state.settings.ranks).find(is_by_socket)
        {
            tracing::warn!(
                "rank 0 reaches rank {peer} over sockets: {}",
                members.explain(0, peer)
            );
        }
        if members.network().is_some() {
            state.network.warn_of_idle_nics();
        }
        let is_level_chosen = params.options.p2p_level.is_some();
        (members.node_ranks(state.rank).iter())
            .filter_map(|&peer| members.shortfall(state.rank, peer, is_level_chosen))
            .for_each(|warning| warn_once(&warning));
        let handle = control_plane.handle.clone();
        let watchdog = (state.settings.ranks > 1)
            .then(|| Watchdog::start(&handle, members.process_count() > 1));
        let threads = Threads {
            _watchdog: watchdog.transpose().map_err(|fault| handle.fail(fault))?,
            control_plane,
            old_servers,
        };
        Ok(Self {
            handle,
            threads: Some(threads),
            process: std::process::id(),
            has_left: AtomicBool::new(false),
            timeout: Mutex::new(params.options.timeout),
            options: Arc::clone(&params.options),
            members,
            memory: Arc::clone(&device.memory),
            pinned: Mutex::default(),
            probed: Mutex::default(),
        })
    }

    /// Every rank of a new job, in this process. There is a device for each.
    pub fn all(devices: &[LocalDevice], params: &InitParams) -> Result<Vec<Self>, Fault> {
        let id = JobId::local()?;
        let control_planes = devices
            .iter()
            .enumerate()
            .map(|(rank, device)| ControlPlane::new(id, rank, device, params));
        let control_planes = control_planes.collect::<Result<Vec<_>, _>>()?;
        let all = control_planes
            .iter()
            .map(|control_plane| control_plane.handle.0.own.clone())
            .collect();
        let members = Arc::new(Members::new(
            all,
            &params.settings,
            params.tuning_table.clone(),
        )?);
        let finish = |(control_plane, device)| {
            Self::new(
                control_plane,
                Vec::new(),
                device,
                params,
                Arc::clone(&members),
            )
        };
        control_planes
            .into_iter()
            .zip(devices)
            .map(finish)
            .collect()
    }

    /// Joins a job as one rank, and waits for the others.
    pub fn join(
        id: JobId,
        rank: usize,
        device: &LocalDevice,
        params: &InitParams,
    ) -> Result<Self, Fault> {
        let control_plane = ControlPlane::new(id, rank, device, params)?;
        let handle = &control_plane.handle;
        let members = Joining::new(handle, params.options.timeout)
            .child_of(params.parent.as_ref())
            .run(&params.tuning_table)
            .map_err(|fault| handle.fail(fault))?;
        Self::new(control_plane, Vec::new(), device, params, members)
    }

    fn neighbour(&self, peer: usize) -> Option<Arc<RankState>> {
        neighbours()
            .get(&(self.handle().0.id, peer))
            .and_then(Weak::upgrade)
    }

    /// Waits until every other rank of this process has come this far, or has left.
    pub fn await_neighbours(&self) -> Result<(), Fault> {
        self.handle().0.is_ready.store(true, Release);
        let is_late = |&peer: &usize| {
            self.neighbour(peer)
                .is_some_and(|state| !state.is_ready.load(Acquire))
        };
        let timeout = *lock(&self.timeout);
        Joining::new(self.handle(), timeout).until(|| {
            Ok((0..self.settings().ranks)
                .find(is_late)
                .map_or(Ok(()), |peer| Err(vec![peer])))
        })
    }

    /// The rank's fault, for any thread.
    #[inline]
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// What all ranks agreed on.
    #[inline]
    pub fn settings(&self) -> &Settings {
        self.members.settings()
    }

    /// This rank's variables, as they were when it started.
    pub fn options(&self) -> &Arc<Options> {
        &self.options
    }

    /// Where the ranks live.
    pub fn members(&self) -> &Members {
        &self.members
    }

    /// The path to and from a peer.
    pub fn path(&self, peer: usize) -> Path {
        self.members.path(self.handle().rank(), peer)
    }

    /// Notes a call, for peers that ask, and gives the number by which to [recall](Self::recall) it.
    #[inline]
    pub fn record(&self, record: &Record) -> u64 {
        self.handle.0.history.push(record)
    }

    /// A call, unless it has been forgotten.
    pub fn recall(&self, number: u64) -> Option<Record> {
        self.handle.0.history.get(number)
    }

    /// The calls that it remembers, from the last backwards.
    pub fn recent(&self) -> impl Iterator<Item = Record> {
        (1..=self.handle.0.history.count())
            .rev()
            .map_while(|number| self.recall(number))
    }

    /// Changes how long later waits may last.
    pub fn set_timeout(&self, timeout: Duration) {
        *lock(&self.timeout) = timeout;
    }

    /// A wait that began at this moment, and is taking long.
    pub fn stall(&self, since: Moment) -> Stall {
        Stall::new(&self.handle, *lock(&self.timeout), since)
    }
}
