//! Why a call runs as it does.

use std::fmt::{self, Display, Formatter, Write};

use roundel_dsl::ir::Via;
use roundel_dsl::script::{Script, Step};

use super::perf::{BenchmarkCase, Sweep};
use crate::plan::rates::MICROSECOND;
use crate::plan::{Candidate, LinkProperties, Machine, Registry, candidates, winner};
use crate::{AnyCommunicator, Collective, Error, Plan, Result};

/// Every way to run one call, each with its predicted time or the reason that it is ruled out.
///
/// It displays as a table, whose text can change in any release.
#[derive(Debug)]
pub struct Explanation {
    case: BenchmarkCase,
    ranks: usize,
    source: String,
    pub(crate) candidates: Vec<Candidate>,
    /// By candidate, in nanoseconds; empty unless a simulator made this.
    pub(crate) simulated: Vec<Option<f64>>,
    plan: Plan,
    /// In a block, on GPUs.
    most_threads: Option<u32>,
    /// Of the first channel.
    script: Script,
    /// By the script's ranks.
    peers: Vec<PeerInfo>,
}

/// Where one of a script's ranks is in the job.
#[derive(Debug)]
pub struct PeerInfo {
    /// Its rank in the communicator, which differs from the script's for the ends of a send.
    pub rank: usize,
    /// Its node.
    pub node: usize,
    /// Equal for ranks that reach each other with no network.
    pub island: usize,
}

impl Sweep {
    /// Explains each of its calls as a communicator would plan it, having registered the algorithm of
    /// [`Sweep::of`]. Nothing runs, and no other rank is asked.
    pub fn explain(&self, comm: &impl AnyCommunicator) -> Result<Vec<Explanation>> {
        let (comm, ranks) = (comm.inner(), comm.inner().ranks());
        self.to_register
            .map_or(Ok(()), |algorithm| comm.register(algorithm))?;
        comm.with_planner(
            comm.with_registry(|registry| self.lane(registry)),
            |registry, links| {
                (self.cases(ranks)?)
                    .map(|case| Explanation::new(self, case, registry, links))
                    .collect()
            },
        )
    }
}

impl Explanation {
    pub(crate) fn new(
        sweep: &Sweep,
        mut case: BenchmarkCase,
        registry: &mut Registry,
        links: &LinkProperties,
    ) -> Result<Self> {
        let key = sweep.forcing(case.key, registry)?;
        case.key = key;
        let Some(problem) = key.problem(registry, links)?.filter(|_| key.block_len > 0) else {
            let why = if links.ranks == 1 {
                "there is only one rank"
            } else {
                "it is empty once it is cut into whole blocks"
            };
            return Err(Error::invalid(format!(
                "this {} has no plan to explain: {why}",
                case.benchmark.name()
            )));
        };
        let candidates = candidates(registry, &problem)?;
        let plan = winner(&candidates, registry, &problem)?;
        let everyone = registry.topology(Collective::AllReduce);
        let peer = |rank| PeerInfo {
            rank,
            node: everyone.layout(0).node(rank),
            island: everyone.island(rank),
        };
        let peers = match key.lane.pair() {
            Some(pair) => pair.map(peer).into(),
            None => (0..links.ranks).map(peer).collect(),
        };
        Ok(Self {
            case,
            ranks: links.ranks,
            source: registry
                .tuned
                .source
                .clone()
                .unwrap_or("assumed rates, since nothing here has been tuned".into()),
            candidates,
            simulated: Vec::new(),
            plan,
            most_threads: matches!(links.machine, Machine::Gpus(_))
                .then_some(registry.options.most_threads),
            script: registry.script(plan.algorithm, key.root, 0, Script::of)?,
            peers,
        })
    }

    /// The winner.
    pub fn plan(&self) -> Plan {
        self.plan
    }

    /// For the command, which draws the winner's first channel.
    #[doc(hidden)]
    pub fn script(&self) -> (&Script, &[PeerInfo]) {
        (&self.script, &self.peers)
    }

    /// What a rank does in each pass of the winner's first channel, a line for each primitive. `None` for a rank
    /// that has no part in it.
    pub fn steps(&self, rank: usize) -> Option<String> {
        let pair = self.case.key.lane.pair();
        let place = pair.map_or(Some(rank).filter(|_| rank < self.ranks), |pair| {
            pair.iter().position(|&end| end == rank)
        })?;
        let (strands, mut text) = (self.script.strands_of(place), String::new());
        for (role, strand) in strands.iter().enumerate() {
            text += &match strands.len() {
                1 => format!("rank {rank}\n"),
                _ => format!("rank {rank}, role {role}\n"),
            };
            for step in self.script.steps(strand) {
                text += &self.line(step, |peer| pair.map_or(peer, |pair| pair[peer]));
            }
        }
        Some(text)
    }

    fn line(&self, step: &Step, rank_of: impl Fn(usize) -> usize) -> String {
        let chunks = step.chunks().to_string();
        let mut line = format!(
            "  {:<25} {chunks:<10}",
            step.primitive.name().unwrap_or("transfer")
        );
        let (from, to) = self.script.legs(step);
        for (end, (word, legs)) in [("from", from), ("to", to)].into_iter().enumerate() {
            let Some(&first) = legs.first() else { continue };
            let ranks = Vec::from_iter(
                legs.iter()
                    .map(|&leg| rank_of(self.script.connections[leg as usize][end])),
            );
            let list = Vec::from_iter(ranks.iter().map(usize::to_string)).join(", ");
            _ = match (self.script.vias[first as usize], end) {
                _ if ranks[0] >= self.ranks => write!(line, " {word} the network"),
                (Via::Fold, 0) | (Via::Cast, 1) => write!(line, " {word} the switch"),
                (Via::Fold | Via::Cast, _) => write!(line, " {word} the switch of {list}"),
                (Via::Second, _) => write!(line, " {word} {list} (second)"),
                (Via::First, _) => write!(line, " {word} {list}"),
            };
        }
        line.trim_end().to_owned() + "\n"
    }

    fn write_candidate(&self, out: &mut Formatter<'_>, index: usize) -> fmt::Result {
        let Candidate {
            algorithm,
            protocol,
            outcome,
        } = &self.candidates[index];
        let mark = if outcome
            .as_ref()
            .is_ok_and(|priced| priced.plan.is_like(&self.plan))
        {
            '*'
        } else {
            ' '
        };
        write!(
            out,
            "{mark} {:<16} {:<8}",
            algorithm.name(),
            protocol.map_or("any", |own| own.name())
        )?;
        let priced = match outcome {
            Ok(priced) => priced,
            Err(exclusion) => return writeln!(out, " excluded: {exclusion}"),
        };
        let threads = self
            .most_threads
            .map_or(1, |most| priced.plan.threads(priced.plan.roles, most));
        write!(
            out,
            " {:>8} {threads:>7} {:>14.2}",
            priced.plan.channels,
            priced.nanoseconds / MICROSECOND
        )?;
        if let Some(Some(simulated)) = self.simulated.get(index) {
            write!(out, " {:>14.2}", simulated / MICROSECOND)?;
        }
        let basis = if priced.is_measured {
            "measured"
        } else {
            "estimated"
        };
        let preference = if priced.is_preferred {
            ", and preferred"
        } else {
            ""
        };
        writeln!(out, "  {basis}{preference}")
    }
}

impl Display for Explanation {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let (
            BenchmarkCase {
                benchmark,
                size,
                key,
                ..
            },
            geometry,
        ) = (self.case, self.plan.geometry);
        writeln!(
            out,
            "{} of {size} bytes of {} on {} ranks",
            benchmark.name(),
            key.data_type.name(),
            self.ranks
        )?;
        if let Some(epilogue) = key.stages.epilogue {
            writeln!(
                out,
                "It has {epilogue:?}, on rows of {}.",
                key.stages.row_len
            )?;
        }
        if let Some(codec) = key.stages.codec {
            let share = 100.0 * codec.packing.ratio();
            writeln!(
                out,
                "It has {codec:?}, which sends {share:.0}% of the bytes."
            )?;
        }
        if let Some([sender, receiver]) = key.lane.pair() {
            writeln!(
                out,
                "Each send is planned alone. This is one from rank {sender} to rank {receiver}."
            )?;
        }
        writeln!(out, "Times come from {}.\n", self.source)?;
        let simulated = if self.simulated.is_empty() {
            ""
        } else {
            " simulated (us)"
        };
        writeln!(
            out,
            "  algorithm        protocol channels threads predicted (us){simulated}"
        )?;
        let time = |&index: &usize| {
            self.candidates[index]
                .outcome
                .as_ref()
                .map_or(f64::INFINITY, |priced| priced.nanoseconds)
        };
        let mut order = Vec::from_iter(0..self.candidates.len());
        order.sort_by(|a, b| time(a).total_cmp(&time(b)));
        order
            .into_iter()
            .try_for_each(|index| self.write_candidate(out, index))?;
        let (start, end) = geometry.share(0);
        let pass = geometry.pass(start, end);
        write!(
            out,
            "\nChosen: {}, {}{}. Channels: {}. Passes on each: {}. Chunks in a pass: {}, of {} bytes. Slices in a chunk: {}.",
            self.plan.algorithm.name(),
            self.plan.protocol.name(),
            match self.plan {
                Plan {
                    multicasts: true, ..
                } => ", through the switch if the buffers are shared",
                Plan { direct: true, .. } => ", direct",
                Plan {
                    has_rendezvous: true,
                    ..
                } => ", direct if the buffers are shared",
                _ => "",
            },
            self.plan.channels,
            end.div_ceil(pass.len.into()),
            geometry.chunks,
            pass.chunk_len.min(pass.len),
            pass.chunk_len.div_ceil(geometry.slice_len),
        )
    }
}
