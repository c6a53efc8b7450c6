//! One rank's part of GPT-2. Each layer is cut into the same four pieces, however many ranks share them.

use std::collections::HashMap;

use anyhow::{Context, Result};
use candle_core::{D, Device, Tensor};
use roundel::epilogues::ADD_LAYER_NORM;
use roundel::{Call, Codec, Communicator, Op, Summation, invariant_sum};

pub const PIECES: usize = 4;
pub const MOST_TOKENS: usize = 1024;
const HIDDEN: usize = 768;
const HEAD: usize = 64;
/// A piece's part of the attention's width, which is three heads, and of the perceptron's.
const HEADS: usize = HIDDEN / HEAD / PIECES;
const INNER: usize = 4 * HIDDEN / PIECES;
const EPSILON: f32 = 1e-5;

pub type Weights = HashMap<String, Tensor>;

fn weight(weights: &Weights, name: &str) -> Result<Tensor> {
    let found = (weights.get(&format!("transformer.{name}"))).or_else(|| weights.get(name));
    found
        .cloned()
        .with_context(|| format!("the model has no tensor `{name}`"))
}

struct Linear {
    weight: Tensor,
    bias: Tensor,
}

impl Linear {
    /// Some of a matrix's outputs.
    fn columns(weights: &Weights, name: &str, start: usize, len: usize) -> Result<Self> {
        Ok(Self {
            weight: weight(weights, &format!("{name}.weight"))?
                .narrow(1, start, len)?
                .contiguous()?,
            bias: weight(weights, &format!("{name}.bias"))?.narrow(0, start, len)?,
        })
    }

    /// The share of a piece's inputs in all the outputs. Only the first piece adds the bias.
    fn rows(weights: &Weights, name: &str, piece: usize, len: usize) -> Result<Self> {
        let bias = weight(weights, &format!("{name}.bias"))?;
        Ok(Self {
            weight: weight(weights, &format!("{name}.weight"))?.narrow(0, piece * len, len)?,
            bias: if piece == 0 { bias } else { bias.zeros_like()? },
        })
    }

    fn apply(&self, input: &Tensor) -> Result<Tensor> {
        Ok(input.matmul(&self.weight)?.broadcast_add(&self.bias)?)
    }
}

/// A quarter of a layer.
struct Piece {
    /// The queries, keys and values.
    attention_in: [Linear; 3],
    attention_out: Linear,
    up: Linear,
    down: Linear,
}

impl Piece {
    fn new(weights: &Weights, layer: usize, piece: usize) -> Result<Self> {
        let (name, width) = (|part: &str| format!("h.{layer}.{part}"), HEADS * HEAD);
        let third = |third: usize| {
            Linear::columns(
                weights,
                &name("attn.c_attn"),
                third * HIDDEN + piece * width,
                width,
            )
        };
        Ok(Self {
            attention_in: [third(0)?, third(1)?, third(2)?],
            attention_out: Linear::rows(weights, &name("attn.c_proj"), piece, width)?,
            up: Linear::columns(weights, &name("mlp.c_fc"), piece * INNER, INNER)?,
            down: Linear::rows(weights, &name("mlp.c_proj"), piece, INNER)?,
        })
    }

    fn attend(&self, input: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let tokens = input.dim(0)?;
        let by_head = |index: usize| -> Result<Tensor> {
            let projected = self.attention_in[index].apply(input)?;
            Ok(projected
                .reshape((tokens, HEADS, HEAD))?
                .transpose(0, 1)?
                .contiguous()?)
        };
        let scores = (by_head(0)?.matmul(&by_head(1)?.t()?)? / (HEAD as f64).sqrt())?;
        let shares = log_softmax(&scores.broadcast_add(mask)?)?.exp()?;
        let mixed = shares.matmul(&by_head(2)?)?.transpose(0, 1)?;
        self.attention_out
            .apply(&mixed.reshape((tokens, HEADS * HEAD))?)
    }

    fn feed_forward(&self, input: &Tensor) -> Result<Tensor> {
        self.down.apply(&self.up.apply(input)?.gelu()?)
    }
}

pub fn log_softmax(scores: &Tensor) -> Result<Tensor> {
    let shifted = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?)?;
    Ok(shifted.broadcast_sub(&shifted.exp()?.sum_keepdim(D::Minus1)?.log()?)?)
}

/// A LayerNorm's weight and bias.
struct Norm([Vec<f32>; 2]);

impl Norm {
    fn new(weights: &Weights, name: &str) -> Result<Self> {
        let part = |part: &str| anyhow::Ok(weight(weights, &format!("{name}.{part}"))?.to_vec1()?);
        Ok(Self([part("weight")?, part("bias")?]))
    }
}

pub struct Model<'a> {
    comm: &'a Communicator,
    codec: Option<Codec>,
    tokens: Tensor,
    positions: Tensor,
    /// By layer, this rank's pieces.
    layers: Vec<Vec<Piece>>,
    /// Two for each layer, and a last.
    norms: Vec<Norm>,
}

impl<'a> Model<'a> {
    pub fn new(weights: &Weights, comm: &'a Communicator, codec: Option<Codec>) -> Result<Self> {
        let (each, mut layers, mut norms) = (PIECES / comm.ranks(), Vec::new(), Vec::new());
        for layer in
            (0..).take_while(|layer| weight(weights, &format!("h.{layer}.ln_1.bias")).is_ok())
        {
            let own = (comm.rank() * each..).take(each);
            layers.push(
                own.map(|piece| Piece::new(weights, layer, piece))
                    .collect::<Result<_>>()?,
            );
            norms.push(Norm::new(weights, &format!("h.{layer}.ln_1"))?);
            norms.push(Norm::new(weights, &format!("h.{layer}.ln_2"))?);
        }
        norms.push(Norm::new(weights, "ln_f")?);
        Ok(Self {
            comm,
            codec,
            tokens: weight(weights, "wte.weight")?,
            positions: weight(weights, "wpe.weight")?,
            layers,
            norms,
        })
    }

    /// The logits after each of the `last` tokens.
    pub fn logits(&self, tokens: &[u32], last: usize) -> Result<Tensor> {
        let len = tokens.len();
        let embedded = self.tokens.embedding(&Tensor::new(tokens, &Device::Cpu)?)?;
        let mut residual = (embedded + self.positions.narrow(0, 0, len)?)?
            .flatten_all()?
            .to_vec1()?;
        let hidden = (0..len * len).map(|at| if at % len > at / len { f32::MIN } else { 0.0 });
        let mask = Tensor::from_iter(hidden, &Device::Cpu)?.reshape((len, len))?;

        // The first norm has nothing to add.
        let nothing = Tensor::zeros(len * HIDDEN, candle_core::DType::F32, &Device::Cpu)?;
        let mut state = self.join([Ok(nothing)], &mut residual, &self.norms[0])?;
        for (pieces, norms) in self.layers.iter().zip(self.norms[1..].chunks(2)) {
            state = self.join(
                pieces.iter().map(|piece| piece.attend(&state, &mask)),
                &mut residual,
                &norms[0],
            )?;
            state = self.join(
                pieces.iter().map(|piece| piece.feed_forward(&state)),
                &mut residual,
                &norms[1],
            )?;
        }
        Ok(state
            .narrow(0, len - last, last)?
            .matmul(&self.tokens.t()?)?)
    }

    /// Sums all ranks' pieces into the residual, and gives its norm. One call does all but the rank's own sum.
    fn join(
        &self,
        pieces: impl IntoIterator<Item = Result<Tensor>>,
        residual: &mut [f32],
        Norm([weight, bias]): &Norm,
    ) -> Result<Tensor> {
        let pieces = (pieces.into_iter()).map(|piece| Ok(piece?.flatten_all()?.to_vec1()?));
        let pieces: Vec<Vec<f32>> = pieces.collect::<Result<_>>()?;
        let (mut sum, mut output) = (vec![0.0; residual.len()], vec![0.0_f32; residual.len()]);
        invariant_sum(&pieces, &mut sum)?;

        let call = Call::all_reduce_in_place(&mut sum, Op::Sum)
            .epilogue(ADD_LAYER_NORM, HIDDEN)
            .tensor_mut("residual", residual)
            .tensor("weight", weight)
            .tensor("bias", bias)
            .scalar("epsilon", EPSILON)
            .tensor_mut("output", &mut output);
        self.comm.run(match self.codec {
            Some(codec) => call.codec(codec),
            None => call.summation(Summation::Invariant),
        })?;
        Ok(Tensor::from_vec(output, ((), HIDDEN), &Device::Cpu)?)
    }
}
