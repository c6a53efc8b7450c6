//! Compiles the tests' own collectives to PTX.

fn main() {
    roundel_codegen::internals::build_quietly();
}
