//! Tells the tests whether they can compile Rust for the GPU, and where its `core` is kept.
//!
//! It does without `roundel-codegen`, or every edit of Roundel's kernels would rebuild the interpreter.

#[allow(unreachable_pub)]
#[path = "../../../codegen/src/build/watch.rs"]
mod watch;

use std::env;
use std::path::PathBuf;

use nvptx_builder::{Compiler, Error};

fn main() {
    watch::variables(&["ROUNDEL_CACHE_DIR", "XDG_CACHE_HOME"]);
    let cache = cache_dir().expect("cargo sets OUT_DIR");
    println!("cargo::rustc-env=GPU_CORE_CACHE={}", cache.display());
    println!("cargo::rustc-check-cfg=cfg(has_ptx)");
    match Compiler::find(&cache) {
        Err(Error::MissingCore { searched, .. }) => watch::rerun_when_created("core", &searched),
        // Any other error is for the tests to fail with.
        _ => println!("cargo::rustc-cfg=has_ptx"),
    }
}

/// The folder that `scripts/setup` installs into.
fn cache_dir() -> Option<PathBuf> {
    let absolute = |name| Some(PathBuf::from(env::var_os(name)?)).filter(|dir| dir.is_absolute());
    let caches = absolute("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    absolute("ROUNDEL_CACHE_DIR")
        .or(caches.map(|dir| dir.join("roundel")))
        .or_else(|| absolute("OUT_DIR"))
}
