//! Makes a rank's ends of its connections. A peer's own thread need not be in a call.

use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use roundel_device::arch::cpu::Direction;
use roundel_device::wire::Protocol;

use super::Endpoint;
use crate::collnet::Applicant;
use crate::config::Transport;
use crate::connection::{Connection, ConnectionKey};
use crate::control::{Address, Need, Query, Reply, Request, Response, Wait};
use crate::fault::{ErrorKind, Fault};
use crate::health::inspect::Finding;
use crate::health::stall::Stall;
use crate::local::shared_buffers::Window;
use crate::net::{GpuState, Proxy};
use crate::os::{Moment, lock, warn_once};

/// Long enough for a lost SYN to be sent again.
const PATIENCE_OF_A_PROBE: Duration = Duration::from_secs(2);

impl Endpoint {
    /// The connection from a peer, to be asked for once. It needs nothing of a peer that is a rank.
    pub fn connect_from(&self, peer: usize, route: ConnectionKey) -> Result<Connection, Fault> {
        self.pin_connection(self.incoming(peer, route)?)
    }

    /// The connection to a peer, to be asked for once.
    pub fn connect_to(&self, peer: usize, route: ConnectionKey) -> Result<Connection, Fault> {
        self.pin_connection(self.outgoing(peer, route)?)
    }

    fn incoming(&self, peer: usize, route: ConnectionKey) -> Result<Connection, Fault> {
        if peer >= self.settings().ranks {
            return self.enrol(peer, route).map(|[_, from]| from);
        }
        let state = &self.handle().0;
        lock(&state.partners).insert(peer);
        match self.path(peer).transport {
            Transport::Socket => state.network.tcp_connection(
                &self.members,
                Direction::In,
                peer,
                route,
                &*self.memory,
            ),
            Transport::P2p | Transport::Shm | Transport::Ib => state.open(peer, route),
        }
    }

    fn outgoing(&self, peer: usize, route: ConnectionKey) -> Result<Connection, Fault> {
        if peer >= self.settings().ranks {
            return self.enrol(peer, route).map(|[to, _]| to);
        }
        let (state, path) = (&self.handle().0, self.path(peer));
        let (rank, memory) = (state.rank, &*self.memory);
        tracing::debug!(rank, peer, ?route, ?path, "connecting");
        lock(&state.partners).insert(peer);
        let ask = |greeting| {
            self.request(
                state.address_of(peer),
                peer,
                Request::Connect(route, greeting),
            )
        };
        let refusal = || self.refusal(peer);
        match path.transport {
            Transport::P2p if path.is_within_process => {
                let neighbour = self.neighbour(peer).ok_or_else(|| self.handle.lose(peer))?;
                // It may still be waiting for the roster.
                neighbour.members.get_or_init(|| Arc::clone(&self.members));
                neighbour
                    .open(rank, route)
                    .map_err(|fault| match fault.kind {
                        ErrorKind::PeerLost => self.handle.lose(peer),
                        _ => fault,
                    })
            }
            Transport::Socket => {
                let stream = state.network.peer_socket(peer, route);
                if stream.begins_to_dial() {
                    let address = self.stream_address(peer, route)?;
                    if let (Response::Yes, Some(socket)) =
                        self.request(address, peer, Request::Stream(route))?
                    {
                        stream.open(socket);
                    }
                }
                state
                    .network
                    .tcp_connection(&self.members, Direction::Out, peer, route, memory)
            }
            Transport::Ib => {
                let (connection, prepared) =
                    state
                        .network
                        .prepare(&self.members, [rank, peer], route, memory)?;
                match (ask(prepared.greeting())?, &connection.relay) {
                    ((Response::Greeting(greeting), _), Some(relay)) => {
                        relay.connect(prepared.connect(&greeting))?
                    }
                    _ => return Err(refusal()),
                }
                Ok(connection)
            }
            transport @ (Transport::P2p | Transport::Shm) => {
                let (Response::Memory(ticket), file) = ask(Vec::new())? else {
                    return Err(refusal());
                };
                let len = route.len(&self.members, [rank, peer]);
                let pool = || {
                    let (_, file) = self.request(state.address_of(peer), peer, Request::Pool)?;
                    file.ok_or_else(refusal)
                };
                let allocation = match transport {
                    Transport::Shm if state.own.gpu.is_some() => {
                        self.map_slab(peer, &ticket, file, len)
                    }
                    _ => memory.import(&ticket, file.ok_or_else(refusal)?, len, &pool),
                };
                allocation
                    .map(Connection::from)
                    .map_err(|fault| self.unless_lost(peer, fault))
            }
        }
    }

    /// Where to dial a peer for a route: on the channel's interfaces, unless those turn out not to reach each other.
    fn stream_address(&self, peer: usize, route: ConnectionKey) -> Result<Address, Fault> {
        let usual = self.members.all()[peer]
            .address
            .ok_or_else(|| self.refusal(peer))?;
        let ends = [self.handle.rank(), peer];
        let Some([own, theirs]) =
            self.members
                .interfaces(ends, route.channel, route.point_to_point)
        else {
            return Ok(Address::Tcp(usual));
        };
        let address = Address::TcpFrom(theirs.address, own.address.ip());
        // A stream is granted only once, so something harmless is asked first.
        let answers = |address| {
            let query = Query {
                address,
                ..self.handle.inspection(peer, None, PATIENCE_OF_A_PROBE)
            };
            matches!(self.handle.ask(query, || true), Ok(Reply::Answered(..)))
        };
        let (names, mut probed) = (
            [&own.name, &theirs.name].map(String::clone),
            lock(&self.probed),
        );
        // One node that is cut off rules the rail out, or each of the others could take as long.
        let reached = probed.entry(names).or_insert_with(|| Some(HashSet::new()));
        let Some(addresses) = reached else {
            return Ok(Address::Tcp(usual));
        };
        if addresses.contains(&theirs.address.ip()) || answers(address) {
            addresses.insert(theirs.address.ip());
            return Ok(address);
        }
        // A peer that is busy or gone says nothing of the interface.
        if answers(Address::Tcp(usual)) && !answers(address) {
            *reached = None;
            warn_once(&format!(
                "{} does not reach another node's {}, so their streams take another interface",
                own.name, theirs.name
            ));
        }
        Ok(Address::Tcp(usual))
    }

    /// Maps the shared buffers of a peer over SHM, which has some.
    pub fn window(&self, peer: usize) -> Result<Window, Fault> {
        let (_, file) = self.request(self.handle.0.address_of(peer), peer, Request::Arena)?;
        let mapped = file.ok_or_else(|| std::io::Error::other("no descriptor arrived"));
        mapped.and_then(|file| Window::new(&file)).map_err(|error| {
            let rank = self.handle.rank();
            Fault::system(
                &format!("map rank {peer}'s shared buffers on rank {rank}"),
                error,
            )
        })
    }

    /// The number by which this rank names its reducer on a channel as a peer, if the job has reducers.
    ///
    /// Connections with it speak Simple. The ranks of one [rail](crate::Members::rail) each get back, as their
    /// k-th slice, the fold in node order of the k-th slices that they all sent on that channel.
    pub fn reducer(&self, channel: u32) -> Option<usize> {
        let (settings, rail) = (self.settings(), self.members.rail(self.handle.rank()));
        let turn = (channel as usize + rail).checked_rem(settings.reducers.count)?;
        Some(settings.ranks + turn)
    }

    /// The connections to and from a reducer, which are made together.
    fn enrol(&self, peer: usize, route: ConnectionKey) -> Result<[Connection; 2], Fault> {
        if self.reducer(route.channel) != Some(peer)
            || route.protocol != Protocol::Simple
            || route.point_to_point
        {
            let message = format!(
                "rank {} has no peer {peer} on {route:?}",
                self.handle.rank()
            );
            return Err(Fault::new(ErrorKind::Internal, message));
        }
        let state = &self.handle.0;
        state.reducers.connections(&Applicant {
            client: state.client(),
            secret: state.id.secret,
            network: &state.network,
            members: &self.members,
            memory: &*self.memory,
            peer,
            route,
            timeout: *lock(&self.timeout),
        })
    }

    /// A GPU's memory ends with its process, so a peer's death can show as a failure to map that.
    fn unless_lost(&self, peer: usize, fault: Fault) -> Fault {
        // The process may close its sockets a little later.
        std::thread::sleep(Stall::PAUSE);
        let query = self.handle.inspection(peer, None, Stall::PAUSE);
        match self.handle.inspect(&[query], || true).as_deref() {
            Ok([Finding::Gone]) => self.handle.lose(peer),
            _ => fault,
        }
    }

    pub(super) fn refusal(&self, peer: usize) -> Fault {
        let rank = self.handle.rank();
        let message = format!(
            "rank {rank} got no connection from rank {peer}; is it out of file descriptors?"
        );
        Fault::new(ErrorKind::System, message)
    }

    /// Asks until the peer has a response.
    fn request(
        &self,
        address: Address,
        peer: usize,
        request: Request,
    ) -> Result<(Response, Option<OwnedFd>), Fault> {
        (self.try_request(address, peer, request)?).ok_or_else(|| self.handle.lose(peer))
    }

    /// [`Self::request`], but it returns `None` if the peer has gone.
    pub(super) fn try_request(
        &self,
        address: Address,
        peer: usize,
        request: Request,
    ) -> Result<Option<(Response, Option<OwnedFd>)>, Fault> {
        let (started, mut next_inquiry, mut verdict) = (Moment::now(), Stall::PAUSE, Ok(()));
        let mut stall = self.stall(started);
        // The request itself is not given up and asked afresh, since its response is given only once.
        let mut is_wanted = |verdict: &mut Result<(), Fault>| {
            if started.elapsed() >= next_inquiry {
                *verdict = stall.inquire(&[Wait::outside_calls(peer, Need::Connection)], false);
                next_inquiry = started.elapsed() + Stall::PAUSE;
            }
            verdict.is_ok()
        };
        loop {
            let query = Query {
                address,
                ..self.handle.query(peer, request.clone(), Duration::MAX)
            };
            match self.handle.ask(query, || is_wanted(&mut verdict))? {
                Reply::Nobody => return Ok(None),
                Reply::Answered(Response::Later, _) => _ = is_wanted(&mut verdict),
                Reply::Answered(response, file) => return Ok(Some((response, file))),
                Reply::Silence => {}
            }
            verdict.clone()?;
            std::thread::sleep(
                (started.elapsed() / 8).clamp(Duration::from_micros(50), Duration::from_millis(10)),
            );
        }
    }

    /// Starts the threads that pump all the rank's relays, if its job has a network or reducers. `ask_gpu` may block.
    pub fn start_proxy(
        &self,
        ask_gpu: impl Fn() -> GpuState + Send + 'static,
    ) -> Result<Option<Proxy>, Fault> {
        let threads = match self.members.network() {
            Some(Transport::Socket) => self.options.socket_threads,
            None if self.settings().reducers.count == 0 => return Ok(None),
            _ => 1,
        };
        self.handle()
            .0
            .network
            .start_proxy(threads as usize, ask_gpu)
            .map(Some)
    }
}
