//! Known answers on the CPU.

use roundel::{Op, Protocol, Summation, bf16};
use roundel_tests::{How, Ranks, arithmetic, custom};

use crate::support::config;

fn ranks(count: usize) -> Ranks {
    Ranks::on_cpu(&config(), count)
}

#[test]
fn every_f16_and_bf16_added_to_edge_values() {
    arithmetic::every_f16_and_bf16_added_to_edge_values(&ranks(2), Protocol::ALL);
}

#[test]
fn all_pairs_of_e4m3_and_e5m2() {
    arithmetic::all_pairs_of_e4m3_and_e5m2(&ranks(2), Protocol::ALL);
}

#[test]
fn min_and_max_ignore_nan_in_every_order_and_tell_zeros_apart() {
    arithmetic::min_and_max_ignore_nan_in_every_order_and_tell_zeros_apart(
        [&ranks(2), &ranks(4)],
        Protocol::ALL,
    );
}

#[test]
fn an_integer_average_rounds_toward_zero() {
    arithmetic::an_integer_average_rounds_toward_zero(&ranks(2), Protocol::ALL);
}

#[test]
fn wide_accumulation_keeps_what_a_bf16_chain_loses() {
    let comms = config().init_all(9).unwrap();
    for comm in &comms {
        comm.register(custom::wide_pairs()).unwrap();
    }
    let (nine, of) = (Ranks::Cpu(comms), |value| vec![bf16::from_f32(value); 100]);
    let inputs = Vec::from_iter((0..9).map(|rank| of(if rank == 0 { 256.0 } else { 1.0 })));
    for &protocol in Protocol::ALL {
        for (summation, algorithm, sum) in [
            (Summation::Wide, None, 264.0),
            (Summation::Fastest, Some("wide"), 264.0),
            (Summation::Fastest, Some("wide_pairs"), 264.0),
            (Summation::Fastest, Some("one_shot"), 256.0),
            (Summation::Reproducible, None, 256.0),
        ] {
            let how = How {
                summation,
                algorithm,
                protocol: Some(protocol),
                ..How::default()
            };
            nine.assert_reduces(how, Op::Sum, &inputs, &of(sum));
        }
    }
}
