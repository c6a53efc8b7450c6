//! Compiles this package's collectives to PTX.

fn main() {
    roundel_codegen::build()
}
