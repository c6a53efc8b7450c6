//! What follows each layer's all-reduce, in the same kernel.

use roundel::{Float, Row, bf16, epilogue};

/// Adds the layer's input, and normalises. The state is rounded to an integer, so that the next layer's sums are exact too.
#[epilogue]
pub fn add_and_normalise(row: &Row, sum: bf16, residual: &bf16) -> bf16 {
    let value = sum.widen() + residual.widen();
    let mean_square = row.sum(value * value) / row.len() as f32;
    bf16::narrow((2.0 * value / (mean_square + 1e-5).sqrt()).round_ties_even())
}
