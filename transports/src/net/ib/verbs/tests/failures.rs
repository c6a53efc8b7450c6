//! Connections that lose an end.

use std::io::ErrorKind;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use super::harness::*;
use crate::connection::Relay;
use crate::net::ib::Verbs;

/// Gives up after half a second, not half a minute.
fn impatient() -> Verbs {
    open(&[("NCCL_IB_TIMEOUT", "14")]).unwrap()
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn a_sender_gives_up_on_a_receiver_that_has_gone() {
    let mut harness = Harness::new(&impatient(), PLAIN);
    harness.carry(&[100; 3]);
    drop(harness.receiver);
    assert!(produce(&harness.source, 100));
    let error = failure(&mut harness.sender);
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    let expected =
        "rxe0:1 to ::ffff:10.77.0.1: the write of step 3 failed, as the peer does not answer";
    assert!(error.to_string().starts_with(expected), "{error}");
    assert_eq!(
        harness.sender.pump().unwrap_err().to_string(),
        error.to_string()
    );
    assert!(!harness.sender.is_delivered());
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn what_a_sender_delivered_can_be_read_after_it_has_gone() {
    let Harness {
        mut sender,
        mut receiver,
        source,
        sink,
    } = Harness::new(
        &impatient(),
        Plan {
            flushes: true,
            ..PLAIN
        },
    );
    while produce(&source, 100) {}
    until("the lap is delivered", || {
        sender.pump().unwrap();
        sender.is_delivered()
    });
    drop(sender);
    until("all but one step is read", || {
        // Slowly, so that the first clear-to-send fails on the way.
        thread::sleep(Duration::from_millis(250));
        receiver.pump().unwrap();
        consume(&sink, 100) && sink.head() == 7
    });
    receiver.pump().unwrap();
    assert!(consume(&sink, 100));
    let error = receiver.pump().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert!(
        error
            .to_string()
            .contains("the clear-to-send of step 8 failed"),
        "{error}"
    );
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn dropping_busy_ends_leaves_nothing_behind() {
    let held = || {
        let resources = Command::new("rdma")
            .args(["resource", "show"])
            .output()
            .unwrap();
        let resources = String::from_utf8(resources.stdout).unwrap();
        assert!(resources.contains(" qp "), "{resources}");
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let pinned = status
            .lines()
            .find(|line| line.starts_with("VmPin"))
            .unwrap();
        (
            resources,
            pinned.to_owned(),
            fs::read_dir("/proc/self/fd").unwrap().count(),
        )
    };
    // A thread keeps what it sleeps on.
    Harness::new(&open(&[]).unwrap(), PLAIN).receiver.interest();
    let before = held();
    for round in 0..5 {
        let mut harness = Harness::new(
            &open(&[]).unwrap(),
            Plan {
                flushes: true,
                ..PLAIN
            },
        );
        harness.carry(&[100; 9]);
        if round == 0 {
            let during = held();
            assert!(during.0 != before.0 && during.1 != before.1 && during.2 > before.2);
        }
        // It goes with writes in flight, and an event that nobody has taken.
        harness.receiver.interest();
        while produce(&harness.source, STRIDE) {}
        harness.sender.pump().unwrap();
        let memory =
            [&harness.source, &harness.sink].map(|staging| Arc::downgrade(&staging.slots.owner));
        drop(harness);
        assert!(memory.iter().all(|owner| owner.strong_count() == 0));
    }
    assert_eq!(held(), before);
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn an_error_tells_what_the_device_has_reported_meanwhile() {
    let mut harness = Harness::new(&impatient(), PLAIN);
    harness.carry(&[100]);
    for verb in ["add", "delete"] {
        let arguments = ["address", verb, "10.99.0.1/32", "dev", "net0"];
        assert!(
            Command::new("/bin/ip")
                .args(arguments)
                .status()
                .unwrap()
                .success()
        );
    }
    drop(harness.receiver);
    assert!(produce(&harness.source, 100));
    let error = failure(&mut harness.sender).to_string();
    assert!(
        error.contains("; the device has reported: GID table change, "),
        "{error}"
    );
}
