//! Connections that work.

use std::thread;
use std::time::Duration;

use roundel_device::wire::SLOTS;
use rustix::event::{Timespec, poll};

use super::harness::*;
use crate::connection::Relay;

/// Either side of the MTUs, of the split and of a whole slot. Their number is odd, so each meets every slot.
const LENS: [usize; 15] = [
    0,
    1,
    16,
    128,
    2047,
    2048,
    2049,
    4096,
    4097,
    8191,
    8192,
    8193,
    12345,
    STRIDE - 1,
    STRIDE,
];

fn is_ready(relay: &dyn Relay, seconds: i64) -> bool {
    let patience = Timespec {
        tv_sec: seconds,
        tv_nsec: 0,
    };
    poll(&mut [relay.interest().unwrap()], Some(&patience)).unwrap() == 1
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn every_length_crosses_under_every_setting() {
    let lens = LENS.repeat(SLOTS as usize);
    let unready = counter("rxe0", "rcvd_rnr_err");
    for (routing, splits) in [("auto", 0), ("1", 4 * SLOTS)] {
        let verbs = open(&[("ROUNDEL_IB_ADAPTIVE_ROUTING", routing)]).unwrap();
        for (lanes, flushes) in [(1, false), (1, true), (2, false), (2, true), (3, true)] {
            let mut harness = Harness::new(
                &verbs,
                Plan {
                    lanes,
                    flushes,
                    ..PLAIN
                },
            );
            harness.carry(&lens);
            assert_eq!(harness.sender.splits, splits);
            let laps = lens.len() as u64 / SLOTS;
            let expected = if flushes { laps..=laps * SLOTS } else { 0..=0 };
            assert!(
                expected.contains(&harness.receiver.flushes),
                "{}",
                harness.receiver.flushes
            );
        }
    }
    assert_eq!(counter("rxe0", "rcvd_rnr_err"), unready);
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn many_laps_cross_2_to_the_32_and_allocate_nothing() {
    let verbs = open(&[("ROUNDEL_IB_ADAPTIVE_ROUTING", "1")]).unwrap();
    let lens = Vec::from_iter((0..2000).map(|step| if step % 50 == 0 { 9000 } else { step % 300 }));
    let first_step = (1 << 32) - 1003;
    let mut harness = Harness::new(
        &verbs,
        Plan {
            flushes: true,
            first_step,
            ..PLAIN
        },
    );
    // A thread makes what it sleeps on once.
    is_ready(&harness.receiver, 0);
    let before = ALLOCATIONS.get();
    harness.carry(&lens);
    is_ready(&harness.receiver, 0);
    assert_eq!(ALLOCATIONS.get(), before);
    assert_eq!(
        (harness.sink.tail(), harness.sender.splits),
        (first_step + 2000, 40)
    );
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn two_devices_agree_on_the_smaller_mtu() {
    let verbs = open(&[]).unwrap();
    assert!(verbs.nics[0].mtu > verbs.nics[1].mtu);
    for (ports, device) in [([0, 1], "rxe1"), ([1, 0], "rxe0")] {
        let before = counter(device, "rcvd_pkts");
        Harness::new(
            &verbs,
            Plan {
                ports,
                flushes: true,
                ..PLAIN
            },
        )
        .carry(&LENS);
        let packets: usize = LENS.iter().map(|len| len.div_ceil(2048).max(1)).sum();
        assert!(counter(device, "rcvd_pkts") - before >= packets as u64);
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn one_lap_and_no_more_is_delivered_while_the_receiver_never_pumps() {
    let Harness {
        mut sender,
        mut receiver,
        source,
        sink,
    } = Harness::new(&open(&[]).unwrap(), PLAIN);
    while produce(&source, STRIDE) {}
    assert!(!sender.is_flushed());
    // A write that has only been posted would not outlive the process.
    assert!(sender.pump().unwrap() && !sender.is_flushed());
    until("the lap is delivered", || {
        sender.pump().unwrap();
        sender.is_flushed() && sender.is_delivered()
    });
    assert!(sender.interest().is_none());

    assert!(produce(&source, 100));
    thread::sleep(Duration::from_millis(100));
    assert!(!sender.pump().unwrap() && !sender.is_flushed());

    assert!(receiver.pump().unwrap());
    assert!((0..SLOTS).all(|_| consume(&sink, STRIDE)));
    until("the next step has come", || {
        sender.pump().unwrap();
        receiver.pump().unwrap();
        consume(&sink, 100)
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn the_tail_waits_for_the_flush() {
    let mut harness = Harness::new(
        &open(&[]).unwrap(),
        Plan {
            flushes: true,
            ..PLAIN
        },
    );
    assert!(produce(&harness.source, 100));
    harness.sender.pump().unwrap();
    until("the step has come", || harness.receiver.pump().unwrap());
    assert_eq!((harness.sink.tail(), harness.receiver.flushes), (0, 0));
    until("the read has ended", || harness.receiver.pump().unwrap());
    assert_eq!((harness.sink.tail(), harness.receiver.flushes), (1, 1));
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn a_completion_from_before_the_sleep_ends_it() {
    let mut harness = Harness::new(&open(&[]).unwrap(), PLAIN);
    assert!(produce(&harness.source, 100));
    until("the step is delivered", || {
        harness.sender.pump().unwrap();
        harness.sender.is_delivered()
    });
    assert!(is_ready(&harness.receiver, 10) && is_ready(&harness.receiver, 0));
    assert!(harness.receiver.pump().unwrap());
    assert!(!is_ready(&harness.receiver, 0));
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn ends_that_sleep_miss_nothing() {
    let verbs = open(&[]).unwrap();
    let (source, sink) = (staging(0), staging(0));
    let sender = verbs.prepare(source.clone(), params(true)).unwrap();
    let receiver = verbs.prepare(sink.clone(), params(false)).unwrap();
    let greeting = receiver.greeting();
    let mut receiver = receiver.connect(&sender.greeting()).unwrap();
    let mut sender = sender.connect(&greeting).unwrap();
    let steps = 500;
    let turn = |relay: &mut dyn Relay| assert!(relay.pump().unwrap() || is_ready(relay, 20));
    thread::scope(|scope| {
        scope.spawn(|| {
            while source.head() < steps {
                while source.tail() < steps && produce(&source, 64) {}
                turn(&mut *sender);
            }
        });
        while sink.head() < steps {
            turn(&mut *receiver);
            while consume(&sink, 64) {}
        }
    });
}
