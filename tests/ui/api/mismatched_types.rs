// The input, the output and the factor have one type.

use roundel::{Call, Op};

fn buffers<'a>(input: &'a [f32], output: &'a mut [i32]) -> Call<'a> {
    Call::all_gather(input, output)
}

fn factor(buffer: &mut [i32], op: Op<f32>) -> Call<'_> {
    Call::all_reduce_in_place(buffer, op)
}

fn main() {}
