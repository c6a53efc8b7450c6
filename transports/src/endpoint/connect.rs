//! Makes a rank's ends of its connections. A peer's own thread need not be in a call.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use roundel_device::arch::cpu::Direction;

use super::Endpoint;
use crate::connection::{Connection, Route, Transport};
use crate::control::{Address, Answer, Question, Reply};
use crate::fault::{ErrorKind, Fault};
use crate::memory::{HostMemory, Memory};
use crate::network::Proxy;

impl Endpoint {
    /// The connection from a peer, to be asked for once. It needs nothing of that peer.
    pub fn connect_from(&self, peer: usize, route: Route) -> Result<Connection, Fault> {
        let desk = &self.handle().0;
        match self.path(peer).transport {
            Transport::Socket => {
                desk.network
                    .stream(&self.members, Direction::In, peer, route, &*self.memory)
            }
            _ => desk.open(peer, route),
        }
    }

    /// The connection to a peer, to be asked for once.
    pub fn connect_to(&self, peer: usize, route: Route) -> Result<Connection, Fault> {
        let (desk, path) = (&self.handle().0, self.path(peer));
        let (rank, memory) = (desk.rank, &*self.memory);
        tracing::debug!(rank, peer, ?route, ?path, "connecting");
        let ask = |greeting| {
            self.request(
                desk.address_of(peer),
                peer,
                Question::Connect(route, greeting),
            )
        };
        let refusal = || {
            let message = format!(
                "rank {rank} got no connection from rank {peer}; is it out of file descriptors?"
            );
            Fault::new(ErrorKind::System, message)
        };
        match path.transport {
            Transport::P2p if path.is_within_process => {
                let neighbour = self
                    .neighbour(peer)
                    .ok_or_else(|| Fault::peer_lost(rank, peer))?;
                // It may still be waiting for the roster.
                neighbour.members.get_or_init(|| Arc::clone(&self.members));
                neighbour.open(rank, route)
            }
            Transport::Socket => {
                let line = desk.network.line(peer, route);
                if line.begins_to_dial() {
                    let address =
                        Address::Tcp(self.members.all()[peer].address.ok_or_else(refusal)?);
                    if let (Answer::Yes, Some(socket)) =
                        self.request(address, peer, Question::Stream(route))?
                    {
                        line.open(socket);
                    }
                }
                desk.network
                    .stream(&self.members, Direction::Out, peer, route, memory)
            }
            Transport::Ib => {
                let (connection, prepared) =
                    desk.network
                        .prepare(&self.members, [rank, peer], route, memory)?;
                match (ask(prepared.greeting())?, &connection.relay) {
                    ((Answer::Greeting(greeting), _), Some(relay)) => {
                        relay.connect(prepared, &greeting)?
                    }
                    _ => return Err(refusal()),
                }
                Ok(connection)
            }
            transport => {
                let (Answer::Memory(ticket), Some(file)) = ask(Vec::new())? else {
                    return Err(refusal());
                };
                let len = self.settings().connection_len(route.protocol);
                let allocation = match transport {
                    Transport::P2p => memory.import(&ticket, file, len),
                    _ => memory.adopt(HostMemory.import(&ticket, file, len)?, len),
                };
                allocation.map(Connection::from)
            }
        }
    }

    /// Asks until the peer has an answer.
    fn request(
        &self,
        address: Address,
        peer: usize,
        question: Question,
    ) -> Result<(Answer, Option<OwnedFd>), Fault> {
        let (rank, started) = (self.handle().rank(), Instant::now());
        loop {
            let left = self.timeout.saturating_sub(started.elapsed());
            match self
                .handle()
                .ask_at(address, peer, question.clone(), left)?
            {
                Reply::Nobody => return Err(Fault::peer_lost(rank, peer)),
                Reply::Answered(Answer::Later, _) if !left.is_zero() => {
                    std::thread::sleep(
                        (started.elapsed() / 8)
                            .clamp(Duration::from_micros(50), Duration::from_millis(10)),
                    );
                }
                Reply::Answered(Answer::Later, _) | Reply::Silence => {
                    let message = format!(
                        "rank {peer} at {address} did not answer rank {rank} within {:?}",
                        self.timeout
                    );
                    return Err(Fault::new(ErrorKind::Timeout, message));
                }
                Reply::Answered(answer, file) => return Ok((answer, file)),
            }
        }
    }

    /// Starts a thread that pumps all the rank's relays, if its job has a network.
    pub fn start_proxy(&self) -> Result<Option<Proxy>, Fault> {
        let desk = &self.handle().0;
        self.members
            .network()
            .map(|_| desk.network.start_proxy())
            .transpose()
    }
}
