//! Compiles the tests' own collectives, and tells the tests which tools they have.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use roundel_codegen::internals;

fn main() {
    // Packages that tests create run this program as their build script, and so need no dependencies.
    if env::args().any(|argument| argument == "--as-a-user") {
        return roundel_codegen::build();
    }
    let this = env::current_exe().expect("the build script has a path");
    println!("cargo::rustc-env=ROUNDEL_BUILD_SCRIPT={}", this.display());

    println!(
        "cargo::rustc-check-cfg=cfg(has_ptx, has_sm_90, has_default_targets, has_ptxas, has_namespaces, has_mounts, is_thorough)"
    );
    // `roundel`'s build has already warned if there is no PTX.
    let targets = internals::build_quietly();
    if !targets.is_empty() {
        println!("cargo::rustc-cfg=has_ptx");
    }
    let has = |name: &str| targets.iter().any(|target| target.to_string() == name);
    if has("sm_90") {
        println!("cargo::rustc-cfg=has_sm_90");
    }
    if has("sm_75") && has("sm_80") && has("sm_90") {
        println!("cargo::rustc-cfg=has_default_targets");
    }

    println!("cargo::rerun-if-env-changed=ROUNDEL_TEST_THOROUGH");
    if env::var_os("ROUNDEL_TEST_THOROUGH").is_some() {
        println!("cargo::rustc-cfg=is_thorough");
    }

    let probe = Command::new("../scripts/nodes").arg("1").output();
    if probe.is_ok_and(|output| output.status.success()) {
        println!("cargo::rustc-cfg=has_namespaces");
    }

    let probe = Command::new("unshare")
        .args("--map-root-user --mount mount -t tmpfs tmpfs /dev/shm".split(' '))
        .output();
    if probe.is_ok_and(|output| output.status.success()) {
        println!("cargo::rustc-cfg=has_mounts");
    }

    println!("cargo::rerun-if-env-changed=CUDA_HOME");
    let candidates = ptxas_candidates();
    if let Some(ptxas) = candidates.iter().find(|path| path.is_file()) {
        println!("cargo::rustc-cfg=has_ptxas");
        println!("cargo::rustc-env=ROUNDEL_PTXAS={}", ptxas.display());
        println!("cargo::rerun-if-changed={}", ptxas.display());
    } else if internals::ptx_is_required() {
        println!(
            "cargo::error=ROUNDEL_REQUIRE_PTX is set, but there is no ptxas; run scripts/setup"
        );
    } else {
        // Set all the same, so that the ignored tests compile.
        println!("cargo::rustc-env=ROUNDEL_PTXAS=ptxas");
        println!("cargo::rerun-if-env-changed=PATH");
        internals::rerun_when_created("ptxas", &candidates);
    }
}

fn ptxas_candidates() -> Vec<PathBuf> {
    let on_path = env::var_os("PATH").unwrap_or_default();
    let toolkits = [
        env::var_os("CUDA_HOME").map(PathBuf::from),
        internals::cache_dir()
            .ok()
            .flatten()
            .map(|cache| cache.join("cuda")),
    ];
    env::split_paths(&on_path)
        .chain(
            toolkits
                .into_iter()
                .flatten()
                .map(|toolkit| toolkit.join("bin")),
        )
        .filter(|folder| folder.is_absolute())
        .map(|folder| folder.join("ptxas"))
        .collect()
}
