//! `--file`: algorithms that run with no crate round them.

use gpu_emulator::testing::Emulator;

use crate::emulated::on_machine;
use crate::{RIGHT, WRONG, with_file};

#[test]
fn perf_times_and_checks_the_files_algorithm() {
    for flags in ["--launch threads", "all_reduce --launch processes"] {
        let table = with_file(
            &format!("perf {flags} --file mine.rs --ranks 3 -b 8 -e 8K -f 32"),
            RIGHT,
        )
        .success();
        let rows = table
            .lines()
            .filter(|line| line.contains(" float ") && line.contains("pairs"));
        assert_eq!(rows.count(), 3, "{table}");
    }
}

#[test]
fn conformance_explain_and_tune_take_it_too() {
    let report = with_file("conformance --file mine.rs --ranks 3 --sample 16", RIGHT).success();
    assert!(
        report.contains("`pairs`") && !report.contains("`ring`"),
        "{report}"
    );
    let explanation =
        with_file("explain all_reduce 1K --file mine.rs --algo pairs", RIGHT).success();
    assert!(
        explanation.contains("pairs") && explanation.contains("recvReduceCopy"),
        "{explanation}"
    );
    let folder = tempfile::tempdir().unwrap();
    let output = folder.path().join("tuning.toml");
    with_file(
        &format!(
            "tune all_reduce --file mine.rs -e 64K --rounds 1 --output {}",
            output.display()
        ),
        RIGHT,
    )
    .success();
    assert!(std::fs::read_to_string(output).unwrap().contains("pairs"));
}

#[test]
fn a_file_that_cannot_run_says_why() {
    let two = RIGHT.to_owned() + &RIGHT.replace("pairs", "again").replace("swap", "again");
    with_file("perf --file mine.rs", &two)
        .refusal("all_reduce `pairs`, all_reduce `again`; choose one");
    with_file("perf --file mine.rs --algo again -b 8 -e 8", &two).success();
    with_file("perf broadcast --file mine.rs", RIGHT)
        .refusal("no such algorithm; it has all_reduce `pairs`");
    for command in [
        "perf",
        "conformance",
        "explain all_reduce 1K",
        "tune --verify",
    ] {
        let outcome = with_file(&format!("{command} --file mine.rs"), WRONG);
        let is_told =
            outcome.stderr.contains("mine.rs:5:5") && outcome.stderr.contains("with 3 ranks");
        assert!(
            outcome.code == Some(1) && outcome.stdout.is_empty() && is_told,
            "{outcome:#?}"
        );
    }
}

#[test]
fn check_takes_a_jobs_size() {
    let rare = RIGHT.replace(
        "require(at.len <= 4 || at.len == 8);",
        "if at.nodes == 3 && at.len == 23 { copy(chunk(0)); }",
    );
    with_file("check mine.rs --ranks 23 --nodes 2", &rare).success();
    let outcome = with_file("check mine.rs --ranks 23 --nodes 3", &rare);
    assert!(
        outcome
            .stderr
            .contains("with 23 ranks on nodes of sizes [8, 8, 7], "),
        "{outcome:#?}"
    );
    let verdict = with_file("check mine.rs --ranks 5", RIGHT).success();
    assert!(
        verdict.contains("does not run there, since it requires"),
        "{verdict}"
    );
    with_file("check mine.rs --ranks 2 --nodes 3", RIGHT).refusal("2 ranks cannot fill 3 nodes");
}

/// Each method picks a chunk, so a GPU that computes another value than the checker leaves one unwritten.
#[test]
#[cfg_attr(not(roundel_has_ptx), ignore = "needs PTX")]
fn a_file_runs_on_gpus_with_every_method() {
    let source = "
        #[collective(Broadcast)]
        fn methods(at: Ring) {
            require(at.len == 2);
            chunks(7);
            fn pass(at: Ring, which: i32) {
                if at.rank == at.root { copySend(chunk(which)); } else { recv(chunk(which)); }
            }
            let n = 5 * at.len + at.rank;
            pass(at, (3 * at.len).trailing_zeros() - 1);
            pass(at, (-n).abs() - n + 1);
            pass(at, (n | 1).count_ones() - 1);
            pass(at, n.isqrt());
            pass(at, n.div_ceil(3));
            pass(at, (n | 1).reverse_low_bits(4) - 8);
            pass(at, at.len.pow(at.len + 1) - 2);
        }";
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("mine.rs");
    std::fs::write(&file, source).unwrap();
    let arguments = format!(
        "perf --backend cuda --file {} -b 1K -e 1M -f 32 -n 1",
        file.display()
    );
    let table = on_machine(Emulator::new(), &arguments).success();
    assert!(
        table.contains("Emulated") && table.matches("methods").count() >= 3,
        "{table}"
    );
}

#[test]
fn ranks_may_fold_in_different_orders_only_where_that_is_exact() {
    let swing = "
        #[collective(AllReduce, exact_only)]
        fn swing(at: Mesh) {
            require(at.len.is_power_of_two());
            copy(chunk(0));
            for step in 0..at.len.ilog2() {
                let peer = at.rank + (1 - 2 * (at.rank % 2)) * (1 - (-2).pow(step + 1)) / 3;
                send(chunk(0)).reading(output).to(peer);
                recvReduceCopy(chunk(0)).reading(output).from(peer);
            }
        }";
    let unmarked = with_file("check mine.rs", swing.replace(", exact_only", ""));
    assert!(
        unmarked.stderr.contains("mark it `exact_only`"),
        "{unmarked:#?}"
    );
    let wrong = with_file("check mine.rs", swing.replace("in 0..at", "in 1..at"));
    assert!(wrong.stderr.contains("lacks rank 1's input"), "{wrong:#?}");
    let report = with_file("conformance --file mine.rs --ranks 8 --sample 16", swing).success();
    assert!(report.contains("`swing`"), "{report}");
    let explain = "explain all_reduce 1K --file mine.rs --ranks 8 --algo swing";
    for exact in ["-d int32", "-d float -o max"] {
        with_file(&format!("{explain} {exact}"), swing).success();
    }
    for inexact in ["-d float", "-d half -o avg", "-d double -o prod"] {
        with_file(&format!("{explain} {inexact}"), swing).refusal("it is `exact_only`");
    }
}
