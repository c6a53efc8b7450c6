//! Sets `cfg(roundel_has_ptx)`, without which the tests on the emulator are ignored.

fn main() {
    roundel_codegen::internals::build_quietly();
}
