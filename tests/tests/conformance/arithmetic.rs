//! Known answers, and references that share nothing with the suite's.

use roundel::{Call, Communicator, Element, F8E4M3, F8E5M2, Group, Op, Protocol, bf16, f16};

use crate::support::config;
use roundel_tests::custom;

const ALL_REDUCES: [&str; 4] = ["ring", "tree", "one_shot", "two_shot"];

fn bytes<T: Element>(values: &[T]) -> &[u8] {
    bytemuck::cast_slice(values)
}

/// Checks every rank's bits under every protocol.
#[track_caller]
fn assert_reduces<T: Element>(
    comms: &[Communicator],
    algorithm: &str,
    op: Op<T>,
    inputs: &[Vec<T>],
    expected: &[T],
) {
    for &protocol in Protocol::ALL {
        let (mut buffers, mut group) = (inputs.to_vec(), Group::new());
        for (comm, buffer) in comms.iter().zip(&mut buffers) {
            group.push(
                comm,
                Call::all_reduce_in_place(buffer, op)
                    .algorithm(algorithm)
                    .protocol(protocol),
            );
        }
        group.run().unwrap();
        for buffer in buffers
            .iter()
            .filter(|buffer| bytes(buffer) != bytes(expected))
        {
            let bits = |values: &[T], at: usize| bytes(&values[at..=at]).to_vec();
            let at = (0..)
                .find(|&at| bits(buffer, at) != bits(expected, at))
                .unwrap();
            let operands = Vec::from_iter(inputs.iter().map(|input| bits(input, at)));
            assert_eq!(
                bits(buffer, at),
                bits(expected, at),
                "{algorithm}, {protocol:?}, from {operands:?}"
            );
        }
    }
}

/// Every one of `lefts` with every one of `rights`.
fn assert_pairs<T: Element>(op: Op<T>, lefts: &[T], rights: &[T], reference: impl Fn(T, T) -> T) {
    let (left, right): (Vec<T>, Vec<T>) = rights
        .iter()
        .flat_map(|&right| lefts.iter().map(move |&left| (left, right)))
        .unzip();
    let expected = Vec::from_iter(
        left.iter()
            .zip(&right)
            .map(|(&left, &right)| reference(left, right)),
    );
    assert_reduces(
        &config().init_all(2).unwrap(),
        "ring",
        op,
        &[left, right],
        &expected,
    );
}

#[test]
fn every_f16_and_bf16_added_to_edge_values() {
    macro_rules! check {
        ($type:ident) => {
            let all = Vec::from_iter((0..=u16::MAX).map($type::from_bits));
            let greatest_subnormal = $type::from_bits($type::MIN_POSITIVE.to_bits() - 1);
            let edges = [
                $type::ZERO,
                $type::MIN_POSITIVE_SUBNORMAL,
                greatest_subnormal,
                $type::MIN_POSITIVE,
                $type::EPSILON,
                $type::ONE,
                $type::ONE + $type::EPSILON,
                $type::MAX,
                $type::INFINITY,
                $type::NAN,
            ];
            assert_pairs(
                Op::Sum,
                &all,
                &[edges, edges.map(|edge| -edge)].concat(),
                |left, right| {
                    let sum = left.to_f32() + right.to_f32();
                    if sum.is_nan() {
                        $type::from_bits(0x7fff)
                    } else {
                        $type::from_f32(sum)
                    }
                },
            );
        };
    }
    check!(f16);
    check!(bf16);
}

/// `value` decodes, and `finite` is the number of finite magnitudes.
fn all_pairs_of_fp8<T: Element>(value: fn(u8) -> f32, finite: u8) {
    let magnitudes = Vec::from_iter((0..finite).map(value));
    let nearest = |exact: f32| {
        let half = f16::from_f32(exact).to_f32();
        let above = magnitudes
            .partition_point(|&magnitude| magnitude < half.abs())
            .clamp(1, magnitudes.len() - 1);
        let middle = magnitudes[above - 1].midpoint(magnitudes[above]);
        let down = half.abs() < middle || half.abs() == middle && above % 2 == 1;
        if half.is_nan() {
            0x7f
        } else {
            (above as u8 - u8::from(down)) | u8::from(half.is_sign_negative()) << 7
        }
    };
    type Exact = fn(f32, f32) -> f32;
    // Operands that compare equal differ at most in the sign of zero.
    let ops: [(Op<T>, Exact); 4] = [
        (Op::Sum, |a, b| a + b),
        (Op::Prod, |a, b| a * b),
        (Op::Max, |a, b| {
            if a == b {
                f32::from_bits(a.to_bits() & b.to_bits())
            } else {
                a.max(b)
            }
        }),
        (Op::Min, |a, b| {
            if a == b {
                f32::from_bits(a.to_bits() | b.to_bits())
            } else {
                a.min(b)
            }
        }),
    ];
    let all = Vec::from_iter((0..=u8::MAX).map(bytemuck::cast::<u8, T>));
    for (op, exact) in ops {
        assert_pairs(op, &all, &all, |left, right| {
            bytemuck::cast(nearest(exact(
                value(bytemuck::cast(left)),
                value(bytemuck::cast(right)),
            )))
        });
    }
}

#[test]
fn all_pairs_of_e4m3_and_e5m2() {
    all_pairs_of_fp8::<F8E4M3>(
        |bits| {
            if bits & 0x7f == 0x7f {
                f32::NAN
            } else {
                F8E4M3::from_bits(bits).to_f32()
            }
        },
        0x7f,
    );
    all_pairs_of_fp8::<F8E5M2>(|bits| f16::from_bits(u16::from(bits) << 8).to_f32(), 0x7c);
}

fn min_and_max<T: Element>(of: fn(f32) -> T) {
    let (four, two) = (config().init_all(4).unwrap(), config().init_all(2).unwrap());
    // An element for each order, repeated so that every chunk of a ring sees them all.
    let orders = (0..256).map(|code| [0, 2, 4, 6].map(|shift| code >> shift & 3));
    let orders =
        Vec::from_iter(orders.filter(|order| (0..4).all(|place| order.contains(&place)))).repeat(8);
    let inputs = [0, 1, 2, 3].map(|rank| {
        Vec::from_iter(
            orders
                .iter()
                .map(|order| of([1.0, f32::NAN, 3.0, 4.0][order[rank]])),
        )
    });
    let zeros = [[0.0, -0.0], [-0.0, 0.0]].map(|pair| pair.map(of).repeat(50));
    for algorithm in ALL_REDUCES {
        for (op, number, zero) in [(Op::Min, 1.0, -0.0), (Op::Max, 4.0, 0.0)] {
            assert_reduces(&four, algorithm, op, &inputs, &[of(number); 24 * 8]);
            assert_reduces(&two, algorithm, op, &zeros, &[of(zero); 100]);
        }
    }
}

#[test]
fn min_and_max_ignore_nan_in_every_order_and_tell_zeros_apart() {
    min_and_max(f64::from);
    min_and_max(f32::from);
    min_and_max(f16::from_f32);
    min_and_max(bf16::from_f32);
    min_and_max(F8E4M3::from_f32);
    min_and_max(F8E5M2::from_f32);
}

#[test]
fn an_integer_average_rounds_toward_zero() {
    let comms = config().init_all(2).unwrap();
    for algorithm in ALL_REDUCES {
        assert_reduces(
            &comms,
            algorithm,
            Op::Avg,
            &[vec![-3, 3], vec![-4, 4]],
            &[-3_i32, 3],
        );
    }
}

#[test]
fn wide_accumulation_keeps_what_a_bf16_chain_loses() {
    let comms = config().init_all(9).unwrap();
    comms
        .iter()
        .for_each(|comm| comm.register(custom::wide()).unwrap());
    let of = |value| vec![bf16::from_f32(value); 100];
    let inputs = Vec::from_iter((0..9).map(|rank| of(if rank == 0 { 256.0 } else { 1.0 })));
    assert_reduces(&comms, "wide", Op::Sum, &inputs, &of(264.0));
    assert_reduces(&comms, "one_shot", Op::Sum, &inputs, &of(256.0));
}
