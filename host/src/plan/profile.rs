//! What one pass of an algorithm is like, as its IR shows. No algorithm is known by name.

use roundel_device::geometry::Blocks;
use roundel_dsl::ir::{Buffer, Collective, Inbound, Outbound, Program, Shape, Via};
use roundel_dsl::script::{Script, Step, Strand};
use roundel_dsl::{Load, Report};
use rustc_hash::FxHashMap;

use super::blocks_of;
use super::topology::Topology;

/// For one communicator and root.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AlgorithmProfile {
    pub shape: Shape,
    pub chunks: u32,
    /// The chunks that follow one another in a block.
    pub side_by_side: u32,
    /// About how many ranks one rank receives from.
    pub peers: u64,
    pub widest_range: u32,
    /// Those of all ranks.
    pub primitives: usize,
    /// The rails that use the network, and the most chunks that all the ranks of one send to it.
    pub rails: u32,
    pub to_reducer: f64,
    /// The most that any rank has.
    pub roles: u32,
    pub uses_scratch: bool,
    pub uses_accumulator: bool,
    pub deep_chunks: bool,
    pub has_direct: bool,
    /// Whether the program [is one-sided](Program::is_one_sided), and what it does then if GPUs can run it so here.
    pub is_one_sided: bool,
    pub one_sided: Option<OneSided>,
    /// The messages on the longest chain: those within a node, and those over a network.
    pub hops: [u32; 2],
    /// The chunks in those messages.
    pub hauls: [u32; 2],
    /// Of the role with the most traffic, that over a network first: its steps that send nothing and stay within the
    /// node, those that send within it, and those that cross the network.
    pub phases: [Phase; 3],
    /// The role that takes its threads the longest, and its share of a block: through FIFOs, and with direct links.
    pub slowest_roles: [(Load, f64); 2],
    /// With one channel, and with channels that alternate between the two trees, or the two ways round a node.
    pub strains: [Strain; 2],
}

/// What a one-sided pass does between its two meetings.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct OneSided {
    /// The most primitives of one rank that read peers.
    pub reads: u32,
    pub writes: bool,
    /// The most chunks that one rank reads and writes in its peers' buffers.
    pub moved: f64,
    /// Through FIFOs, a pass's writes follow its reads. This is how many times longer that takes than if they overlapped.
    pub in_turn: f64,
    /// Whether every rank has one primitive that the switch could serve: by folding the inputs, and by writing the outputs.
    pub through_switch: Option<[bool; 2]>,
}

impl OneSided {
    /// `None` if the result could depend on how the data is cut into chunks, or a peer could not tell which chunk is offered.
    fn of(program: &Program, script: &Script, carried: &[usize], report: Report) -> Option<Self> {
        let (collective, others) = (program.collective, script.ranks - 1);
        let is_cut_freely = report.reproducible || blocks_of(collective) != Blocks::One;
        if !is_cut_freely || collective.permutes() && carried.iter().any(|&chunks| chunks > 1) {
            return None;
        }
        let (mut all, mut forms) = (Self::default(), Vec::new());
        let (mut busiest, mut overall) = ([0; 2], 1);
        for strand in script.strands() {
            // Of reads and of writes: the chunks that come in, and those that go out.
            let mut crossing = [[0; 2]; 2];
            for step in script.steps(strand) {
                let (from, to) = script.legs(step);
                crossing[usize::from(step.primitive.inbound == Some(Inbound::Written))][0] +=
                    from.len();
                crossing[usize::from(step.primitive.outbound == Some(Outbound::Write))][1] +=
                    to.len();
            }
            busiest = [0, 1].map(|phase| {
                busiest[phase]
                    .max(crossing[phase][0])
                    .max(crossing[phase][1])
            });
            overall = overall
                .max(crossing[0][0] + crossing[1][0])
                .max(crossing[0][1] + crossing[1][1]);
            let moves = |step: &&Step| {
                step.primitive.outbound != Some(Outbound::Offer)
                    && step.primitive.inbound != Some(Inbound::Written)
            };
            let moves = Vec::from_iter(script.steps(strand).iter().filter(moves).map(|step| {
                let (from, to) = script.legs(step);
                (step.primitive, from.len(), to.len())
            }));
            all.reads = all
                .reads
                .max(moves.iter().filter(|(_, from, _)| *from > 0).count() as u32);
            all.writes |= moves.iter().any(|(.., to)| *to > 0);
            all.moved = all
                .moved
                .max(moves.iter().map(|(_, from, to)| from + to).sum::<usize>() as f64);
            forms.push(match moves[..] {
                [(primitive, from, to)] => {
                    let pulls = from == others
                        && primitive.source == Some(Buffer::Input)
                        && !primitive.wide;
                    let casts = to == others && primitive.target.is_some();
                    ((pulls || from == 0) && (casts || to == 0)).then_some([pulls, casts])
                }
                _ => None,
            });
        }
        all.in_turn = ((busiest[0] + busiest[1]) as f64 / overall as f64).max(1.0);
        // Two ranks that pulled one chunk might get different bits.
        let suits =
            |&[pulls, casts]: &[bool; 2]| casts || pulls && collective != Collective::AllReduce;
        let is_uniform = forms.len() == script.ranks && forms.iter().all(|form| *form == forms[0]);
        all.through_switch = forms[0]
            .filter(suits)
            .filter(|_| is_uniform && !collective.permutes());
        Some(all)
    }
}

/// Some of a role's steps.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Phase {
    pub load: Load,
    pub share: f64,
    /// The chunks that they send: within the node, or over the network.
    pub sent: f64,
}

impl Phase {
    fn all(script: &Script, strand: &Strand, topology: &Topology) -> [Self; 3] {
        let is_far = |leg: u32| topology.is_far(script.connections[leg as usize]);
        let mut phases = [Self {
            share: script.share(strand),
            ..Self::default()
        }; 3];
        for step in script.steps(strand) {
            let (load, (_, to)) = (
                script.load(step, is_far).times(step.turns),
                script.legs(step),
            );
            let crosses = load.far_messages > 0;
            let phase = &mut phases[if crosses {
                2
            } else {
                usize::from(!to.is_empty())
            }];
            phase.load += load;
            phase.sent += f64::from(step.count)
                * f64::from(step.turns)
                * to.iter().filter(|&&leg| is_far(leg) == crosses).count() as f64;
        }
        phases
    }
}

/// The most that anything has to bear, over some channels together. Links are counted in chunks, one way.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Strain {
    pub channels: f64,
    pub rank: Load,
    /// All of a rank's links within its node, and those between one pair.
    pub local: f64,
    pub pair: f64,
    /// All of a node's NICs.
    pub network: f64,
}

/// What each rank and link bears.
#[derive(Default)]
struct Tally {
    ranks: FxHashMap<usize, Load>,
    pairs: FxHashMap<[usize; 2], usize>,
    /// By rank or node, and direction.
    local: FxHashMap<[usize; 2], usize>,
    network: FxHashMap<[usize; 2], usize>,
}

impl Tally {
    fn carry(&mut self, topology: &Topology, ends: [usize; 2], via: Via, chunks: usize) {
        let is_far = topology.is_far(ends);
        // The switch has a connection to each rank, and the one from the owner to itself stands for the owner's link.
        let owner = match via {
            Via::Fold => Some(1),
            Via::Cast => Some(0),
            Via::First | Via::Second => None,
        };
        if !is_far {
            *self.pairs.entry(ends).or_default() += chunks;
        }
        for (direction, rank) in ends.into_iter().enumerate() {
            let (links, side) = match is_far {
                true => (&mut self.network, topology.island(rank)),
                false => (&mut self.local, rank),
            };
            if rank < topology.ranks() && (owner != Some(direction) || ends[0] == ends[1]) {
                *links.entry([side, direction]).or_default() += chunks;
            }
        }
    }

    fn strain(&self, channels: f64) -> Strain {
        let most = |links: &FxHashMap<_, usize>| links.values().copied().max().unwrap_or(0) as f64;
        // The map's order must not decide a tie.
        let weight = |&(&rank, load): &(&usize, &Load)| (load.touches + 2 * load.far_traffic, rank);
        Strain {
            channels,
            rank: self
                .ranks
                .iter()
                .max_by_key(weight)
                .map_or_else(Load::default, |(_, &load)| load),
            local: most(&self.local),
            pair: most(&self.pairs),
            network: most(&self.network),
        }
    }
}

impl AlgorithmProfile {
    pub(super) fn of(
        program: &Program,
        topology: &Topology,
        root: usize,
        report: Report,
    ) -> Result<Self, String> {
        let mut tally = Tally::default();
        let is_one_sided = program.is_one_sided();
        let mut on_channel = |channel: u32| -> Result<Self, String> {
            let script = Script::outline(program, topology.layout(channel), root)
                .map_err(|error| error.to_string())?;
            let profile = (script.profile(|ends| topology.is_far(ends)))
                .ok_or("its sends and receives do not match")?;
            let (mut rails, mut to_reducer) = (0, 0);
            let ranks = script.strands().len() - script.strands_of_network().len();
            for (strand, &load) in script.strands().iter().zip(&profile.loads) {
                match strand.rank < script.ranks {
                    true => *tally.ranks.entry(strand.rank).or_default() += load,
                    false => (rails, to_reducer) = (rails + 1, to_reducer.max(load.traffic / 2)),
                }
            }
            let mut senders = vec![0; script.ranks];
            for ((&ends, &via), &chunks) in
                (script.connections.iter().zip(&script.vias)).zip(&profile.carried)
            {
                tally.carry(topology, ends, via, chunks);
                if let (Some(count), Via::First | Via::Second) = (senders.get_mut(ends[1]), via) {
                    *count += 1;
                }
            }
            let slowest = |touches: fn(&Load) -> usize| {
                let shares = script.strands().iter().map(|strand| script.share(strand));
                let slowness = |(load, share): &(Load, f64)| touches(load) as f64 / share;
                (profile.loads[..ranks].iter().copied().zip(shares))
                    .max_by(|a, b| slowness(a).total_cmp(&slowness(b)))
                    .unwrap_or((Load::default(), 1.0))
            };
            let strain = tally.strain(f64::from(channel + 1));
            Ok(Self {
                shape: program.shape,
                chunks: script.chunks as u32,
                side_by_side: match blocks_of(program.collective) {
                    Blocks::One => script.chunks as u32,
                    _ => 1,
                },
                peers: match program.shape {
                    Shape::Mesh => senders.into_iter().fold(1, u64::max),
                    Shape::Tree => 3,
                    _ => 1,
                },
                rails,
                to_reducer: to_reducer as f64,
                primitives: script.primitives(),
                widest_range: script.widest_range() as u32,
                roles: (script.strands().chunk_by(|a, b| a.rank == b.rank))
                    .fold(1, |most, roles| most.max(roles.len() as u32)),
                uses_scratch: script.has(|step| step.primitive.uses(Buffer::Scratch)),
                uses_accumulator: script.has(|step| step.primitive.uses(Buffer::Accumulator)),
                deep_chunks: report.deep_chunks,
                is_one_sided,
                one_sided: is_one_sided
                    .then(|| OneSided::of(program, &script, &profile.carried, report))
                    .flatten(),
                has_direct: script.has(|step| {
                    matches!(
                        step.primitive.inbound,
                        Some(Inbound::Written | Inbound::Read)
                    )
                }),
                hops: profile.hops,
                hauls: profile.hauls,
                phases: (script.strands()[..ranks].iter().zip(&profile.loads))
                    .max_by_key(|(_, load)| (load.far_traffic, load.traffic, load.touches))
                    .map(|(strand, _)| Phase::all(&script, strand, topology))
                    .unwrap_or_default(),
                slowest_roles: [
                    slowest(|load| load.touches),
                    slowest(|load| load.direct_touches),
                ],
                strains: [strain; 2],
            })
        };
        let first = on_channel(0)?;
        let alternates = program.shape == Shape::Tree
            || program.shape == Shape::Ring && topology.layout(0).nodes() == 1;
        let mut all = first;
        if alternates {
            let second = on_channel(1)?;
            all = all.with_needs_of(second);
            all.strains[1] = second.strains[1];
        }
        // The other layouts cost the same, but may lead a rank to a transfer that needs more room.
        let may_need_more = program.has_transfer(|transfer| {
            let uses = |buffer| transfer.primitive.uses(buffer);
            transfer.end.is_some() || uses(Buffer::Scratch) || uses(Buffer::Accumulator)
        });
        let others = 1 + u32::from(alternates)..topology.layouts(program.shape).len() as u32;
        for channel in others.filter(|_| may_need_more) {
            all = all.with_needs_of(on_channel(channel)?);
        }
        Ok(all)
    }

    fn with_needs_of(self, other: Self) -> Self {
        Self {
            widest_range: self.widest_range.max(other.widest_range),
            roles: self.roles.max(other.roles),
            uses_scratch: self.uses_scratch || other.uses_scratch,
            uses_accumulator: self.uses_accumulator || other.uses_accumulator,
            has_direct: self.has_direct || other.has_direct,
            ..self
        }
    }
}
