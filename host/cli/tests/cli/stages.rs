use crate::Outcome;

fn roundel(arguments: &str) -> Outcome {
    Outcome::of(&mut crate::roundel(arguments))
}

#[test]
fn perf_times_whole_rows_and_checks_an_epilogue() {
    let flags =
        "--backend cpu -b 1000 -e 1000 -n 1 -d bf16 --epilogue Add-RMS-Norm --row 96 --json";
    let found: serde_json::Value =
        serde_json::from_str(&roundel(&format!("perf all_reduce {flags}")).success()).unwrap();
    assert_eq!(found["epilogue"], "add_rms_norm");
    assert_eq!(found["rows"][0]["count"], 480);
}

#[test]
fn the_simulator_sends_a_codecs_bytes() {
    let time = |flags: &str| -> f64 {
        let table = roundel(&format!("sim all_reduce 256M -d bf16 --cluster alps --nodes 4 --algo ring --proto Simple {flags}")).success();
        let row = table.lines().find(|line| !line.starts_with('#')).unwrap();
        row.split_whitespace().nth(1).unwrap().parse().unwrap()
    };
    let plain = time("");
    assert!(time("--codec int8") < 0.9 * plain && time("--epilogue to_f32") > plain);
}

#[test]
fn explain_says_which_algorithms_cannot_carry_a_codec() {
    let text = roundel("explain all_reduce 1M --backend cpu --ranks 4 --codec int8").success();
    for part in [
        "codec `int8`, which sends 27% of the bytes",
        "it cannot carry a codec: ranks would end with different bits",
    ] {
        assert!(text.contains(part), "{text}");
    }
}

#[test]
fn conformance_takes_stages() {
    let flags = "conformance reduce_scatter --backend cpu --algo ring --ranks 3 --sample 12 --codec fp8 --epilogue to_f32";
    assert!(roundel(flags).success().contains("cases passed"));
    let refused = roundel(&format!("{flags} --proto LL"));
    assert!(
        refused.stderr.contains("only Simple carries a codec"),
        "{refused:#?}"
    );
}
