//! What to measure.

use std::ops::RangeInclusive;

use super::{Benchmark, Operator};
use crate::call::Force;
use crate::call::element::Reduction;
use crate::call::stage::{self, Stages};
use crate::plan::MOST_RANKS;
use crate::tools::oracle::Pattern;
use crate::{Algorithm, Call, Codec, DataType, Epilogue, Error, Protocol, Result, Summation};

const MOST_ROOTS: usize = MOST_RANKS;

/// How each size follows from the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// It is this many bytes more.
    Add(usize),
    /// It is this many times as large.
    Multiply(usize),
}

/// The measurements to make: a [`Row`](super::Row) for each type, operator, root and size, in that nesting.
///
/// Settings are checked when it runs.
#[derive(Clone, Debug)]
#[must_use = "a sweep does nothing until it is run"]
pub struct Sweep {
    pub(super) benchmark: Benchmark,
    pub(crate) to_register: Option<Algorithm>,
    pub(super) iterations: usize,
    pub(super) graph_launches: usize,
    pub(super) shares_buffers: bool,
    pub(super) warm_ups: usize,
    pub(super) checks: usize,
    pub(super) summation: Summation,
    /// Whether that was asked for. If not, what explains or predicts calls takes the communicator's.
    pub(super) has_summation: bool,
    pub(super) compares: bool,
    /// With the length of its rows.
    pub(super) epilogue: Option<(Epilogue, usize)>,
    pub(super) codec: Option<Codec>,
    range: RangeInclusive<usize>,
    step: Step,
    data_types: Vec<DataType>,
    operators: Vec<Operator>,
    roots: Vec<usize>,
    algorithm: Option<String>,
    protocol: Option<Protocol>,
    channels: Option<usize>,
}

/// What the rows of one run of sizes have in common.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Series {
    pub data_type: DataType,
    pub operator: Option<Operator>,
    pub root: Option<usize>,
}

impl Sweep {
    /// Sums of `f32` from 8 B to 32 MiB by factors of 4, with root 0 and nothing forced. Each measurement has 1
    /// warm-up, 20 timed calls and 1 checked call.
    pub fn new(benchmark: Benchmark) -> Self {
        Self {
            benchmark,
            to_register: None,
            iterations: 20,
            graph_launches: 0,
            shares_buffers: false,
            warm_ups: 1,
            checks: 1,
            summation: Summation::Fastest,
            has_summation: false,
            compares: false,
            epilogue: None,
            codec: None,
            range: 8..=32 << 20,
            step: Step::Multiply(4),
            data_types: vec![DataType::F32],
            operators: vec![Operator::Sum],
            roots: vec![0],
            algorithm: None,
            protocol: None,
            channels: None,
        }
    }

    /// A sweep that registers an algorithm and forces it.
    pub fn of(algorithm: Algorithm) -> Self {
        Self {
            to_register: Some(algorithm),
            ..Self::new(Benchmark::of(algorithm.collective())).algorithm(algorithm.name())
        }
    }

    /// The bytes of the larger buffer. Each size is rounded down to whole elements, or to a multiple of 16 bytes
    /// per rank where a buffer has a block for each.
    pub fn sizes(self, range: RangeInclusive<usize>, step: Step) -> Self {
        Self {
            range,
            step,
            ..self
        }
    }

    /// The timed calls of each measurement.
    pub fn iterations(self, iterations: usize) -> Self {
        Self { iterations, ..self }
    }

    /// Whether the buffers are shared ones, which the ranks of a node read and write in place. By default they are not.
    pub fn shared_buffers(self, shares_buffers: bool) -> Self {
        Self {
            shares_buffers,
            ..self
        }
    }

    /// On GPUs, captures the timed calls in a graph, and times so many launches of it by device events. With 0,
    /// the default, the host times the calls as it makes them.
    pub fn graph_launches(self, graph_launches: usize) -> Self {
        Self {
            graph_launches,
            ..self
        }
    }

    /// The untimed calls before the timed ones. As many are made beforehand over the whole range of sizes, by factors of 2.
    pub fn warm_ups(self, warm_ups: usize) -> Self {
        Self { warm_ups, ..self }
    }

    /// The checked calls after them, each on fresh data.
    pub fn checks(self, checks: usize) -> Self {
        Self { checks, ..self }
    }

    /// The element types.
    pub fn data_types(mut self, data_types: impl IntoIterator<Item = DataType>) -> Self {
        self.data_types = Vec::from_iter(data_types);
        self
    }

    /// The operators, if the benchmark reduces.
    pub fn operators(mut self, operators: impl IntoIterator<Item = Operator>) -> Self {
        self.operators = Vec::from_iter(operators);
        self
    }

    /// The roots, if the benchmark has one.
    pub fn roots(mut self, roots: impl IntoIterator<Item = usize>) -> Self {
        // One too many, so that an endless range is refused and not collected.
        self.roots = Vec::from_iter(roots.into_iter().take(MOST_ROOTS + 1));
        self
    }

    /// Chooses how floats are combined, as [`Call::summation`] does. The default is the fastest when calls are timed,
    /// and the communicator's when they are explained or simulated.
    pub fn summation(self, summation: Summation) -> Self {
        Self {
            summation,
            has_summation: true,
            ..self
        }
    }

    /// Gives every call an epilogue, as [`Call::epilogue`] does, with tensors of the sweep's own. Sizes are rounded down to whole rows.
    pub fn epilogue(mut self, epilogue: Epilogue, row_len: usize) -> Self {
        self.epilogue = Some((epilogue, row_len));
        self
    }

    /// Gives every call a codec, as [`Call::codec`] does. Results are then not checked; the conformance suite does that.
    pub fn codec(mut self, codec: Codec) -> Self {
        self.codec = Some(codec);
        self
    }

    /// Forces an algorithm, as [`Call::algorithm`] does.
    pub fn algorithm(mut self, name: &str) -> Self {
        self.algorithm = Some(name.to_owned());
        self
    }

    /// Forces a protocol, as [`Call::protocol`] does.
    pub fn protocol(mut self, protocol: Protocol) -> Self {
        self.protocol = Some(protocol);
        self
    }

    /// Forces the channels, as [`Call::channels`] does.
    pub fn channels(mut self, channels: usize) -> Self {
        self.channels = Some(channels);
        self
    }

    /// Adds rows for every algorithm and protocol that the planner chooses among.
    pub fn compare(self) -> Self {
        Self {
            compares: true,
            ..self
        }
    }

    #[inline]
    pub(crate) fn forced(&self) -> Force<'_> {
        Force {
            algorithm: self.algorithm.as_deref(),
            protocol: self.protocol,
            channels: self.channels,
        }
    }

    #[inline]
    pub(super) fn force<'a>(&'a self, mut call: Call<'a>) -> Call<'a> {
        (call.summation, call.force) = (Some(self.summation), self.forced());
        if let Some(codec) = self.codec {
            call = call.codec(codec);
        }
        match self.epilogue {
            Some((epilogue, row_len)) => call.epilogue(epilogue, row_len),
            None => call,
        }
    }

    /// Those of its calls of one type and reduction.
    pub(super) fn stages(&self, data_type: DataType, reduction: Reduction) -> Result<Stages> {
        let collective = match self.benchmark.pattern() {
            Pattern::Collective(collective) => Some(collective),
            _ => None,
        };
        let mut stages = Ok(Stages::default());
        if let Some(codec) = self.codec {
            stages = stages
                .and_then(|stages| stages.with_codec(codec, reduction, collective, data_type));
        }
        if let Some(epilogue) = self.epilogue {
            stages =
                stages.and_then(|stages| stages.with_epilogue(epilogue, collective, data_type));
        }
        stages.map_err(|why| stage::refuse(&why))
    }

    /// As [`Benchmark::fit`], in whole rows.
    pub(super) fn fit(&self, size: usize, data_type: DataType, ranks: usize) -> (usize, usize) {
        let (count, size) = self.benchmark.fit(size, data_type, ranks);
        let whole = count - self.epilogue.map_or(0, |(_, row_len)| count % row_len);
        (whole, size / count.max(1) * whole)
    }

    pub(super) fn validate(&self, ranks: usize) -> Result<()> {
        for Series {
            data_type,
            operator,
            ..
        } in self.series()
        {
            self.stages(
                data_type,
                operator.map_or(Reduction::None, Operator::reduction),
            )?;
        }
        let (first, last) = (*self.range.start(), *self.range.end());
        let complaint = match self.step {
            _ if first > last => {
                format!("the first size, {first} bytes, is above the last, {last} bytes")
            }
            Step::Add(0) => "the increment between sizes must be at least 1 byte".into(),
            Step::Multiply(factor @ ..2) => {
                format!("the factor between sizes must be at least 2, not {factor}")
            }
            Step::Multiply(_) if first == 0 && last > 0 => {
                "sizes that grow by a factor cannot start at 0".into()
            }
            _ if matches!(self.benchmark, Benchmark::Custom | Benchmark::CustomReduce)
                && self.algorithm.is_none() =>
            {
                "a sweep of a custom collective must name its algorithm".into()
            }
            _ if self.iterations == 0 => "there must be at least 1 timed iteration".into(),
            _ if self.roots.len() > MOST_ROOTS => format!("a sweep has at most {MOST_ROOTS} roots"),
            _ if self.series().is_empty() => "a sweep needs a type, an operator and a root".into(),
            _ => match self.roots.iter().find(|&&root| root >= ranks) {
                Some(root) => format!("root {root} is out of range: ranks are 0 to {}", ranks - 1),
                None => return Ok(()),
            },
        };
        Err(Error::invalid(complaint))
    }

    pub(super) fn series(&self) -> Vec<Series> {
        fn each<T: Copy>(applies: bool, values: &[T]) -> Vec<Option<T>> {
            if applies {
                values.iter().copied().map(Some).collect()
            } else {
                vec![None]
            }
        }
        let mut all = Vec::new();
        for &data_type in &self.data_types {
            for operator in each(self.benchmark.reduces(), &self.operators) {
                for root in each(self.benchmark.is_rooted(), &self.roots) {
                    all.push(Series {
                        data_type,
                        operator,
                        root,
                    });
                }
            }
        }
        all
    }

    /// The sizes of a valid sweep.
    pub(super) fn each_size(&self) -> impl Iterator<Item = usize> + use<'_> {
        std::iter::successors(Some(*self.range.start()), |&size| {
            let next = match self.step {
                Step::Add(bytes) => size.checked_add(bytes),
                Step::Multiply(factor) => size.checked_mul(factor),
            };
            next.filter(|&next| next > size && self.range.contains(&next))
        })
    }

    /// The sweep's range by factors of 2, if it warms up at all.
    pub(super) fn warm_up_sizes(&self) -> impl Iterator<Item = usize> {
        let largest = self.largest_size();
        let first = (self.warm_ups > 0).then_some(*self.range.start());
        std::iter::successors(first, |size| size.checked_mul(2).map(|next| next.max(1)))
            .take_while(move |&size| size <= largest)
    }

    /// The last size, without counting through the others.
    pub(super) fn largest_size(&self) -> usize {
        let (first, last) = (*self.range.start(), *self.range.end());
        match self.step {
            Step::Add(bytes) => last - (last - first) % bytes,
            Step::Multiply(_) => self.each_size().last().unwrap_or(first),
        }
    }
}
