//! Variables and flags, as people type them.

use crate::{Outcome, roundel};

const SWEEP: &str = "perf all_reduce -b 8 -e 8 -n 1";

#[test]
fn values_may_have_any_case_spaces_and_quotes() {
    let mut command = roundel("perf -n 1");
    command.args([
        " All-Reduce ",
        "-b",
        " 4 kb",
        "-e",
        "'4KiB'\r",
        "-d",
        "\"BF16\"",
        "--algo",
        "One-Shot\r",
    ]);
    command.args([
        "--backend",
        " CPU\r",
        "--launch",
        "'Threads'",
        "--ranks",
        " 3\r",
    ]);
    command.envs([
        ("ROUNDEL_TIMEOUT", "\"10 Min\"\r"),
        ("ROUNDEL_BUFFSIZE", " 1 mb "),
        ("ROUNDEL_IB_DISABLE", "Yes"),
    ]);
    let table = Outcome::of(&mut command).success();
    let row = table.lines().find(|line| !line.starts_with('#')).unwrap();
    let row = Vec::from_iter(row.split_whitespace());
    assert_eq!([row[0], row[2], row[13]], ["4096", "bfloat16", "one_shot"]);
}

#[test]
fn a_bad_value_is_an_error_that_names_its_variable() {
    for (name, value) in [
        ("ROUNDEL_TIMEOUT", "0"),
        ("ROUNDEL_BUFFSIZE", "0"),
        ("ROUNDEL_LL128_BUFFSIZE", "lots"),
    ] {
        Outcome::of(roundel(SWEEP).env(name, value))
            .refusal(&format!("{name} is `{value}`, but must be"));
    }
}

#[test]
fn a_misspelt_name_is_one_warning_that_hides_its_value() {
    // It makes several communicators.
    let mut command = roundel("conformance broadcast --ranks 1 --sample 1000");
    let outcome = Outcome::of(command.env("ROUNDEL_SECERT", "hidden"));
    let warning = "roundel: warning: `ROUNDEL_SECERT` is set, but is not a variable of Roundel's and has no effect; \
        the nearest is ROUNDEL_SECRET\n";
    assert_eq!((outcome.code, outcome.stderr.as_str()), (Some(0), warning));
}

#[test]
fn extreme_numbers_are_refused_or_work() {
    let most = usize::MAX;
    for flags in
        ["-r", "--channels", "--ranks", "-b", "-f 2 -e"].map(|flag| format!("{flag} {most}"))
    {
        Outcome::of(&mut roundel(&format!("perf reduce -b 8 -e 8 {flags}"))).refusal("");
    }
    for arguments in [
        format!("perf reduce -b 8 -e 1K -n 1 -f {most}"),
        format!("perf reduce -b 8 -e 1K -n 1 -i {most}"),
        format!("conformance broadcast --ranks 1 --sample {most} --seed {most} --timeout 1e19"),
    ] {
        Outcome::of(&mut roundel(&arguments)).success();
    }
}
