//! Runs part of a test in several processes, each of which is the test's own binary running that test again.

use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use roundel::UniqueId;

const PLACE: &str = "TEST_PROCESS";
/// A child prints this as it enters its part, so that one which ran no test cannot pass.
const ENTERED: &str = "entered\n";

/// One of the processes.
pub struct Process {
    /// Counted from 0.
    pub index: usize,
    folder: PathBuf,
}

impl Process {
    /// Process 0 makes an id, and the others wait for it.
    pub fn share(&self, make: impl FnOnce() -> roundel::Result<UniqueId>) -> UniqueId {
        let (draft, path, started) = (
            self.folder.join("draft"),
            self.folder.join("id"),
            Instant::now(),
        );
        if self.index == 0 {
            fs::write(&draft, make().expect("an id can be made").to_string())
                .expect("the folder is writable");
            fs::rename(draft, &path).expect("the folder is writable");
        }
        loop {
            match fs::read_to_string(&path) {
                Ok(text) => return text.parse().expect("the id is whole"),
                Err(_) => assert!(started.elapsed().as_secs() < 120, "process 0 made no id"),
            }
            thread::sleep(Duration::from_millis(5));
        }
    }
}

/// Runs `body` in `count` processes, and gives their exit codes and what they printed. `command` starts a program
/// as one of them. A test may call it only once, and its children repeat all that comes before the call.
pub fn try_in_processes(
    count: usize,
    command: impl Fn(usize, &Path) -> Command,
    body: impl FnOnce(Process),
) -> Vec<(Option<i32>, String)> {
    if let Ok(place) = env::var(PLACE) {
        let (index, folder) = place.split_once(' ').expect("the parent wrote it");
        print!("{ENTERED}");
        body(Process {
            index: index.parse().expect("the parent wrote it"),
            folder: folder.into(),
        });
        process::exit(0);
    }
    let (folder, program) = (
        tempfile::tempdir().expect("a folder can be made"),
        env::current_exe().expect("a test has a path"),
    );
    let test = thread::current()
        .name()
        .expect("this is a test's own thread")
        .to_owned();
    let start = |index| {
        let mut command = command(index, &program);
        command.args([&test, "--exact", "--include-ignored", "--nocapture"]);
        command.env(PLACE, format!("{index} {}", folder.path().display()));
        command
            .stdout(Stdio::piped())
            .spawn()
            .expect("a test can start itself")
    };
    let finish = |child: process::Child| {
        let output = child.wait_with_output().expect("a child can be awaited");
        let printed = String::from_utf8_lossy(&output.stdout);
        let (_, printed) = printed
            .split_once(ENTERED)
            .expect("the child runs the test");
        (output.status.code(), printed.to_owned())
    };
    Vec::from_iter((0..count).map(start))
        .into_iter()
        .map(finish)
        .collect()
}

/// As [`try_in_processes`], but all must succeed.
#[track_caller]
pub fn in_processes(
    count: usize,
    command: impl Fn(usize, &Path) -> Command,
    body: impl FnOnce(Process),
) -> Vec<String> {
    let (codes, printed): (Vec<_>, _) = try_in_processes(count, command, body).into_iter().unzip();
    assert_eq!(codes, vec![Some(0); count]);
    printed
}

/// Starts each process on this machine.
pub fn here(_: usize, program: &Path) -> Command {
    Command::new(program)
}
