//! Runs the example on the CPU backend.

use std::collections::HashSet;
use std::process::Command;

/// The exit code, the standard output and the standard error, on a machine that shows no GPU.
fn run(arguments: &str) -> (Option<i32>, String, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_tensor-parallel"))
        .args(arguments.split_whitespace())
        .env("CUDA_VISIBLE_DEVICES", "")
        .output()
        .unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code(), stdout, stderr)
}

fn tokens(arguments: &str) -> Vec<String> {
    let (code, stdout, stderr) = run(&format!("--backend cpu --tokens 12 {arguments}"));
    assert_eq!((code, &*stderr), (Some(0), ""));
    assert!(stdout.ends_with("agrees with one rank\n"), "{stdout}");
    let line = stdout.lines().find_map(|line| line.strip_prefix("tokens"));
    Vec::from_iter(line.unwrap().split_whitespace().map(str::to_owned))
}

#[test]
fn every_split_generates_the_same_tokens() {
    let expected = tokens("--ranks 1");
    assert_eq!(expected.len(), 12);
    // A model that had collapsed to a constant would agree however the collectives behaved.
    assert!(HashSet::<_>::from_iter(&expected).len() > 6, "{expected:?}");
    for launch in ["threads", "processes"] {
        for ranks in [2, 3, 8] {
            assert_eq!(
                tokens(&format!("--ranks {ranks} --launch {launch}")),
                expected
            );
        }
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
            let (code, stdout, stderr) = run(&format!("{flags} --launch {launch}"));
            assert_eq!((code, &*stdout), (Some(1), ""));
            assert_eq!(stderr.matches("error:").count(), 1, "{stderr}");
            assert!(stderr.contains(cause), "{stderr}");
        }
    }
}
