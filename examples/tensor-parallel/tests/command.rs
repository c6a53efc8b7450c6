//! Runs the example on the CPU backend, and on emulated GPUs.

use std::collections::HashSet;
use std::process::Command;

use gpu_emulator::testing::Emulator;

/// The exit code, the standard output and the standard error, on a machine with so many GPUs.
fn run(gpus: usize, arguments: &str) -> (Option<i32>, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tensor-parallel"));
    match gpus {
        0 => command.env("CUDA_VISIBLE_DEVICES", ""),
        _ => Emulator::new().devices(gpus).apply(&mut command),
    };
    let output = command.args(arguments.split_whitespace()).output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code(), stdout, stderr)
}

fn tokens(gpus: usize, arguments: &str) -> Vec<String> {
    let backend = if gpus == 0 { "cpu" } else { "cuda" };
    let (code, stdout, stderr) = run(
        gpus,
        &format!("--backend {backend} --tokens 12 {arguments}"),
    );
    assert_eq!((code, &*stderr), (Some(0), ""));
    assert!(stdout.ends_with("agrees with one rank\n"), "{stdout}");
    let line = stdout.lines().find_map(|line| line.strip_prefix("tokens"));
    Vec::from_iter(line.unwrap().split_whitespace().map(str::to_owned))
}

#[test]
fn every_split_generates_the_same_tokens() {
    let expected = tokens(0, "--ranks 1");
    assert_eq!(expected.len(), 12);
    // A model that had collapsed to a constant would agree however the collectives behaved.
    assert!(HashSet::<_>::from_iter(&expected).len() > 6, "{expected:?}");
    for launch in ["threads", "processes"] {
        for ranks in [2, 3, 8] {
            assert_eq!(
                tokens(0, &format!("--ranks {ranks} --launch {launch}")),
                expected
            );
        }
    }
}

#[test]
#[cfg_attr(not(roundel_has_ptx), ignore = "needs PTX")]
fn eight_emulated_gpus_agree_with_one_cpu_rank() {
    let expected = tokens(0, "--ranks 1");
    for launch in ["threads", "processes"] {
        assert_eq!(tokens(8, &format!("--ranks 8 --launch {launch}")), expected);
    }
}

#[test]
fn what_cannot_run_gives_one_error() {
    for (flags, cause) in [
        ("--backend cpu --ranks 7", "must divide 240"),
        ("--backend cpu --ranks 0", "must divide 240"),
        ("--backend cuda", "cannot use a GPU"),
    ] {
        for launch in ["threads", "processes"] {
            let (code, stdout, stderr) = run(0, &format!("{flags} --launch {launch}"));
            assert_eq!((code, &*stdout), (Some(1), ""));
            assert_eq!(stderr.matches("error:").count(), 1, "{stderr}");
            assert!(stderr.contains(cause), "{stderr}");
        }
    }
}
