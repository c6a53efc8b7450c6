//! A wrong argument is an error that says what is wrong. It sends nothing, and the communicator works on.

use std::time::Duration;

use roundel::{
    Call, Communicator, Config, ErrorKind, Group, Op, Protocol, Transport, UniqueId, collective,
};

#[track_caller]
fn assert_refused(result: roundel::Result<()>, message: &str) {
    let error = result.unwrap_err();
    assert_eq!(
        (error.kind(), error.to_string().as_str()),
        (ErrorKind::InvalidArgument, message)
    );
}

#[track_caller]
fn assert_working(comms: &[Communicator]) {
    let mut buffers = vec![[1]; comms.len()];
    let mut group = Group::new();
    for (comm, buffer) in comms.iter().zip(&mut buffers) {
        group.push(comm, Call::all_reduce_in_place(buffer, Op::Sum));
    }
    group.run().unwrap();
    assert_eq!(buffers, vec![[comms.len() as i32]; comms.len()]);
}

#[test]
fn wrong_lengths() {
    let comms = Communicator::init_all(3).unwrap();
    let (comm, four, out) = (&comms[1], &[0_i32; 4], &mut [0_i32; 5]);
    let unequal = "on rank 1 of 3: the input has 4 elements, but the output has 5";
    assert_refused(
        comm.all_reduce(four, out, Op::Sum),
        &format!("all_reduce {unequal}"),
    );
    assert_refused(
        comm.broadcast(four, out, 1),
        &format!("broadcast {unequal}"),
    );
    assert_refused(
        comm.reduce(four, out, Op::Sum, 1),
        &format!("reduce {unequal}"),
    );
    assert_refused(comm.all_to_all(four, out), &format!("all_to_all {unequal}"));
    let short_output =
        "on rank 1 of 3: the output has 5 elements, but must have 3 times the input's 4";
    assert_refused(
        comm.all_gather(four, out),
        &format!("all_gather {short_output}"),
    );
    assert_refused(comm.gather(four, out, 1), &format!("gather {short_output}"));
    let short_input =
        "on rank 1 of 3: the input has 4 elements, but must have 3 times the output's 5";
    assert_refused(
        comm.reduce_scatter(four, out, Op::Sum),
        &format!("reduce_scatter {short_input}"),
    );
    assert_refused(
        comm.scatter(four, out, 1),
        &format!("scatter {short_input}"),
    );
    assert_refused(
        comm.all_gather_in_place(out),
        "all_gather on rank 1 of 3: the buffer has 5 elements, which is not a multiple of 3",
    );
    assert_working(&comms);
}

#[test]
fn wrong_counts() {
    let comms = Communicator::init_all(3).unwrap();
    let (comm, four, out) = (&comms[1], &[0_i32; 4], &mut [0_i32; 5]);
    assert_refused(
        comm.gather_uneven(four, out, &[1, 4], 1),
        "gather on rank 1 of 3: the output has 2 counts, but needs one per rank",
    );
    assert_refused(
        comm.scatter_uneven(four, &[usize::MAX, 5, 0], out, 1),
        "scatter on rank 1 of 3: the input has 4 elements, but its counts add up to 18446744073709551620",
    );
    assert_refused(
        comm.all_to_all_uneven(four, &[1, 2, 1], out, &[1, 3, 1]),
        "all_to_all on rank 1 of 3: its own part has 2 elements in the input, but 3 in the output",
    );
    assert_refused(
        comm.all_gather_uneven(four, out, &[1, 3, 1]),
        "all_gather on rank 1 of 3: the input has 4 elements, but this rank's count is 3",
    );
    assert_refused(
        comm.reduce_scatter_uneven(four, &[0, 5, 0], out, Op::Sum),
        "reduce_scatter on rank 1 of 3: the input has 4 elements, but its counts add up to 5",
    );
    let backwards = std::ops::Range { start: 3, end: 2 };
    for (ranges, why) in [
        (
            &[0..1, 1..2][..],
            "the output has 2 ranges, but needs one per rank",
        ),
        (
            &[0..1, 1..2, 2..usize::MAX],
            "rank 2's range 2..18446744073709551615 is no part of the output's 5 elements",
        ),
        (
            &[backwards, 0..1, 1..2],
            "rank 0's range 3..2 is no part of the output's 5 elements",
        ),
        (
            &[3..5, 0..1, 2..4],
            "the output's ranges 2..4 and 3..5 overlap",
        ),
    ] {
        assert_refused(
            comm.all_to_all_ranges(four, &[0..1, 0..1, 0..1], out, ranges),
            &format!("all_to_all on rank 1 of 3: {why}"),
        );
    }
    assert_working(&comms);
}

#[test]
fn wrong_ranks() {
    let comms = Communicator::init_all(3).unwrap();
    let (comm, buffer) = (&comms[0], &mut [0_u8; 3]);
    assert_refused(
        comm.broadcast_in_place(buffer, 3),
        "broadcast on rank 0 of 3: root 3 is out of range",
    );
    assert_refused(
        comm.reduce_in_place(&mut [0.0; 0], Op::Max, 7),
        "reduce on rank 0 of 3: root 7 is out of range",
    );
    assert_refused(
        comm.gather(&[0], buffer, 3),
        "gather on rank 0 of 3: root 3 is out of range",
    );
    assert_refused(
        comm.scatter(&[], buffer, 3),
        "scatter on rank 0 of 3: root 3 is out of range",
    );
    assert_refused(
        comm.send(buffer, 1 << 32),
        "send on rank 0 of 3: peer 4294967296 is out of range",
    );
    assert_refused(
        comm.recv(buffer, 3),
        "recv on rank 0 of 3: peer 3 is out of range",
    );
    assert_working(&comms);
}

#[test]
fn a_send_to_oneself_needs_its_receive() {
    let comms = Communicator::init_all(2).unwrap();
    assert_refused(
        comms[1].send(&[1.0_f32], 1),
        "rank 1 has unequal numbers of sends to itself (1) and receives from itself (0); each needs its match in the same group",
    );
    let (mut group, mut output) = (Group::new(), [0_i32]);
    group.push(&comms[1], Call::send(&[1.0_f32], 1));
    group.push(&comms[1], Call::recv(&mut output, 1));
    assert_refused(
        group.run(),
        "rank 1 sends itself 1 of float, but receives 1 of int32",
    );
    assert_working(&comms);
}

#[test]
fn wrong_forcing() {
    let comms = Communicator::init_all(2).unwrap();
    assert_refused(
        comms[0].run(Call::barrier().algorithm("star")),
        "all_reduce has no algorithm `star`; it has ring, tree, one_shot, two_shot, ordered, wide, halving_doubling, two_level, collnet_direct, collnet_chain, nvls, nvls_tree, nvls_collnet, pairwise_one_shot, pairwise_two_shot, pairwise",
    );
    assert_refused(
        comms[0].run(Call::barrier().channels(0)),
        "a call can have 1 to 64 channels, not 0",
    );
    assert_refused(
        comms[0].run(Call::barrier().channels(65)),
        "a call can have 1 to 64 channels, not 65",
    );
    assert_working(&comms);
}

#[test]
fn one_wrong_call_keeps_its_whole_group_from_running() {
    let comms = Communicator::init_all(2).unwrap();
    let (mut group, mut received) = (Group::new(), [0]);
    group.push(&comms[0], Call::send(&[5], 1));
    group.push(&comms[1], Call::recv(&mut received, 0));
    group.push(&comms[1], Call::send(&[5], 2));
    assert_refused(group.run(), "send on rank 1 of 2: peer 2 is out of range");
    assert_eq!(received, [0]);
    comms[0].send(&[6], 1).unwrap();
    comms[1].recv(&mut received, 0).unwrap();
    assert_eq!(received, [6]);
}

#[test]
fn a_group_beyond_its_limit_is_refused_before_anything_is_sent() {
    let comms = Communicator::init_all(8).unwrap();
    // An all-to-all counts as 16 here.
    let group_of = |last: Call<'static>, beyond: bool| {
        let mut group = Group::new();
        group.push(&comms[1], Call::send(&[5], 0));
        group.push(&comms[1], last);
        (0..14 + usize::from(beyond)).for_each(|_| group.push(&comms[1], Call::barrier()));
        (1..1 << 16).for_each(|_| group.push(&comms[1], Call::all_to_all::<u8>(&[], &mut [])));
        group.push(&comms[2], Call::barrier());
        group.run()
    };
    assert_refused(
        group_of(Call::send(&[5], 8), false),
        "send on rank 1 of 8: peer 8 is out of range",
    );
    assert_refused(
        group_of(Call::send(&[5], 0), true),
        "rank 1 has more than 1048576 collectives, sends and receives in one group; split it",
    );
    let mut received = [0];
    comms[1].send(&[6], 0).unwrap();
    comms[0].recv(&mut received, 1).unwrap();
    assert_eq!(received, [6]);
}

#[test]
fn the_largest_numbers_are_refused_like_any_other() {
    type MakeCall = for<'a> fn(&'a mut [u64], &'a [usize]) -> Call<'a>;
    const MOST: usize = usize::MAX;
    for ranks in [1, 2] {
        let comms = Communicator::init_all(ranks).unwrap();
        let (comm, counts) = (&comms[0], &[MOST; 2][..ranks]);
        let calls: [MakeCall; 11] = [
            |buffer, _| Call::broadcast_in_place(buffer, MOST),
            |buffer, _| Call::reduce_in_place(buffer, Op::Sum, MOST),
            |buffer, _| Call::send(buffer, MOST),
            |buffer, _| Call::recv(buffer, MOST),
            |buffer, _| Call::gather(&[], buffer, MOST),
            |buffer, _| Call::scatter(&[], buffer, MOST),
            |buffer, counts| Call::gather_uneven(&[], buffer, counts, 0),
            |buffer, counts| Call::scatter_uneven(&[], counts, buffer, 0),
            |buffer, counts| Call::all_to_all_uneven(&[], counts, buffer, counts),
            |buffer, _| Call::all_reduce_in_place(buffer, Op::Sum).channels(MOST),
            |buffer, _| Call::all_reduce_in_place(buffer, Op::Sum).channels((1 << 32) + 1),
        ];
        for call in calls {
            let buffer = &mut [0; 2];
            let planned = comm.plan(&call(buffer, counts)).unwrap_err();
            assert_refused(comm.run(call(buffer, counts)), &planned.to_string());
        }
        assert_eq!(comm.transport(MOST), None);
        assert_working(&comms);
    }
    for (started, cause) in [
        (Config::new().init_all(4097), "1 to 4096 ranks, not 4097"),
        (Config::new().max_blocks(MOST).init_all(2), "max_blocks"),
        (
            Config::new()
                .buffer_size(Protocol::Ll, MOST - 1023)
                .init_all(2),
            "buffer_size",
        ),
        (Config::new().variable("", "").init_all(2), "no variable"),
        (
            Config::new().variable("ROUNDEL_ROOT", "a").init_all(2),
            "only from the environment",
        ),
    ] {
        let error = started.unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(cause),
            "{error}"
        );
    }
}

#[test]
fn no_timeout_is_too_long_or_too_short() {
    for transport in [Transport::Shm, Transport::Socket] {
        let config = Config::new()
            .transport(transport)
            .variable("ROUNDEL_SOCKET_IFNAME", "lo");
        let (patient, id) = (
            config.clone().timeout(Duration::MAX),
            UniqueId::local().unwrap(),
        );
        std::thread::scope(|scope| {
            for rank in 0..2 {
                let patient = &patient;
                scope.spawn(move || {
                    let comm = patient.init_rank(&id, rank, 2).unwrap();
                    std::thread::sleep(Duration::from_millis(50) * rank as u32);
                    comm.barrier().and_then(|()| comm.destroy()).unwrap();
                });
            }
        });
        let hasty = config.timeout(Duration::ZERO);
        let alone = hasty.init_rank(&UniqueId::local().unwrap(), 1, 2).map(drop);
        let unanswered = hasty.init_all(2).and_then(|comms| comms[0].barrier());
        for outcome in [alone, unanswered] {
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Timeout);
        }
    }
}

/// Right wherever the compiler looks.
#[collective(AllReduce, cpu_only)]
fn up_to_32(at: Mesh) {
    if at.len <= 32 {
        send(chunk(0)).to(at.others);
        recvReduceCopy(chunk(0)).from(at.others);
    }
}

#[test]
fn an_algorithm_is_checked_on_a_shape_that_the_compiler_did_not_cover() {
    let comms = Communicator::init_all(33).unwrap();
    assert_refused(
        comms[0].register(up_to_32()),
        "all_reduce `up_to_32` is wrong for this communicator: with 33 ranks, chunk 0 of rank 0's output is \
         never written",
    );
    assert_working(&comms);
}

#[test]
fn a_precondition_holds_for_an_empty_call_too() {
    let comms = Communicator::init_all(17).unwrap();
    let call = Call::all_reduce_in_place::<f32>(&mut [], Op::Sum).algorithm("one_shot");
    let error = comms[0].run(call).unwrap_err().to_string();
    assert!(
        error.starts_with("cannot force all_reduce `one_shot`: "),
        "{error}"
    );
}

#[collective(AllReduce, cpu_only)]
fn four_at_once(at: Mesh) {
    chunks(4);
    send(chunk(0..4)).to(at.others);
    recvReduceCopy(chunk(0..4)).from(at.others);
}

#[test]
fn a_range_that_no_slot_holds_is_refused() {
    let config = Config::new().buffer_size(Protocol::Ll128, 1024);
    let comms = config.init_all(2).unwrap();
    comms[0].register(four_at_once()).unwrap();
    let mut values = [0_i32];
    let call = Call::all_reduce_in_place(&mut values, Op::Sum);
    assert_refused(
        comms[0].run(call.algorithm("four_at_once").protocol(Protocol::Ll128)),
        "all_reduce `four_at_once` moves more chunks at once than a slot of LL128 holds; raise its buffer_size",
    );
}
