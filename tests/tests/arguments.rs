//! A wrong argument is an error that says what is wrong. It sends nothing, and the communicator works on.

use roundel::{Call, Communicator, Config, ErrorKind, Group, Op, Protocol, collective};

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
        "all_reduce has no algorithm `star`; it has ring, tree, one_shot, two_shot",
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

/// Right wherever the compiler looks.
#[collective(AllReduce, cpu_only)]
fn up_to_sixteen(at: Mesh) {
    if at.len <= 16 {
        send(chunk(0)).to(at.others);
        recvReduceCopy(chunk(0)).from(at.others);
    }
}

#[test]
fn an_algorithm_is_checked_on_a_shape_that_the_compiler_did_not_cover() {
    let comms = Communicator::init_all(17).unwrap();
    assert_refused(
        comms[0].register(up_to_sixteen()),
        "all_reduce `up_to_sixteen` is wrong for this communicator: with 17 ranks, chunk 0 of rank 0's output is \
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
