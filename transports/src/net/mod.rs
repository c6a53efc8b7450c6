//! Connections between machines.

mod framing;
pub(crate) mod ib;
pub(crate) mod interface;
mod proxy;
pub(crate) mod tcp;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use roundel_device::arch::cpu::Direction;
use roundel_device::wire::FIRST_SLOT;

use self::ib::{EndParams, Prepared, Verbs};
use self::interface::{Interface, InterfaceChoice};
pub use self::proxy::{GpuState, Proxy};
use self::tcp::PeerSocket;
use crate::config::Options;
use crate::connection::{Connection, ConnectionKey, Relay, Relayed, Staging};
use crate::fault::{ErrorKind, Fault};
use crate::job::member::Gpu;
use crate::job::members::Members;
use crate::local::memory::{Allocation, HostMemory, Memory};
use crate::local::slabs;
use crate::local::slabs::Slabs;
use crate::os::affinity::near;
use crate::os::{lock, warn_once};
use crate::topology::{Distance, Hardware, Location, Nic, Port};

/// A send takes these logical channels in turn, so that one is busy while the other waits for a completion.
const LOGICAL_CHANNELS_PER_SEND: usize = 2;
/// From sm_90, a GPU orders a NIC's writes before the host's without help. But on Grace machines the two can
/// come by different buses.
const FIRST_WITHOUT_FLUSH: u32 = 90;
/// Slots lie on the GPU only within this much of its memory, unless its kernels pause so that more can be allocated.
const MOST_RESERVED_ON_GPU: usize = 64 << 20;
/// How long to wait for such a pause before the slots go to the host. The kernels may be waiting for this very
/// connection, as when a peer's group holds sends that this rank receives one by one. That is rare for a collective.
const PATIENCE_OF_A_SEND: Duration = Duration::from_secs(2);
const PATIENCE_OF_A_COLLECTIVE: Duration = Duration::from_secs(30);

/// One rank's use of the network.
#[derive(Debug)]
pub(crate) struct Network {
    /// Set once it is known.
    pub rank: usize,
    /// As they were listed. Their numbers as peers follow the ranks'.
    reducers: Vec<String>,
    /// Or why there are none.
    verbs: Result<(Verbs, Vec<Nic>), String>,
    /// The furthest NIC that may reach the GPU's memory.
    gdr_level: Option<Distance>,
    /// Whether that is the default, so that a NIC beyond it is worth a warning.
    is_gdr_expected: bool,
    /// Whether the machine has RDMA devices, which the settings do not rule out.
    is_rdma_expected: bool,
    /// Those among which streams take turns, if there are several.
    pub interfaces: Vec<(Interface, Distance)>,
    /// Where the GPU lies.
    pub location: Location,
    gpu_needs_flush: bool,
    forced_flush: Option<bool>,
    /// The cores of the GPU's NUMA node; empty if that does not matter.
    cores: Vec<usize>,
    /// The host memory of a GPU rank's connections, once it needs any.
    slabs: Mutex<Option<Slabs>>,
    peer_sockets: Mutex<HashMap<(usize, ConnectionKey), Arc<PeerSocket>>>,
    relays: Arc<Mutex<Vec<Relayed>>>,
}

impl Network {
    /// Unless it `is_used`, only a GPU's place is looked up.
    pub(crate) fn new(options: &Options, gpu: Option<&Gpu>, is_used: bool) -> Result<Self, Fault> {
        let hardware = if is_used || gpu.is_some() {
            Hardware::find(options.topology.as_deref())?
        } else {
            Hardware::default()
        };
        let bus_id = gpu.map(|gpu| gpu.bus_id.as_str());
        let verbs = match is_used {
            false => Err("the job has no network".into()),
            true => Verbs::open(options),
        };
        let interfaces = match is_used && options.interfaces.is_some() {
            true => InterfaceChoice::new(options, &hardware)?.for_streams,
            false => Vec::new(),
        };
        // A bond or a VLAN has no place of its own, and must not lose to the others for that.
        let are_placed = interfaces.iter().all(|each| hardware.is_placed(&each.name));
        let locate = |interface: Interface| {
            let distance = match are_placed {
                true => hardware.distance(&interface.name, bus_id),
                false => Distance::System,
            };
            (interface, distance)
        };
        let with_nics = |verbs: Verbs| {
            let nic = |port: Port| Nic {
                distance: hardware.distance(&port.device, bus_id),
                port,
            };
            let nics = verbs.ports().into_iter().map(nic).collect();
            (verbs, nics)
        };
        Ok(Self {
            rank: 0,
            reducers: options.reducers.clone(),
            verbs: verbs.map(with_nics),
            gdr_level: gpu.and(options.gdr_level),
            is_gdr_expected: gpu.is_some() && !options.is_set("ROUNDEL_GDR_LEVEL"),
            is_rdma_expected: hardware.has_rdma() && options.why_no_ib().is_none(),
            interfaces: interfaces.into_iter().map(locate).collect(),
            location: bus_id.map(|gpu| hardware.locate(gpu)).unwrap_or_default(),
            gpu_needs_flush: gpu.is_some_and(|gpu| {
                gpu.capability < FIRST_WITHOUT_FLUSH || cfg!(target_arch = "aarch64")
            }),
            forced_flush: options.flush,
            cores: bus_id
                .and_then(|gpu| hardware.numa_node(gpu))
                .map(|(_, cores)| cores)
                .unwrap_or_default(),
            slabs: Mutex::default(),
            peer_sockets: Mutex::default(),
            relays: Arc::default(),
        })
    }

    pub(crate) fn nics(&self) -> Result<Vec<Nic>, String> {
        self.verbs
            .as_ref()
            .map(|(_, nics)| nics.clone())
            .map_err(String::clone)
    }

    /// For a job that has a network.
    pub(crate) fn warn_of_idle_nics(&self) {
        if let (Err(why), true) = (&self.verbs, self.is_rdma_expected) {
            warn_once(&format!(
                "this machine has RDMA devices, but its ranks use sockets, since {why}; `roundel doctor` says more, and \
                 ROUNDEL_NET=Socket silences this"
            ));
        }
    }

    fn with_slabs<T>(&self, members: &Members, act: impl FnOnce(&mut Slabs) -> T) -> T {
        let new = || Slabs::new(false, slabs::network_reserve(members, self.rank));
        act(lock(&self.slabs).get_or_insert_with(new))
    }

    /// Sets aside a GPU rank's memory for its first connections, and gives the part that is the host's.
    pub(crate) fn reserve(
        &self,
        members: &Members,
        memory: &dyn Memory,
    ) -> Result<Option<Allocation>, Fault> {
        let len = slabs::network_reserve(members, self.rank);
        if len == 0 {
            return Ok(None);
        }
        let ports = self.verbs.as_ref().map_or(0, |(_, nics)| nics.len());
        if (0..ports).any(|port| self.allows_gdr(port)) {
            memory.reserve_for_rdma(len.min(MOST_RESERVED_ON_GPU))?;
        }
        self.with_slabs(members, |slabs| slabs.first().map(|(slab, _)| Some(slab)))
    }

    /// Does some work on the GPU's NUMA node. A page lies on the node of the thread that first writes or pins it.
    pub(crate) fn near_gpu<T: Send>(&self, work: impl Fn() -> T + Sync) -> T {
        near(&self.cores, work)
    }

    fn allows_gdr(&self, port: usize) -> bool {
        self.verbs.as_ref().is_ok_and(|(verbs, nics)| {
            self.gdr_level >= Some(nics[port].distance) && verbs.refusal_of_gpus(port).is_none()
        })
    }

    /// A FIFO as its kernel sees it once it is pinned, and as its relay does.
    fn stage(
        &self,
        members: &Members,
        peer: usize,
        route: ConnectionKey,
        memory: &dyn Memory,
        is_on_gpu: bool,
    ) -> Result<(Connection, Staging), Fault> {
        let fifo = route.fifo(members, [self.rank, peer]);
        let patience = if route.point_to_point {
            PATIENCE_OF_A_SEND
        } else {
            PATIENCE_OF_A_COLLECTIVE
        };
        let (slots, on_gpu) = is_on_gpu
            .then(|| memory.allocate_for_rdma(fifo.size() - FIRST_SLOT, patience))
            .transpose()?
            .unzip();
        let (len, initial) = (
            if is_on_gpu { FIRST_SLOT } else { fifo.size() },
            fifo.initial_bytes(),
        );
        let counters = match members.gpu(self.rank) {
            None => HostMemory.allocate(len, &initial)?,
            Some(_) => {
                self.with_slabs(members, |slabs| slabs.take(len, &initial))?
                    .0
            }
        };
        let slots = slots.unwrap_or_else(|| counters.after(FIRST_SLOT));
        let connection = Connection {
            start: counters.clone(),
            slots: slots.clone(),
            relay: None,
        };
        let staging = Staging {
            counters,
            slots,
            on_gpu,
            slot_len: fifo.slot_len,
            first_step: fifo.first_step,
        };
        Ok((connection, staging))
    }

    /// Gives a connection its relay, and lists that for the proxy.
    fn register_relay(
        &self,
        members: &Members,
        connection: Connection,
        peer: usize,
        relay: Option<Box<dyn Relay>>,
    ) -> Connection {
        let reducer = peer.checked_sub(members.settings().ranks);
        let name = reducer.map_or(format!("rank {peer}"), |index| {
            name_reducer(&self.reducers[index])
        });
        let relay = lock(&self.relays)
            .push_mut(Relayed::new(self.rank, peer, name, relay))
            .clone();
        Connection {
            relay: Some(relay),
            ..connection
        }
    }

    /// The stream that carries a route's connections with a peer, both ways.
    pub(crate) fn peer_socket(&self, peer: usize, route: ConnectionKey) -> Arc<PeerSocket> {
        Arc::clone(lock(&self.peer_sockets).entry((peer, route)).or_default())
    }

    /// This rank's end of a connection over TCP.
    pub(crate) fn tcp_connection(
        &self,
        members: &Members,
        direction: Direction,
        peer: usize,
        route: ConnectionKey,
        memory: &dyn Memory,
    ) -> Result<Connection, Fault> {
        let (connection, staging) = self.stage(members, peer, route, memory, false)?;
        let line = self.peer_socket(peer, route);
        let relay: Box<dyn Relay> = match direction {
            Direction::In => Box::new(tcp::Incoming::new(line, staging)),
            Direction::Out => Box::new(tcp::Outgoing::new(line, staging)),
        };
        Ok(self.register_relay(members, connection, peer, Some(relay)))
    }

    /// This rank's end of a connection over verbs, whose relay is idle until it is [connected](Relayed::connect).
    pub(crate) fn prepare(
        &self,
        members: &Members,
        [sender, receiver]: [usize; 2],
        route: ConnectionKey,
        memory: &dyn Memory,
    ) -> Result<(Connection, Prepared), Fault> {
        let ports = members.ports([sender, receiver], route.channel, route.point_to_point);
        let [near, far] = ports.ok_or_else(portless)?;
        if sender == self.rank {
            self.prepare_at(near, members, Direction::Out, receiver, route, memory)
        } else {
            self.prepare_at(far, members, Direction::In, sender, route, memory)
        }
    }

    /// The same, on one of [`Self::nics`].
    pub(crate) fn prepare_at(
        &self,
        port: usize,
        members: &Members,
        direction: Direction,
        peer: usize,
        route: ConnectionKey,
        memory: &dyn Memory,
    ) -> Result<(Connection, Prepared), Fault> {
        let (verbs, nics) = self.verbs.as_ref().map_err(|_| portless())?;
        let is_sender = matches!(direction, Direction::Out);
        let settings = members.settings();
        let lanes = match usize::from(settings.queue_pairs) {
            // A reducer has settings of its own.
            _ if peer >= settings.ranks => 1,
            lanes if route.point_to_point => lanes.max(LOGICAL_CHANNELS_PER_SEND),
            lanes => lanes,
        };
        let attempt = |is_on_gpu: bool| {
            let (connection, staging) = self.stage(members, peer, route, memory, is_on_gpu)?;
            let params = EndParams {
                port,
                is_sender,
                lanes,
                flushes: !is_sender
                    && self
                        .forced_flush
                        .unwrap_or(is_on_gpu && self.gpu_needs_flush),
            };
            let action = format!("prepare {} on rank {}", nics[port].port.device, self.rank);
            let prepared = verbs
                .prepare(staging, params)
                .map_err(|error| Fault::system(&action, error))?;
            tracing::debug!(rank = self.rank, peer, nic = ?nics[port], is_on_gpu, ?params, "prepared");
            Ok::<_, Fault>((
                self.register_relay(members, connection, peer, None),
                prepared,
            ))
        };
        let Nic {
            port: Port { device, .. },
            distance,
        } = &nics[port];
        let failure = match self.allows_gdr(port).then(|| attempt(true)) {
            Some(Ok(prepared)) => return Ok(prepared),
            Some(Err(fault)) => Some(verbs.refusal_of_gpus(port).unwrap_or(fault.message)),
            None if self.gdr_level >= Some(*distance) => None,
            None => self.is_gdr_expected.then(|| {
                format!(
                    "its path to the GPU is {}. In a virtual machine, name the cloud's topology file in NCCL_TOPO_FILE; \
                     otherwise set ROUNDEL_GDR_LEVEL to {0} if that works here, or to PXB to silence this",
                    distance.name()
                )
            }),
        };
        if let Some(why) = failure {
            warn_once(&format!(
                "RDMA on {device} goes through the host's memory, without GPUDirect, since {why}"
            ));
        }
        attempt(false)
    }

    pub(crate) fn start_proxy(
        &self,
        threads: usize,
        ask_gpu: impl Fn() -> GpuState + Send + 'static,
    ) -> Result<Proxy, Fault> {
        Proxy::start(self.rank, &self.relays, &self.cores, threads, ask_gpu)
    }

    /// Why a connection with this peer has stopped, if one has.
    pub(crate) fn breakage(&self, peer: usize) -> Option<Fault> {
        lock(&self.relays)
            .iter()
            .filter(|relay| relay.peer() == peer)
            .find_map(Relayed::breakage)
    }

    /// A peer whose machine lacks some of what was sent to it, and may yet get it.
    pub(crate) fn undelivered(&self) -> Option<usize> {
        lock(&self.relays)
            .iter()
            .find(|relay| !relay.is_delivered())
            .map(Relayed::peer)
    }

    /// Whether a stream from a peer that is gone has more to bring.
    pub(crate) fn is_arriving(&self, peer: usize) -> bool {
        let lines = lock(&self.peer_sockets);
        (lines.iter()).any(|(&(other, _), line)| other == peer && line.is_arriving())
    }

    pub(crate) fn is_in_flight(&self) -> bool {
        lock(&self.relays).iter().any(Relayed::is_in_flight)
    }

    pub(crate) fn close(&self) {
        lock(&self.relays).drain(..).for_each(|relay| relay.close());
        lock(&self.peer_sockets).clear();
        lock(&self.slabs).take();
    }
}

/// A reducer in words that an operator can act on.
pub(crate) fn name_reducer(address: &str) -> String {
    format!("the reducer at {address}")
}

fn portless() -> Fault {
    Fault::new(ErrorKind::Internal, "a link over verbs has no ports")
}
