//! Sets `cfg(roundel_has_ptx)`, without which the tests of `emit --ptx` are ignored.

fn main() {
    roundel_codegen::internals::build_quietly();
}
