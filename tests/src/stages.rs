//! Stages as a user would write them, and scalar references for the built-in ones, on either backend.

use roundel::cuda::cudarc::driver::DeviceRepr;
use roundel::{
    Call, Codec, Element, Epilogue, F8E4M3, Group, Op, Summation, bf16, codecs, cuda, epilogues,
    f16,
};

use crate::Ranks;
use crate::invariant::tree;

/// It uses every kind of parameter and of reduction, and an output that is no float.
#[roundel::epilogue]
pub mod own {
    use roundel::{Float, Row, bf16};

    /// Spreads a row over the range of `i8`, and notes the sum of its odd columns.
    pub fn spread(
        row: &Row,
        sum: bf16,
        offset: &f32,
        #[per_row] gain: &f32,
        #[per_row] odd_total: &mut f32,
        visits: &mut u64,
        limit: f32,
    ) -> i8 {
        let value = sum.widen() + offset;
        let (low, high) = (row.min(value), row.max(value));
        let total = row.sum(if row.column() % 2 == 1 { value } else { 0.0 });
        *odd_total = f32::narrow(total * gain);
        *visits = visits.wrapping_add(row.column() as u64);
        let width = if value > 0.0 {
            row.max(value * value).sqrt()
        } else {
            high - low
        };
        ((value - low) / (width + limit) * 100.0).floor() as i8
    }
}

/// Sixteen values in 11 bytes, so that a block is no multiple of any word.
#[roundel::codec]
pub mod nibbles {
    use roundel::{Float, bf16};

    #[derive(Clone, Copy)]
    #[repr(C)]
    struct Block {
        pairs: [u8; 8],
        scale: [u8; 2],
        spare: u8,
    }

    fn encode(values: &[f32; 16]) -> Block {
        let largest = values
            .iter()
            .fold(0, |most, value| value.abs().to_bits().max(most));
        let scale = bf16::narrow(f32::from_bits(largest) / 7.0 + 1e-30);
        let step = |value: f32| ((value / scale.widen()).round_ties_even() + 8.0) as u8 & 15;
        Block {
            pairs: core::array::from_fn(|pair| {
                step(values[2 * pair]) | step(values[2 * pair + 1]) << 4
            }),
            scale: scale.to_bits().to_le_bytes(),
            spare: 0,
        }
    }

    fn decode(block: &Block) -> [f32; 16] {
        let scale = bf16::from_bits(u16::from_le_bytes(block.scale)).widen();
        core::array::from_fn(|at| {
            (f32::from(block.pairs[at / 2] >> (at % 2 * 4) & 15) - 8.0) * scale
        })
    }
}

/// Conversions that owe nothing to Roundel's.
pub trait Scalar: Element + DeviceRepr {
    /// Rounds to nearest.
    fn of(value: f32) -> Self;
    /// Converts exactly.
    fn value(self) -> f32;
}

macro_rules! scalars {
    ($($type:ty: $of:expr, $value:expr;)*) => {$(
        impl Scalar for $type {
            fn of(value: f32) -> Self {
                $of(value)
            }

            fn value(self) -> f32 {
                $value(self)
            }
        }
    )*};
}

scalars! {
    f32: f32::from, f32::from;
    f16: f16::from_f32, f16::to_f32;
    bf16: bf16::from_f32, bf16::to_f32;
    F8E4M3: F8E4M3::from_f32, |own: F8E4M3| own.to_f32();
}

/// Normally distributed values.
pub fn normal<T: Scalar>(seed: u64, count: usize) -> Vec<T> {
    let mut random = fastrand::Rng::with_seed(seed.wrapping_mul(0xd6e8_feb8_6659_fd93));
    let mut draw =
        || (-2.0 * (1.0 - random.f32()).ln()).sqrt() * (std::f32::consts::TAU * random.f32()).cos();
    (0..count).map(|_| T::of(draw())).collect()
}

/// The order that the manual gives.
fn row_sum(values: &[f32]) -> f32 {
    let mut totals: Vec<f32> = Vec::new();
    for (index, tile) in values.chunks(256).map(tree).enumerate() {
        match totals.get_mut(index % 32) {
            Some(total) => *total += tile,
            None => totals.push(tile),
        }
    }
    tree(&totals)
}

/// One rank's buffers in a call with a built-in epilogue.
#[derive(Clone)]
struct Buffers<T, O> {
    sum: Vec<T>,
    residual: Vec<T>,
    weight: Vec<T>,
    bias: Vec<T>,
    scale: Vec<f32>,
    output: Vec<O>,
}

const EPSILON: f32 = 1e-5;

/// Gives either backend's call the parameters that the epilogue has.
macro_rules! give {
    ($call:expr, $epilogue:expr, $row_len:expr, $($buffer:expr),*) => {{
        let (residual, weight, bias, scale, output) = ($($buffer),*);
        let (name, mut call) = ($epilogue.name(), $call.summation(Summation::Invariant).epilogue($epilogue, $row_len));
        if name.contains("norm") {
            call = call.tensor_mut("residual", residual).tensor("weight", weight).scalar("epsilon", EPSILON);
        }
        if name.contains("layer") {
            call = call.tensor("bias", bias);
        }
        if name.contains("fp8") {
            call = call.tensor_mut("scale", scale);
        }
        call.tensor_mut("output", output)
    }};
}

impl<T: Scalar, O: Scalar> Buffers<T, O> {
    /// What the manual says of the epilogue, one element at a time.
    fn finish(&mut self, name: &str) {
        let len = self.weight.len();
        for (row, output) in self.output.chunks_mut(len).enumerate() {
            let (sum, residual) = (
                &self.sum[row * len..][..len],
                &mut self.residual[row * len..][..len],
            );
            let mut values = Vec::from_iter(sum.iter().map(|sum| sum.value()));
            if name.contains("norm") {
                for (value, residual) in values.iter_mut().zip(residual) {
                    *residual = T::of(*value + residual.value());
                    *value = residual.value();
                }
                if name.contains("layer") {
                    let mean = row_sum(&values) / len as f32;
                    values.iter_mut().for_each(|value| *value -= mean);
                }
                let squares = row_sum(&Vec::from_iter(values.iter().map(|value| value * value)));
                let factor = 1.0 / (squares / len as f32 + EPSILON).sqrt();
                for (column, value) in values.iter_mut().enumerate() {
                    *value = *value * factor * self.weight[column].value();
                    if name.contains("layer") {
                        *value += self.bias[column].value();
                    }
                }
            }
            if name.contains("fp8") {
                let largest = values.iter().fold(0.0, |most, value| value.abs().max(most));
                self.scale[row] = (largest / 448.0).max(f32::MIN_POSITIVE);
                values
                    .iter_mut()
                    .for_each(|value| *value *= 1.0 / self.scale[row]);
            }
            (output.iter_mut().zip(values)).for_each(|(output, value)| *output = O::of(value));
        }
    }

    fn bytes(&self) -> [&[u8]; 4] {
        use bytemuck::cast_slice;
        [
            cast_slice(&self.sum),
            cast_slice(&self.residual),
            cast_slice(&self.scale),
            cast_slice(&self.output),
        ]
    }
}

impl Ranks {
    fn fuse<T: Scalar, O: Scalar>(&self, epilogue: Epilogue, all: &mut [Buffers<T, O>]) {
        let row_len = all[0].weight.len();
        match self {
            Self::Cpu(comms) => {
                let mut group = Group::new();
                for (comm, own) in comms.iter().zip(all) {
                    let call = Call::all_reduce_in_place(&mut own.sum, Op::Sum);
                    group.push(
                        comm,
                        give!(
                            call,
                            epilogue,
                            row_len,
                            &mut own.residual,
                            &own.weight,
                            &own.bias,
                            &mut own.scale,
                            &mut own.output
                        ),
                    );
                }
                group.run().unwrap();
            }
            Self::Gpus(comms) => {
                let mut copies =
                    Vec::from_iter(comms.iter().zip(&*all).map(|((_, stream), own)| {
                        let same = [&own.sum, &own.residual, &own.weight, &own.bias]
                            .map(|host| stream.clone_htod(host).unwrap());
                        (
                            same,
                            stream.clone_htod(&own.scale).unwrap(),
                            stream.clone_htod(&own.output).unwrap(),
                        )
                    }));
                let mut group = cuda::Group::new();
                for ((comm, stream), ([sum, residual, weight, bias], scale, output)) in
                    comms.iter().zip(&mut copies)
                {
                    let call = cuda::Call::all_reduce_in_place(sum, Op::Sum, stream);
                    group.push(
                        comm,
                        give!(
                            call, epilogue, row_len, residual, &*weight, &*bias, scale, output
                        ),
                    );
                }
                group.run().unwrap();
                for (((comm, stream), ([sum, residual, ..], scale, output)), own) in
                    comms.iter().zip(&copies).zip(all)
                {
                    comm.synchronize().unwrap();
                    [own.sum, own.residual] =
                        [sum, residual].map(|copy| stream.clone_dtoh(copy).unwrap());
                    (own.scale, own.output) = (
                        stream.clone_dtoh(scale).unwrap(),
                        stream.clone_dtoh(output).unwrap(),
                    );
                }
            }
        }
    }

    fn assert_epilogue<T: Scalar, O: Scalar>(
        &self,
        epilogue: Epilogue,
        rows: usize,
        row_len: usize,
    ) {
        let count = rows * row_len;
        let mut all = Vec::from_iter((0..self.count() as u64).map(|rank| Buffers {
            sum: normal::<T>(rank, count),
            residual: normal(100 + rank, count),
            weight: normal(200 + rank, row_len),
            bias: normal(300 + rank, row_len),
            scale: vec![-1.0; rows],
            output: vec![O::of(-1.0); count],
        }));
        let mut sum = all[0].sum.clone();
        roundel::invariant_sum(&Vec::from_iter(all.iter().map(|own| &own.sum)), &mut sum).unwrap();
        let mut expected = all.clone();
        self.fuse(epilogue, &mut all);
        for (found, expected) in all.iter().zip(&mut expected) {
            expected.sum.clone_from(&sum);
            expected.finish(epilogue.name());
            for (index, (found, expected)) in
                found.bytes().into_iter().zip(expected.bytes()).enumerate()
            {
                let wrong = found.iter().zip(expected).position(|(a, b)| a != b);
                assert_eq!(
                    wrong,
                    None,
                    "buffer {index} of {epilogue:?}, {:?}, {rows} rows of {row_len}",
                    T::DATA_TYPE
                );
            }
        }
    }

    /// Compares every built-in epilogue with its scalar reference, bit for bit.
    pub fn assert_epilogues<T: Scalar>(&self, rows: usize, row_len: usize) {
        self.assert_epilogue::<T, T>(epilogues::ADD_RMS_NORM, rows, row_len);
        self.assert_epilogue::<T, T>(epilogues::ADD_LAYER_NORM, rows, row_len);
        self.assert_epilogue::<T, F8E4M3>(epilogues::ADD_RMS_NORM_FP8, rows, row_len);
        self.assert_epilogue::<T, F8E4M3>(epilogues::ADD_LAYER_NORM_FP8, rows, row_len);
        self.assert_epilogue::<T, f32>(epilogues::TO_F32, rows, row_len);
    }

    /// Compares every built-in codec with its scalar reference, through a reduce on two ranks, where one input travels once.
    pub fn assert_codecs<T: Scalar>(&self) {
        let mut inputs = [1, 2].map(|seed| normal::<T>(seed, 1000));
        inputs[1][32..64].fill(T::of(0.0));
        (inputs[1][64..96].iter_mut()).for_each(|value| *value = T::of(value.value() * 1e-39));
        (inputs[1][96..128].iter_mut()).for_each(|value| *value = T::of(value.value() * 1e4));
        for &codec in codecs::ALL {
            let how = crate::How {
                root: Some(0),
                channels: Some(1),
                algorithm: Some("ring"),
                codec: Some(codec),
                ..Default::default()
            };
            let arrived = inputs[1].chunks(32).flat_map(|block| travel(codec, block));
            let expected = Vec::from_iter(
                arrived
                    .zip(&inputs[0])
                    .map(|(other, own)| T::of(other + own.value())),
            );
            self.assert_reduces(how, Op::Sum, &inputs, &expected);
        }
    }
}

/// What the manual says becomes of a block of finite values.
fn travel<T: Scalar>(codec: Codec, block: &[T]) -> Vec<f32> {
    let values = block.iter().map(|value| value.value());
    let (limit, round): (f32, fn(f32) -> f32) = match codec.name() {
        "int8" => (127.0, |value| value.round_ties_even() + 0.0),
        "fp8" => (448.0, |value| F8E4M3::of(value).value()),
        _ => return values.map(|value| bf16::of(value).value()).collect(),
    };
    let least = values
        .clone()
        .fold(0.0, |most, value| value.abs().max(most))
        / limit;
    let mut normal = (bf16::MIN_POSITIVE.to_bits()..).map(|bits| bf16::from_bits(bits).value());
    let scale = normal.find(|&scale| scale >= least).unwrap();
    values
        .map(|value| round(value * (1.0 / scale)) * scale)
        .collect()
}
