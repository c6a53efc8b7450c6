use serde_json::{Value, json};

use crate::{Outcome, roundel};

const LAUNCHES: [(&str, &str); 2] = [("threads", "P2P"), ("processes", "SHM")];

fn perf(arguments: &str) -> Outcome {
    Outcome::of(&mut roundel(&format!("perf {arguments}")))
}

fn document(arguments: &str) -> Value {
    serde_json::from_str(&perf(&format!("{arguments} --json")).success()).unwrap()
}

fn rows(table: &str) -> Vec<Vec<&str>> {
    let rows = table.lines().filter(|line| !line.starts_with('#'));
    rows.map(|row| row.split_whitespace().collect()).collect()
}

#[test]
fn every_collective_prints_its_columns_in_both_launch_modes() {
    // The first five columns of the last row, the bus factor for 3 ranks, and the in-place #wrong.
    for (collective, columns, factor, in_place) in [
        ("all_reduce", "1000000 250000 float sum -1", 4. / 3., "0"),
        ("all_gather", "999984 83332 float none -1", 2. / 3., "0"),
        ("reduce_scatter", "999984 83332 float sum -1", 2. / 3., "0"),
        ("broadcast", "1000000 250000 float none 2", 1., "0"),
        ("reduce", "1000000 250000 float sum 2", 1., "0"),
        ("sendrecv", "1000000 250000 float none -1", 1., "N/A"),
        ("alltoall", "999984 83332 float none -1", 2. / 3., "N/A"),
        ("gather", "999984 83332 float none 2", 2. / 3., "N/A"),
        ("scatter", "999984 83332 float none 2", 2. / 3., "N/A"),
    ] {
        for (launch, transport) in LAUNCHES {
            let flags = format!("--ranks 3 -r 2 -b 1 -e 1M -f 1000 -n 2 --launch {launch}");
            let table = perf(&format!("{collective} {flags}")).success();
            let ran = format!("# backend: cpu launch: {launch} transport: {transport}\n");
            assert!(table.contains(&ran), "{table}");
            assert!(table.contains("# Out of bounds values : 0 OK\n"), "{table}");
            let rows = rows(&table);
            assert_eq!(rows.len(), 3, "{table}");
            for row in &rows {
                assert_eq!((row.len(), row[8], row[12]), (17, "0", in_place), "{table}");
            }
            assert_eq!(rows[2][..5].join(" "), columns);
            let [size, time, algbw, busbw] =
                [0, 5, 6, 7].map(|at| rows[2][at].parse::<f64>().unwrap());
            let exact = size / time / 1e3;
            for (printed, exact) in [(algbw, exact), (busbw, exact * factor)] {
                assert!((printed - exact).abs() < 0.006 + exact / 100., "{table}");
            }
        }
    }
}

#[test]
fn one_rank_is_enough() {
    for collective in roundel::perf::Benchmark::ALL {
        let document = document(&format!("{} --ranks 1 -b 0 -e 64 -i 64", collective.name()));
        assert_eq!(document["rows"][1]["size"], 64);
        assert_eq!(document["wrong"], 0);
        assert_eq!(document["transport"], Value::Null);
    }
}

#[test]
fn all_means_every_type_operator_and_root() {
    let table = perf("reduce -b 1K -e 1K -n 1 -w 0 -d all -o ALL -r all").success();
    let mut cases = Vec::from_iter(rows(&table).iter().map(|row| row[2..5].join(" ")));
    assert_eq!(cases[..3], ["int8 sum 0", "int8 sum 1", "int8 prod 0"]);
    cases.sort();
    cases.dedup();
    assert_eq!(cases.len(), 12 * 6 * 2);
    let unreduced = perf("all_gather -b 1K -e 1K -n 1 -o all -r all").success();
    assert_eq!(rows(&unreduced).len(), 1);
}

#[test]
fn defaults_and_long_names_are_those_of_nccl_tests() {
    let defaults = perf("broadcast --ranks 1").success();
    let settings = "minBytes 33554432 maxBytes 33554432 step: 1048576(bytes) warmup iters: 1 iters: 20 validation: 1";
    assert!(defaults.contains(settings), "{defaults}");

    let sizes = |flags: &str| {
        let table = perf(&format!("reduce -n 1 {flags}")).success();
        Vec::from_iter(rows(&table).iter().map(|row| row[0])).join(" ")
    };
    assert_eq!(sizes("-b 8 -e 2M"), "8 1048584");
    assert_eq!(
        sizes("--minbytes 8 --maxbytes 40 --stepbytes 16 --stepfactor 1"),
        "8 24 40"
    );
    assert_eq!(sizes("-b 8 -e 40 -i 16 -f 2"), "8 16 32");
    let long = "--iters 2 --warmup_iters 0 --check 2 --datatype double --op max --root 1";
    assert_eq!(sizes(&format!("-b 15 -e 15 {long}")), "8");
}

#[test]
fn json_tells_what_was_forced() {
    let forced =
        "all-reduce -b 4MiB -e 4m -n 1 -d BF16 -o avg --algo One-Shot --proto ll128 --channels 3";
    let shm = document(&format!(
        "{forced} --transport SHM --backend CPU --launch Threads"
    ));
    assert_eq!(shm["format_version"], 1);
    assert_eq!(shm["transport"], "SHM");
    let row = &shm["rows"][0];
    let plan = json!({"algo": "one_shot", "proto": "LL128", "channels": 3, "direct": false, "nvls": false});
    assert_eq!(row["plan"], plan);
    assert_eq!([&row["type"], &row["redop"]], ["bfloat16", "avg"]);
    assert_eq!([&row["count"], &row["in_place"]["wrong"]], [2 << 20, 0]);

    for (launch, transport) in LAUNCHES {
        let flags = format!("-b 1M -e 1M -n 1 -c 0 --algo ring --proto simple --launch {launch}");
        let unchecked = document(&format!("all_reduce {flags}"));
        assert_eq!(unchecked["rows"][0]["plan"]["direct"], transport == "P2P");
        assert_eq!(unchecked.get("wrong"), Some(&Value::Null));
    }
}

#[test]
fn auto_says_why_it_took_the_cpu() {
    for (backend, has_looked) in [("auto", true), ("cpu", false)] {
        let flags = format!("all_reduce -b 8 -e 8 --backend {backend}");
        let (table, document) = (perf(&flags).success(), document(&flags));
        assert_eq!(
            table.contains("\n# cannot use a GPU: "),
            has_looked,
            "{table}"
        );
        assert_eq!(document["no_gpu"].is_string(), has_looked);
        assert_eq!(document["backend"], "cpu");
        assert_eq!(document["devices"], json!([]));
        assert_eq!(document["emulated"], false);
    }
}

#[test]
fn bad_flags_give_one_error() {
    for (flags, cause) in [
        ("-b 2K -e 1K", "2048 bytes, is above the last"),
        ("-f 0", "at least 2, not 0"),
        ("-f 1", "at least 2, not 1"),
        ("-b 0 -f 2", "cannot start at 0"),
        ("-i 0", "increment"),
        ("-n 0", "at least 1 timed iteration"),
        ("-n -3", "--iters"),
        ("-r 2", "root 2 is out of range"),
        ("-b 4X", "a size such as"),
        ("-e 99999999999G", "at most"),
        ("-e 1000T", "cannot allocate"),
        ("-e 18446744073709551615 -i 1", "cannot allocate"),
        ("-d complex", "bfloat16"),
        ("-o xor", "mulsum"),
        ("--ranks 0", "--ranks"),
        ("--algo spiral", "no algorithm `spiral`; it has ring"),
        ("-b 0 -e 8 -i 8 --ranks 17 --algo one_shot", "cannot force"),
        ("--summation exact", "reproducible"),
        (
            "-b 8 -e 8 --summation reproducible --algo ring",
            "in rank order",
        ),
        ("--proto LL64", "LL128"),
        ("-b 8 -e 8 --channels 65", "1 to 64 channels"),
        ("--backend cuda", "cannot use a GPU: "),
    ] {
        for (launch, _) in LAUNCHES {
            perf(&format!("all_reduce {flags} --launch {launch}")).refusal(cause);
        }
    }
    perf("all_reduce --launch processes --transport p2p").refusal("one address space");
    perf("all_reduce -n 0 --json").refusal("iteration");
    perf("hypercube").refusal("alltoall");
}

#[test]
fn a_summation_chooses_the_algorithm_and_is_checked() {
    for (flags, summation, algorithm) in [
        ("all_reduce --summation Wide", "wide", "wide"),
        (
            "reduce_scatter --summation reproducible",
            "reproducible",
            "all_pairs",
        ),
    ] {
        let found = document(&format!(
            "{flags} --ranks 3 -b 3K -e 3K -n 1 -d bf16 -o avg"
        ));
        assert_eq!(
            [&found["summation"], &found["rows"][0]["plan"]["algo"]],
            [summation, algorithm]
        );
        assert_eq!(found["wrong"], 0);
    }
}

#[test]
fn an_invariant_sum_is_checked_against_its_tree() {
    for collective in ["all_reduce", "reduce_scatter", "reduce"] {
        let found = document(&format!(
            "{collective} --summation invariant --ranks 7 -b 7K -e 7K -n 1 -d bf16"
        ));
        let algorithm = found["rows"][0]["plan"]["algo"].as_str().unwrap();
        assert!(
            algorithm.starts_with("pairwise") && found["wrong"] == 0,
            "{found}"
        );
    }
}
