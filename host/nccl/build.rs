//! Gives the library NCCL's soname, and compiles the example's collective.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libnccl.so.2");
    roundel_codegen::build();
}
