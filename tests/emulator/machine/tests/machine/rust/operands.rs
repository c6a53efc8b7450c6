//! Operands at the edges of a type, and random ones.

use fastrand::Rng;

fn width(type_name: &str) -> u32 {
    type_name[1..].parse().unwrap()
}

/// The bits of values at which some method changes its course.
pub(super) fn edges(type_name: &str) -> Vec<u128> {
    let floats = [0.0, 0.5, 1.0, 2.5, f64::INFINITY, f64::NAN].into_iter();
    let floats = floats
        .chain([7, 8, 15, 16, 24, 31, 32, 53, 63, 64, 127, 128].map(|power| 2_f64.powi(power)));
    let sign = 1 << (width(type_name) - 1);
    let centres: Vec<u128> = match type_name {
        "f32" => floats
            .map(|value| value as f32)
            .chain([f32::MIN_POSITIVE])
            .map(|value| value.to_bits().into())
            .collect(),
        "f64" => floats
            .chain([f64::MIN_POSITIVE])
            .map(|value| value.to_bits().into())
            .collect(),
        _ => vec![
            0,
            2,
            10,
            width(type_name).into(),
            1 << (width(type_name) / 2),
        ],
    };
    let around = |bits: u128| [bits.wrapping_sub(1), bits, bits + 1];
    let edges = centres.into_iter().flat_map(around);
    edges.flat_map(|bits| [bits, bits ^ sign]).collect()
}

/// Three operands. Uniform bits alone would nearly always be huge, and unequal.
pub(super) fn draw(random: &mut Rng, type_name: &str, edges: &[u128]) -> [u128; 3] {
    let (width, mut last) = (width(type_name), 0);
    [(); 3].map(|()| {
        let short = random.u128(..) >> (128 - random.u32(1..=width));
        let moderate = short as i64 as f64 / f64::from(random.i8(..));
        last = match (random.u32(..8), type_name) {
            (0..4, _) => edges[random.usize(..edges.len())],
            (4, _) => random.u128(..),
            (5, _) if random.bool() => last,
            (_, "f32") => (moderate as f32).to_bits().into(),
            (_, "f64") => moderate.to_bits().into(),
            _ if random.bool() => short.wrapping_neg(),
            _ => short,
        };
        last
    })
}
