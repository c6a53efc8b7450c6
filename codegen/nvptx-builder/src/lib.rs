//! Compiles `no_std` Rust to PTX with a stable toolchain.
