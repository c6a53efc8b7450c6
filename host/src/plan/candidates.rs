//! Prices every way to run a call, or says why it is ruled out, and takes the best.

use std::fmt;

use roundel_device::element::Packing;
use roundel_device::launch::MAX_CHANNELS;
use roundel_dsl::Shape;
use roundel_settings::List;
use roundel_transports::warn_once;

use super::gpu::TORN_LINES;
use super::profile::AlgorithmProfile;
use super::rates::Rates;
use super::{Folding, Machine, Network, Plan, Problem, Registry, SWITCH_CHANNELS, direct, lay_out};
use crate::call::summation::unmet_by;
use crate::{Algorithm, Collective, Error, Protocol, Result, Summation};

/// More channels hold more memory and more of a GPU, so they must take at most this fraction of the time.
const WORTH_MORE_CHANNELS: f64 = 0.98;
/// The margin for noise: a smaller measured gain is as likely luck.
const MEASURABLY_WORTH_MORE_CHANNELS: f64 = 0.95;
const CODEC_NEEDS_SIMPLE: &str = "only Simple carries a codec";
const NOT_SIMPLE: &str = "the network and the switch carry only Simple";

#[derive(Debug)]
pub(crate) struct Candidate {
    pub algorithm: Algorithm,
    /// `None` if the algorithm is ruled out under all.
    pub protocol: Option<Protocol>,
    pub outcome: Result<Priced, Exclusion>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Priced {
    pub plan: Plan,
    pub nanoseconds: f64,
    /// Whether that is a measurement, or else an estimate.
    pub is_measured: bool,
    pub is_preferred: bool,
    /// The most channels that are worth trying.
    pub useful_channels: u64,
    estimate: f64,
}

#[derive(Clone, Debug)]
pub(crate) enum Exclusion {
    AnotherIsForced,
    /// By the variables with this ending.
    Unselected(&'static str),
    Summation(Summation, &'static str),
    OnRequest,
    Shadowed,
    NotSimple,
    CodecNeedsSimple,
    Precondition(String),
    SendsShareAKernel,
    TornLines,
    SlotTooSmall,
}

impl fmt::Display for Exclusion {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AnotherIsForced => out.write_str("another is forced"),
            Self::Unselected(name) => write!(out, "ROUNDEL_{name} or NCCL_{name} leaves it out"),
            Self::Summation(summation, need) => {
                write!(out, "it does not {need}, as {summation} summation asks")
            }
            Self::OnRequest => {
                out.write_str("it runs only when it is named, or a summation needs it")
            }
            Self::Shadowed => out.write_str("a registered algorithm has taken its name"),
            Self::NotSimple => out.write_str(NOT_SIMPLE),
            Self::CodecNeedsSimple => out.write_str(CODEC_NEEDS_SIMPLE),
            Self::Precondition(unmet) => out.write_str(unmet),
            Self::SendsShareAKernel => {
                out.write_str("a group's sends share a kernel, so all take the first algorithm")
            }
            Self::TornLines => out.write_str(TORN_LINES),
            Self::SlotTooSmall => out
                .write_str("it moves more chunks at once than a slot holds; raise its buffer_size"),
        }
    }
}

/// Every algorithm of the collective under every protocol, the preferred first.
pub(crate) fn candidates(registry: &mut Registry, problem: &Problem) -> Result<Vec<Candidate>> {
    let selected = match problem.algorithm {
        Some(_) => None,
        None => registry.selected(problem)?,
    };
    let candidates = candidates_among(registry, problem, selected.as_ref())?;
    let (summation, collective) = (problem.summation, problem.collective);
    let is_unmet = summation != Summation::Fastest
        && candidates
            .iter()
            .all(|candidate| candidate.outcome.is_err());
    if is_unmet && selected.is_some() {
        // A summation decides the result, and a list only the speed.
        warn_once(&format!(
            "ROUNDEL_ALGO or NCCL_ALGO leaves no algorithm for {collective} with {summation} summation, and is ignored for it"
        ));
        return candidates_among(registry, problem, None);
    }
    Ok(candidates)
}

fn candidates_among(
    registry: &mut Registry,
    problem: &Problem,
    selected: Option<&List>,
) -> Result<Vec<Candidate>> {
    let gpus = match problem.links.machine {
        Machine::Cpu => None,
        Machine::Gpus(gpus) => gpus.check(problem).map(|()| Some(gpus))?,
    };
    let mut indices = Vec::from_iter(0..registry.len());
    indices.retain(|&index| registry.algorithm(index).collective() == problem.collective);
    indices.sort_by_key(|&index| !registry.prefers(registry.algorithm(index)));
    let (rates, mut candidates, mut is_settled) =
        (registry.rates(&problem.links), Vec::new(), false);
    let is_coded = matches!(problem.folding, Folding::Coded);
    for index in indices {
        let algorithm = registry.algorithm(index);
        // Before its traits, which take a large job long to work out.
        let refusal = objection(registry, index, problem, selected)?;
        let profile = match refusal.or(is_settled.then_some(Exclusion::SendsShareAKernel)) {
            Some(exclusion) => Err(exclusion),
            None => registry
                .profile(index, problem)?
                .map_err(Exclusion::Precondition),
        };
        let profile = match profile {
            Ok(profile) => profile,
            Err(exclusion) => {
                candidates.push(Candidate {
                    algorithm,
                    protocol: None,
                    outcome: Err(exclusion),
                });
                continue;
            }
        };
        is_settled = gpus.is_some() && problem.collective == Collective::SendRecv;
        for &protocol in Protocol::ALL {
            let outcome = match problem.protocol {
                Some(forced) if forced != protocol => Err(Exclusion::AnotherIsForced),
                _ if is_coded && protocol != Protocol::Simple => Err(Exclusion::CodecNeedsSimple),
                _ if !registry.allows(protocol, problem) => Err(Exclusion::Unselected("PROTO")),
                _ if algorithm.0.needs.hub() && protocol != Protocol::Simple => {
                    Err(Exclusion::NotSimple)
                }
                _ if gpus.is_some_and(|gpus| !gpus.allows(protocol)) => Err(Exclusion::TornLines),
                _ => price(registry, algorithm, &profile, protocol, problem, &rates)
                    .ok_or(Exclusion::SlotTooSmall),
            };
            candidates.push(Candidate {
                algorithm,
                protocol: Some(protocol),
                outcome,
            });
        }
    }
    correct_estimates(&mut candidates);
    Ok(candidates)
}

/// Only an algorithm that the call could use is checked with its root.
fn objection(
    registry: &mut Registry,
    index: usize,
    problem: &Problem,
    selected: Option<&List>,
) -> Result<Option<Exclusion>> {
    if let Some(exclusion) = objection_to_any_root(registry, index, problem, selected) {
        return Ok(Some(exclusion));
    }
    registry.check_root(index, problem.root)?;
    let report = registry.report(index, problem.root);
    if let (Folding::Coded, Some(why)) = (problem.folding, report.uncodable) {
        let unmet = format!("it cannot carry a codec: {why}");
        return Ok(Some(Exclusion::Precondition(unmet)));
    }
    let need = unmet_by(problem.summation, report, Some(problem.links.ranks));
    Ok(need.map(|need| Exclusion::Summation(problem.summation, need)))
}

fn objection_to_any_root(
    registry: &Registry,
    index: usize,
    problem: &Problem,
    selected: Option<&List>,
) -> Option<Exclusion> {
    let (algorithm, summation) = (registry.algorithm(index), problem.summation);
    if problem.algorithm.is_some_and(|forced| forced != index) {
        return Some(Exclusion::AnotherIsForced);
    }
    if selected.is_some_and(|list| !list.allows(algorithm.name())) {
        return Some(Exclusion::Unselected("ALGO"));
    }
    if summation == Summation::Fastest && problem.algorithm.is_none() && registry.is_shadowed(index)
    {
        return Some(Exclusion::Shadowed);
    }
    if let Some(lack) = (problem.links.hubs).lack(algorithm.0.needs, problem.folding) {
        return Some(Exclusion::Precondition(lack.to_owned()));
    }
    if algorithm.0.needs.switch && problem.channels > Some(SWITCH_CHANNELS as usize) {
        return Some(Exclusion::Precondition(format!(
            "the switch has {SWITCH_CHANNELS} channels"
        )));
    }
    // An all-to-all comes here only because it was asked for.
    let is_named = problem.algorithm.is_some()
        || problem.collective == Collective::AllToAll
        || registry.prefers(algorithm)
        || selected.is_some_and(|list| !list.excludes);
    (algorithm.is_on_request() && !is_named && summation == Summation::Fastest)
        .then_some(Exclusion::OnRequest)
}

/// With the best number of channels. `None` if the algorithm cannot be laid out.
fn price(
    registry: &Registry,
    algorithm: Algorithm,
    profile: &AlgorithmProfile,
    protocol: Protocol,
    problem: &Problem,
    rates: &Rates,
) -> Option<Priced> {
    let stripes =
        (problem.links.network).and_then(|network| network.stripes_for(problem.block_len));
    let has_two_trees =
        profile.shape == Shape::Tree && registry.topology(problem.collective).layout(0).nodes() > 1;
    let ([fewest, useful], most) = match problem.links.machine {
        Machine::Gpus(gpus) => {
            let useful = gpus.useful_channels(profile, protocol, problem);
            // The model does not know that one TCP stream cannot fill a link.
            let streams = stripes.filter(|_| problem.links.network.is_some_and(Network::is_tcp));
            (
                [streams.map_or(1, |_| useful), useful],
                gpus.most_channels(problem.collective).into(),
            )
        }
        // One thread runs every channel, so more pay only where they balance the two trees, or a node's NICs.
        Machine::Cpu => {
            let balanced = (problem.links.network)
                .map_or(1, |network| network.balanced_channels(has_two_trees))
                .min(MAX_CHANNELS as u64);
            let long = |stripes: u64| [stripes.max(balanced).min(MAX_CHANNELS as u64); 2];
            (stripes.map_or([1, balanced], long), u64::MAX)
        }
    };
    let most = most.min(problem.links.most_channels[protocol as usize].into());
    let needs = algorithm.0.needs;
    let most = if needs.switch {
        most.min(SWITCH_CHANNELS.into())
    } else {
        most
    };
    // Channels take turns among the reducers.
    let for_reducers =
        (problem.links.hubs.reducers as u64).min(MAX_CHANNELS as u64) * u64::from(needs.network);
    let allowed = |wanted| {
        (problem.channels).map_or_else(
            || registry.bound_channels(wanted, problem).min(most),
            |forced| forced as u64,
        )
    };
    let priced = |channels, measured: Option<f64>| {
        let staged = lay_out(algorithm, profile, protocol, channels, problem)?;
        let (plan, estimate) = direct::choose(staged, profile, problem, rates);
        Some(Priced {
            plan,
            nanoseconds: measured.unwrap_or(estimate),
            is_measured: measured.is_some(),
            is_preferred: registry.prefers(algorithm),
            useful_channels: useful.max(for_reducers),
            estimate,
        })
    };
    let better = |best: Priced, wider: Priced| {
        let worth = match wider.is_measured {
            true => MEASURABLY_WORTH_MORE_CHANNELS,
            false => WORTH_MORE_CHANNELS,
        };
        if wider.nanoseconds < best.nanoseconds * worth {
            wider
        } else {
            best
        }
    };
    let measured = (registry.tuned.curves.iter())
        .filter(|curve| {
            // Calls are measured without stages.
            let is_plain = problem.packing == Packing::PLAIN && problem.row_bytes == 0;
            is_plain
                && curve.is_of(algorithm, protocol)
                && allowed(curve.channels) == curve.channels
        })
        .filter_map(|curve| priced(curve.channels, Some(curve.nanoseconds(problem.block_len)?)));
    measured.reduce(better).or_else(|| {
        // Few distinct counts mean few routes to upload.
        let counts = std::iter::successors(Some(fewest), |count| Some(2 * count))
            .take_while(|&count| count <= useful);
        let best = counts
            .filter_map(|count| priced(allowed(count), None))
            .reduce(better)?;
        // The links may be slower than assumed, so all the reducers share a call unless that costs time.
        let spread = (for_reducers > 1)
            .then(|| useful.next_multiple_of(for_reducers))
            .and_then(|count| priced(allowed(count.min(MAX_CHANNELS as u64)), None));
        Some(spread.map_or(best, |spread| better(spread, best)))
    })
}

/// Lets what was not measured compete with what was: its estimate is taken to be as far out as the fastest one's.
fn correct_estimates(candidates: &mut [Candidate]) {
    let errors = [0, 1, 2].map(|index| {
        let measured = candidates
            .iter()
            .flat_map(|candidate| &candidate.outcome)
            .filter(|priced| priced.is_measured);
        let remoteness = |priced: &Priced| {
            (
                priced.plan.protocol != Protocol::ALL[index],
                priced.nanoseconds,
            )
        };
        let nearest = measured.reduce(|a, b| if remoteness(b) < remoteness(a) { b } else { a });
        nearest.map_or(1.0, |priced| priced.nanoseconds / priced.estimate)
    });
    for priced in candidates
        .iter_mut()
        .flat_map(|candidate| &mut candidate.outcome)
    {
        if !priced.is_measured {
            priced.nanoseconds *= errors[priced.plan.protocol as usize];
        }
    }
}

/// The cheapest candidate once preferences are counted, or why there is none.
pub(crate) fn winner(
    candidates: &[Candidate],
    registry: &Registry,
    problem: &Problem,
) -> Result<Plan> {
    let priced = candidates.iter().flat_map(|candidate| &candidate.outcome);
    let cost = |priced: &Priced| (!priced.is_preferred, priced.nanoseconds);
    if let Some(best) =
        priced.reduce(|best, next| if cost(next) < cost(best) { next } else { best })
    {
        return Ok(best.plan);
    }
    let (collective, blame) = (problem.collective, registry.blame(problem.collective));
    let is_forced = problem.algorithm.is_some();
    let particular = candidates.iter().rev().find_map(|Candidate { algorithm, protocol, outcome }| match outcome {
        Err(Exclusion::Summation(summation, need)) if is_forced => {
            Some(format!("cannot force {algorithm} with {summation} summation: it does not {need}"))
        }
        Err(Exclusion::Precondition(unmet)) if is_forced => Some(format!("cannot force {algorithm}: {unmet}")),
        Err(Exclusion::NotSimple) if is_forced && problem.protocol.is_some() => {
            Some(format!("cannot force {algorithm} under {}: {NOT_SIMPLE}", (*protocol)?.name()))
        }
        Err(Exclusion::CodecNeedsSimple) if problem.protocol.is_some() => {
            Some(format!("cannot force {}: {CODEC_NEEDS_SIMPLE}", (*protocol)?.name()))
        }
        Err(Exclusion::SlotTooSmall) => Some(format!(
            "{algorithm} moves more chunks at once than a slot of {} holds; raise its buffer_size{blame}",
            (*protocol)?.name()
        )),
        _ => None,
    });
    Err(Error::invalid(particular.unwrap_or_else(|| match problem.summation {
        _ if matches!(problem.folding, Folding::Coded) => {
            format!("no algorithm for {collective} can carry a codec, under Simple, on this communicator{blame}")
        }
        Summation::Fastest => format!("no algorithm for {collective} suits this communicator{blame}"),
        summation => format!(
            "no algorithm for {collective} offers {summation} summation on this communicator{blame}"
        ),
    })))
}
