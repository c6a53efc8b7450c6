//! Sends and receives in groups, and the operations made of them.

use roundel::cuda::Call;
use roundel::{Op, Protocol, Transport};

use crate::support::{Rank, config, data, emulator, on_threads, with_buffers};

fn message(from: usize, to: usize, count: usize) -> Vec<f32> {
    data(to, from, count)
}

pub(crate) fn exchange_all(rank: &Rank) {
    let (Rank { comm, stream }, own, all) = (rank, rank.comm.rank(), 0..rank.comm.ranks());
    let count = |from: usize, to: usize| [0, 3, 700, 9001][(from + 3 * to) % 4];
    let sent = |count: &dyn Fn(usize) -> usize| {
        Vec::from_iter(all.clone().flat_map(|to| message(own, to, count(to))))
    };
    let due = |count: &dyn Fn(usize) -> usize| {
        Vec::from_iter(all.clone().flat_map(|from| message(from, own, count(from))))
    };

    let (input, mut output) = (rank.upload(&sent(&|_| 333)), rank.blank(333 * all.len()));
    comm.all_to_all(&input, &mut output, stream).unwrap();
    assert!(rank.download(&output) == due(&|_| 333));

    let outgoing = Vec::from_iter(all.clone().map(|to| count(own, to)));
    let incoming = Vec::from_iter(all.clone().map(|from| count(from, own)));
    let (input, mut output) = (
        rank.upload(&sent(&|to| outgoing[to])),
        rank.blank(incoming.iter().sum()),
    );
    comm.all_to_all_uneven(&input, &outgoing, &mut output, &incoming, stream)
        .unwrap();
    assert!(rank.download(&output) == due(&|from| incoming[from]));

    let (part, root) = (rank.upload(&message(own, 1, 50)), 1);
    let (mut whole, mut back) = (rank.upload(&vec![0_f32; 50 * all.len()]), rank.blank(50));
    comm.gather(&part, &mut whole, root, stream).unwrap();
    comm.scatter(&whole, &mut back, root, stream).unwrap();
    comm.barrier(stream).unwrap();
    assert!(own != root || rank.download(&whole) == due(&|_| 50));
    assert!(rank.download(&back) == message(own, 1, 50));
}

/// The calls whose parts have counts or ranges of their own.
fn uneven(rank: &Rank) {
    let (Rank { comm, stream }, own, all) = (rank, rank.comm.rank(), 0..rank.comm.ranks());
    let counts = Vec::from_iter(all.clone().map(|peer| [3, 0, 2001][peer % 3]));
    let (start, total) = (counts[..own].iter().sum::<usize>(), counts.iter().sum());
    let (input, mut part, mut whole) = (
        rank.upload(&rank.data(0, total)),
        rank.blank(counts[own]),
        rank.blank(total),
    );
    comm.reduce_scatter_uneven(&input, &counts, &mut part, Op::Sum, stream)
        .unwrap();
    comm.all_gather_uneven(&part, &mut whole, &counts, stream)
        .unwrap();
    assert!(rank.download(&part) == rank.sum(0, total)[start..][..counts[own]]);
    assert!(rank.download(&whole) == rank.sum(0, total));
    let mut broadcast = rank.blank(total);
    comm.run(Call::all_gather_uneven(&part, &mut broadcast, &counts, stream).algorithm("ring"))
        .unwrap();
    assert!(rank.download(&broadcast) == rank.sum(0, total));

    let input = rank.upload(&rank.data(0, 60));
    let sent = Vec::from_iter(all.clone().map(|to| to..to + 50));
    let received = Vec::from_iter(all.clone().rev().map(|place| 51 * place..51 * place + 50));
    let mut output = rank.upload(&vec![-1_f32; 51 * all.len()]);
    comm.all_to_all_ranges(&input, &sent, &mut output, &received, stream)
        .unwrap();
    let due = all.rev().flat_map(|from| {
        data(0, from, own + 50)
            .split_off(own)
            .into_iter()
            .chain([-1.0])
    });
    assert!(rank.download(&output) == Vec::from_iter(due));
}

/// More messages to each neighbour than a launch holds, each longer than a FIFO, in mixed protocols and widths.
fn flood(rank: &Rank) {
    let (own, ranks) = (rank.comm.rank(), rank.comm.ranks());
    let (next, previous) = ((own + 1) % ranks, (own + ranks - 1) % ranks);
    fn force(call: Call<'_>, index: usize) -> Call<'_> {
        call.protocol([Protocol::Simple, Protocol::Ll][index % 2])
            .channels(1 + index % 3 / 2)
    }
    let inputs = Vec::from_iter((0..20).map(|index| rank.upload(&data(index, own, 1100))));
    let mut outputs = Vec::from_iter((0..20).map(|_| rank.blank::<f32>(1100)));
    let sends = (inputs.iter().enumerate())
        .map(|(index, input)| force(Call::send(input, next, &rank.stream), index));
    let receives = outputs.iter_mut().enumerate();
    let receives =
        receives.map(|(index, output)| force(Call::recv(output, previous, &rank.stream), index));
    rank.run_together(sends.chain(receives)).unwrap();
    for (index, output) in outputs.iter().enumerate() {
        assert!(
            rank.download(output) == data(index, previous, 1100),
            "message {index}"
        );
    }
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn exchanges_work_on_every_link_and_with_few_blocks() {
    emulator().run(|| {
        let small = with_buffers(config(), 4096);
        for (config, ranks) in [
            (config(), 3),
            (small.clone().transport(Transport::Shm), 2),
            (small.clone().direct(false).max_blocks(4), 5),
            (small.clone(), 3),
        ] {
            on_threads(&config, 0..ranks, |rank| {
                exchange_all(&rank);
                flood(&rank);
                uneven(&rank);
            });
        }
        on_threads(&small.max_blocks(2), (0..11).map(|rank| rank % 8), |rank| {
            exchange_all(&rank)
        });
    });
}
