//! Test data for a call, and the output that each rank must get from it. It needs no communication.
//!
//! Only a short table of elements is drawn and reduced. A buffer repeats that table, rotated afresh each time, so
//! filling and checking run at the speed of memory while misplaced data still shows.

mod coded;
mod data;
mod dispatch;
mod order;
mod random;
mod rules;
mod scalar;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::Range;
use std::sync::OnceLock;

use roundel_dsl::Combination;

pub(crate) use self::coded::{Coded, to_elements};
use self::data::Source;
pub(crate) use self::data::any_element;
pub(crate) use self::dispatch::{REDUCTIONS, with_element};
pub(crate) use self::order::Order;
pub(crate) use self::random::Random;
pub(crate) use self::rules::Rules;
use self::scalar::Scalar;
use crate::call::element::Reduction;
use crate::{Collective, DataType, Element, Op, Plan, Summation};

/// The most columns in the table. It is prime, so that it lines up with no boundary.
const PERIOD: usize = 509;

/// Where data goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pattern {
    /// Under `SendRecv`, every rank sends to the next and receives from the one before.
    Collective(Collective),
    AllToAll,
    Gather,
    Scatter,
}

impl Pattern {
    pub(super) fn of(collective: Collective) -> Self {
        match collective {
            Collective::AllToAll => Self::AllToAll,
            _ => Self::Collective(collective),
        }
    }
}

/// What floats a reduction is given. Integers, and data that is only moved, are any bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Values {
    /// Those whose result is the same in any order. A running mean has none but equal ones, which would show too
    /// little, so it is held to the bound on its error.
    Exact,
    /// Any, NaNs included. Only [`Oracle::check_planned`] knows their result.
    Arbitrary,
}

/// One call of every rank.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Workload {
    pub pattern: Pattern,
    pub data_type: DataType,
    /// `None` unless the pattern reduces.
    pub reduction: Reduction,
    pub summation: Summation,
    pub ranks: usize,
    pub root: usize,
    /// The elements in one block.
    pub count: usize,
    pub values: Values,
    /// Give each call its own.
    pub seed: u64,
}

impl Workload {
    /// The bytes in one block.
    pub(super) fn block_len(&self) -> usize {
        self.count * self.data_type.size()
    }

    /// The bytes of a rank's input, or of each of its rows; 0 if it has none.
    fn input_len(&self, rank: usize) -> usize {
        self.block_len()
            * match self.pattern {
                Pattern::Collective(Collective::Broadcast) | Pattern::Scatter
                    if rank != self.root =>
                {
                    0
                }
                Pattern::Collective(Collective::ReduceScatter)
                | Pattern::AllToAll
                | Pattern::Scatter => self.ranks,
                _ => 1,
            }
    }

    /// The same of its output.
    fn output_len(&self, rank: usize) -> usize {
        self.block_len()
            * match self.pattern {
                Pattern::Collective(Collective::Reduce) | Pattern::Gather if rank != self.root => 0,
                Pattern::Collective(Collective::AllGather)
                | Pattern::AllToAll
                | Pattern::Gather => self.ranks,
                _ => 1,
            }
    }

    /// Whether it is an average of floats narrower than `f32`.
    fn is_mean(&self) -> bool {
        self.reduction == Reduction::Avg && self.data_type.is_narrow_float() && self.ranks > 1
    }

    /// Whether its inputs lie within ±2, and any result will do that is within the bound on a running mean's error.
    fn is_bounded(&self) -> bool {
        self.is_mean() && self.values == Values::Exact
    }

    /// For a block of a rank's output: the rank that it comes from, unless it is reduced, and its block there.
    fn origin(&self, rank: usize, block: usize) -> (Option<usize>, usize) {
        match self.pattern {
            Pattern::Collective(Collective::ReduceScatter) => (None, rank),
            Pattern::Collective(Collective::AllGather) | Pattern::Gather => (Some(block), 0),
            Pattern::Collective(Collective::Broadcast) => (Some(self.root), 0),
            Pattern::Collective(Collective::SendRecv) => {
                (Some((rank + self.ranks - 1) % self.ranks), 0)
            }
            Pattern::AllToAll => (Some(block), rank),
            Pattern::Scatter => (Some(self.root), rank),
            Pattern::Collective(_) => (None, 0),
        }
    }
}

/// The elements of a buffer that are not what they must be.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Wrong {
    /// How many.
    pub count: usize,
    /// The index of the first.
    pub element: usize,
    found: String,
    expected: String,
}

impl fmt::Display for Wrong {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            count,
            element,
            found,
            expected,
        } = self;
        write!(
            formatter,
            "element {element} is {found}, but must be {expected} ({count} wrong in all)"
        )
    }
}

/// Some bytes of a buffer, and what belongs in them.
type Stretch<'a> = (usize, &'a [u8]);

/// The inputs and outputs of a workload. Every buffer is bytes, of the length that the workload gives.
pub(crate) struct Oracle {
    workload: Workload,
    rules: Rules,
    scalar: Scalar,
    factors: Vec<Option<u64>>,
    /// The table, column by column, with each rank's factor applied.
    terms: Vec<u64>,
    /// The table, row by row. A rank has one, unless its collective is custom.
    inputs: Vec<Vec<u8>>,
    /// What an output holds where it is promised nothing.
    untouched: Vec<u8>,
    /// By row of the outputs of a custom collective, with any reduction done in order.
    promised: OnceLock<Vec<Vec<u8>>>,
    /// The reduction of each column, in rank order.
    sequential: OnceLock<Vec<u8>>,
    /// The same for each expression of an [`Order`].
    planned: OnceLock<Vec<Vec<u8>>>,
    /// Whether any NaN will do where a reduction gives one.
    takes_any_nan: bool,
}

impl Oracle {
    pub(super) fn new(workload: Workload) -> Self {
        Self::under(&Rules::default(), workload)
    }

    pub(super) fn under(rules: &Rules, workload: Workload) -> Self {
        let rows = workload.ranks * rules.blocks();
        let (scalar, size) = (Scalar::new(workload.data_type), workload.data_type.size());
        let columns = (workload.input_len(workload.root) / size).clamp(1, PERIOD);
        let mut source = Source::new(&workload, rules);
        let mut inputs = vec![Vec::new(); rows];
        let mut terms = vec![0; columns * rows];
        for column in terms.chunks_mut(rows) {
            source.draw(column);
            for ((term, input), factor) in column.iter_mut().zip(&mut inputs).zip(&source.factors) {
                input.extend_from_slice(&term.to_le_bytes()[..size]);
                *term = factor.map_or(*term, |factor| {
                    scalar.combine(Reduction::Prod, *term, factor)
                });
            }
        }
        Self {
            workload,
            rules: rules.clone(),
            untouched: inputs[0].iter().map(|byte| byte ^ 0x5a).collect(),
            promised: OnceLock::new(),
            scalar,
            factors: source.factors,
            terms,
            inputs,
            sequential: OnceLock::new(),
            planned: OnceLock::new(),
            takes_any_nan: false,
        }
    }

    /// A GPU has its own NaNs.
    pub(super) fn for_gpu(self, is_for_gpu: bool) -> Self {
        Self {
            takes_any_nan: is_for_gpu && self.workload.reduction != Reduction::None,
            ..self
        }
    }

    pub(super) fn workload(&self) -> &Workload {
        &self.workload
    }

    /// The bytes of a rank's input; 0 if it has none.
    pub(super) fn input_len(&self, rank: usize) -> usize {
        self.workload.input_len(rank) * self.rules.blocks()
    }

    /// The same of its output.
    pub(super) fn output_len(&self, rank: usize) -> usize {
        self.workload.output_len(rank) * self.rules.blocks()
    }

    /// The operation that a rank must pass, with its own factor.
    pub(super) fn op<T: Element>(&self, rank: usize) -> Op<T> {
        match &self.rules.function {
            // SAFETY: a workload with a function has the type that its elements travel as.
            Some((custom, _)) if size_of::<T>() == self.workload.data_type.size() => unsafe {
                custom.0.op()
            },
            _ => dispatch::typed(
                self.workload.reduction,
                self.factors[rank * self.rules.blocks()].unwrap_or_default(),
            ),
        }
    }

    /// Writes a rank's input.
    pub(super) fn fill(&self, rank: usize, input: &mut [u8]) {
        for (at, bytes) in self.inputs(rank, 0..input.len()) {
            input[at..][..bytes.len()].copy_from_slice(bytes);
        }
    }

    /// Fills a rank's output with the complement of what [`Self::check`] expects, wherever the call must write.
    pub(super) fn poison(&self, rank: usize, output: &mut [u8]) {
        for (at, bytes) in self.outputs(rank) {
            let row = rank * self.rules.blocks() + at / self.workload.block_len();
            let is_kept =
                (self.rules.promise.as_ref()).is_some_and(|(_, rows)| rows[row].is_empty());
            output[at..]
                .iter_mut()
                .zip(bytes)
                .for_each(|(byte, right)| *byte = if is_kept { *right } else { !right });
        }
    }

    /// Checks that some bytes of a rank's input are as they were filled.
    pub(super) fn check_input(
        &self,
        rank: usize,
        input: &[u8],
        bytes: Range<usize>,
    ) -> Result<(), Wrong> {
        self.compare(input, self.inputs(rank, bytes), |_, _| false)
    }

    /// Checks a rank's output, with any reduction done in rank order.
    pub(super) fn check(&self, rank: usize, output: &[u8]) -> Result<(), Wrong> {
        let is_near = |found, expected| {
            let float = self.scalar.float.filter(|_| self.workload.is_bounded());
            float.is_some_and(|float| {
                // The expected value has been rounded once too.
                let roundings = (self.workload.ranks + 3) as f64 / 2.0;
                let bound = roundings * scalar::power_of_two(-1 - float.fraction as i32);
                (float.decode(found) - float.decode(expected)).abs() <= bound
            })
        };
        self.compare(output, self.outputs(rank), |found, expected| {
            is_near(found, expected) || self.are_both_nan(found, expected)
        })
    }

    fn are_both_nan(&self, found: u64, expected: u64) -> bool {
        self.takes_any_nan && self.scalar.is_nan(found) && self.scalar.is_nan(expected)
    }

    /// Checks a rank's output of a reduction, done in the order of the plan that ran. An oracle serves one
    /// order.
    pub(super) fn check_planned(
        &self,
        rank: usize,
        output: &[u8],
        order: &Order,
        plan: &Plan,
    ) -> Result<(), Wrong> {
        if self.workload.output_len(rank) == 0 {
            return Ok(());
        }
        let tables = self.planned.get_or_init(|| {
            let rounds_once = self.workload.is_mean() && order.rounds_once;
            let table = |expression: &Combination| match expression {
                Combination::Fold { operands, .. } if operands.is_empty() => self.untouched.clone(),
                Combination::Fold { operands, .. } if rounds_once => self.reduce(|column| {
                    let terms = operands
                        .iter()
                        .map(|operand| self.evaluate(operand, column).0);
                    self.scalar.wide_average(terms, self.workload.ranks)
                }),
                _ => self.reduce(|column| self.evaluate(expression, column).0),
            };
            order.expressions.iter().map(table).collect()
        });
        let shift = self.workload.origin(rank, 0).1 * self.workload.block_len();
        let (blocks, len) = (self.rules.blocks(), self.workload.block_len());
        let stretches = (0..blocks).flat_map(|block| {
            let runs = order.runs(plan, rank * blocks + block).into_iter();
            (runs.flat_map(move |(bytes, index)| self.repeat(&tables[index], bytes, shift)))
                .map(move |(at, bytes)| (block * len + at, bytes))
        });
        self.compare(output, stretches, |found, expected| {
            self.are_both_nan(found, expected)
        })
    }

    /// An expression's value, and how many inputs it holds.
    fn evaluate(&self, expression: &Combination, column: &[u64]) -> (u64, usize) {
        match expression {
            Combination::Input(rank) => (column[*rank], 1),
            Combination::Fold { operands, wide } => {
                let mut inputs = 0;
                let operands = (operands
                    .iter()
                    .map(|operand| self.evaluate(operand, column)))
                .inspect(|(_, count)| inputs += count);
                (self.fold(*wide, operands), inputs)
            }
        }
    }

    fn fold(&self, wide: bool, operands: impl Iterator<Item = (u64, usize)>) -> u64 {
        if self.workload.is_mean() {
            return self.scalar.mean(wide, operands);
        }
        let operands = operands.map(|(bits, _)| bits);
        if let Some((custom, _)) = &self.rules.function {
            let combine =
                |left: u64, right: u64| (custom.0.combine)(left.min(right), left.max(right));
            operands.reduce(combine).unwrap_or_default()
        } else {
            self.scalar.fold(self.workload.reduction, wide, operands)
        }
    }

    fn in_rank_order(&self, column: &[u64]) -> u64 {
        let Workload {
            summation, ranks, ..
        } = self.workload;
        match self.workload.is_bounded() || self.workload.is_mean() && summation == Summation::Wide
        {
            true => self.scalar.wide_average(column.iter().copied(), ranks),
            false if summation == Summation::Invariant && !self.workload.is_mean() => {
                self.balanced(column)
            }
            false => self.fold(false, column.iter().map(|&term| (term, 1))),
        }
    }

    /// Sums neighbours, level by level. One that is left over waits for a later level.
    fn balanced(&self, column: &[u64]) -> u64 {
        let mut level = column.to_vec();
        while level.len() > 1 {
            let pairs = level
                .chunks(2)
                .map(|pair| self.fold(false, pair.iter().map(|&term| (term, 1))));
            level = pairs.collect();
        }
        level[0]
    }

    /// The table of results.
    fn reduce(&self, fold: impl Fn(&[u64]) -> u64) -> Vec<u8> {
        let Workload {
            ranks,
            reduction,
            data_type,
            ..
        } = self.workload;
        let mut table = Vec::with_capacity(self.inputs[0].len());
        for folded in self.terms.chunks(self.inputs.len()).map(fold) {
            let result = if reduction == Reduction::Avg {
                self.scalar.average(folded, ranks)
            } else {
                folded
            };
            table.extend_from_slice(&result.to_le_bytes()[..data_type.size()]);
        }
        table
    }

    /// Some bytes of a rank's input.
    fn inputs(&self, rank: usize, bytes: Range<usize>) -> impl Iterator<Item = Stretch<'_>> {
        let blocks = self.rules.blocks();
        let len = if blocks == 1 {
            bytes.end
        } else {
            self.workload.block_len()
        };
        (0..blocks).flat_map(move |block| {
            let [start, end] =
                [bytes.start, bytes.end].map(|at| at.saturating_sub(block * len).min(len));
            (self.repeat(&self.inputs[rank * blocks + block], start..end, 0))
                .map(move |(at, bytes)| (block * len + at, bytes))
        })
    }

    /// The table of each row of the outputs, under a promise.
    fn promised(&self, rows: &[Vec<usize>]) -> &[Vec<u8>] {
        let table = |rows: &Vec<usize>| match rows[..] {
            [] => self.untouched.clone(),
            _ => self.reduce(|column| self.fold(false, rows.iter().map(|&row| (column[row], 1)))),
        };
        self.promised
            .get_or_init(|| rows.iter().map(table).collect())
    }

    fn outputs(&self, rank: usize) -> impl Iterator<Item = Stretch<'_>> {
        let len = self.workload.block_len();
        (0..self.output_len(rank) / len.max(1)).flat_map(move |block| {
            let (origin, source_block) = self.workload.origin(rank, block);
            let table = match origin {
                _ if let Some((blocks, rows)) = &self.rules.promise => {
                    &self.promised(rows)[rank * blocks + block]
                }
                Some(origin) => &self.inputs[origin],
                None => self
                    .sequential
                    .get_or_init(|| self.reduce(|column| self.in_rank_order(column))),
            };
            self.repeat(table, 0..len, source_block * len)
                .map(move |(at, bytes)| (block * len + at, bytes))
        })
    }

    /// What a table puts in some bytes of a buffer that corresponds to the inputs from byte `shift` on.
    fn repeat<'a>(
        &self,
        table: &'a [u8],
        mut bytes: Range<usize>,
        shift: usize,
    ) -> impl Iterator<Item = Stretch<'a>> + use<'a> {
        let (seed, size, len) = (
            self.workload.seed,
            self.workload.data_type.size(),
            table.len(),
        );
        std::iter::from_fn(move || {
            let (at, left) = (bytes.start, Some(bytes.len()).filter(|&left| left > 0)?);
            let (round, within) = ((at + shift) / len, (at + shift) % len);
            let start = (within + Random::new(seed, round as u64).below(len / size) * size) % len;
            let taken = left.min(len - within).min(len - start);
            bytes.start += taken;
            Some((at, &table[start..start + taken]))
        })
    }

    fn compare<'a>(
        &self,
        buffer: &[u8],
        stretches: impl Iterator<Item = Stretch<'a>>,
        is_excused: impl Fn(u64, u64) -> bool,
    ) -> Result<(), Wrong> {
        let size = self.workload.data_type.size();
        let bits =
            |bytes: &[u8]| (bytes.iter()).rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
        let show = |bytes: &[u8]| self.scalar.show(bits(bytes));
        let mut wrong = None;
        for (at, expected) in stretches {
            let found = &buffer[at..][..expected.len()];
            if found == expected {
                continue;
            }
            let pairs = (at / size..).zip(found.chunks(size).zip(expected.chunks(size)));
            for (element, (found, expected)) in pairs.filter(|(_, (found, expected))| {
                found != expected && !is_excused(bits(found), bits(expected))
            }) {
                wrong
                    .get_or_insert_with(|| Wrong {
                        count: 0,
                        element,
                        found: show(found),
                        expected: show(expected),
                    })
                    .count += 1;
            }
        }
        wrong.map_or(Ok(()), Err)
    }
}
