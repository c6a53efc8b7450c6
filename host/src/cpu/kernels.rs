//! Schedules bound to connections. Both are made on first use, and kept.

use std::collections::hash_map::Entry;

use roundel_device::arch::cpu::fifo::{Receiver, Sender};
use roundel_device::arch::cpu::grant::Span;
use roundel_device::arch::cpu::{Direction, Link, Links, Role, Task};
use roundel_transports::{Allocation, Endpoint, Fault, Route};
use rustc_hash::FxHashMap;

use crate::plan::{Binding, Plan};
use crate::request::Request;
use crate::topology::Topology;

/// One role on one channel.
pub(super) struct Part {
    pub channel: u32,
    pub role: Role,
    pub scratch: Span,
    /// While it runs.
    pub task: Option<Task>,
    /// The peer that it last had to wait for.
    pub awaited: usize,
}

/// A rank's part in a plan, whatever the length. It belongs to one lane, so one job at a time uses it.
pub(super) struct Kernel {
    pub parts: Vec<Part>,
    /// What the parts' `scratch` points into.
    _scratch: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Kernels {
    pub all: Vec<Kernel>,
    pub links: Links,
    kernel_indices: FxHashMap<Binding, usize>,
    link_indices: FxHashMap<(Direction, usize, Route), usize>,
    /// Keeps the links' memory mapped.
    connections: Vec<Allocation>,
}

impl Kernels {
    /// The index of the kernel for a plan, with all its connections made.
    pub fn bind(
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
        let own_rank = endpoint.handle().rank();
        let scratch_len = if plan.uses_scratch {
            plan.geometry.scratch_len() as usize
        } else {
            0
        };
        let mut scratch = vec![0; scratch_len * plan.channels as usize];
        let mut parts = Vec::new();
        for channel in 0..plan.channels {
            let (position, route) = key.place(topology, own_rank, channel);
            let scratch = Span::new(
                scratch
                    .as_mut_ptr()
                    .wrapping_add(scratch_len * channel as usize),
                scratch_len,
            );
            for mut role in (plan.algorithm.0.record)(&position, plan.geometry.chunks) {
                role.bind(|direction, peer| {
                    self.link(direction, key.rank_of(peer), route, endpoint)
                })?;
                self.links.reserve(
                    role.widest_fan_in(),
                    endpoint.settings().slot_len(plan.protocol),
                );
                parts.push(Part {
                    channel,
                    role,
                    scratch,
                    task: None,
                    awaited: own_rank,
                });
            }
        }
        self.kernel_indices.insert(key, self.all.len());
        self.all.push(Kernel {
            parts,
            _scratch: scratch,
        });
        Ok(self.all.len() - 1)
    }

    fn link(
        &mut self,
        direction: Direction,
        peer: usize,
        route: Route,
        endpoint: &Endpoint,
    ) -> Result<usize, Fault> {
        let vacancy = match self.link_indices.entry((direction, peer, route)) {
            Entry::Occupied(known) => return Ok(*known.get()),
            Entry::Vacant(vacancy) => vacancy,
        };
        let connection = match direction {
            Direction::In => endpoint.connect_from(peer, route)?,
            Direction::Out => endpoint.connect_to(peer, route)?,
        };
        let start = std::ptr::with_exposed_provenance_mut(connection.address as usize);
        // SAFETY: `connections` keeps the memory for as long as `links` lives, and the map makes each end once.
        let fifo = unsafe { endpoint.settings().fifo(start, route.protocol) };
        self.connections.push(connection);
        let direct = endpoint.path(peer).allows_direct();
        let Links {
            senders, receivers, ..
        } = &mut self.links;
        let count = match direction {
            Direction::In => {
                receivers.push(Link {
                    end: Receiver::new(fifo),
                    peer,
                    direct,
                });
                receivers.len()
            }
            Direction::Out => {
                senders.push(Link {
                    end: Sender::new(fifo),
                    peer,
                    direct,
                });
                senders.len()
            }
        };
        Ok(*vacancy.insert(count - 1))
    }
}
