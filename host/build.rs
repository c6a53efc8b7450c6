//! Compiles the built-in collectives to PTX, as a user's package does its own.

fn main() {
    roundel_codegen::build()
}
