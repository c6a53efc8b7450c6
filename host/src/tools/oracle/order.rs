//! Which expression a plan computes at each place of a block.

use std::ops::Range;

use roundel_device::geometry::grain;
use roundel_dsl::{Combination, Shape, combinations};

use crate::plan::topology::Topology;
use crate::{Algorithm, Collective, Error, Plan, Result, Summation};

/// How an algorithm combines the ranks, for one communicator and root.
#[derive(Debug)]
pub(crate) struct Order {
    /// Each distinct expression.
    pub(super) expressions: Vec<Combination>,
    /// By layout, which channels take in turn, and then by chunk: an index into `expressions`.
    chunks: Vec<Vec<usize>>,
    /// Whether every expression is one wide fold of inputs, as the algorithm claims.
    pub(super) rounds_once: bool,
}

impl Order {
    /// There are at least two ranks, and they meet the algorithm's preconditions.
    pub(crate) fn new(algorithm: Algorithm, topology: &Topology, root: usize) -> Result<Self> {
        let (program, mut expressions, mut chunks) = (algorithm.program()?, Vec::new(), Vec::new());
        let wrong = |error| Error::invalid(format!("{algorithm} is wrong: {error}"));
        let own = match program.shape {
            Shape::Tree => {
                topology
                    .check(&program, algorithm.0.report)
                    .map_err(wrong)?
                    .1
            }
            _ => None,
        };
        for layout in own.as_ref().unwrap_or(topology).layouts(program.shape) {
            let found = combinations(&program, layout, root).map_err(wrong)?;
            let indices = found.into_iter().map(|expression| {
                expressions
                    .iter()
                    .position(|known| *known == expression)
                    .unwrap_or_else(|| {
                        expressions.push(expression);
                        expressions.len() - 1
                    })
            });
            chunks.push(indices.collect());
        }
        let is_one_wide_fold = |expression: &Combination| match expression {
            Combination::Fold { operands, wide } => {
                *wide && (operands.iter()).all(|operand| matches!(operand, Combination::Input(_)))
            }
            Combination::Input(_) => true,
        };
        Ok(Self {
            rounds_once: algorithm.serves(Summation::Wide)
                && expressions.iter().all(is_one_wide_fold),
            expressions,
            chunks,
        })
    }

    /// The bytes of a row of the outputs, in runs that each hold one expression. It takes only lengths from the plan,
    /// and places chunks without the kernels' help.
    pub(super) fn runs(&self, plan: &Plan, row: usize) -> Vec<(Range<usize>, usize)> {
        let geometry = &plan.geometry;
        let (len, share) = (geometry.block_len as usize, geometry.channel_len as usize);
        let mut runs = Vec::new();
        for (start, chunks) in (0..len).step_by(share).zip(self.chunks.iter().cycle()) {
            let end = len.min(start + share);
            if matches!(
                plan.algorithm.collective(),
                Collective::ReduceScatter | Collective::CustomReduce
            ) {
                runs.push((start..end, chunks[row]));
                continue;
            }
            let full_pass = geometry.chunk_len as usize * chunks.len();
            for pass in (start..end).step_by(full_pass) {
                let end = end.min(pass + full_pass);
                let each = (end - pass).div_ceil(chunks.len());
                let chunk_len = (each.next_multiple_of(grain(each as u64) as usize))
                    .min(geometry.chunk_len as usize);
                let places = (pass..end)
                    .step_by(chunk_len)
                    .map(|start| start..end.min(start + chunk_len));
                runs.extend(places.zip(chunks.iter().copied()));
            }
        }
        runs
    }
}
