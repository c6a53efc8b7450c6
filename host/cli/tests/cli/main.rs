//! Runs the `roundel` binary as a user would.

mod check;
mod conformance;
mod doctor;
mod drawing;
mod emit;
mod emulated;
mod explain;
mod graphs;
mod launchers;
mod own;
mod perf;
mod plugins;
mod processes;
mod random;
mod reducer;
mod settings;
mod sim;
mod stages;
mod topo;
mod tune;

use std::path::PathBuf;
use std::process::Command;

/// The binary, with arguments split at spaces, on a machine that shows no GPU and has not been tuned.
fn roundel(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_roundel"));
    command.args(arguments.split_whitespace());
    command
        .env("CUDA_VISIBLE_DEVICES", "")
        .env("XDG_CONFIG_HOME", "/nonexistent");
    command
}

#[derive(Debug, PartialEq)]
struct Outcome {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Outcome {
    fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self {
            code: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    /// The standard output of a run that went well.
    #[track_caller]
    fn success(self) -> String {
        assert!(self.code == Some(0) && self.stderr.is_empty(), "{self:#?}");
        self.stdout
    }

    /// Asserts that the run printed nothing but one error, which names the cause.
    #[track_caller]
    fn refusal(self, cause: &str) {
        assert!(
            matches!(self.code, Some(1 | 2))
                && self.stdout.is_empty()
                && self.stderr.matches("error:").count() == 1
                && self.stderr.contains(cause),
            "expected `{cause}` in {self:#?}"
        );
    }
}

/// Runs the binary beside a file named `mine.rs`.
fn with_file(arguments: &str, contents: impl AsRef<[u8]>) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("mine.rs"), contents).unwrap();
    Outcome::of(roundel(arguments).current_dir(&folder))
}

fn built_in(file: &str) -> String {
    let path = PathBuf::from_iter([env!("CARGO_MANIFEST_DIR"), "../collectives", file]);
    std::fs::read_to_string(path).unwrap()
}

const RIGHT: &str = "\
#[collective(AllReduce, name = \"pairs\")]
fn swap(at: Mesh) {
    require(at.len <= 4 || at.len == 8);
    send(chunk(0)).to(at.others);
    recvReduceCopy(chunk(0)).from(at.others);
}
";

/// Right for two ranks only.
const WRONG: &str = "\
#[collective(AllReduce)]
fn neighbour(at: Ring) {
    chunks(1);
    send(chunk(0));
    recvReduceCopy(chunk(0));
}
";
