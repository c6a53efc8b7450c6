//! C programs, built against an installed copy of the library.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fs};

use gpu_emulator::testing::Emulator;
use tempfile::TempDir;

const PACKAGE: &str = env!("CARGO_MANIFEST_DIR");

/// A file that cargo has built, by its path from this test's folder.
fn built(path: &str) -> PathBuf {
    env::current_exe().unwrap().parent().unwrap().join(path)
}

#[track_caller]
fn succeed(command: &mut Command) -> String {
    let Output {
        status,
        stdout,
        stderr,
    } = command.output().unwrap();
    assert!(
        status.success(),
        "{command:?}: {status}\n{}",
        String::from_utf8_lossy(&stderr)
    );
    String::from_utf8(stdout).unwrap()
}

fn install(prefix: &Path) -> Command {
    let mut command = Command::new(format!("{PACKAGE}/../../scripts/install-nccl"));
    command.arg(prefix).arg(built("libnccl.so"));
    command
}

struct Program(TempDir);

impl Program {
    fn new(name: &str) -> Self {
        let prefix = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        succeed(&mut install(prefix.path()));
        succeed(
            Command::new("cc")
                .current_dir(&prefix)
                .args([
                    "-std=gnu11",
                    "-Wall",
                    "-Werror",
                    "-Wno-unused-function",
                    "-Iinclude",
                    "-o",
                    "program",
                ])
                .arg(format!("{PACKAGE}/tests/programs/{name}.c"))
                .args(["-Llib", "-lnccl", "-ldl", "-pthread"]),
        );
        Self(prefix)
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(self.0.path().join("program"));
        command
            .args(arguments)
            .current_dir(&self.0)
            .env("LD_LIBRARY_PATH", self.0.path().join("lib"));
        command.envs([
            ("NCCL_SOCKET_IFNAME", "lo"),
            ("NCCL_IB_DISABLE", "1"),
            ("ROUNDEL_TIMEOUT", "100"),
        ]);
        match arguments[0] {
            "gpus" => Emulator::new().devices(3).apply(&mut command),
            _ => command.env("CUDA_VISIBLE_DEVICES", ""),
        };
        command
    }
}

macro_rules! programs {
    ($($name:ident)*) => {$(
        mod $name {
            fn run(place: &str) {
                let program = super::Program::new(stringify!($name));
                for launch in ["threads", "processes"] {
                    super::succeed(&mut program.command(&[place, launch]));
                }
            }

            #[test]
            fn on_host_memory() {
                run("host");
            }

            #[test]
            #[cfg_attr(not(roundel_has_ptx), ignore = "needs PTX")]
            fn on_emulated_gpus() {
                run("gpus");
            }
        }
    )*};
}

programs!(collectives communicators faults registered stages);

#[test]
fn host_memory_is_shared_with_peers_but_not_with_a_forked_child() {
    let program = Program::new("forked");
    for ranks in ["processes", "threads"] {
        succeed(&mut program.command(&["host", ranks]));
    }
}

#[test]
#[ignore = "needs Valgrind, with which `.ci/run` runs it"]
fn a_program_runs_under_valgrind() {
    let program = Program::new("sum");
    let plain = program.command(&["host", "processes"]);
    let variables = (plain.get_envs()).filter_map(|(name, value)| Some((name, value?)));
    let mut valgrind = Command::new("valgrind");
    valgrind.args(["--quiet", "--tool=none"]).envs(variables);
    succeed(valgrind.arg(plain.get_program()).args(plain.get_args()));
}

#[test]
fn nccls_variables_steer_an_unchanged_program() {
    let program = Program::new("sum");
    let run = |variables: &[(&str, &str)]| {
        succeed(
            program
                .command(&["host", "processes"])
                .envs(variables.iter().copied()),
        )
    };
    assert_eq!(run(&[]), "");
    assert_eq!(
        run(&[("NCCL_DEBUG", "version")])
            .matches("Roundel version")
            .count(),
        3
    );
    let steered = [
        ("NCCL_DEBUG", "INFO"),
        ("NCCL_ALGO", "Tree"),
        ("NCCL_PROTO", "^LL,Simple"),
        ("NCCL_MIN_NCHANNELS", "4"),
    ];
    let log = run(&steered);
    assert_eq!(
        log.matches("algorithm=tree protocol=LL128 channels=4")
            .count(),
        3,
        "{log}"
    );
    assert!(run(&[&steered[..], &[("ROUNDEL_ALGO", "ring")]].concat()).contains("algorithm=ring"));

    assert_eq!(
        run(&[
            ("NCCL_DEBUG", "WARN"),
            ("NCCL_SHM_DISABLE", "1"),
            ("NCCL_DEBUG_FILE", "log.%h.%p")
        ]),
        ""
    );
    let files = fs::read_dir(&program.0).unwrap().map(Result::unwrap);
    let logs = files.filter(|file| file.file_name().to_string_lossy().starts_with("log."));
    let logs = Vec::from_iter(logs.map(|file| fs::read_to_string(file.path()).unwrap()));
    assert_eq!(logs.len(), 3);
    assert!(
        logs.concat().contains("over sockets: SHM is disabled"),
        "{logs:?}"
    );

    let [adjusted, refused] = ["NCCL_BUFFSIZE", "ROUNDEL_BUFFSIZE"].map(|name| {
        let output = program
            .command(&["host", "threads"])
            .env(name, "1000")
            .output()
            .unwrap();
        (
            output.status.success(),
            String::from_utf8(output.stderr).unwrap(),
        )
    });
    assert!(
        adjusted.0
            && adjusted
                .1
                .matches("NCCL_BUFFSIZE is `1000`, which is taken as `1024`")
                .count()
                == 1
    );
    assert!(!refused.0 && refused.1.contains("ROUNDEL_BUFFSIZE is `1000`, but"));
}

#[test]
#[cfg_attr(not(roundel_has_ptx), ignore = "needs PTX")]
fn a_toolkits_stub_is_not_taken_for_the_driver() {
    let program = Program::new("sum");
    let stubs = program.0.path().join("stubs");
    fs::create_dir(&stubs).unwrap();
    succeed(
        Command::new("cc")
            .current_dir(&stubs)
            .args(["-shared", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so"])
            .arg(format!("{PACKAGE}/tests/programs/stub.c")),
    );
    let behind_stubs = |place| {
        let mut command = program.command(&[place, "threads"]);
        let mut variables = command.get_envs();
        let (name, path) = variables
            .find(|(name, _)| *name == "LD_LIBRARY_PATH")
            .unwrap();
        let folders = [stubs.clone()]
            .into_iter()
            .chain(env::split_paths(path.unwrap()));
        let (name, path) = (name.to_owned(), env::join_paths(folders).unwrap());
        command.env(name, path);
        command
    };
    succeed(&mut behind_stubs("gpus"));

    // A stub that the program has loaded cannot be passed over, but its device memory is still not the host's.
    let mut preloaded = behind_stubs("gpus");
    let refused = preloaded
        .env("LD_PRELOAD", "libcuda.so.1 libcuda.so")
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&refused.stderr);
    assert!(
        said.contains("a libcuda.so that is not the driver"),
        "{said}"
    );

    // Images that are built with no driver often give the stub its name.
    fs::hard_link(stubs.join("libcuda.so"), stubs.join("libcuda.so.1")).unwrap();
    succeed(&mut behind_stubs("host"));
}

fn run_own_library(place: &str, threads: &str) {
    let program = Program::new("sum");
    let own = built("../examples/libown_nccl.so");
    assert!(
        own.exists(),
        "plain `cargo test` builds the example, and `--test c` needs `--examples`"
    );
    let log = succeed(
        program
            .command(&[place, "threads"])
            .env("LD_PRELOAD", own)
            .envs([("NCCL_DEBUG", "INFO"), ("NCCL_NTHREADS", threads)]),
    );
    assert_eq!(log.matches("algorithm=there_and_back").count(), 3, "{log}");
}

#[test]
fn a_library_with_its_own_collective_runs_that() {
    run_own_library("host", "");
}

#[test]
#[cfg_attr(not(roundel_has_ptx), ignore = "needs PTX")]
fn a_library_with_its_own_collective_runs_that_on_emulated_gpus() {
    run_own_library("gpus", "64");
}

/// The plugin has the example's collective, whose PTX the build has left in the cache, and a reduction.
fn run_plugin(place: &str, targets: &str) {
    let (unchanged, loaded) = (Program::new("sum"), Program::new("loaded"));
    let [source, plugin] = ["mine.rs", "mine.roundel"].map(|name| unchanged.0.path().join(name));
    let example = fs::read_to_string(format!("{PACKAGE}/examples/own_nccl.rs")).unwrap();
    fs::write(
        &source,
        example + "#[reduction] fn either(a: i32, b: i32) -> i32 { a | b }",
    )
    .unwrap();
    let roundel = built("../roundel");
    assert!(
        roundel.exists(),
        "plain `cargo test` builds the command, and `-p roundel-nccl` needs `-p roundel-cli`"
    );
    let settings = [
        ("ROUNDEL_PTX_TARGETS", targets),
        ("ROUNDEL_REQUIRE_PTX", "0"),
    ];
    succeed(
        Command::new(roundel)
            .arg("build")
            .arg(source)
            .envs(settings),
    );
    for (program, launch) in [(&unchanged, "processes"), (&loaded, "threads")] {
        let mut command = program.command(&[place, launch]);
        let log = succeed(
            command
                .env("ROUNDEL_PLUGINS", &plugin)
                .env("NCCL_DEBUG", "INFO"),
        );
        assert_eq!(log.matches("algorithm=there_and_back").count(), 3, "{log}");
    }
}

#[test]
fn an_unchanged_program_runs_a_plugins_collective() {
    run_plugin("host", "none");
}

#[test]
#[cfg_attr(not(roundel_has_ptx), ignore = "needs PTX")]
fn an_unchanged_program_runs_a_plugins_collective_on_emulated_gpus() {
    run_plugin("gpus", "");
}

/// The words of a text that name NCCL's functions.
fn functions(text: &str) -> Vec<&str> {
    let words = text.split(|letter: char| !letter.is_alphanumeric());
    words
        .filter(|word| word.len() > 4 && word.starts_with("nccl"))
        .collect()
}

#[test]
fn each_export_is_declared_or_listed_as_absent() {
    let symbols = succeed(
        Command::new("nm")
            .args(["-D", "--defined-only"])
            .arg(built("libnccl.so")),
    );
    let header = fs::read_to_string(format!("{PACKAGE}/include/nccl.h")).unwrap();
    let manual = fs::read_to_string(format!("{PACKAGE}/../../docs/nccl.md")).unwrap();
    let absent = manual
        .split("\n## ")
        .find(|section| section.starts_with("Not implemented"))
        .unwrap();
    let absent = Vec::from_iter(
        absent
            .lines()
            .filter(|line| line.starts_with('|'))
            .flat_map(functions),
    );
    let declarations = header
        .lines()
        .filter(|line| line.starts_with("ncclResult_t n") || line.starts_with("const char* n"));
    let declared =
        Vec::from_iter(declarations.filter_map(|line| functions(line.split('(').next()?).pop()));
    let exported = functions(&symbols);
    for name in &exported {
        let plain = name.strip_suffix("Config").unwrap_or(name);
        assert!(declared.contains(&plain) || absent.contains(name), "{name}");
    }
    assert!(declared.iter().all(|name| exported.contains(name)));
    succeed(&mut Program::new("absent").command(&absent));
    assert!(
        succeed(Command::new("readelf").arg("-d").arg(built("libnccl.so")))
            .contains("soname: [libnccl.so.2]")
    );
}

#[test]
fn installing_spares_another_nccl() {
    let prefix = tempfile::tempdir().unwrap();
    let theirs = prefix.path().join("lib/libnccl.so.2");
    fs::create_dir(prefix.path().join("lib")).unwrap();
    fs::write(&theirs, "theirs").unwrap();
    let outcome = install(prefix.path()).output().unwrap();
    assert!(
        !outcome.status.success()
            && String::from_utf8_lossy(&outcome.stderr).contains("another NCCL's")
    );
    assert_eq!(fs::read_to_string(theirs).unwrap(), "theirs");
}
