//! What each rank must get from a call with a codec, by the rules of `docs/stages.md`.
//!
//! It runs the unrolled schedule on plain values. Of the kernels' code it uses only the user's two functions.

use std::collections::VecDeque;

use roundel_device::geometry::Pass;
use roundel_dsl::ir::Buffer;
use roundel_dsl::script::{Script, Step};
use rustc_hash::FxHashMap;

use super::scalar::Float;
use crate::call::stage::codec::CodecVariant;
use crate::{DataType, Plan};

/// One call of every rank. Elements are given and returned as the `f32`s that they equal.
pub(crate) struct Coded<'a> {
    pub codec: &'a CodecVariant,
    pub data_type: DataType,
    pub plan: &'a Plan,
    /// By rank.
    pub inputs: &'a [Vec<f32>],
    /// What multiplies each input.
    pub factor: f32,
}

/// What a pass has stored: by rank, buffer and chunk.
type Stored = FxHashMap<(usize, Buffer, usize), Vec<f32>>;

impl Coded<'_> {
    /// Each rank's output, from the script of each channel. That of a rank which has none stays zero.
    pub(crate) fn outputs(&self, scripts: &[Script]) -> Vec<Vec<f32>> {
        let geometry = &self.plan.geometry;
        let count = geometry.block_len as usize / self.data_type.size();
        let mut outputs = vec![vec![0.0; count]; self.inputs.len()];
        for (channel, script) in (0..).zip(scripts) {
            let (mut offset, end) = geometry.share(channel);
            while offset < end {
                let pass = geometry.pass(offset, end);
                for ((rank, buffer, chunk), values) in self.run(script, &pass) {
                    if buffer == Buffer::Output {
                        outputs[rank][self.elements(&pass, chunk, buffer)].copy_from_slice(&values);
                    }
                }
                offset += u64::from(pass.len);
            }
        }
        outputs
    }

    /// Where a whole chunk lies in the input or the output.
    fn elements(&self, pass: &Pass, chunk: usize, buffer: Buffer) -> std::ops::Range<usize> {
        let mut geometry = self.plan.geometry;
        geometry.slice_len = u32::MAX;
        let (piece, size) = (geometry.piece(pass, chunk as u32, 0), self.data_type.size());
        let start = geometry.locate(&piece, buffer) as usize;
        start / size..(start + piece.len as usize) / size
    }

    /// Gives the roles turns, until none has a step whose messages have come.
    fn run(&self, script: &Script, pass: &Pass) -> Stored {
        let mut messages = vec![VecDeque::new(); script.connections.len()];
        let mut roles = Vec::from_iter(
            (script.strands().iter()).map(|strand| (strand.rank, script.steps(strand))),
        );
        let (mut stored, mut has_moved) = (Stored::default(), true);
        while std::mem::take(&mut has_moved) {
            for (rank, steps) in &mut roles {
                let is_ready = |step: &Step, messages: &[VecDeque<_>]| {
                    (script.legs(step).0.iter()).all(|&leg| !messages[leg as usize].is_empty())
                };
                while let [step, rest @ ..] = *steps
                    && is_ready(step, &messages)
                {
                    for chunk in step.chunks().each(script.chunks) {
                        self.transfer(
                            (script, pass),
                            (*rank, step, chunk),
                            &mut messages,
                            &mut stored,
                        );
                    }
                    (*steps, has_moved) = (rest, true);
                }
            }
        }
        stored
    }

    /// A message is the values that its receiver will decode.
    fn transfer(
        &self,
        (script, pass): (&Script, &Pass),
        (rank, step, chunk): (usize, &Step, usize),
        messages: &mut [VecDeque<Vec<f32>>],
        stored: &mut Stored,
    ) {
        let (from, to) = script.legs(step);
        let mut operands = Vec::from_iter(
            from.iter()
                .filter_map(|&leg| messages[leg as usize].pop_front()),
        );
        let elements = self.elements(pass, chunk, Buffer::Input);
        let count = elements.len();
        if let Some(buffer) = step.primitive.source {
            let mut local = match buffer {
                Buffer::Input => Vec::from_iter(
                    self.inputs[rank][elements]
                        .iter()
                        .map(|value| value * self.factor),
                ),
                _ => stored[&(rank, buffer, chunk)].clone(),
            };
            local.resize(count.next_multiple_of(self.codec.values), 0.0);
            let is_later = |&leg: &u32| script.connections[leg as usize][0] > rank;
            operands.insert(from.iter().position(is_later).unwrap_or(from.len()), local);
        }
        let is_passed_on = operands.len() == 1 && from.len() == 1;
        let add = |sum: Vec<f32>, next: Vec<f32>| {
            Vec::from_iter(sum.iter().zip(next).map(|(a, b)| a + b))
        };
        let sum = operands.into_iter().reduce(add).unwrap_or_default();
        let mut message = sum.clone();
        if !is_passed_on && !to.is_empty() {
            (self.codec.round_trip)(&mut message);
        }
        if let (Some(buffer), Some(float)) = (step.primitive.target, Float::of(self.data_type)) {
            let kept = if from.is_empty() { &sum } else { &message };
            let round = |&value: &f32| float.decode(float.encode(value.into())) as f32;
            stored.insert(
                (rank, buffer, chunk),
                kept[..count].iter().map(round).collect(),
            );
        }
        for &leg in to {
            messages[leg as usize].push_back(message.clone());
        }
    }
}

/// The bytes of floats of this type.
pub(crate) fn to_elements(data_type: DataType, values: &[f32]) -> Vec<u8> {
    let bits = (Float::of(data_type).into_iter())
        .flat_map(|float| values.iter().map(move |&value| float.encode(value.into())));
    bits.flat_map(|bits| bits.to_le_bytes().into_iter().take(data_type.size()))
        .collect()
}
