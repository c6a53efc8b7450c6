//! `roundel doctor`, on a sound machine and with faults put in.

use std::process::Command;

use gpu_emulator::testing::Emulator;

use crate::{Outcome, roundel};

/// Asserts the exit status, that some finding starts and goes on as each pair does, and that each ill has a cure.
#[track_caller]
fn assert_finds(command: &mut Command, code: i32, expected: &[(&str, &str)]) -> String {
    let outcome = Outcome::of(command);
    assert_eq!(outcome.code, Some(code), "{outcome:#?}");
    let report = outcome.stdout.replace("\n         ", " ");
    for (verdict, words) in expected {
        let is_it = |line: &str| line.starts_with(verdict) && line.contains(words);
        assert!(
            report.lines().any(is_it),
            "no {verdict} `{words}` in\n{report}"
        );
    }
    for line in report.lines().filter(|line| !line.starts_with('#')) {
        assert_eq!(line.contains(" cure: "), !line.starts_with("ok"), "{line}");
    }
    report
}

/// The command, under a shell's limit.
fn limited(limit: &str, arguments: &str) -> Command {
    let mut command = Command::new("sh");
    command.args([
        "-c",
        &format!("ulimit {limit} && exec \"$0\" {arguments}"),
        env!("CARGO_BIN_EXE_roundel"),
    ]);
    command.env("CUDA_VISIBLE_DEVICES", "");
    command
}

#[test]
fn what_only_builds_or_gpus_need_is_no_failure() {
    let expected = [
        ("", "jobs can run on the CPU"),
        ("note", "cannot run `absent`"),
        ("ok", "mapped a segment"),
    ];
    let mut command = roundel("doctor");
    command
        .env("RUSTC", "absent")
        .env_remove("ROUNDEL_PTX_TARGETS");
    assert_finds(&mut command, 0, &expected);
    let expected = [
        ("warning", "unknown PTX target `sm_52`"),
        ("warning", "rename it to ROUNDEL_TIMEOUT"),
    ];
    command.envs([("ROUNDEL_PTX_TARGETS", "sm_52"), ("ROUNDEL_TIMOUT", "5")]);
    assert_finds(&mut command, 0, &expected);
}

#[test]
fn every_bad_variable_is_found_in_one_run() {
    let mut command = roundel("doctor");
    command.envs([
        ("ROUNDEL_TIMEOUT", "soon"),
        ("ROUNDEL_BUFFSIZE", "1000"),
        ("ROUNDEL_TOPOLOGY", "absent.json"),
        ("ROUNDEL_SOCKET_IFNAME", "=absent0"),
        ("ROUNDEL_ROOT", "host:0"),
        ("ROUNDEL_SECRET", "hidden"),
        ("TORCHELASTIC_RUN_ID", "none"),
    ]);
    let expected = [
        ("FAILED", "ROUNDEL_TIMEOUT is `soon`"),
        ("FAILED", "ROUNDEL_BUFFSIZE is `1000`"),
        ("FAILED", "`absent.json`, but it cannot be read"),
        ("FAILED", "no interface suits"),
        ("FAILED", "ROUNDEL_ROOT is `host:0`"),
        ("FAILED", "RANK is not"),
        ("ok", "ROUNDEL_SECRET is set"),
        ("#", "failures: 6,"),
    ];
    assert!(!assert_finds(&mut command, 1, &expected).contains("hidden"));
}

#[test]
fn nccls_file_is_shown_as_a_source_and_what_is_not_heeded_is_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &file,
        "NCCL_IB_TC=106\nNCCL_NET_PLUGIN=ofi\nNCCL_TOPO_FILE=/absent.xml\n",
    )
    .unwrap();
    let source = format!("NCCL_IB_TC is `106`, in {}", file.path().display());
    let expected = [
        ("ok", &*source),
        (
            "warning",
            "NCCL_TOPO_FILE is `/absent.xml`, which is ignored",
        ),
        (
            "warning",
            "does not heed NCCL_IB_MERGE_NICS=1, NCCL_NET_PLUGIN=ofi,",
        ),
    ];
    let mut command = roundel("doctor");
    command
        .env("NCCL_CONF_FILE", file.path())
        .env("NCCL_IB_MERGE_NICS", "1");
    assert_finds(&mut command, 0, &expected);
}

#[test]
fn loopback_is_said_to_reach_no_other_machine() {
    let expected = [("warning", "on lo 127.0.0.1, which is loopback")];
    assert_finds(
        roundel("doctor").env("ROUNDEL_SOCKET_IFNAME", "=lo"),
        0,
        &expected,
    );
}

#[test]
fn a_limit_is_a_failure_just_where_it_breaks_a_job() {
    for (limit, code, finding) in [
        (
            "-n 6",
            1,
            (
                "FAILED",
                "6 descriptors cure: raise the hard limit `nofile`",
            ),
        ),
        ("-n 64", 0, ("warning", "64 descriptors")),
        ("-f 8", 1, ("FAILED", "`ulimit -f` allows")),
    ] {
        assert_finds(&mut limited(limit, "doctor"), code, &[finding]);
        let job = Outcome::of(&mut limited(
            limit,
            "perf all_reduce -b 8 -e 8 -n 1 --transport shm",
        ));
        assert_eq!(job.code, Some(code), "{job:#?}");
    }
}

#[test]
#[cfg_attr(not(roundel_has_ptx), ignore = "needs PTX")]
fn each_gpu_must_load_the_kernels() {
    let on = |machine: Emulator, code, finding| {
        let mut command = roundel("doctor");
        command.env_remove("CUDA_VISIBLE_DEVICES");
        assert_finds(machine.apply(&mut command), code, &[finding]);
    };
    on(
        Emulator::new().devices(2).sm(90),
        0,
        ("ok", "GPU 1, Emulated"),
    );
    on(
        Emulator::new().devices(0),
        0,
        ("warning", "cure: see that `nvidia-smi`"),
    );
    on(
        Emulator::new().devices(1).sm(70),
        1,
        ("FAILED", "cure: build with ROUNDEL_PTX_TARGETS=sm_70"),
    );
}
