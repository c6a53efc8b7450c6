//! One rank's work: generate tokens, and compare each with the whole model's.

use std::io::{self, Write};

use anyhow::{Context, Result, bail};
use roundel::{Communicator, UniqueId};

use crate::gpu::Gpu;
use crate::model::{self, LAYERS, Shard, Trace};
use crate::{Arguments, Backend, cpu};

/// Rank 0 reports.
pub fn run(arguments: Arguments, id: &UniqueId, rank: usize) -> Result<()> {
    let host = Communicator::init_rank(id, rank, arguments.ranks)?;
    let shard = Shard::new(rank, arguments.ranks);
    let gpu = (arguments.backend == Backend::Cuda).then(|| Gpu::new(&host, &shard));
    let mut gpu = gpu.transpose().with_context(|| format!("rank {rank}"))?;
    let (alone, whole) = (Communicator::init_all(1)?.remove(0), Shard::new(0, 1));

    let (mut token, mut text) = (0, Vec::new());
    for position in 0..arguments.tokens.into() {
        let input = model::embed(token, position);
        let expected = cpu::forward(&alone, &whole, &input)?;
        let trace = match &mut gpu {
            Some(gpu) => gpu.forward(&input),
            None => cpu::forward(&host, &shard, &input),
        };
        let trace = (trace.and_then(|trace| compare(&trace, &expected).map(|()| trace)))
            .with_context(|| format!("rank {rank}, token {position}"))?;
        token = model::choose(&trace[LAYERS]);
        text.push(token.to_string());
    }

    // The report speaks for every rank.
    host.barrier()?;
    if rank == 0 {
        let device = gpu.as_ref().map_or(Ok("CPU".to_owned()), Gpu::name)?;
        let mut stdout = io::stdout();
        writeln!(stdout, "ranks   {}", arguments.ranks)?;
        writeln!(stdout, "device  {device}")?;
        writeln!(stdout, "tokens  {}", text.join(" "))?;
        writeln!(stdout, "every state and logit agrees with one rank")?;
    }
    Ok(())
}

fn compare(trace: &Trace, expected: &Trace) -> Result<()> {
    for (stage, (values, expected)) in trace.iter().zip(expected).enumerate() {
        for (index, (value, expected)) in values.iter().zip(expected).enumerate() {
            if value.to_bits() != expected.to_bits() {
                let place = match stage {
                    LAYERS => format!("logit {index}"),
                    layer => format!("element {index} after layer {layer}"),
                };
                bail!("{place} is {value}, but one rank gives {expected}");
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_shard_shows_in_the_first_layer() {
        let (alone, input) = (Communicator::init_all(1).unwrap(), model::embed(0, 0));
        let mut shard = Shard::new(0, 1);
        let expected = cpu::forward(&alone[0], &shard, &input).unwrap();
        shard.layers[0] = Shard::new(0, 2).layers.remove(0);
        let trace = cpu::forward(&alone[0], &shard, &input).unwrap();
        let error = compare(&trace, &expected).unwrap_err().to_string();
        assert!(error.contains("after layer 0 is"), "{error}");
    }
}
