//! The provider whose reducers are [servers](super::Reducer), over TCP or verbs.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use roundel_device::arch::cpu::Direction;
use rustix::net::sockopt;

use super::address::resolve;
use super::{Applicant, Client, Provider, Standing};
use crate::config::id::JobId;
use crate::config::{Options, ReducerSecret, Transport};
use crate::connection::Connection;
use crate::control::{
    Address, Application, Envelope, Membership, Query, Reply, Request, Response, Shape, ask_all,
};
use crate::fault::{ErrorKind, Fault};
use crate::net::name_reducer;
use crate::topology::nics;

/// A rank may be late for half an hour, but a reducer runs before its jobs do.
const LONGEST_ENROLMENT: Duration = Duration::from_secs(20);

#[derive(Debug)]
pub(super) struct Servers {
    id: JobId,
    /// As it was listed, and as it resolved.
    addresses: Vec<(String, SocketAddr)>,
}

impl Servers {
    pub(super) fn new(options: &Options) -> Result<Self, Fault> {
        let find = |listed: &String| Ok((listed.clone(), resolve(listed, options)?));
        Ok(Self {
            id: ReducerSecret::id(options),
            addresses: options
                .reducers
                .iter()
                .map(find)
                .collect::<Result<_, Fault>>()?,
        })
    }

    /// The outer error is the communicator's fault.
    fn ask_all(
        &self,
        client: Client<'_>,
        requests: impl IntoIterator<Item = (usize, Request)>,
        patience: Duration,
    ) -> Result<Vec<Result<Reply, Fault>>, Fault> {
        let query = |(reducer, request): (usize, _)| Query {
            address: Address::Tcp(self.addresses[reducer].1),
            envelope: Envelope {
                from: client.rank,
                to: Envelope::REDUCER,
                request,
            },
            patience,
        };
        let queries = Vec::from_iter(requests.into_iter().map(query));
        let replies = ask_all(&self.id, &queries, || client.fault.get().is_none());
        client.fault.get().cloned().map_or(Ok(replies), Err)
    }

    fn request(
        &self,
        reducer: usize,
        applicant: &Applicant<'_>,
        request: Request,
    ) -> Result<(Response, Option<OwnedFd>), Fault> {
        let (client, patience) = (applicant.client, applicant.timeout.min(LONGEST_ENROLMENT));
        let (rank, name) = (client.rank, self.name(reducer));
        let (kind, message) = match self
            .ask_all(client, [(reducer, request)], patience)?
            .remove(0)?
        {
            Reply::Answered(Response::Failed(fault), _) => {
                (fault.kind, format!("{name} refused rank {rank}: {fault}"))
            }
            Reply::Answered(response, socket) => return Ok((response, socket)),
            Reply::Nobody => (
                ErrorKind::PeerLost,
                format!("{name} is not running, but rank {rank} needs it"),
            ),
            Reply::Silence => (
                ErrorKind::Timeout,
                format!(
                    "{name} does not answer, so it is stopped or cut off: rank {rank} waited {patience:?} to connect"
                ),
            ),
        };
        Err(Fault::new(kind, message))
    }

    fn nonsense(&self, reducer: usize) -> Fault {
        let message = format!("{} answered another question", self.name(reducer));
        Fault::new(ErrorKind::Internal, message)
    }

    /// This rank's RDMA port and the reducer's, if they are to use any.
    fn ports(
        &self,
        reducer: usize,
        applicant: &Applicant<'_>,
    ) -> Result<Option<[usize; 2]>, Fault> {
        let (members, rank) = (applicant.members, applicant.client.rank);
        if members.path(rank, applicant.peer).transport != Transport::Ib {
            return Ok(None);
        }
        let (Response::Ports(theirs), _) = self.request(reducer, applicant, Request::Ports)? else {
            return Err(self.nonsense(reducer));
        };
        let chosen = theirs.and_then(|theirs| {
            let own = applicant.network.nics()?;
            let turn = rank + applicant.route.channel as usize;
            nics::choose([&own, &theirs], None, [turn; 2])
                .ok_or_else(|| "its ports are on another fabric".into())
        });
        chosen.map(Some).or_else(|why| {
            let lack = format!(
                "{} has no RDMA port for rank {rank}: {why}",
                self.name(reducer)
            );
            if members.settings().transport == Some(Transport::Ib) {
                let message = format!("the IB transport was forced, but {lack}");
                return Err(Fault::new(ErrorKind::Mismatch, message));
            }
            tracing::warn!("{lack}; they use sockets");
            Ok(None)
        })
    }
}

impl Provider for Servers {
    fn count(&self) -> usize {
        self.addresses.len()
    }

    fn name(&self, reducer: usize) -> String {
        name_reducer(&self.addresses[reducer].0)
    }

    fn enrol(
        &self,
        reducer: usize,
        membership: Membership,
        applicant: &Applicant<'_>,
    ) -> Result<[Connection; 2], Fault> {
        let &Applicant {
            network,
            members,
            memory,
            peer,
            route,
            ..
        } = applicant;
        let settings = members.settings();
        let apply = |verbs| {
            let shape = Shape {
                slot_len: settings.fifo(route.protocol).slot_len,
                first_step: settings.first_step,
            };
            let request = Request::Enrol(Box::new(Application {
                membership,
                shape,
                verbs,
            }));
            let (Response::Enrolled(greetings), Some(socket)) =
                self.request(reducer, applicant, request)?
            else {
                return Err(self.nonsense(reducer));
            };
            // A rank that has its answers has nothing left to send. One that fails may have, and the reducer would
            // not see an orderly close behind data that it has no room for.
            let _ = sockopt::set_socket_linger(&socket, Some(Duration::ZERO));
            network.peer_socket(peer, route).open(socket);
            Ok(greetings)
        };
        let Some([own, theirs]) = self.ports(reducer, applicant)? else {
            apply(None)?;
            let end = |direction| network.tcp_connection(members, direction, peer, route, memory);
            return Ok([end(Direction::Out)?, end(Direction::In)?]);
        };
        let end = |direction| network.prepare_at(own, members, direction, peer, route, memory);
        let ends = [end(Direction::Out)?, end(Direction::In)?];
        let greetings = ends.each_ref().map(|(_, prepared)| prepared.greeting());
        let replies = apply(Some((theirs, greetings)))?.ok_or_else(|| self.nonsense(reducer))?;
        let connections = ends.each_ref().map(|(connection, _)| connection.clone());
        for ((connection, prepared), reply) in ends.into_iter().zip(replies) {
            if let Some(relay) = connection.relay {
                relay.connect(prepared.connect(&reply))?;
            }
        }
        Ok(connections)
    }

    fn consult(
        &self,
        client: Client<'_>,
        node: u32,
        groups: &[(usize, Vec<u128>)],
        patience: Duration,
    ) -> Result<Vec<Standing>, Fault> {
        let request = |(reducer, groups): &(usize, Vec<u128>)| {
            (*reducer, Request::Progress(node, groups.clone()))
        };
        let read = |reply: Result<Reply, Fault>| match reply {
            Ok(Reply::Answered(Response::Progress(all), _)) => Standing::Serving(all),
            Ok(Reply::Nobody) => Standing::Gone,
            // Another secret or version: the one that served this rank has given up its port.
            Err(fault) if fault.kind == ErrorKind::Mismatch => Standing::Gone,
            _ => Standing::Silent,
        };
        let replies = self.ask_all(client, groups.iter().map(request), patience)?;
        Ok(replies.into_iter().map(read).collect())
    }
}
