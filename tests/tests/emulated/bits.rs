//! Equal plans give equal bits on both backends.

use roundel::cuda::cudarc::driver::DeviceRepr;
use roundel::{Collective, Element, Op, Protocol, bf16, cuda, f16};

use crate::support::{config, emulator, on_threads, with_buffers};

const RANKS: usize = 5;
const COUNT: usize = 1205;

/// Of many magnitudes, so that nearly every addition rounds.
fn value(rank: usize, index: usize) -> f32 {
    ((rank * COUNT + index) as f32).sin() * (1 << ((rank + index) % 7)) as f32
}

/// Makes the same call with either backend's `Call`.
macro_rules! call {
    ($backend:ident, $algorithm:expr, $protocol:expr, $input:expr, $output:expr, $op:expr $(, $stream:expr)?) => {
        match $algorithm.collective() {
            Collective::ReduceScatter => $backend::Call::reduce_scatter($input, $output, $op $(, $stream)?),
            Collective::Reduce => $backend::Call::reduce($input, $output, $op, 2 $(, $stream)?),
            _ => $backend::Call::all_reduce($input, $output, $op $(, $stream)?),
        }
        .algorithm($algorithm.name())
        .protocol($protocol)
        .channels(2)
    };
}

fn agree<T: Element + DeviceRepr + bytemuck::Pod>(convert: fn(f32) -> T, op: Op<T>) {
    let config = with_buffers(config(), 2048);
    let reducing = roundel_tests::usual_built_ins()
        .into_iter()
        .filter(|algorithm| algorithm.collective().reduces());
    let plans = Vec::from_iter(reducing.flat_map(|algorithm| {
        Protocol::ALL
            .iter()
            .map(move |&protocol| (algorithm, protocol))
    }));
    let input = |rank| Vec::from_iter((0..COUNT).map(|index| convert(value(rank, index))));
    let output = |collective| {
        vec![
            convert(0.0);
            if collective == Collective::ReduceScatter {
                COUNT / RANKS
            } else {
                COUNT
            }
        ]
    };
    let bytes = |values: Vec<T>| bytemuck::cast_slice::<T, u8>(&values).to_vec();

    let on_cpu = roundel_tests::on_threads(&config, RANKS, |comm| {
        Vec::from_iter(plans.iter().map(|&(algorithm, protocol)| {
            let (input, mut output) = (input(comm.rank()), output(algorithm.collective()));
            comm.run(call!(roundel, algorithm, protocol, &input, &mut output, op))
                .unwrap();
            bytes(output)
        }))
    });
    let on_gpus = on_threads(&config, 0..RANKS, |rank| {
        Vec::from_iter(plans.iter().map(|&(algorithm, protocol)| {
            let (input, mut output) = (
                rank.upload(&input(rank.comm.rank())),
                rank.upload(&output(algorithm.collective())),
            );
            rank.comm
                .run(call!(
                    cuda,
                    algorithm,
                    protocol,
                    &input,
                    &mut output,
                    op,
                    &rank.stream
                ))
                .unwrap();
            bytes(rank.download(&output))
        }))
    });
    for (index, (algorithm, protocol)) in plans.iter().enumerate() {
        assert!(
            (0..RANKS).all(|rank| on_cpu[rank][index] == on_gpus[rank][index]),
            "{algorithm}, {protocol:?}"
        );
    }
    assert!(
        on_cpu[0][0] != on_cpu[0][3],
        "the data must show a difference between two orders of summation"
    );
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn gpus_give_the_bits_of_the_cpu() {
    for target in [75, 90] {
        emulator().sm(target).run(|| {
            agree(|value| value, Op::Sum);
            agree(bf16::from_f32, Op::Sum);
            agree(f16::from_f32, Op::Avg);
        });
    }
}
