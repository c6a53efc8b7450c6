//! A call that is like an earlier one is queued from a cache, and must still run as itself.

use roundel::{Call, Communicator, ErrorKind, Group, Op};

use crate::support::{Output, config, everywhere, message, sum};

const COUNT: usize = 6;

/// Each kind of call, with data and buffers of its own, and the same lengths whatever its `number` and `root`.
fn each_kind(comm: &Communicator, number: usize, root: usize) {
    let (rank, ranks) = (comm.rank(), comm.ranks());
    let part = |from, to| message(number, from, to, COUNT);
    let from_each = |to| Vec::from_iter((0..ranks).flat_map(|from| part(from, to)));
    let to_each = Vec::from_iter((0..ranks).flat_map(|to| part(rank, to)));
    let (term, total) = (
        message(number, rank, 0, COUNT * ranks),
        sum(number, ranks, COUNT * ranks),
    );
    let own = rank * COUNT..(rank + 1) * COUNT;
    let expect = |expected: &[u32], call: &dyn Fn(&mut [u32]) -> roundel::Result<()>| {
        let mut output = Output::expecting(expected.to_vec());
        call(output.buffer()).unwrap();
        output.check();
    };
    let at_root = |all: Vec<u32>| if rank == root { all } else { Vec::new() };

    expect(&total, &|output| comm.all_reduce(&term, output, Op::Sum));
    expect(&total, &|buffer| {
        buffer.copy_from_slice(&term);
        comm.all_reduce_in_place(buffer, Op::Sum)
    });
    let factor = 2 + number as u32;
    let scaled = Vec::from_iter(total.iter().map(|sum| sum.wrapping_mul(factor)));
    expect(&scaled, &|output| {
        comm.all_reduce(&term, output, Op::PreMulSum(factor))
    });
    expect(&at_root(total.clone()), &|output| {
        comm.reduce(&term, output, Op::Sum, root)
    });
    expect(&total[own.clone()], &|output| {
        comm.reduce_scatter(&term, output, Op::Sum)
    });
    let mut buffer = term.clone();
    comm.reduce_scatter_in_place(&mut buffer, Op::Sum).unwrap();
    assert_eq!(buffer[own.clone()], total[own.clone()]);

    expect(&from_each(0), &|output| {
        comm.all_gather(&part(rank, 0), output)
    });
    expect(&from_each(0), &|buffer| {
        buffer[own.clone()].copy_from_slice(&part(rank, 0));
        comm.all_gather_in_place(buffer)
    });
    expect(&part(root, 0), &|output| {
        comm.broadcast(&part(rank, 0), output, root)
    });
    expect(&from_each(rank), &|output| {
        comm.all_to_all(&to_each, output)
    });
    expect(&at_root(from_each(root)), &|output| {
        comm.gather(&part(rank, root), output, root)
    });
    expect(&part(root, rank), &|output| {
        comm.scatter(&to_each, output, root)
    });

    let (after, before) = ((rank + root) % ranks, (rank + ranks - root) % ranks);
    expect(&part(before, rank), &|output| {
        let (input, mut group) = (part(rank, after), Group::new());
        group.push(comm, Call::send(&input, after));
        group.push(comm, Call::recv(output, before));
        group.run()
    });
}

#[test]
fn calls_of_one_shape_have_their_own_buffers_roots_and_factors() {
    everywhere(&[1, 2, 3], |comm| {
        // Blocks that stay allocated move the buffers of the next round.
        let mut padding = Vec::new();
        for number in 0..3 * comm.ranks() {
            each_kind(comm, number, number % comm.ranks());
            padding.extend([COUNT, COUNT * comm.ranks(), 140].map(|len| vec![1_u32; len]));
        }
    });
}

#[test]
fn calls_of_one_shape_in_one_group_each_run() {
    everywhere(&[2], |comm| {
        let terms = [0, 1, 2].map(|number| message(number, comm.rank(), 0, COUNT));
        let mut totals = [0, 1, 2].map(|number| {
            let total = sum(number, 2, COUNT).into_iter();
            Output::expecting(
                total
                    .map(|sum| sum.wrapping_mul(3 + number as u32))
                    .collect(),
            )
        });
        let mut group = Group::new();
        for ((term, total), factor) in terms.iter().zip(&mut totals).zip(3..) {
            group.push(
                comm,
                Call::all_reduce(term, total.buffer(), Op::PreMulSum(factor)),
            );
        }
        group.run().unwrap();
        totals.into_iter().for_each(Output::check);
    });
}

#[test]
fn a_wrong_call_is_refused_after_a_right_one_and_leaves_nothing_queued() {
    everywhere(&[2], |comm| {
        each_kind(comm, 0, 1);
        let input = [1_u32; 2 * COUNT];
        // A root of 2^16 + 1 must not pass for 1.
        for (len, root) in [(COUNT + 1, 1), (COUNT, 2), (COUNT, (1 << 16) + 1)] {
            let (mut untouched, mut wrong) = ([[7; 2 * COUNT]; 2], vec![0; len]);
            let mut group = Group::new();
            for output in &mut untouched {
                group.push(comm, Call::all_to_all(&input, output));
            }
            match root {
                1 => group.push(comm, Call::reduce_scatter(&input, &mut wrong, Op::Sum)),
                _ => group.push(comm, Call::broadcast(&input[..COUNT], &mut wrong, root)),
            }
            assert_eq!(group.run().unwrap_err().kind(), ErrorKind::InvalidArgument);
            each_kind(comm, 1, 1);
            assert_eq!(untouched, [[7; 2 * COUNT]; 2]);
        }
    });
}

#[test]
fn calls_are_right_after_a_rank_has_forgotten_its_plans() {
    roundel_tests::on_threads(&config(), 2, |comm| {
        each_kind(&comm, 0, 1);
        // Each length is a plan of its own, and a rank keeps about a thousand.
        for len in 1..1100 {
            let mut buffer = vec![1_u8; len];
            comm.all_reduce_in_place(&mut buffer, Op::Sum).unwrap();
            assert_eq!(buffer, vec![2; len]);
        }
        each_kind(&comm, 1, 1);
    });
}
