//! A method for each kind of [`Call`], which runs it with nothing forced.

use std::ops::Range;

use crate::{Call, Communicator, Element, Op, Result};

macro_rules! shorthands {
    ($(fn $name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[doc = concat!("Runs [`Call::", stringify!($name), "`].")]
        pub fn $name<T: Element>(&self, $($argument: $type),*) -> Result<()> {
            self.run(Call::$name($($argument),*))
        }
    )*};
}

impl Communicator {
    shorthands! {
        fn all_reduce(input: &[T], output: &mut [T], op: Op<T>);
        fn all_reduce_in_place(buffer: &mut [T], op: Op<T>);
        fn all_gather(input: &[T], output: &mut [T]);
        fn all_gather_in_place(buffer: &mut [T]);
        fn all_gather_uneven(input: &[T], output: &mut [T], counts: &[usize]);
        fn reduce_scatter(input: &[T], output: &mut [T], op: Op<T>);
        fn reduce_scatter_in_place(buffer: &mut [T], op: Op<T>);
        fn reduce_scatter_uneven(input: &[T], counts: &[usize], output: &mut [T], op: Op<T>);
        fn broadcast(input: &[T], output: &mut [T], root: usize);
        fn broadcast_in_place(buffer: &mut [T], root: usize);
        fn reduce(input: &[T], output: &mut [T], op: Op<T>, root: usize);
        fn reduce_in_place(buffer: &mut [T], op: Op<T>, root: usize);
        fn custom(name: &str, input: &[T], output: &mut [T]);
        fn custom_reduce(name: &str, input: &[T], output: &mut [T], op: Op<T>);
        fn send(input: &[T], peer: usize);
        fn recv(output: &mut [T], peer: usize);
        fn all_to_all(input: &[T], output: &mut [T]);
        fn all_to_all_uneven(input: &[T], input_counts: &[usize], output: &mut [T], output_counts: &[usize]);
        fn all_to_all_ranges(input: &[T], input_ranges: &[Range<usize>], output: &mut [T], output_ranges: &[Range<usize>]);
        fn gather(input: &[T], output: &mut [T], root: usize);
        fn gather_uneven(input: &[T], output: &mut [T], counts: &[usize], root: usize);
        fn scatter(input: &[T], output: &mut [T], root: usize);
        fn scatter_uneven(input: &[T], counts: &[usize], output: &mut [T], root: usize);
    }

    /// Runs [`Call::barrier`].
    pub fn barrier(&self) -> Result<()> {
        self.run(Call::barrier())
    }
}
