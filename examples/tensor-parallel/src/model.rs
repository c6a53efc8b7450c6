//! The model's shape and weights.
//!
//! Every weight is -1, 0 or 1, and a matrix clamps its input to that range. So any partial sum is an integer of at
//! most 240, which bf16 holds exactly, and no order of summation can change a bit.

use std::ops::Range;

use roundel::bf16;

pub const LAYERS: usize = 4;
/// The length of the state between layers.
pub const HIDDEN: usize = 64;
/// The width inside a layer, and the size of the vocabulary. Ranks divide both among them.
pub const SPLIT: usize = 240;

const _: () = assert!(SPLIT <= 1 << bf16::MANTISSA_DIGITS && HIDDEN <= SPLIT);

/// Stored column by column, so that neighbouring GPU threads read neighbouring weights.
pub struct Matrix {
    pub rows: usize,
    pub weights: Vec<bf16>,
}

impl Matrix {
    /// Part of the matrix with this number.
    fn part(number: usize, rows: Range<usize>, columns: Range<usize>) -> Self {
        let column = |column| rows.clone().map(move |row| draw([number, row, column]));
        Self {
            rows: rows.len(),
            weights: columns.flat_map(column).collect(),
        }
    }
}

/// One rank's weights.
pub struct Shard {
    /// Some rows of each layer's first matrix, and the matching columns of its second.
    pub layers: Vec<[Matrix; 2]>,
    /// The rows of this rank's logits.
    pub head: Matrix,
}

impl Shard {
    pub fn new(rank: usize, ranks: usize) -> Self {
        let own = || rank * SPLIT / ranks..(rank + 1) * SPLIT / ranks;
        let layer = |layer| {
            [
                Matrix::part(2 * layer, own(), 0..HIDDEN),
                Matrix::part(2 * layer + 1, 0..HIDDEN, own()),
            ]
        };
        Self {
            layers: (0..LAYERS).map(layer).collect(),
            head: Matrix::part(2 * LAYERS, own(), 0..HIDDEN),
        }
    }
}

/// What the collectives gave for one token: the state after each layer, and then all the logits.
pub type Trace = Vec<Vec<bf16>>;

/// The first layer's input. It differs by position, so that no token's result passes for another's.
pub fn embed(token: usize, position: usize) -> Vec<bf16> {
    let value = |index| draw([2 * LAYERS + 1 + position, token, index]);
    (0..HIDDEN).map(value).collect()
}

/// The token with the greatest logit.
pub fn choose(logits: &[bf16]) -> usize {
    let best = logits.iter().enumerate().max_by(|a, b| a.1.total_cmp(b.1));
    best.map_or(0, |(token, _)| token)
}

/// -1, 0 or 1, by a hash of the place.
fn draw(place: [usize; 3]) -> bf16 {
    let hash = place.iter().fold(1_u64, |hash, &part| {
        let mixed = (hash ^ part as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        mixed ^ mixed >> 29
    });
    [bf16::NEG_ONE, bf16::ZERO, bf16::ONE][(hash % 3) as usize]
}
