//! Chooses the set-ups and cases for one number of ranks.
//!
//! Each family of cases is exhaustive in what it is about, and draws the rest from the seed.

use roundel_device::element::Arithmetic;
use roundel_device::geometry::{Blocks, PACK};
use roundel_device::wire::{Format, SLOTS};

use super::case::{Case, Launch, Setup, Sharing, Strides};
use super::scope::Scope;
use super::{Failure, Report, Suite};
use crate::call::element::Reduction;
use crate::plan::topology::Topology;
use crate::plan::{Folding, Hubs};
use crate::tools::oracle::{Pattern, REDUCTIONS, Random, Values, Workload};
use crate::{Collective, DataType, Protocol, Summation, Transport};

const LINKS: [(Transport, bool); 3] = [
    (Transport::P2p, true),
    (Transport::P2p, false),
    (Transport::Shm, false),
];
const CHANNELS: [usize; 4] = [1, 2, 4, 32];
/// Up to this many ranks also get what is costly and does not depend on the rank count: 32 channels, default
/// buffers, every byte offset and the counters' wraps.
const FEW_RANKS: usize = 3;
/// A boundary is left to smaller buffers if all ranks' blocks would together be longer than this.
const MOST_BYTES: usize = 8 << 20;
/// The widest range of chunks for which the default buffers are known to have room.
const DEFAULT_RANGE: usize = 32;
/// How many steps before a wrap the counters start. The first puts it among tiny calls after a long one, the
/// second in a long one, and the third among tiny calls that leave the initial, stale lines in place.
const LEADS: [u64; 3] = [96, 16, 12];

/// The cases that a set-up is for.
#[derive(Clone, Copy)]
enum Purpose {
    /// Every `of`th of all cases, so that the set-ups with equal buffers run each once between them.
    Share {
        index: usize,
        of: usize,
    },
    /// The same of the boundaries alone.
    Boundaries {
        index: usize,
        of: usize,
    },
    Wrap {
        lead: u64,
    },
}

pub(super) struct Generator<'a> {
    suite: &'a Suite,
    ranks: usize,
    unmet: Option<String>,
    /// Whether the algorithm reduces, and serves a wide summation among these ranks.
    rounds_once: bool,
    is_one_sided: bool,
    setups: Vec<(Setup, Purpose)>,
    random: Random,
    /// Those that the present communicator can reduce.
    data_types: Vec<DataType>,
}

impl<'a> Generator<'a> {
    pub(super) fn new(suite: &'a Suite, everyone: &Topology) -> Result<Self, Failure> {
        let (ranks, pair) = (everyone.ranks(), Topology::single_node(2));
        if suite.protocols.is_empty() || suite.data_types.is_empty() {
            return Err(Failure::of_suite(
                suite,
                "the list of protocols or of types is empty",
            ));
        }
        if let Some(Err(why)) = suite.function {
            return Err(Failure::of_suite(suite, why));
        }
        let failed = |error| Failure::of_suite(suite, error);
        let program = suite.algorithm.program().map_err(failed)?;
        let topology = if program.collective == Collective::SendRecv {
            &pair
        } else {
            everyone
        };
        // One rank only copies, whatever the algorithm of a known collective requires.
        let unmet = program
            .admits(topology.layout(0))
            .err()
            .filter(|_| ranks > 1 || program.collective.is_custom());
        let mut widest_range = 1;
        let mut rounds_once =
            program.collective.reduces() && suite.algorithm.serves(Summation::Wide);
        let mut own = None;
        if (rounds_once || program.shape == roundel_dsl::Shape::Tree) && unmet.is_none() {
            let checked = topology.check(&program, suite.algorithm.0.report).ok();
            rounds_once &= checked
                .as_ref()
                .is_some_and(|(report, _)| report.rounds_once);
            own = checked.and_then(|(_, own)| own);
        }
        for layout in (own.as_ref().unwrap_or(topology))
            .layouts(program.shape)
            .iter()
            .filter(|_| ranks > 1 && unmet.is_none())
        {
            for root in 0..if program.collective.is_rooted() {
                ranks
            } else {
                1
            } {
                let script = roundel_dsl::script::Script::of(&program, layout, root)
                    .map_err(|error| Failure::of_suite(suite, error))?;
                widest_range = widest_range.max(script.widest_range());
            }
        }
        Ok(Self {
            suite,
            ranks,
            unmet,
            rounds_once,
            is_one_sided: program.is_one_sided(),
            setups: setups(
                ranks,
                widest_range,
                suite.transport,
                suite.contexts.is_some() && program.is_one_sided(),
            ),
            random: Random::new(suite.seed, 0),
            data_types: Vec::new(),
        })
    }

    /// The precondition that rules out this number of ranks.
    pub(super) fn unmet(&self) -> Option<&str> {
        self.unmet.as_deref()
    }

    /// Rules it out as well, if the communicator lacks a hub that the algorithm needs.
    pub(super) fn heed(&mut self, hubs: Hubs, report: &mut Report) {
        let folding = if self.suite.function.is_some() {
            Folding::Custom
        } else {
            Folding::Nothing
        };
        if let Some(lack) = hubs
            .lack(self.suite.algorithm.0.needs, folding)
            .filter(|_| self.ranks > 1)
        {
            report.lack = report.lack.or(self.unmet.is_none().then_some(lack));
            self.unmet = Some(lack.to_owned());
        }
    }

    pub(super) fn setups(&self) -> Vec<Setup> {
        self.setups.iter().map(|&(setup, _)| setup).collect()
    }

    /// The cases of one of [`Self::setups`], in the order in which they must run.
    pub(super) fn cases_of(
        &mut self,
        setup: usize,
        scope: Scope,
        strides: &[Strides],
    ) -> Vec<Case> {
        self.generate(self.setups[setup].1, 1 + setup, scope, strides)
    }

    /// Every case that needs no special set-up.
    pub(super) fn all_cases(&mut self, scope: Scope, strides: &[Strides]) -> Vec<Case> {
        self.generate(Purpose::Share { index: 0, of: 1 }, 1, scope, strides)
    }

    fn generate(
        &mut self,
        purpose: Purpose,
        stream: usize,
        scope: Scope,
        strides: &[Strides],
    ) -> Vec<Case> {
        const ALL: &[Family] = &[
            |generator, strides, cases| generator.arithmetic(strides, cases),
            |generator, strides, cases| generator.roots(strides, cases),
            |generator, strides, cases| generator.offsets(strides, cases),
            |generator, strides, cases| generator.boundaries(strides, cases),
        ];
        let (mut cases, one_in) = (Vec::new(), self.suite.one_in);
        self.data_types = scope.data_types;
        for strides in strides {
            let (families, mut index, mut of) = match purpose {
                Purpose::Share { index, of } => (ALL, index, of),
                Purpose::Boundaries { index, of } => (&ALL[3..], index, of),
                Purpose::Wrap { lead } => {
                    self.reseed(stream, strides.protocol);
                    if self.random.below(one_in) == 0 {
                        cases.extend(self.wrap(strides, lead));
                    }
                    continue;
                }
            };
            // Every third set-up is over SHM, where GPUs refuse LL128, so the others share its cases.
            if scope.is_on_gpus
                && self.suite.transport.is_none()
                && strides.protocol == Protocol::Ll128
            {
                (index, of) = (index - index / LINKS.len(), of - of / LINKS.len());
            }
            let mut shared = Vec::new();
            self.reseed(0, strides.protocol);
            families
                .iter()
                .for_each(|family| family(self, strides, &mut shared));
            self.shuffle(&mut shared);
            shared.truncate(shared.len().div_ceil(one_in));
            cases.extend(shared.into_iter().skip(index).step_by(of));
            if matches!(purpose, Purpose::Share { .. }) {
                self.reseed(stream, strides.protocol);
                self.passes(strides, &mut cases);
            }
        }
        if !matches!(purpose, Purpose::Wrap { .. }) {
            if scope.can_share && self.is_one_sided {
                let twins = cases
                    .clone()
                    .into_iter()
                    .filter(|case| case.protocol != Protocol::Ll);
                cases.extend(twins.map(|case| self.shared(case)));
            }
            self.shuffle(&mut cases);
        }
        for case in &mut cases {
            case.channels = case.channels.min(scope.most_channels);
        }
        cases
    }

    /// A case like another, on shared buffers, and mostly aligned so that it can use them.
    fn shared(&mut self, mut case: Case) -> Case {
        let workload = &mut case.workload;
        if self.random.below(8) > 0 {
            (case.offset, workload.seed) = (0, workload.seed & !1);
            if crate::plan::blocks_of(self.collective()) != Blocks::One {
                workload.count = workload
                    .count
                    .next_multiple_of(PACK as usize / workload.data_type.size());
            }
        }
        let mixed = Sharing::Mixed(self.random.below(1 << 32) as u64);
        case.sharing =
            match self
                .random
                .pick(&[Sharing::Alike, Sharing::Alike, Sharing::Skewed, mixed])
            {
                // A switch adds in any order.
                Sharing::Alike if workload.values == Values::Arbitrary => Sharing::Skewed,
                sharing => sharing,
            };
        Case {
            is_captured: self.random.below(3) == 0,
            ..case
        }
    }

    fn reseed(&mut self, stream: usize, protocol: Protocol) {
        let stream = (self.ranks as u64) << 32 | (protocol as u64) << 16 | stream as u64;
        self.random = Random::new(self.suite.seed, stream);
    }

    /// So that protocols and sizes alternate on a communicator.
    fn shuffle(&mut self, cases: &mut [Case]) {
        for last in 1..cases.len() {
            cases.swap(last, self.random.below(last + 1));
        }
    }

    fn collective(&self) -> Collective {
        self.suite.algorithm.collective()
    }

    fn reductions(&self, data_type: DataType) -> Vec<Reduction> {
        let is_possible = |&reduction: &Reduction| {
            let Arithmetic { fold, is_mean, .. } = reduction.arithmetic(data_type, 2);
            let needs = self.suite.algorithm.0.needs;
            (!needs.switch || fold.is_in_switch(data_type) && !is_mean)
                && !(needs.pairwise && is_mean)
                && (!needs.exactness || Folding::BuiltIn(data_type, fold).is_exact())
                && (reduction != Reduction::Avg || !self.collective().is_custom())
        };
        match self.suite.function {
            _ if !self.collective().reduces() => vec![Reduction::None],
            Some(_) => vec![Reduction::Custom],
            None => REDUCTIONS.into_iter().filter(is_possible).collect(),
        }
    }

    /// A switch adds in any order, and a user's function may depend on the order whatever its values.
    fn kinds_of_values(&self) -> &'static [Values] {
        match self.suite.function {
            Some(_) => &[Values::Arbitrary],
            None if self.suite.algorithm.0.needs.switch => &[Values::Exact],
            None => &[Values::Exact, Values::Arbitrary],
        }
    }

    fn placements(&self) -> &'static [bool] {
        if self.collective() == Collective::SendRecv || self.collective().permutes() {
            &[false]
        } else {
            &[false, true]
        }
    }

    fn roots_to_try(&self) -> usize {
        if self.collective().is_rooted() {
            self.ranks
        } else {
            1
        }
    }

    fn channel_counts(&self) -> &'static [usize] {
        if self.ranks <= FEW_RANKS {
            &CHANNELS
        } else {
            &CHANNELS[..3]
        }
    }

    fn any_type(&mut self) -> DataType {
        self.random.pick(&self.data_types)
    }

    /// A summation must not change what a forced algorithm computes.
    fn any_summation(&mut self) -> Summation {
        if self.rounds_once {
            self.random.pick(&[Summation::Fastest, Summation::Wide])
        } else {
            Summation::Fastest
        }
    }

    /// A case with everything but its protocol and type drawn. It is long enough to use every chunk.
    fn draw(&mut self, strides: &Strides, data_type: DataType) -> Case {
        let (channels, size) = (self.random.pick(&CHANNELS[..3]), data_type.size());
        let least = channels * strides.side_by_side * PACK as usize;
        let len = least + self.random.below((2 * strides.pass()).min(16 << 10));
        Case {
            workload: Workload {
                pattern: Pattern::of(self.collective()),
                data_type,
                reduction: self.random.pick(&self.reductions(data_type)),
                summation: self.any_summation(),
                ranks: self.ranks,
                root: self.random.below(self.roots_to_try()),
                count: len / size,
                values: self.random.pick(self.kinds_of_values()),
                seed: self.random.bits(),
            },
            protocol: strides.protocol,
            channels,
            in_place: self.random.pick(self.placements()),
            offset: self.random.below(PACK as usize / size) * size,
            late: None,
            sharing: Sharing::None,
            is_captured: false,
        }
    }

    /// A case with `extra` more elements than fill `len` bytes.
    fn sized(&mut self, strides: &Strides, channels: usize, len: usize, extra: isize) -> Case {
        let data_type = self.any_type();
        let mut case = self.draw(strides, data_type);
        case.workload.count = (len / data_type.size()).saturating_add_signed(extra);
        Case { channels, ..case }
    }

    /// Every type and reduction, and for floats both kinds of values.
    fn arithmetic(&mut self, strides: &Strides, cases: &mut Vec<Case>) {
        for data_type in self.data_types.clone() {
            let kinds = 1 + usize::from(data_type.is_float() && self.collective().reduces());
            for reduction in self.reductions(data_type) {
                for &values in self.kinds_of_values().iter().take(kinds) {
                    let mut case = self.draw(strides, data_type);
                    (case.workload.reduction, case.workload.values) = (reduction, values);
                    cases.push(case);
                }
            }
        }
    }

    /// Every root, in place and out of place.
    fn roots(&mut self, strides: &Strides, cases: &mut Vec<Case>) {
        for root in 0..self.roots_to_try() {
            for &in_place in self.placements() {
                let data_type = self.any_type();
                let mut case = self.draw(strides, data_type);
                case.workload.root = root;
                cases.push(Case { in_place, ..case });
            }
        }
    }

    /// More than a pass on two channels, in place and out of place: what every set-up runs. A sample has one of them.
    fn passes(&mut self, strides: &Strides, cases: &mut Vec<Case>) {
        let sampled = (self.suite.one_in > 1).then(|| self.random.pick(self.placements()));
        for &in_place in
            (self.placements().iter()).filter(|&&each| sampled.is_none_or(|only| only == each))
        {
            cases.push(Case {
                in_place,
                ..self.sized(strides, 2, 3 * strides.pass(), 1)
            });
        }
    }

    /// The least counts, and those at and beside each place where a loop turns over.
    fn boundaries(&mut self, strides: &Strides, cases: &mut Vec<Case>) {
        let ranks = self.ranks as isize;
        for count in [0, 1, ranks - 1, ranks + 1] {
            let channels = self.random.pick(self.channel_counts());
            cases.push(self.sized(strides, channels, 0, count));
        }
        let (line, pack) = (Format::of(strides.protocol).payload as usize, PACK as usize);
        let mut boundaries = Vec::new();
        for len in [
            line,
            pack,
            strides.slice,
            strides.chunk,
            strides.slice * SLOTS as usize,
        ] {
            boundaries.extend([(1, len), (1, len * strides.side_by_side)]);
        }
        for &channels in self.channel_counts() {
            boundaries.extend([
                (channels, channels * pack),
                (channels, channels * strides.pass()),
            ]);
        }
        boundaries.sort_unstable();
        boundaries.dedup();
        let has_blocks = crate::plan::blocks_of(self.collective()) != Blocks::One;
        let blocks = self.ranks * if has_blocks { self.ranks } else { 1 };
        for (channels, len) in boundaries
            .into_iter()
            .filter(|(_, len)| len * blocks <= MOST_BYTES)
        {
            cases.extend([-1, 0, 1].map(|extra| self.sized(strides, channels, len, extra)));
        }
    }

    /// Bytes at every offset, in lengths about LL128's line and its payload.
    fn offsets(&mut self, strides: &Strides, cases: &mut Vec<Case>) {
        let bytes = Vec::from_iter(
            self.data_types
                .iter()
                .copied()
                .filter(|known| known.size() == 1),
        );
        if bytes.is_empty() || !(2..=FEW_RANKS).contains(&self.ranks) {
            return;
        }
        for offset in 0..PACK as usize {
            for count in [1, 119, 120, 121, 127, 128, 129] {
                let data_type = self.random.pick(&bytes);
                let mut case = self.draw(strides, data_type);
                case.workload.count = count;
                cases.push(Case {
                    channels: 1,
                    offset,
                    ..case
                });
            }
        }
    }

    /// Full buffers if the lead has room for them, tiny calls, and full buffers with a rank late, whose peers
    /// meanwhile poll slots that the tiny calls left stale.
    fn wrap(&mut self, strides: &Strides, lead: u64) -> Vec<Case> {
        let full = strides.slice * SLOTS as usize * strides.side_by_side;
        let before = u64::from(lead == LEADS[0]);
        let tiny = if lead == LEADS[1] { 2 } else { lead };
        let lens = [(full, before), (0, tiny), (full, 3)];
        let lens = lens
            .into_iter()
            .flat_map(|(len, calls)| std::iter::repeat_n(len, calls as usize));
        // One root keeps every call on the same connections.
        let root = self.random.below(self.roots_to_try());
        lens.map(|len| {
            let mut case = self.sized(strides, 1, len, isize::from(len == 0));
            case.workload.root = root;
            Case {
                late: (len > 0).then(|| self.random.below(self.ranks)),
                ..case
            }
        })
        .collect()
    }
}

type Family = fn(&mut Generator<'_>, &Strides, &mut Vec<Case>);

fn setups(
    ranks: usize,
    widest_range: usize,
    forced: Option<Transport>,
    can_share: bool,
) -> Vec<(Setup, Purpose)> {
    // A slot holds two 128-byte lines of each chunk in a range, so a few kilobytes cross every boundary.
    let small = Some(SLOTS as usize * 256 * widest_range);
    let setup = |launch, link: usize, buffer_size, first_step| {
        let (transport, direct) = LINKS[link % LINKS.len()];
        let direct = direct && forced.is_none_or(|forced| forced == Transport::P2p);
        Setup {
            ranks,
            launch,
            transport: forced.unwrap_or(transport),
            direct,
            needs_sharing: direct && can_share && launch == Launch::ThreadPerRank,
            buffer_size,
            first_step,
        }
    };
    let launches = [Launch::OneThread, Launch::ThreadPerRank];
    let mut setups = Vec::new();
    for index in 0..launches.len() * LINKS.len() {
        setups.push((
            setup(launches[index % 2], index, small, 0),
            Purpose::Share { index, of: 6 },
        ));
    }
    if !(2..=FEW_RANKS).contains(&ranks) {
        return setups;
    }
    for index in (0..LINKS.len()).filter(|_| widest_range <= DEFAULT_RANGE) {
        setups.push((
            setup(launches[(index + ranks) % 2], index, None, 0),
            Purpose::Boundaries {
                index,
                of: LINKS.len(),
            },
        ));
    }
    let wraps = [1 << 31, 1 << 32]
        .into_iter()
        .flat_map(|wrap| LEADS.map(|lead| (wrap - lead, lead)));
    for (index, (first_step, lead)) in wraps.enumerate() {
        setups.push((
            setup(Launch::ThreadPerRank, index + ranks, small, first_step),
            Purpose::Wrap { lead },
        ));
    }
    setups
}
