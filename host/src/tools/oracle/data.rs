//! Draws the elements that ranks contribute. A *column* is every row's element at one index.

use std::sync::Arc;

use super::random::Random;
use super::scalar::{Float, Scalar, power_of_two};
use super::{Rules, Values, Workload};
use crate::call::element::Reduction;

/// The inputs of one call.
pub(super) struct Source {
    scalar: Scalar,
    reduction: Reduction,
    values: Values,
    /// By row: what multiplies its input, if anything does.
    pub factors: Vec<Option<u64>>,
    /// All that a user's function may be given.
    samples: Option<Arc<[u64]>>,
    random: Random,
}

impl Source {
    pub(super) fn new(workload: &Workload, rules: &Rules) -> Self {
        let (scalar, mut random) = (
            Scalar::new(workload.data_type),
            Random::new(workload.seed, u64::MAX),
        );
        let turn = random.below(6);
        let factors = (0..workload.ranks).map(|rank| match workload.reduction {
            Reduction::Avg => scalar.reciprocal(workload.ranks),
            Reduction::PreMulSum => Some(match (scalar.float, workload.values) {
                (None, _) => scalar.wrap(random.bits() | 1),
                (Some(float), Values::Exact) => {
                    float.encode([2.0, -0.5, 4.0, -1.0, 0.5, -2.0][(rank + turn) % 6])
                }
                (Some(float), Values::Arbitrary) => float.encode(random.significand()),
            }),
            _ => None,
        });
        Self {
            scalar,
            reduction: workload.reduction,
            values: workload.values,
            factors: factors
                .flat_map(|factor| std::iter::repeat_n(factor, rules.blocks()))
                .collect(),
            samples: rules
                .function
                .as_ref()
                .map(|(_, samples)| Arc::clone(samples)),
            random,
        }
    }

    /// Draws the next column.
    pub(super) fn draw(&mut self, column: &mut [u64]) {
        if let Some(samples) = &self.samples {
            return column.fill_with(|| self.random.pick(samples));
        }
        let Some(float) = self
            .scalar
            .float
            .filter(|_| self.reduction != Reduction::None)
        else {
            // Wrapping arithmetic is the same in any order. Even factors would soon make every product zero.
            let odd = u64::from(self.reduction == Reduction::Prod);
            return column.fill_with(|| self.scalar.wrap(self.random.bits() | odd));
        };
        match (self.values, self.reduction) {
            (Values::Arbitrary, _) if self.random.below(8) == 0 => {
                column.fill_with(|| self.awkward(float))
            }
            (Values::Arbitrary, _) | (_, Reduction::Max | Reduction::Min) => {
                column.fill_with(|| self.ordinary(float))
            }
            (Values::Exact, Reduction::Prod) => self.exact_product(float, column),
            (Values::Exact, Reduction::Avg) if float.width < 32 => {
                column.fill_with(|| float.encode(self.random.significand()))
            }
            (Values::Exact, _) => self.exact_sum(float, column),
        }
    }

    /// Magnitudes are close, so that every operand counts and nearly every operation rounds.
    fn ordinary(&mut self, float: Float) -> u64 {
        float.encode(self.random.significand() * power_of_two(self.random.below(4) as i32 - 2))
    }

    /// Zeros, subnormals, the greatest values, infinities and NaNs, among any other bits.
    fn awkward(&mut self, float: Float) -> u64 {
        let (any, least_normal) = (self.scalar.wrap(self.random.bits()), 1 << float.fraction);
        let magnitudes = [
            0,
            0,
            1,
            any % least_normal,
            least_normal,
            float.greatest,
            float.greatest + 1,
            float.sign() - 1,
            any,
            any,
        ];
        self.random.pick(&magnitudes) | any & float.sign()
    }

    /// The ranks in a cycle from a random one, so that all get their turn where only some can contribute.
    fn rotation(&mut self, ranks: usize) -> impl Iterator<Item = usize> + use<> {
        let first = self.random.below(ranks);
        (first..ranks).chain(0..first)
    }

    /// The scaled terms are whole units whose magnitudes add up to no more than the format can count, so every
    /// partial sum is exact. Ranks for which that leaves no room give zero.
    fn exact_sum(&mut self, float: Float, column: &mut [u64]) {
        let countable = 2_u64 << float.fraction;
        let contributors = (countable >> self.random.below(3)).min(column.len() as u64);
        let unit = power_of_two(self.random.below(4) as i32 - 2);
        column.fill(0);
        for rank in self.rotation(column.len()).take(contributors as usize) {
            // With an inexact factor some terms are no input's rounded product, so try a few.
            let input = (0..4).find_map(|_| {
                let units = 1 + self.random.bits() % (countable / contributors);
                let term = (units as f64 * unit).copysign(self.random.significand());
                let Some(factor) = self.factors[rank] else {
                    return Some(float.encode(term));
                };
                let input = float.encode(term / float.decode(factor));
                (float.decode(self.scalar.combine(Reduction::Prod, input, factor)) == term)
                    .then_some(input)
            });
            column[rank] = input.unwrap_or(0);
        }
    }

    /// One rank gives any significand, and the others signs. As many double or halve it as can without a partial
    /// product leaving the normal range.
    fn exact_product(&mut self, float: Float, column: &mut [u64]) {
        for (turn, rank) in self.rotation(column.len()).enumerate() {
            let significand = self.random.significand();
            column[rank] = float.encode(match turn {
                0 => significand,
                _ if turn as i32 <= -float.least_exponent() => {
                    self.random.pick(&[0.5_f64, 2.0]).copysign(significand)
                }
                _ => significand.signum(),
            });
        }
    }
}

/// The bits of a float whose magnitude is from 1 up to 2, or of any integer.
pub(crate) fn any_element(data_type: crate::DataType, random: &mut Random) -> u64 {
    match Float::of(data_type) {
        Some(float) => float.encode(random.significand()),
        None => random.bits(),
    }
}
