//! The connections that a workload's plans make, and the ports that each passes through.

use std::collections::hash_map::Entry;
use std::rc::Rc;

use roundel_dsl::ir::Via;
use roundel_dsl::script::Script;
use roundel_transports::ConnectionKey;
use rustc_hash::FxHashMap;

use super::port::Port;
use super::site::Site;
use crate::plan::{Binding, Key, Plan, second};
use crate::{Error, Result};

/// About 1.6 GB: two rings of 4,096 ranks.
const MOST_STEPS: usize = 1 << 26;

/// One channel of a plan.
pub(super) struct Wiring {
    pub script: Rc<Script>,
    /// For each of the script's connections, its place among the fabric's.
    pub links: Box<[u32]>,
}

/// A connection, which lasts from call to call.
pub(super) struct Link {
    /// The sender and the receiver.
    pub ends: [usize; 2],
    pub route: ConnectionKey,
    pub is_far: bool,
    /// The one by which it leaves and the one by which it arrives; or just one, or none, where less can be shared.
    pub ports: [Option<u32>; 2],
}

#[derive(PartialEq, Eq, Hash)]
enum Place {
    /// A node, its NIC and the direction.
    Nic(usize, usize, usize),
    /// A rank and the direction.
    ToSwitch(usize, usize),
    Between([usize; 2]),
    /// A reducer and the direction.
    Reducer(usize, usize),
}

#[derive(Default)]
pub(super) struct Fabric {
    pub links: Vec<Link>,
    pub ports: Vec<Port>,
    /// By algorithm, root and layout.
    scripts: FxHashMap<(u64, usize, u32), Rc<Script>>,
    /// Of all those.
    steps: usize,
    wirings: FxHashMap<Binding, Rc<[Wiring]>>,
    link_places: FxHashMap<([usize; 2], Via, ConnectionKey), u32>,
    port_places: FxHashMap<Place, u32>,
}

impl Fabric {
    /// By channel.
    pub(super) fn wire(&mut self, plan: &Plan, key: &Key, site: &Site) -> Result<Rc<[Wiring]>> {
        let binding = plan.binding(key.lane, key.root);
        if let Some(known) = self.wirings.get(&binding) {
            return Ok(Rc::clone(known));
        }
        self.admit(plan, key, site)?;
        let (registry, mut all) = (&site.registry, Vec::new());
        let topology = registry.topology_of(plan.algorithm);
        for channel in 0..plan.channels {
            let layout = registry.first_alike(plan.algorithm, channel);
            let script = match self
                .scripts
                .entry((plan.algorithm.0.hash, key.root, layout))
            {
                Entry::Occupied(known) => Rc::clone(known.get()),
                Entry::Vacant(vacancy) => {
                    let script = registry.script(plan.algorithm, key.root, channel, Script::of)?;
                    Rc::clone(vacancy.insert(Rc::new(script)))
                }
            };
            let (_, route) = binding.place(topology, 0, channel);
            let links = (script.connections.iter().zip(&script.vias)).map(|(ends, &via)| {
                self.link(ends.map(|end| binding.rank_of(end)), via, route, site)
            });
            all.push(Wiring {
                links: links.collect(),
                script,
            });
        }
        Ok(Rc::clone(self.wirings.entry(binding).or_insert(all.into())))
    }

    /// Counts the primitives that a plan would add, and refuses too many before any is unrolled.
    fn admit(&mut self, plan: &Plan, key: &Key, site: &Site) -> Result<()> {
        let is_new = |&channel: &u32| {
            site.registry.first_alike(plan.algorithm, channel) == channel
                && !self
                    .scripts
                    .contains_key(&(plan.algorithm.0.hash, key.root, channel))
        };
        let layouts = (0..plan.channels).filter(is_new).count();
        self.steps += layouts * site.registry.primitives(plan.algorithm, key.root);
        match self.steps <= MOST_STEPS {
            true => Ok(()),
            false => Err(Error::invalid(format!(
                "with {}, all ranks' passes have over {MOST_STEPS} primitives; force fewer channels",
                plan.algorithm
            ))),
        }
    }

    fn link(&mut self, ends: [usize; 2], via: Via, route: ConnectionKey, site: &Site) -> u32 {
        let route = if via == Via::Second {
            second(route)
        } else {
            route
        };
        let next = self.links.len() as u32;
        let index = *self.link_places.entry((ends, via, route)).or_insert(next);
        if index != next {
            return index;
        }
        let (local, network, is_far) = (
            site.rates.local,
            site.rates.network,
            ends[0].max(ends[1]) >= site.ranks || site.node(ends[0]) != site.node(ends[1]),
        );
        let (rate, burst) = if is_far {
            (network.gb_per_s, network.burst_bytes)
        } else {
            (local.gb_per_s, 0.0)
        };
        let ports = [0, 1].map(|side| {
            let place = match ends[side] {
                _ if rate.is_infinite() => return None,
                // The owner's link carries the switch's data once, which its connection to itself stands for.
                _ if via == [Via::Cast, Via::Fold][side] && ends[0] != ends[1] => return None,
                rank if rank >= site.ranks => Place::Reducer(
                    (route.channel as usize + rank - site.ranks) % site.reducers.max(1),
                    side,
                ),
                rank if is_far => Place::Nic(site.node(rank), site.nic(rank, route), side),
                rank if local.switched => Place::ToSwitch(rank, side),
                _ if side == 0 => Place::Between(ends),
                _ => return None,
            };
            Some(*self.port_places.entry(place).or_insert_with(|| {
                self.ports.push(Port::new(rate, burst));
                self.ports.len() as u32 - 1
            }))
        });
        self.links.push(Link {
            ends,
            route,
            is_far,
            ports,
        });
        index
    }
}
