//! Compiles the built-in collectives to PTX, as a user's package does its own.

fn main() {
    roundel_codegen::build();
    let hash = roundel_codegen::internals::device_hash();
    let path = std::path::Path::new(&std::env::var("OUT_DIR").unwrap()).join("device_hash.rs");
    std::fs::write(path, format!("{hash}_u64")).unwrap();
}
