//! How a sweep ends when a process or a reader goes away.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStdout, Stdio};
use std::time::Duration;
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};

use crate::{Outcome, roundel};

/// A sweep of a million rows, which has printed its first.
struct Running {
    parent: Child,
    lines: Option<Lines<BufReader<ChildStdout>>>,
    /// By rank, if each has a process.
    pids: Vec<i32>,
}

impl Running {
    fn start(launch: &str) -> Self {
        let flags = format!("perf all_reduce -b 8 -e 4M -i 4 --ranks 3 --launch {launch}");
        let mut parent = roundel(&flags)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(parent.stdout.take().unwrap()).lines();
        let pids = (lines.by_ref().map(Result::unwrap))
            .take_while(|line| line.starts_with('#'))
            .filter_map(|line| line.split_once("Pid ")?.1.parse().ok())
            .collect();
        Self {
            parent,
            lines: Some(lines),
            pids,
        }
    }

    /// The parent's exit code and errors.
    fn finish(&mut self) -> (Option<i32>, String) {
        self.lines.iter_mut().flatten().for_each(drop);
        let errors = std::io::read_to_string(self.parent.stderr.take().unwrap()).unwrap();
        (self.parent.wait().unwrap().code(), errors)
    }

    fn survivors(&self) -> usize {
        let is_running = |pid: &&i32| {
            fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
        };
        self.pids.iter().filter(is_running).count()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.parent.kill();
        let _ = self.parent.wait();
    }
}

#[test]
fn a_closed_pipe_ends_the_sweep_quietly() {
    for launch in ["threads", "processes"] {
        let mut running = Running::start(launch);
        running.lines = None;
        assert_eq!(running.finish(), (Some(0), String::new()));
        assert_eq!(running.survivors(), 0);
    }
}

#[test]
fn a_full_disk_is_an_error() {
    let full = fs::File::options().write(true).open("/dev/full").unwrap();
    Outcome::of(roundel("perf all_reduce -b 8 -e 1K -f 2").stdout(full)).refusal("cannot write");
}

#[test]
fn a_dead_child_is_named() {
    let mut running = Running::start("processes");
    let victim = running.pids[2];
    kill_process(Pid::from_raw(victim).unwrap(), Signal::KILL).unwrap();
    let error = format!("error: rank 2 (process {victim}) died, signal: 9 (SIGKILL)\n");
    assert_eq!(running.finish(), (Some(1), error));
    assert_eq!(running.survivors(), 0);
}

#[test]
fn children_do_not_outlive_a_killed_parent() {
    let mut running = Running::start("processes");
    assert_eq!(running.survivors(), 3);
    running.parent.kill().unwrap();
    running.finish();
    let have_ended = (0..6000).any(|_| {
        thread::sleep(Duration::from_millis(10));
        running.survivors() == 0
    });
    assert!(have_ended);
}
