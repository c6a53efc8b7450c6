//! Chooses the algorithm, protocol, channels and chunks of a call.
//!
//! A plan is a pure function of what all ranks share, so they agree on it without a message.

mod binding;
mod cost;
mod gpu;
mod key;
mod network;
mod registry;
mod wishes;

use roundel_device::geometry::{Blocks, Geometry, PACK};
use roundel_device::launch::MAX_CHANNELS;
use roundel_device::wire::Format;
use roundel_dsl::ir::DEEP_CHUNK_SLOTS;
use roundel_transports::Settings;

pub(crate) use self::binding::Binding;
use self::cost::Traits;
pub(crate) use self::gpu::Gpus;
pub(crate) use self::key::{Key, Memo, longest};
use self::network::Network;
pub(crate) use self::registry::Registry;
pub(crate) use self::wishes::Wishes;
use crate::{Algorithm, Collective, Error, Protocol, Result, Summation};

/// How a call runs. Equal plans give equal bits.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub(crate) algorithm: Algorithm,
    pub(crate) protocol: Protocol,
    pub(crate) channels: u32,
    pub(crate) direct: bool,
    uses_scratch: bool,
    uses_accumulator: bool,
    pub(crate) geometry: Geometry,
}

impl Plan {
    /// The algorithm.
    pub fn algorithm(&self) -> Algorithm {
        self.algorithm
    }

    /// The protocol.
    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    /// The channels that carry data.
    pub fn channels(&self) -> usize {
        self.channels as usize
    }

    /// Whether the algorithm has direct primitives, and they skip the FIFO on P2P links.
    pub fn is_direct(&self) -> bool {
        self.direct
    }

    /// The bytes of scratch that each channel needs.
    pub(crate) fn scratch_len(&self) -> usize {
        usize::from(self.uses_scratch) * self.geometry.scratch_len() as usize
    }

    /// The bytes of accumulator that each channel needs.
    pub(crate) fn accumulator_len(&self) -> usize {
        usize::from(self.uses_accumulator) * self.geometry.accumulator_len() as usize
    }
}

/// How many of a call's links can be direct.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    NoLink,
    SomeLinks,
    AllLinks,
}

/// What a call runs on.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Machine {
    Cpu,
    Gpus(Gpus),
}

/// What the planner is asked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    pub collective: Collective,
    pub root: usize,
    pub block_len: u64,
    /// As it is in effect.
    pub summation: Summation,
    pub machine: Machine,
    /// Nothing if no link crosses one.
    network: Option<Network>,
    pub reach: Reach,
    /// A forced algorithm, by its place in the registry.
    pub algorithm: Option<usize>,
    pub protocol: Option<Protocol>,
    pub channels: Option<usize>,
}

fn check_channels(channels: Option<usize>) -> Result<()> {
    match channels {
        Some(channels) if !(1..=MAX_CHANNELS).contains(&channels) => Err(Error::invalid(format!(
            "a call can have 1 to {MAX_CHANNELS} channels, not {channels}"
        ))),
        _ => Ok(()),
    }
}

/// The cheapest plan that does what is forced, or why there is none.
fn choose(registry: &mut Registry, settings: &Settings, problem: &Problem) -> Result<Plan> {
    let gpus = match problem.machine {
        Machine::Cpu => None,
        Machine::Gpus(gpus) => gpus.check(problem).map(|()| Some(gpus))?,
    };
    let (mut best, mut refusal) = (None::<((bool, f64), Plan)>, None);
    let (mut candidates, selected) = match problem.algorithm {
        Some(forced) => (vec![forced], None),
        None => (
            Vec::from_iter(0..registry.len()),
            registry.selected(problem.collective)?,
        ),
    };
    candidates.retain(|&index| {
        let algorithm = registry.algorithm(index);
        algorithm.collective() == problem.collective
            && selected
                .as_ref()
                .is_none_or(|list| list.allows(algorithm.name()))
    });
    candidates.sort_by_key(|&index| !registry.wishes.prefers(registry.algorithm(index)));
    let mut protocols = Protocol::ALL.to_vec();
    protocols.retain(|&protocol| {
        registry.wishes.allows(protocol, problem) && gpus.is_none_or(|gpus| gpus.allows(protocol))
    });
    for index in candidates {
        let algorithm = registry.algorithm(index);
        let is_preferred = registry.wishes.prefers(algorithm);
        let is_named = is_preferred || selected.as_ref().is_some_and(|list| !list.excludes);
        // Before its traits, which take a large job long to work out.
        let (summation, is_forced) = (problem.summation, problem.algorithm.is_some());
        match summation.unmet_by(registry.report(index)) {
            Some(need) if is_forced => {
                return Err(Error::invalid(format!(
                    "cannot force {algorithm} with {summation} summation: it does not {need}"
                )));
            }
            Some(_) => continue,
            None if algorithm.is_on_request()
                && !is_forced
                && !is_named
                && summation == Summation::Fastest =>
            {
                continue;
            }
            None => {}
        }
        let traits = match registry.traits(index, problem.root)? {
            Ok(traits) => &traits.clone(),
            Err(unmet) if is_forced => {
                return Err(Error::invalid(format!("cannot force {algorithm}: {unmet}")));
            }
            Err(_) => continue,
        };
        for &protocol in &protocols {
            let Some(plan) = lay_out(
                algorithm,
                traits,
                protocol,
                settings.slot_len(protocol),
                problem,
                &registry.wishes,
            ) else {
                refusal = Some((algorithm, protocol));
                continue;
            };
            let time = match gpus {
                None => cost::nanoseconds(traits, &plan, problem.reach),
                Some(gpus) => gpus.nanoseconds(traits, &plan),
            };
            let time = problem
                .network
                .map_or(time, |network| network.nanoseconds(traits, &plan, time));
            let cost = (!is_preferred, time);
            if best.is_none_or(|(least, _)| cost < least) {
                best = Some((cost, plan));
            }
        }
        // A group's sends share a kernel, so their algorithm must not depend on their size.
        if gpus.is_some() && problem.collective == Collective::SendRecv {
            break;
        }
    }
    best.map(|(_, plan)| plan).ok_or_else(|| {
        Error::invalid(match refusal {
            Some((algorithm, protocol)) => {
                format!("{algorithm} moves more chunks at once than a slot of {} holds; raise its buffer_size", protocol.name())
            }
            None if problem.summation != Summation::Fastest => format!(
                "no algorithm for {} offers {} summation on this communicator; all_reduce and reduce_scatter have one",
                problem.collective, problem.summation
            ),
            None => format!("no algorithm for {} suits this communicator", problem.collective),
        } + &registry.wishes.blame(problem.collective))
    })
}

/// Sizes the slices, chunks and shares; nothing if the widest range cannot fit a slot.
fn lay_out(
    algorithm: Algorithm,
    traits: &Traits,
    protocol: Protocol,
    slot_len: u32,
    problem: &Problem,
    wishes: &Wishes,
) -> Option<Plan> {
    let format = Format::of(protocol);
    // Several slots to a chunk keep a link busy while a peer works on the last one. An algorithm with a single
    // chunk gets that overlap from its passes, which flow sooner when they are short.
    let slots = if traits.deep_chunks && traits.chunks > 1 {
        // A socket's slots are twice as long on the CPU, and a whole chunk waits in the system's buffers, out of the cache.
        let is_halved =
            matches!(problem.machine, Machine::Cpu) && problem.network.is_some_and(Network::is_tcp);
        DEEP_CHUNK_SLOTS as u32 >> u32::from(is_halved)
    } else {
        1
    };
    let room = (slot_len / format.line / traits.widest_range * format.payload)
        .min(i32::MAX as u32 / traits.chunks / slots);
    let slice_len = room / PACK * PACK;
    if slice_len == 0 {
        return None;
    }
    let chosen = || match problem.machine {
        Machine::Gpus(gpus) => {
            let most = gpus.most_channels(problem.collective).into();
            wishes
                .bound(gpus.channels(traits, protocol, problem), problem)
                .min(most)
        }
        Machine::Cpu => {
            let stripes = problem.network.and_then(|network| network.stripes(problem));
            // One thread runs every channel, so a second pays only where it balances the two trees.
            let trees =
                1 + u64::from(traits.differs_by_channel && problem.block_len > slice_len.into());
            wishes.bound(stripes.unwrap_or(trees), problem)
        }
    };
    let wanted = problem.channels.map_or_else(chosen, |forced| forced as u64);
    let channel_len = problem
        .block_len
        .div_ceil(wanted)
        .max(1)
        .next_multiple_of(PACK.into());
    let blocks = match problem.collective {
        Collective::AllGather => Blocks::InOutput,
        Collective::ReduceScatter => Blocks::InInput,
        _ => Blocks::One,
    };
    Some(Plan {
        algorithm,
        protocol,
        channels: problem.block_len.div_ceil(channel_len).max(1) as u32,
        direct: protocol == Protocol::Simple && traits.has_direct && problem.reach != Reach::NoLink,
        uses_scratch: traits.uses_scratch,
        uses_accumulator: traits.uses_accumulator,
        geometry: Geometry {
            block_len: problem.block_len,
            channel_len,
            chunk_len: slice_len * slots,
            slice_len,
            chunks: traits.chunks,
            blocks,
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Config;

    #[test]
    fn shares_and_passes_stay_exact_up_to_2_to_the_40_elements() {
        let settings = Config::new()
            .terms(crate::config::Backend::Cpu, 7)
            .unwrap()
            .settings;
        let mut registry = Registry::new(
            crate::topology::Topology::single_node(7),
            Config::new().wishes().unwrap(),
        )
        .unwrap();
        for collective in Collective::ALL {
            for block_len in [(1 << 31) + 1, (1 << 32) - 1, (8 << 40) - 8, 8 << 40] {
                for channels in [None, Some(3), Some(64)] {
                    let problem = Problem {
                        collective,
                        root: 0,
                        block_len,
                        summation: Summation::Fastest,
                        machine: Machine::Cpu,
                        network: None,
                        reach: Reach::NoLink,
                        algorithm: None,
                        protocol: None,
                        channels,
                    };
                    let Plan {
                        geometry, channels, ..
                    } = choose(&mut registry, &settings, &problem).unwrap();
                    let mut covered = 0;
                    for (start, end) in (0..channels).map(|channel| geometry.share(channel)) {
                        assert_eq!(start, covered);
                        let full = u64::from(geometry.pass(start, end).len);
                        let last = geometry.pass(start + (end - start - 1) / full * full, end);
                        covered = last.offset + u64::from(last.len);
                    }
                    assert_eq!(covered, block_len);
                }
            }
        }
    }
}
