use crate::{Outcome, RIGHT, WRONG, built_in, roundel, with_file};

#[test]
fn every_collective_gets_a_verdict() {
    let source = [
        RIGHT,
        &built_in("ring_all_reduce.rs"),
        &built_in("ring_broadcast.rs"),
    ]
    .concat();
    let verdicts = with_file("check mine.rs", source).success();
    let expected = [
        "mine.rs:2:4: all_reduce `pairs`: ok",
        "covered: 2 to 4, 8 ranks, in place",
        "reproducible: yes",
        "carries a codec: no, ranks would end with different bits",
        "all_reduce `ring`: ok",
        "covered: 2 to 16 ranks, in place",
        "sampled: 17 to 32 ranks, in place",
        "reproducible: no",
        "most encodings of a value are 4 with 4 ranks, 8 with 8 ranks, 16 with 16 ranks",
        "broadcast `ring`: ok",
        "covered: 2 to 16 ranks, every root",
        "sampled: 17 to 32 ranks, four roots",
        "reproducible: yes",
    ];
    assert_eq!(verdicts.lines().count(), expected.len(), "{verdicts}");
    for (line, part) in verdicts.lines().zip(expected) {
        assert!(line.contains(part), "no `{part}` in {verdicts}");
    }
}

#[test]
fn a_wrong_collective_is_shown_and_hides_no_other() {
    let outcome = with_file("check mine.rs", [WRONG, RIGHT].concat());
    assert_eq!(outcome.code, Some(1));
    for verdict in ["`neighbour`: FAILED", "`pairs`: ok"] {
        assert!(outcome.stdout.contains(verdict), "{outcome:#?}");
    }
    for part in [
        "error: with 3 ranks",
        "--> mine.rs:5:5",
        "5 |     recvReduceCopy(chunk(0));\n  |     ^",
    ] {
        assert!(outcome.stderr.contains(part), "{}", outcome.stderr);
    }
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let plain = format!("/* größe */ {RIGHT}{WRONG}");
    let windows = format!("\u{feff}{}", plain.replace('\n', "\r\n"));
    let outcome = with_file("check mine.rs", windows);
    assert!(outcome.stderr.contains("mine.rs:11:5"), "{outcome:#?}");
    assert_eq!(outcome, with_file("check mine.rs", plain));
}

#[test]
fn a_file_that_cannot_be_checked_is_refused() {
    let misspelt = RIGHT.replace("    send(", "    /* é */ sned(");
    for (contents, cause) in [
        (&b""[..], "mine.rs has no collective"),
        (b"fn main() {}", "mine.rs has no collective"),
        (b"\n// gr\xf6\xdfe", "mine.rs:2:6: byte 0xf6 is not UTF-8"),
        (b"\xff\xfef\0n\0", "UTF-16"),
        (b"/// Old\rfn f() {}\r", "end in CR"),
        (b"\nfn open() {", "mine.rs:2:11"),
        ("\n  \u{201c}".as_bytes(), "mine.rs:2:3"),
        (misspelt.as_bytes(), "mine.rs:4:13"),
    ] {
        with_file("check mine.rs", contents).refusal(cause);
    }
    Outcome::of(&mut roundel("check absent.rs")).refusal("cannot read absent.rs");
    Outcome::of(&mut roundel("check /dev/zero")).refusal("larger than 16 MiB");
    Outcome::of(&mut roundel("check .")).refusal("cannot read .");
}

#[test]
fn the_verdict_lists_the_counts_at_which_a_sum_is_balanced() {
    let verdict = with_file("check mine.rs", built_in("halving_doubling_all_reduce.rs")).success();
    assert!(
        verdict.contains("balanced: with 4, 8, 16 ranks"),
        "{verdict}"
    );
}
