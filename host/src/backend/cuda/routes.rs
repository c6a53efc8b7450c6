//! Schedules bound to connections, as routes in device memory. Both are made on first use, and kept.

use std::sync::Arc;

use roundel_device::arch::cpu::{Direction, Role};
use roundel_device::launch::rendezvous::{MAX_RANKS, PEER_INFOS, PeerInfo};
use roundel_device::launch::{self, Channel, FEW_RANKS, Link, MAX_CHANNELS, MAX_LINKS, Side};
use roundel_device::schedule::{MAX_FAN, Peer, Place};
use roundel_device::wire::{FIRST_SLOT, HEAD, RECEIVER_REGISTRATION, SENDER_REGISTRATION, TAIL};
use roundel_transports::{Connection, ConnectionKey, Endpoint, Fault, Lane, Memory};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Device;
use super::arena::upload;
use super::memory::DeviceMemory;
use super::rendezvous::Mailboxes;
use super::switch::Switch;
use crate::call::Position;
use crate::plan::topology::Topology;
use crate::plan::{Binding, Plan};
use crate::{ErrorKind, Protocol};

/// A route for each channel of a plan.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Bound {
    pub routes: launch::Routes,
    /// The most that this rank has on any channel.
    pub roles: u32,
}

pub(super) struct Routes {
    bound: FxHashMap<Binding, Bound>,
    links: FxHashMap<(Direction, usize, ConnectionKey), Link>,
    /// By peer number and channel.
    switch_links: FxHashMap<(Direction, usize, u32), Link>,
    switch: Option<Switch>,
    /// By lane: a number for each channel, and then room for its peer infos.
    sequences: FxHashMap<Lane, u64>,
    /// The lanes whose peer infos are filled in.
    introduced: FxHashSet<Lane>,
    mailboxes: Mailboxes,
    /// By lane and protocol: where each channel's counters start, and how far apart.
    counters: FxHashMap<(Lane, Protocol), (u64, u32)>,
    /// By lane, channel and length. An accumulator comes first in each.
    scratches: FxHashMap<(Lane, u32, usize), u64>,
    /// The address of each plan's table of weights, once a running mean has needed it.
    pub weights: FxHashMap<Binding, u64>,
    /// Once an epilogue has needed [them](super::Cuda::arrivals).
    pub arrivals: Option<u64>,
    lone: Option<Bound>,
    /// Keeps peers' memory mapped.
    connections: Vec<Connection>,
    memory: Arc<DeviceMemory>,
}

impl Routes {
    pub(super) fn new(memory: Arc<DeviceMemory>, switch: Option<Switch>) -> Self {
        Self {
            bound: FxHashMap::default(),
            links: FxHashMap::default(),
            switch_links: FxHashMap::default(),
            switch,
            sequences: FxHashMap::default(),
            introduced: FxHashSet::default(),
            mailboxes: Mailboxes::default(),
            counters: FxHashMap::default(),
            scratches: FxHashMap::default(),
            weights: FxHashMap::default(),
            arrivals: None,
            lone: None,
            connections: Vec::new(),
            memory,
        }
    }

    /// Device memory that lasts as long as the rank, since its arena keeps every slab.
    pub(super) fn allocate(&self, len: usize, initial: &[u8]) -> Result<u64, Fault> {
        Ok(self.memory.allocate(len, initial)?.address)
    }

    /// The routes of a plan, with all their connections made.
    pub(super) fn bind(
        &mut self,
        plan: &Plan,
        lane: Lane,
        root: usize,
        topology: &Topology,
        endpoint: &Endpoint,
    ) -> Result<Bound, Fault> {
        let binding = plan.binding(lane, root);
        if let Some(&bound) = self.bound.get(&binding) {
            return Ok(bound);
        }
        let (counters, counters_len) = self.counters(lane, plan.protocol, endpoint)?;
        let (mut channels, mut most_roles, mut may_batch) = (Vec::new(), 1, true);
        for channel in 0..plan.channels {
            let (position, route) = binding.place(topology, endpoint.handle().rank(), channel);
            let mut roles = plan.algorithm.roles(&position, plan.geometry.chunks);
            most_roles = most_roles.max(roles.len() as u32);
            may_batch &= roles.iter().all(Role::may_batch);
            let mut ends = Vec::new();
            for role in &mut roles {
                role.bind(|direction, peer| {
                    if !ends.contains(&(direction, peer)) {
                        ends.push((direction, peer));
                    }
                    Ok::<_, Fault>(peer)
                })?;
            }
            let mut links = (ends.into_iter())
                .map(
                    |(direction, peer)| match binding.end(peer, route, endpoint) {
                        Some((rank, route)) => self.link(direction, peer, rank, route, endpoint),
                        None => self.switch_link(direction, peer, channel, endpoint),
                    },
                )
                .collect::<Result<Vec<_>, _>>()?;
            for link in &mut links {
                let offset = channel * counters_len + link.side.offset(link.peer.into());
                link.counters = counters + u64::from(offset);
            }
            channels.push(Channel {
                place: position,
                links,
                scratch: self.scratch(plan, lane, channel)?,
            });
        }
        let mut routes = self.upload(&channels, lane)?;
        (routes.counters, routes.counters_len) = (counters, counters_len);
        routes.batch = if may_batch { MAX_FAN as u32 } else { 1 };
        let bound = Bound {
            routes,
            roles: most_roles,
        };
        self.bound.insert(binding, bound);
        Ok(bound)
    }

    /// Readies a lane for its first rendezvous. It has been [bound](Self::bind).
    pub(super) fn introduce(
        &mut self,
        lane: Lane,
        endpoint: &Endpoint,
        device: &Device,
    ) -> Result<(), Fault> {
        if !self.introduced.contains(&lane) {
            let switch = self.switch.as_ref().map_or(0, Switch::window);
            let peer_infos = self
                .mailboxes
                .peer_infos(lane, endpoint, &self.memory, switch)?;
            // SAFETY: the lane has room for its peer infos, which no kernel has used, and the bytes outlive the upkeep.
            device.upkeep(|stream| unsafe {
                upload(
                    self.sequences[&lane] + PEER_INFOS as u64,
                    &peer_infos,
                    stream,
                )
            })?;
            self.introduced.insert(lane);
        }
        Ok(())
    }

    /// Routes with no peer, on any number of channels, for a communicator of one rank.
    pub(super) fn lone(&mut self, topology: &Topology) -> Result<Bound, Fault> {
        if let Some(bound) = self.lone {
            return Ok(bound);
        }
        let channel = |_| Channel {
            place: Position {
                layout: topology.layout(0),
                rank: 0,
                root: 0,
            },
            links: Vec::new(),
            scratch: 0,
        };
        let routes = self.upload(
            &Vec::from_iter((0..MAX_CHANNELS).map(channel)),
            Lane::COLLECTIVES,
        )?;
        Ok(*self.lone.insert(Bound { routes, roles: 1 }))
    }

    /// Where a channel's accumulator ends and its scratch starts; zero if the plan uses neither.
    fn scratch(&mut self, plan: &Plan, lane: Lane, channel: u32) -> Result<u64, Fault> {
        let len = plan.accumulator_len() + plan.scratch_len();
        if len == 0 {
            return Ok(0);
        }
        let key = (lane, channel, len);
        if !self.scratches.contains_key(&key) {
            self.scratches.insert(key, self.allocate(len, &[])?);
        }
        Ok(self.scratches[&key] + plan.accumulator_len() as u64)
    }

    fn upload(
        &mut self,
        channels: &[Channel<Position<'_>>],
        lane: Lane,
    ) -> Result<launch::Routes, Fault> {
        let (mut routes, bytes) = launch::Routes::encode(channels).ok_or_else(|| {
            let count = channels.iter().map(|channel| channel.links.len()).max().unwrap_or(0);
            let rank = channels.first().map_or(0, |channel| channel.place.rank);
            let message = format!("rank {rank} needs {count} connections on one channel, and a kernel can tend {MAX_LINKS}");
            Fault::new(ErrorKind::System, message)
        })?;
        if !self.sequences.contains_key(&lane) {
            let ranks = channels[0].place.len() as usize;
            let peer_infos = if ranks <= MAX_RANKS {
                MAX_CHANNELS * ranks
            } else {
                0
            };
            self.sequences.insert(
                lane,
                self.allocate(PEER_INFOS + peer_infos * size_of::<PeerInfo>(), &[])?,
            );
        }
        routes.sequences = self.sequences[&lane];
        routes.address = self.allocate(bytes.len(), &bytes)?;
        Ok(routes)
    }

    /// This rank's end of a connection to `rank`, whom the schedule calls `peer`. Its counters are left to the caller.
    fn link(
        &mut self,
        direction: Direction,
        peer: usize,
        rank: usize,
        route: ConnectionKey,
        endpoint: &Endpoint,
    ) -> Result<Link, Fault> {
        if let Some(&link) = self.links.get(&(direction, rank, route)) {
            return Ok(link);
        }
        let (connection, side, registrations) = match direction {
            Direction::In => (
                endpoint.connect_from(rank, route)?,
                Side::Receiver,
                [RECEIVER_REGISTRATION, SENDER_REGISTRATION],
            ),
            Direction::Out => (
                endpoint.connect_to(rank, route)?,
                Side::Sender,
                [SENDER_REGISTRATION, RECEIVER_REGISTRATION],
            ),
        };
        let (connection, settings) = (&*self.connections.push_mut(connection), endpoint.settings());
        let (start, slots, relayed) = (
            connection.start.address,
            connection.slots.address,
            connection.relay.is_some(),
        );
        let at = |offset: usize| start + offset as u64;
        let [own_registration, peer_registration] =
            if endpoint.path(rank).allows_direct() && !settings.has_foreign_buffers {
                registrations.map(at)
            } else {
                [0; 2]
            };
        let link = Link {
            counters: 0,
            head: at(HEAD),
            tail: at(TAIL),
            slots,
            own_registration,
            peer_registration,
            slot_len: route
                .fifo(endpoint.members(), [endpoint.handle().rank(), rank])
                .slot_len,
            peer: peer as u16,
            relayed: relayed.into(),
            rank: rank as u32,
            side,
        };
        self.links.insert((direction, rank, route), link);
        Ok(link)
    }

    fn switch_link(
        &mut self,
        direction: Direction,
        peer: usize,
        channel: u32,
        endpoint: &Endpoint,
    ) -> Result<Link, Fault> {
        if let Some(&link) = self.switch_links.get(&(direction, peer, channel)) {
            return Ok(link);
        }
        let (settings, side) = (
            endpoint.settings(),
            if direction == Direction::In {
                Side::Receiver
            } else {
                Side::Sender
            },
        );
        let locate = |switch: &Switch| {
            Some((
                switch.locate(
                    channel,
                    Peer::numbered(peer as i32, settings.ranks as i32),
                    side,
                )?,
                switch.slot_len,
            ))
        };
        let ((start, owner), slot_len) =
            (self.switch.as_ref().and_then(locate)).ok_or_else(|| {
                Fault::new(
                    ErrorKind::Internal,
                    format!("channel {channel} has no peer {peer}"),
                )
            })?;
        let link = Link {
            counters: 0,
            head: start + HEAD as u64,
            tail: start + TAIL as u64,
            slots: start + FIRST_SLOT as u64,
            own_registration: 0,
            peer_registration: 0,
            slot_len,
            peer: peer as u16,
            relayed: 0,
            rank: owner as u32,
            side,
        };
        self.switch_links.insert((direction, peer, channel), link);
        Ok(link)
    }

    /// Those of every connection that a lane can have under a protocol, so that a kernel finds each by its peer.
    fn counters(
        &mut self,
        lane: Lane,
        protocol: Protocol,
        endpoint: &Endpoint,
    ) -> Result<(u64, u32), Fault> {
        if let Some(&counters) = self.counters.get(&(lane, protocol)) {
            return Ok(counters);
        }
        let settings = endpoint.settings();
        let ranks = settings.ranks as i32;
        // A send has two peer numbers, but a short work reads the counters of a few.
        let numbers = lane
            .pair()
            .map_or(Peer::Second(ranks).number(ranks) as u32, |_| FEW_RANKS);
        let each = Side::Sender.offset(numbers);
        // Sends and receives each have half of the blocks.
        let len = each as usize * lane.pair().map_or(MAX_CHANNELS, |_| MAX_CHANNELS / 2);
        let steps = vec![settings.first_step; if settings.first_step == 0 { 0 } else { len / 8 }];
        let counters = (self.allocate(len, bytemuck::cast_slice(&steps))?, each);
        self.counters.insert((lane, protocol), counters);
        Ok(counters)
    }
}
