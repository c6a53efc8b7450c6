// One buffer as both input and output needs the in-place form.

use roundel::{Communicator, Op, Result};

fn overlap(comm: &Communicator, buffer: &mut [f32]) -> Result<()> {
    comm.all_reduce(&buffer[..4], &mut buffer[2..6], Op::Sum)
}

fn main() {}
