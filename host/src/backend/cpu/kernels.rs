//! Schedules bound to connections. Both are made on first use, and kept.

use std::collections::hash_map::Entry;

use roundel_device::arch::cpu::fifo::{Receiver, Sender};
use roundel_device::arch::cpu::registration::Span;
use roundel_device::arch::cpu::{Cursor, Direction, IpcRegistration, Link, Links, Role, Stream};
use roundel_transports::{
    Connection, ConnectionKey, Endpoint, ErrorKind, Fault, Relayed, Transport, Window,
};
use rustc_hash::FxHashMap;

use super::epilogue::Finisher;
use super::profiler::Profiler;
use crate::call::request::Request;
use crate::plan::topology::Topology;
use crate::plan::{Binding, Plan};

/// One role on one channel.
pub(super) struct ChannelRole {
    pub channel: u32,
    pub role: Role,
    /// The role's index, if the channel has several.
    pub number: Option<u8>,
    pub scratch: Span,
    /// While it runs.
    pub cursor: Option<Cursor>,
}

/// The CPU's counterpart of a GPU kernel: a rank's roles in a plan, bound to connections, for any length.
/// It belongs to one lane, so one task at a time uses it.
pub(super) struct Kernel {
    pub roles: Vec<ChannelRole>,
    /// Those of its links, senders first. This rank's own thread pumps them, which saves a hand-off each way.
    pub relays: Vec<Relayed>,
    /// A peer that has yet to take what the roles have sent.
    pub unflushed: Option<usize>,
    /// Whether the roles have the weights of a running mean.
    pub is_weighed: bool,
    /// What the roles' `scratch` points into.
    _scratch: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Kernels {
    pub all: Vec<Kernel>,
    pub links: Links,
    /// The epilogues of the present group.
    pub finishers: Vec<Finisher>,
    /// While calls are recorded.
    pub profiler: Option<Box<Profiler>>,
    kernel_indices: FxHashMap<Binding, usize>,
    /// Each end's index among the links, and what keeps its memory mapped.
    ends: FxHashMap<End, (usize, Connection)>,
    /// By peer.
    windows: FxHashMap<usize, Window>,
}

type End = (Direction, usize, ConnectionKey);

impl Kernels {
    pub(super) fn new(profiler: Option<Box<Profiler>>) -> Self {
        Self {
            profiler,
            ..Self::default()
        }
    }

    /// The index of the kernel for a plan, with all its connections made.
    pub(super) fn bind(
        &mut self,
        plan: &Plan,
        request: &Request,
        topology: &Topology,
        endpoint: &Endpoint,
    ) -> Result<usize, Fault> {
        let key = plan.binding(request.lane, request.root);
        if let Some(&index) = self.kernel_indices.get(&key) {
            return Ok(index);
        }
        if let Some(profiler) = &mut self.profiler {
            profiler.recorder.learn(plan.algorithm);
        }
        let own_rank = endpoint.handle().rank();
        let scratch_len = plan.scratch_len() + plan.accumulator_len();
        let mut scratch = vec![0; scratch_len * plan.channels as usize];
        let (mut roles, mut ends) = (Vec::new(), Vec::new());
        for channel in 0..plan.channels {
            let (position, route) = key.place(topology, own_rank, channel);
            let scratch = Span::new(
                scratch
                    .as_mut_ptr()
                    .wrapping_add(scratch_len * channel as usize),
                scratch_len,
            );
            let recorded = plan.algorithm.roles(&position, plan.geometry.chunks);
            let are_several = recorded.len() > 1;
            for (number, mut role) in (0..).zip(recorded) {
                role.bind(|direction, peer| {
                    let no_switch = || Fault::new(ErrorKind::Internal, "the CPU has no switch");
                    let (peer, route) = key.end(peer, route, endpoint).ok_or_else(no_switch)?;
                    let end = (direction, peer, route);
                    if !ends.contains(&end) {
                        ends.push(end);
                    }
                    self.link(end, endpoint)
                })?;
                self.links.reserve(
                    role.widest_fan_in(),
                    endpoint.settings().fifo(plan.protocol).slot_len,
                );
                roles.push(ChannelRole {
                    channel,
                    role,
                    number: are_several.then_some(number),
                    scratch,
                    cursor: None,
                });
            }
        }
        self.kernel_indices.insert(key, self.all.len());
        ends.sort_by_key(|(direction, ..)| *direction == Direction::In);
        self.all.push(Kernel {
            roles,
            relays: ends
                .iter()
                .filter_map(|end| self.ends[end].1.relay.clone())
                .collect(),
            unflushed: None,
            is_weighed: false,
            _scratch: scratch,
        });
        Ok(self.all.len() - 1)
    }

    /// Lets the links with a peer reach its shared buffers.
    #[cold]
    pub(super) fn open_window(&mut self, peer: usize, endpoint: &Endpoint) -> Result<(), Fault> {
        let window = match self.windows.entry(peer) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(vacancy) => vacancy.insert(endpoint.window(peer)?),
        };
        self.links.open_window(peer, window.span());
        Ok(())
    }

    fn link(
        &mut self,
        end @ (direction, peer, route): End,
        endpoint: &Endpoint,
    ) -> Result<usize, Fault> {
        let vacancy = match self.ends.entry(end) {
            Entry::Occupied(known) => return Ok(known.get().0),
            Entry::Vacant(vacancy) => vacancy,
        };
        let connection = match direction {
            Direction::In => endpoint.connect_from(peer, route)?,
            Direction::Out => endpoint.connect_to(peer, route)?,
        };
        let start = std::ptr::with_exposed_provenance_mut(connection.start.address as usize);
        let layout = route.fifo(endpoint.members(), [endpoint.handle().rank(), peer]);
        // SAFETY: `ends` keeps the memory for as long as `links` lives, and the map makes each end once.
        let mut fifo = unsafe { layout.at(start) };
        fifo.is_relayed = connection.relay.is_some();
        let direct = endpoint.path(peer).allows_direct();
        let is_shm =
            peer < endpoint.settings().ranks && endpoint.path(peer).transport == Transport::Shm;
        let ipc_registration = is_shm.then(|| IpcRegistration {
            page_len: rustix::param::page_size(),
            ..IpcRegistration::default()
        });
        let stream = (connection.relay.clone())
            .filter(|_| {
                peer < endpoint.settings().ranks
                    && endpoint.path(peer).transport == Transport::Socket
            })
            .map(|relay| Box::new(relay) as Box<dyn Stream>);
        let Links {
            senders, receivers, ..
        } = &mut self.links;
        let count = match direction {
            Direction::In => {
                receivers.push(Link {
                    end: Receiver::new(fifo),
                    peer,
                    direct,
                    ipc_registration,
                    stream,
                });
                receivers.len()
            }
            Direction::Out => {
                senders.push(Link {
                    end: Sender::new(fifo).probing(route.protocol),
                    peer,
                    direct,
                    ipc_registration,
                    stream,
                });
                senders.len()
            }
        };
        Ok(vacancy.insert((count - 1, connection)).0)
    }
}

#[cfg(test)]
mod tests {
    use roundel_device::wire::SLOTS;

    use crate::{Call, Config, Group, Protocol, Transport};

    #[test]
    fn long_payloads_arrive_through_every_slot_and_past_a_relay() {
        for transport in [Transport::P2p, Transport::Shm, Transport::Socket] {
            let config = Config::new()
                .transport(transport)
                .direct(false)
                .buffer_size(Protocol::Simple, 1 << 20)
                .timeout(std::time::Duration::from_secs(30))
                .variable("ROUNDEL_SOCKET_IFNAME", "lo");
            let comms = config.init_all(2).unwrap();
            for kibibytes in [80, 128, 512, 520] {
                for round in 0..4 * SLOTS as u32 {
                    let sent: Vec<u32> = (round..).take(kibibytes << 8).collect();
                    let mut found = vec![0; sent.len()];
                    let mut group = Group::new();
                    let calls = [Call::send(&sent, 1), Call::recv(&mut found, 0)];
                    for (comm, call) in comms.iter().zip(calls) {
                        group.push(comm, call.protocol(Protocol::Simple).channels(1));
                    }
                    group.run().unwrap();
                    assert!(found == sent, "{kibibytes} KiB over {transport:?}");
                }
            }
        }
    }
}
