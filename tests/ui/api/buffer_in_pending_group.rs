// A group holds its buffers until it has run.

use roundel::{Call, Communicator, Group, Op, Result};

fn write_the_input(comm: &Communicator) -> Result<()> {
    let (mut input, mut output) = ([1; 4], [0; 4]);
    let mut group = Group::new();
    group.push(comm, Call::all_reduce(&input, &mut output, Op::Sum));
    input.fill(2);
    group.run()
}

fn read_the_output(comm: &Communicator) -> Result<i32> {
    let mut output = [0; 4];
    let mut group = Group::new();
    group.push(comm, Call::recv(&mut output, 1));
    let first = output[0];
    group.run().map(|()| first)
}

fn free_the_buffer(comm: &Communicator) -> Result<()> {
    let input = vec![1; 4];
    let mut group = Group::new();
    group.push(comm, Call::send(&input, 1));
    drop(input);
    group.run()
}

fn destroy_the_communicator(comm: Communicator) -> Result<()> {
    let mut group = Group::new();
    group.push(&comm, Call::barrier());
    comm.destroy()?;
    group.run()
}

fn main() {}
