//! What decides a request's plan.

use std::hash::{Hash, Hasher};

use roundel_device::element::Arithmetic;
use roundel_transports::Lane;

use super::{Folding, LinkProperties, Machine, Plan, Problem, Reach, Registry};
use crate::call::Force;
use crate::call::custom::Custom;
use crate::call::element::Reduction;
use crate::call::request::Request;
use crate::call::stage::{self, Stages};
use crate::call::summation::in_effect;
use crate::{Call, Collective, DataType, Error, Protocol, Result, Summation};

/// All that decides how a request runs, apart from its buffers and factor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key {
    pub block_len: usize,
    pub lane: Lane,
    pub root: usize,
    pub collective: Collective,
    pub data_type: DataType,
    pub reduction: Reduction,
    pub custom: Option<Custom>,
    pub stages: Stages,
    pub summation: Summation,
    pub force: Option<Forced>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Forced {
    /// By its place in the registry.
    pub algorithm: Option<usize>,
    pub protocol: Option<Protocol>,
    pub channels: Option<usize>,
}

impl Forced {
    #[inline(always)]
    pub(crate) fn new(
        force: Force<'_>,
        collective: Collective,
        registry: &Registry,
    ) -> Result<Option<Self>> {
        let Force {
            algorithm,
            protocol,
            channels,
        } = force;
        if algorithm.is_none() && protocol.is_none() && channels.is_none() {
            return Ok(None);
        }
        let algorithm = algorithm
            .map(|name| registry.find(collective, name))
            .transpose()?;
        Ok(Some(Self {
            algorithm,
            protocol,
            channels,
        }))
    }
}

impl Key {
    #[inline(always)]
    pub(crate) fn new(call: &Call<'_>, request: &Request, registry: &Registry) -> Result<Self> {
        let Request {
            block_len,
            lane,
            root,
            collective,
            ..
        } = *request;
        Ok(Self {
            block_len,
            lane,
            root,
            collective,
            data_type: call.buffers.data_type,
            reduction: call.reduction,
            custom: call.custom,
            stages: call.stages()?,
            summation: call.summation.unwrap_or(registry.options.summation),
            force: Forced::new(call.force, collective, registry)?,
        })
    }

    /// The summation that ranks must agree on. Calls that only move data have no say.
    pub(crate) fn summation(&self) -> Summation {
        match self.reduction {
            Reduction::None | Reduction::Barrier => Summation::Fastest,
            _ => self.summation,
        }
    }

    /// A pre-multiplied sum's factor is the caller's to fill in.
    pub(crate) fn arithmetic(&self, ranks: usize) -> Arithmetic {
        let plain = self.reduction.arithmetic(self.data_type, ranks);
        // A codec's sums are in `f32`, whatever the elements.
        self.stages.codec.map_or(plain, |codec| Arithmetic {
            data_type: self.data_type,
            packing: codec.packing,
            ..self.reduction.arithmetic(DataType::F32, ranks)
        })
    }

    /// Whether it has an epilogue that GPUs would run in its own kernel.
    pub(crate) fn fuses_epilogue(&self) -> bool {
        self.stages.epilogue.is_some() && super::is_fused(self.block_len as u64)
    }

    /// Refuses stages that would break a promise, even where there is only one rank.
    fn check_stages(&self) -> Result<(), String> {
        if self.stages.epilogue.is_some() {
            self.stages
                .rows_in(self.block_len / self.data_type.size())?;
        }
        let Some(codec) = self.stages.codec else {
            return Ok(());
        };
        match in_effect(self.summation, self.reduction, self.data_type) {
            Summation::Fastest => codec.flaw().map_or(Ok(()), Err),
            _ => Err(format!(
                "{codec:?} rounds what it carries, which would break the promise of {} summation",
                self.summation
            )),
        }
    }

    pub(crate) fn log(&self, rank: usize, plan: Option<Plan>) {
        let Some(plan) = plan else { return };
        tracing::info!(
            rank,
            collective = %self.collective,
            bytes = self.block_len,
            algorithm = %plan.algorithm.name(),
            protocol = %plan.protocol.name(),
            channels = plan.channels,
            "planned"
        );
    }

    /// What the planner is asked. `None` if there is no other rank to plan with.
    pub(crate) fn problem(
        &self,
        registry: &Registry,
        links: &LinkProperties,
    ) -> Result<Option<Problem>> {
        let Forced {
            algorithm,
            protocol,
            channels,
        } = self.force.unwrap_or_default();
        super::check_channels(channels)?;
        self.check_stages().map_err(|why| stage::refuse(&why))?;
        if self.reduction == Reduction::Undefined {
            let why = "its elements are structs, which only the functions of a `#[reduction]` can combine";
            return Err(Error::invalid(format!(
                "cannot run this {}: {why}",
                self.collective
            )));
        }
        let is_fp8 = self.data_type.is_float() && self.data_type.size() == 1;
        if is_fp8
            && !matches!(self.reduction, Reduction::None | Reduction::Custom)
            && matches!(links.machine, Machine::Gpus(gpus) if !gpus.has_fp8)
        {
            return Err(Error::invalid(format!(
                "reducing {} needs every rank to run PTX for sm_90 or later",
                self.data_type.name()
            )));
        }
        if (self.lane.pair()).map_or(links.ranks == 1, |[sender, receiver]| sender == receiver) {
            return Ok(None);
        }
        // A rank whose function panicked would keep its peer's registration.
        let may_panic =
            self.reduction == Reduction::Custom && matches!(links.machine, Machine::Cpu);
        let (arithmetic, mut links) = (self.arithmetic(links.ranks), *links);
        // A peer's buffer holds elements, and not the blocks that a codec sends.
        if may_panic || self.stages.codec.is_some() {
            links.reach = Reach::NoLink;
        }
        if let Machine::Gpus(gpus) = &mut links.machine {
            // An integer average and a fused epilogue follow the geometry of the FIFOs, by which each block completes its share.
            gpus.can_meet &= arithmetic.divisor == 1 && !self.fuses_epilogue();
        }
        let summation = match in_effect(self.summation, self.reduction, self.data_type) {
            summation if self.stages.codec.is_some() => summation,
            // A mean with so few bits would not move for an input that weighs little.
            Summation::Fastest
                if self.reduction == Reduction::Avg && is_fp8 && algorithm.is_none() =>
            {
                Summation::Wide
            }
            Summation::Fastest if algorithm.is_none() && registry.fixes_order(self.collective) => {
                in_effect(Summation::Reproducible, self.reduction, self.data_type)
            }
            summation => summation,
        };
        Ok(Some(Problem {
            collective: self.collective,
            root: self.root,
            block_len: self.block_len as u64,
            summation,
            folding: Folding::of(self),
            is_scaled: arithmetic.scaled,
            packing: arithmetic.packing,
            row_bytes: (self.stages.row_len * self.data_type.size()) as u64,
            links,
            algorithm,
            protocol,
            channels,
        }))
    }

    /// `None` if no message is needed.
    pub(crate) fn plan(
        &self,
        registry: &mut Registry,
        links: &LinkProperties,
    ) -> Result<Option<Plan>> {
        // An empty collective sends nothing, but what it asks for must still be possible.
        let is_silent = self.block_len == 0 && self.lane == Lane::COLLECTIVES;
        let asks_nothing = self.reduction == Reduction::None && self.force.is_none();
        let problem = self
            .problem(registry, links)?
            .filter(|_| !(is_silent && asks_nothing));
        let plan = problem
            .map(|problem| super::choose(registry, &problem))
            .transpose()?;
        Ok(plan.filter(|_| !is_silent))
    }

    /// The planner's time for that plan, or zero if there is none.
    pub(crate) fn nanoseconds(
        &self,
        registry: &mut Registry,
        links: &LinkProperties,
    ) -> Result<f64> {
        let Some((plan, problem)) =
            (self.plan(registry, links)?).zip(self.problem(registry, links)?)
        else {
            return Ok(0.0);
        };
        let all = super::candidates(registry, &problem)?;
        let mut priced = all.iter().flat_map(|candidate| &candidate.outcome);
        let chosen = priced.find(|priced| priced.plan.is_like(&plan));
        Ok(chosen.map_or(0.0, |priced| priced.nanoseconds))
    }
}

impl Hash for Key {
    /// The small fields go in as one word. The peers take its low bits, since the
    /// hasher's one multiplication carries a bit only upwards.
    #[inline(always)]
    fn hash<H: Hasher>(&self, state: &mut H) {
        let peers =
            (self.lane.pair()).map_or(self.root, |[sender, receiver]| sender << 12 | receiver);
        let kind = [
            self.collective as u8,
            self.data_type as u8,
            self.reduction as u8,
            self.summation as u8,
        ];
        state.write_u64(u64::from(u32::from_le_bytes(kind)) << 24 | peers as u64);
        state.write_usize(self.block_len);
        if let Some(force) = &self.force {
            force.hash(state);
        }
    }
}
