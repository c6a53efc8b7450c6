//! Records of real runs, their replays, and traces of both.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use roundel::perf::{Benchmark, Sweep};
use roundel::sim::{Calls, Recording, Simulator};
use roundel::{Call, Config, Group, Op, Protocol};
use roundel_tests::on_threads;
use serde_json::{Value, json};

use crate::{edited, one, sample, simulator};

fn recording_in(folder: &Path) -> Config {
    Config::new().variable("ROUNDEL_RECORD", folder.to_str().unwrap())
}

/// The names of the spans, by process and track. Slices on one track must not overlap.
fn tracks(trace: &[u8]) -> BTreeMap<(u64, String), Vec<String>> {
    let (document, mut names) = (
        serde_json::from_slice::<Value>(trace).unwrap(),
        BTreeMap::new(),
    );
    let (mut tracks, mut ends) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
    for event in document["traceEvents"].as_array().unwrap() {
        let (name, thread) = (event["name"].as_str().unwrap(), event["tid"].as_u64());
        if name == "thread_name" {
            names.insert(thread, event["args"]["name"].as_str().unwrap().to_owned());
        } else if event["ph"] == "X" {
            let [start, length] = ["ts", "dur"].map(|field| event[field].as_f64().unwrap());
            let last_end = ends.insert(thread, start + length).unwrap_or(0.0);
            assert!(start >= last_end - 1e-6, "{event}");
            tracks
                .entry((event["pid"].as_u64().unwrap(), names[&thread].clone()))
                .or_default()
                .push(name.to_owned());
        }
    }
    tracks
}

#[test]
fn a_simulation_has_the_very_slices_of_a_real_run() {
    const COUNT: usize = 3 * 7000;
    let cluster = edited(&[
        ("cuda", "cpu"),
        ("ranks_per_node = 2", "ranks_per_node = 3"),
    ]);
    for (algorithm, protocol) in [
        ("ring", Protocol::Ll128),
        ("tree", Protocol::Ll),
        ("two_shot", Protocol::Simple),
        ("pair", Protocol::Ll),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let config = recording_in(folder.path())
            .buffer_size(Protocol::Simple, 16 << 10)
            .direct(false);
        on_threads(&config, 3, |comm| {
            let (input, mut output) = (vec![2_f32; COUNT], vec![0.0; COUNT]);
            let (call, expected) = match algorithm {
                "pair" => (Call::all_to_all(&input, &mut output), 2.0),
                _ => (Call::all_reduce(&input, &mut output, Op::Sum), 6.0),
            };
            comm.run(call.algorithm(algorithm).protocol(protocol).channels(2))
                .unwrap();
            assert_eq!(output, [expected; COUNT]);
        });
        let benchmark = if algorithm == "pair" {
            Benchmark::AllToAll
        } else {
            Benchmark::AllReduce
        };
        let sweep: Sweep = one(benchmark, 4 * COUNT)
            .algorithm(algorithm)
            .protocol(protocol)
            .channels(2);
        let (mut real, mut simulated) = (Vec::new(), Vec::new());
        Recording::write_trace(&Recording::read_all(folder.path()).unwrap(), &mut real).unwrap();
        Simulator::new(&cluster, &config)
            .unwrap()
            .write_trace(Calls::Sweep(&sweep), &mut simulated)
            .unwrap();
        let [real, simulated] = [real, simulated].map(|trace| {
            Vec::from_iter(
                tracks(&trace)
                    .into_iter()
                    .filter(|((_, track), _)| track.contains("channel")),
            )
        });
        assert!(
            real.len() >= 6 && real.iter().all(|(_, slices)| slices.len() > 3),
            "{real:?}"
        );
        assert_eq!(real, simulated);
    }
}

/// When each slice began, for each of rank 0's calls between this sender and receiver.
fn slice_starts(folder: &Path, pair: [u8; 2]) -> Vec<Vec<u64>> {
    let mut files = fs::read_dir(folder)
        .unwrap()
        .map(|file| file.unwrap().path());
    let file = files.find(|path| path.to_str().unwrap().ends_with("-0.jsonl"));
    let text = fs::read_to_string(file.unwrap()).unwrap();
    let calls = text.lines().map(|line| line.parse::<Value>().unwrap());
    let starts = |call: Value| {
        let slices = call["slices"].as_array().unwrap().iter();
        slices.map(|slice| slice[3].as_u64().unwrap()).collect()
    };
    calls
        .filter(|call| call["pair"] == json!(pair))
        .map(starts)
        .collect()
}

#[test]
fn a_long_send_keeps_a_receive_waiting_for_one_lap_of_its_fifo_at_most() {
    // Only a peer that keeps up lets a send go on, and a busy machine's seldom does.
    const ROUNDS: usize = 100;
    let (folder, (sent, has_sent)) = (tempfile::tempdir().unwrap(), mpsc::channel());
    let has_sent = Mutex::new(has_sent);
    let config = recording_in(folder.path())
        .buffer_size(Protocol::Simple, 64 << 10)
        .direct(false);
    on_threads(&config, 2, |comm| {
        let (mut long, mut short) = (vec![0_u8; 256 << 10], [0_u8; 8]);
        // A first send waits for its receiver to connect.
        match comm.rank() {
            0 => comm.recv(&mut short, 1).unwrap(),
            _ => comm.send(&short, 0).unwrap(),
        }
        for _ in 0..ROUNDS {
            if comm.rank() == 0 {
                has_sent
                    .lock()
                    .unwrap()
                    .recv_timeout(Duration::from_secs(60))
                    .unwrap();
                let mut group = Group::new();
                group.push(
                    &comm,
                    Call::send(&long, 1).channels(1).protocol(Protocol::Simple),
                );
                group.push(&comm, Call::recv(&mut short, 1));
                group.run().unwrap();
            } else {
                comm.send(&short, 0).unwrap();
                sent.send(()).unwrap();
                comm.run(
                    Call::recv(&mut long, 0)
                        .channels(1)
                        .protocol(Protocol::Simple),
                )
                .unwrap();
            }
        }
    });
    let [sends, receives] = [[0, 1], [1, 0]].map(|pair| slice_starts(folder.path(), pair));
    assert_eq!((sends.len(), receives.len()), (ROUNDS, ROUNDS + 1));
    for (send, receive) in sends.iter().zip(&receives[1..]) {
        let earlier = send.iter().filter(|&&start| start < receive[0]).count();
        assert!(
            send.len() == 32 && earlier <= 8,
            "{earlier} of {}",
            send.len()
        );
    }
}

#[test]
fn a_replay_keeps_the_time_between_calls_and_the_groups() {
    let folder = tempfile::tempdir().unwrap();
    on_threads(&recording_in(folder.path()), 2, |comm| {
        // Larger than a FIFO, so that only a group can swap it.
        let (input, mut output) = (vec![0_u8; 20 << 20], vec![0; 20 << 20]);
        comm.barrier().unwrap();
        std::thread::sleep(Duration::from_millis(200));
        comm.run(Call::all_to_all(&input, &mut output)).unwrap();
    });
    let recording = &Recording::read_all(folder.path()).unwrap()[0];
    let replay = simulator(&edited(&[]))
        .replay(Calls::Recording(recording))
        .unwrap();
    assert!(
        replay.computing_microseconds >= 200e3 && recording.microseconds() >= 200e3,
        "{replay:?}"
    );
    assert!(
        replay.microseconds - replay.computing_microseconds > 10e3,
        "{replay:?}"
    );
}

/// The sample, with rank 1's file edited.
fn replay_edited(edit: impl Fn(String) -> Option<String>) -> roundel::Result<f64> {
    let (folder, read) = (tempfile::tempdir().unwrap(), |name: &str| {
        fs::read_to_string(sample("run-v1").join(name)).unwrap()
    });
    fs::write(folder.path().join("a.jsonl"), read("sample-0.jsonl")).unwrap();
    edit(read("sample-1.jsonl"))
        .iter()
        .for_each(|text| fs::write(folder.path().join("b.jsonl"), text).unwrap());
    let (all, config) = (
        Recording::read_all(folder.path())?,
        Config::new().variable("ROUNDEL_PROTO", "Simple"),
    );
    Ok(Simulator::new(&edited(&[]), &config)?
        .replay(Calls::Recording(&all[0]))?
        .microseconds)
}

#[test]
fn a_record_of_format_1_replays_as_far_as_every_rank_got() {
    let message = 5.0 + 1.008 + 3.0;
    for (cut, expected) in [
        (0, 2.0 * message + 500.0),
        (1, 2.0 * message + 500.0),
        (20, message),
    ] {
        let found = replay_edited(|text| Some(text[..text.len() - cut].into())).unwrap();
        assert!((found - expected).abs() < 1e-6, "{cut}: {found}");
    }
}

#[test]
fn a_call_that_overlaps_another_keeps_its_place() {
    let send = r#"{"start_ns":301000,"end_ns":302000,"collective":"send_recv","count":872,"type":"uint8","pair":[1,0]}"#;
    // Rank 1 is still in the broadcast when it sends, 300 us after that began.
    let overlapped = |text: String| {
        let first = Vec::from_iter(text.lines().take(2)).join("\n");
        Some(format!(
            "{}\n{send}\n",
            first.replace("\"end_ns\":9000", "\"end_ns\":400000")
        ))
    };
    let found = replay_edited(overlapped).unwrap();
    assert!(
        (found - (300.0 + 5.0 + 1.008 + 3.0)).abs() < 1e-6,
        "{found}"
    );
}

#[test]
fn a_bad_record_is_refused_with_the_cause() {
    assert!(
        replay_edited(|_| None)
            .unwrap_err()
            .to_string()
            .contains("lacks the file of rank 1")
    );
    for (old, new, words) in [
        (
            "\"format_version\":1",
            "\"format_version\":2",
            "its format_version is 2",
        ),
        ("\"rank\":1", "\"rank\":0", "has the same rank"),
        ("\"rank\":1", "\"rank\":2", "there is no rank 2 of 2"),
        (
            "872",
            "873",
            "ranks 0 and 1 of job sample disagree on collective 1",
        ),
        (
            "\"root\":0",
            "\"root\":2",
            "in line 2, the root is out of range",
        ),
        ("[1,0]", "[1,5]", "in line 3, the pair must be"),
        ("\"broadcast\"", "broadcast", "in line 2, expected value"),
    ] {
        let error = replay_edited(|text| Some(text.replacen(old, new, 1)))
            .unwrap_err()
            .to_string();
        assert!(error.contains(words), "{error}");
    }
    let error = recording_in("/proc/nowhere".as_ref())
        .init_all(2)
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("ROUNDEL_RECORD is `/proc/nowhere`"),
        "{error}"
    );
}
