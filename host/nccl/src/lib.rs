//! `libnccl.so.2`, with the built-in algorithms. `examples/own_nccl.rs` adds one.

roundel_nccl_abi::library!();
