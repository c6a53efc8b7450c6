//! Decides whether a plan's direct primitives skip the FIFO.
//!
//! A plan cannot depend on whose buffers are shared. So it only says what to try, and is priced both ways.

use roundel_device::geometry::{Blocks, PACK};
use roundel_device::launch::rendezvous::MULTICAST_BLOCKS;
use roundel_dsl::Needs;

use super::profile::{AlgorithmProfile, OneSided};
use super::rates::Rates;
use super::{Machine, Plan, Problem, Reach, cost};
use crate::{Protocol, Summation};

/// Shorter blocks keep their fast path, which has no registrations.
pub const SHORTEST_SHARED_BLOCK: u64 = 128 << 10;

/// The best form of a plan that uses the FIFOs, and its nanoseconds.
pub(super) fn choose(
    staged: Plan,
    profile: &AlgorithmProfile,
    problem: &Problem,
    rates: &Rates,
) -> (Plan, f64) {
    let links = &problem.links;
    let by_fifo = (
        staged,
        cost::nanoseconds(profile, &staged, false, links, rates),
    );
    if !profile.has_direct || links.reach == Reach::NoLink {
        return by_fifo;
    }
    match (links.machine, profile.one_sided) {
        (Machine::Gpus(gpus), Some(one_sided)) if gpus.can_meet => {
            with_rendezvous(by_fifo, profile, one_sided, problem, rates)
        }
        // Its kernels have no code for registrations.
        (Machine::Gpus(_), _) if profile.is_one_sided => by_fifo,
        // A rank that read a peer's input would lack that peer's factor.
        _ if staged.protocol == Protocol::Simple && !problem.is_scaled => {
            with_registrations(by_fifo, profile, problem, rates)
        }
        _ => by_fifo,
    }
}

fn with_registrations(
    (staged, by_fifo): (Plan, f64),
    profile: &AlgorithmProfile,
    problem: &Problem,
    rates: &Rates,
) -> (Plan, f64) {
    let links = &problem.links;
    let plan = Plan {
        direct: matches!(links.reach, Reach::SomeLinks | Reach::AllLinks),
        uses_shared_buffers: matches!(links.reach, Reach::SharedBuffers | Reach::SomeLinks)
            && matches!((links.machine, links.network), (Machine::Cpu, None))
            && problem.block_len >= SHORTEST_SHARED_BLOCK,
        ..staged
    };
    let [estimate, if_shared] = [links.reach == Reach::AllLinks, true]
        .map(|is_direct| cost::nanoseconds(profile, &plan, is_direct, links, rates));
    // A short call in one hop has no other algorithm that would take it to the fast path.
    let is_short = plan.geometry.channel_len <= plan.geometry.slice_len.into();
    if profile.is_one_sided && is_short && !plan.uses_shared_buffers && by_fifo < estimate {
        return (staged, by_fifo);
    }
    // What it gains by shared buffers only breaks a tie.
    (
        plan,
        estimate + (if_shared - estimate) * f64::from(plan.uses_shared_buffers) / 1024.0,
    )
}

fn with_rendezvous(
    (staged, by_fifo): (Plan, f64),
    profile: &AlgorithmProfile,
    one_sided: OneSided,
    problem: &Problem,
    rates: &Rates,
) -> (Plan, f64) {
    let (links, geometry) = (&problem.links, staged.geometry);
    // Peers' buffers are reached only in whole packs.
    let is_aligned =
        geometry.blocks == Blocks::One || geometry.block_len.is_multiple_of(PACK.into());
    if staged.protocol == Protocol::Ll || !is_aligned || geometry.block_len == 0 {
        return (staged, by_fifo);
    }
    let time = |crossing, moved, blocks| {
        cost::with_rendezvous(
            profile,
            one_sided,
            geometry.block_len,
            [crossing, moved],
            blocks,
            rates,
        )
    };
    // A FIFO's estimate leaves out the receiver's lag, which on the clock adds a tenth or so where a schedule only writes.
    let favour = if one_sided.reads == 0 { 0.9 } else { 1.0 };
    let unicast = favour * time(profile.strains[0].local, one_sided.moved, staged.channels);
    let switch = Needs {
        switch: true,
        ..Needs::default()
    };
    let may_multicast = links.hubs.lack(switch, problem.folding).is_none()
        && problem.summation == Summation::Fastest
        && !problem.is_scaled;
    let multicast = one_sided
        .through_switch
        .filter(|_| may_multicast)
        .map(|[pulls, casts]| {
            // The switch reads each rank's copy of every chunk that is pulled, and writes every one that is cast.
            let ([pulls, casts], ranks) = ([pulls, casts].map(f64::from), links.ranks as f64);
            time(
                (ranks * pulls + casts).max(pulls + ranks * casts),
                pulls + casts,
                staged.channels.min(MULTICAST_BLOCKS),
            )
        });
    let direct = links.reach == Reach::AllLinks && unicast < by_fifo;
    let (usual, if_shared) = (
        if direct { unicast } else { by_fifo },
        multicast.map_or(unicast, |time| time.min(unicast)),
    );
    let uses_shared_buffers = if_shared < usual;
    let plan = Plan {
        direct,
        uses_shared_buffers,
        multicasts: uses_shared_buffers && if_shared < unicast,
        has_rendezvous: direct || uses_shared_buffers,
        ..staged
    };
    // Most programs register nothing, so the others' gain may cost them only a little. One that asks for the switch may well.
    let least = match plan.multicasts {
        true => usual.midpoint(if_shared),
        false => 0.92 * usual,
    };
    (plan, usual.min(if_shared).max(least))
}
