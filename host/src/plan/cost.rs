//! Estimates a plan's time in closed form, cheaply enough to price every candidate for each new call.
//!
//! The first slice has to travel the longest chain of messages. The others follow at the pace of whatever is busiest:
//! a worker, a link within a node, a node's NICs, or a reducer's.
//!
//! It only adds, multiplies and divides, which every machine rounds alike, so that ranks agree even in a near tie.

use roundel_dsl::Load;

use super::profile::{AlgorithmProfile, OneSided, Phase};
use super::rates::{MICROSECOND, Rates, inflation};
use super::{LinkProperties, Plan};
use crate::Protocol;

pub(super) fn nanoseconds(
    profile: &AlgorithmProfile,
    plan: &Plan,
    is_direct: bool,
    links: &LinkProperties,
    rates: &Rates,
) -> f64 {
    let (protocol, channels) = (plan.protocol, f64::from(plan.channels));
    // What one chunk index amounts to on one channel, over all passes.
    let bytes = plan.geometry.block_len as f64 / f64::from(profile.side_by_side) / channels;
    let slices = (bytes / f64::from(plan.geometry.slice_len)).max(1.0);
    let piece = bytes / slices;
    // The rates are those of long calls. A GPU's inlined path moves its one slice of lines about twice as fast.
    let is_inlined =
        rates.is_gpu() && protocol != Protocol::Simple && slices == 1.0 && links.network.is_none();
    let handled = if is_inlined { piece / 2.0 } else { piece };
    let work = |load: &Load, share| rates.work(load, handled, protocol, is_direct, share);

    // The time for one chunk index's piece of every channel to cross a link, and a node's NICs.
    let on_wire = piece * plan.packing.ratio() * inflation(protocol) * channels;
    let nics = links.network.map_or(1.0, |network| {
        let used = network.nics_used(profile.shape, plan.channels);
        match profile.rails {
            0 => used,
            rails => used.min(f64::from(rails) * network.rank_nics as f64),
        }
    });
    let (near_crossing, far_crossing) = (
        on_wire / rates.local.gb_per_s,
        on_wire / nics / rates.network.gb_per_s,
    );

    let strain = &profile.strains[usize::from(plan.channels > 1)];
    let (role, share) = &profile.slowest_roles[usize::from(is_direct)];
    let working = match rates.is_gpu() {
        true => work(role, *share),
        false => work(&strain.rank, 1.0) * channels / strain.channels,
    };
    let [on_one_channel, local] =
        [&profile.strains[0], strain].map(|strain| match rates.local.switched {
            true => strain.local,
            false => strain.pair,
        });
    let pace =
        working.max((local * near_crossing).max(strain.network * far_crossing) / strain.channels);

    let groups = links.hubs.busiest_reducer(profile.rails, plan.channels);
    let pace = pace.max(groups * profile.to_reducer * piece / rates.network.gb_per_s);

    // While a role only receives, or stays within its node, some of its links are idle. Where all a node's ranks
    // cross the network together, each has only a part of the NICs.
    let [quiet, near, far] = &profile.phases;
    let crowd = (profile.strains[0].network / far.sent.max(1.0)).max(1.0);
    let threads = if rates.is_gpu() { 1.0 } else { channels };
    let time = |phase: &Phase, crossing: f64| {
        (work(&phase.load, phase.share) * threads).max(phase.sent * crossing)
    };
    let overlap = local / strain.channels / on_one_channel.max(1.0);
    let within = time(quiet, 0.0) + time(near, near_crossing * overlap);
    let (pace, far_crossing) = match (far.load.steps, quiet.load.steps.min(near.load.steps)) {
        (0, _) => (pace.max(within), far_crossing),
        // Its work within the node is no phase of its own, but the start or the end of a chain.
        (_, 0) => (pace, far_crossing),
        _ => (
            pace.max(within + time(far, far_crossing * crowd)),
            far_crossing * crowd,
        ),
    };

    // Where a root is the busiest while peers read, and they are while they write, neither hides behind the other.
    let pace = pace
        * profile
            .one_sided
            .filter(|_| !is_direct)
            .map_or(1.0, |pass| pass.in_turn);

    let [near_hops, far_hops] = profile.hops.map(f64::from);
    // The chunks in the average message of each kind.
    let [near_width, far_width] =
        [0, 1].map(|kind| f64::from(profile.hauls[kind]) / f64::from(profile.hops[kind].max(1)));
    let relay = |far: usize| Load {
        steps: 1,
        batched_steps: 0,
        messages: 2,
        far_messages: far,
        traffic: 2,
        far_traffic: far,
        touches: 3,
        direct_touches: 2,
    };
    let relaying =
        |far, width: f64| rates.work(&relay(far), handled * width, protocol, is_direct, 1.0);
    let near_hop = relaying(0, near_width).max(near_crossing * near_width);
    let far_hop = relaying(2, far_width) + far_crossing * far_width;
    let latency = near_hops * rates.local.latency_us[protocol]
        + far_hops * rates.network.latency_us[protocol];
    let first = latency * MICROSECOND + (near_hops * near_hop + far_hops * far_hop).max(pace);
    // A role that gathers chunks waits for another's whole pass.
    let handovers = f64::from(profile.roles / 2 * u32::from(profile.chunks > 1));
    rates.start(plan.direct) + first + (handovers + slices - 1.0) * pace + rates.epilogue(plan)
}

/// The same for a one-sided plan on GPUs, when every rank lends its buffers. `crossing` chunks cross the busiest link one
/// way, and so many `blocks` read or write `moved` chunks beyond their GPU.
pub(super) fn with_rendezvous(
    profile: &AlgorithmProfile,
    one_sided: OneSided,
    block_len: u64,
    [crossing, moved]: [f64; 2],
    blocks: u32,
    rates: &Rates,
) -> f64 {
    /// An SM has only so many bytes in flight to its peers. All three are fitted to the emulator's clock.
    const BLOCK_GB_PER_S: f64 = 25.0;
    /// What the requests of reads take of the link, beside their data.
    const REQUESTS: f64 = 0.12;
    const SET_UP_US: f64 = 1.5;
    let chunk = block_len as f64 / f64::from(profile.side_by_side);
    let read = f64::from(one_sided.reads.min(1)) / f64::from(1 + u32::from(one_sided.writes));
    let on_link = crossing * (1.0 + REQUESTS * read) / rates.local.gb_per_s;
    let flow = on_link.max(moved / f64::from(blocks) / BLOCK_GB_PER_S) * chunk;
    // The ranks meet twice. A read goes there and back, and writes end in a fence, as a slice of Simple does.
    let hops = f64::from(2 + one_sided.reads) * rates.local.latency_us[Protocol::Ll];
    let fence = f64::from(one_sided.writes) * rates.worker.slice_us[Protocol::Simple];
    rates.start(false) + (SET_UP_US + hops + fence) * MICROSECOND + flow
}
