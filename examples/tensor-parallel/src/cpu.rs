//! One token on the CPU backend.

use anyhow::Result;
use roundel::{Call, Communicator, Op, bf16};

use crate::model::{HIDDEN, Matrix, SPLIT, Shard, Trace};
use crate::norm::ADD_AND_NORMALISE;

pub fn forward(comm: &Communicator, shard: &Shard, input: &[bf16]) -> Result<Trace> {
    let (mut trace, mut state) = (Trace::new(), input.to_vec());
    for [up, down] in &shard.layers {
        let (mut sum, residual) = (multiply(down, &multiply(up, &state)), state.clone());
        let call = Call::all_reduce_in_place(&mut sum, Op::Sum).epilogue(ADD_AND_NORMALISE, HIDDEN);
        comm.run(
            call.tensor("residual", &residual)
                .tensor_mut("output", &mut state),
        )?;
        trace.push(state.clone());
    }
    let mut logits = vec![bf16::ZERO; SPLIT];
    comm.all_gather(&multiply(&shard.head, &state), &mut logits)?;
    trace.push(logits);
    Ok(trace)
}

/// What `multiply.ptx` does.
fn multiply(matrix: &Matrix, input: &[bf16]) -> Vec<bf16> {
    let mut sums = vec![0.0; matrix.rows];
    for (column, value) in matrix.weights.chunks(matrix.rows).zip(input) {
        for (sum, weight) in sums.iter_mut().zip(column) {
            *sum += weight.to_f32() * value.to_f32().clamp(-1.0, 1.0);
        }
    }
    sums.into_iter().map(bf16::from_f32).collect()
}
