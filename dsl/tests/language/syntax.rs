//! The parser and the IR's text.

use roundel_dsl::parse;

use crate::{RIGHT, definitions, program, right, source};

/// Each error's text in the source, and its message.
fn errors(source: &str) -> Vec<(String, String)> {
    let all = parse::file(source)
        .unwrap()
        .remove(0)
        .unwrap_err()
        .into_iter();
    all.map(|error| {
        (
            error.span().source_text().unwrap_or_default(),
            error.to_string(),
        )
    })
    .collect()
}

#[track_caller]
pub(crate) fn assert_one_error(source: &str, text: &str, message: &str) {
    let errors = errors(source);
    assert!(
        matches!(&errors[..], [(at, said)] if at == text && said.contains(message)),
        "{source}\n{errors:?}"
    );
}

#[test]
fn the_text_spells_out_defaults() {
    assert_eq!(
        right("direct_tree").to_string(),
        "\
all_reduce direct_tree(at: Tree)
chunks(1)
if !at.has_parent {
    directRecvReduceCopySend(chunk(0)).from(at.children).reading(input).writing(output).to(at.children)
} else {
    concurrently share(7) {
        recvReduceSend(chunk(0)).from(at.children).reading(input).to(at.parent)
    } share(3) {
        directRecvCopySend(chunk(0)).from(at.parent).writing(output).to(at.children)
    }
}
"
    );
    let body = "require(at.even_nodes);
        for i in (1..=2).rev() { recv_reduce_copy(chunk(i..3)).writing(scratch).accumulate(f32).from([1, i]) }";
    assert_eq!(
        program("AllReduce Ring", body).to_string(),
        "\
all_reduce trial(at: Ring)
require(at.even_nodes)
chunks(at.len)
for i in (1..2 + 1).rev() {
    recvReduceCopy(chunk(i..3)).from([1, i]).reading(input).accumulate(f32).writing(scratch)
}
"
    );
}

#[test]
fn expressions_keep_just_the_parentheses_that_matter() {
    for expr in [
        "1 - (2 - 3) - 4",
        "(1 + 2) * 3 % -(4 / 5)",
        "(1 | 2) & 3 ^ 4 << 5 + 6",
        "(1 < 2) == (3 >= 4) && !(true || false)",
        "(-1).max(2 + 3).next_power_of_two()",
        "(if true { 1 } else { 2 }) + at.rank_of(at.index_of(1), at.rank_at(2))",
    ] {
        let text = program("AllReduce Ring", &format!("let x = ({expr});")).to_string();
        assert_eq!(text.lines().last().unwrap(), format!("let x = {expr}"));
    }
}

#[test]
fn expressions_evaluate_as_documented() {
    let layout = roundel_dsl::Layout::single_node(6, roundel_dsl::TreeSide::A);
    for truth in [
        "-7 / 2 == -4 && -7 % 2 == 1 && (-7).rem_euclid(3) == 2 && 7.div_euclid(-2) == -3",
        "(6 & 3) + (6 | 3) + (6 ^ 3) == 14 && -8 >> 1 == -4 && 3 << 2 == 12",
        "at.len.ilog2() == 2 && at.len.next_power_of_two() == 8 && !0.is_power_of_two()",
        "at.len.min(2) == 2 && at.len.max(2) == 6 && (if at.len > 6 { 1 } else { 2 }) != 1",
        "(true || 1 / 0 == 0) && !(false && 1 / 0 == 0)",
    ] {
        let admits = |condition: &str| {
            program("AllReduce Mesh", &format!("require({condition});")).admits(&layout)
        };
        assert_eq!(admits(truth), Ok(()));
        assert!(admits(&format!("!({truth})")).is_err());
    }
}

#[test]
fn variables_are_scoped_and_matches_give_values() {
    let body = "let role = match at.position { Receiver => 0, _ => 1 };
        let role: bool = role == 1;
        { let role = false; };;
        for role in 0..1 {}
        if role { send(chunk(0)) } else { recv(chunk(0)) }";
    roundel_dsl::check(&program("SendRecv Pair", body)).unwrap();
}

#[test]
fn the_hash_ignores_spelling_but_not_meaning() {
    let plain = program("AllReduce Ring", "recvCopySend(chunk(at.rank));").hash();
    let respelt = "#[collective(AllReduce, name = \"trial\")] fn other(me: Ring) {
        recv_copy_send(chunk((me.rank))).to(me.next) // The default.
    }";
    assert_eq!(definitions(respelt)[0].program.hash(), plain);
    assert_ne!(
        program("AllReduce Ring", "recvCopySend(chunk(at.index));").hash(),
        plain
    );
}

#[test]
fn both_entry_points_agree() {
    for text in RIGHT.split("#[collective(").skip(1) {
        let (attr, item) = text.split_once(")]").unwrap();
        let parsed = parse::function(
            attr.parse().unwrap(),
            item.parse().unwrap(),
            Default::default(),
        )
        .unwrap();
        assert_eq!(parsed.program, right(&parsed.program.name));
    }
}

#[test]
fn a_file_is_searched_throughout_but_not_within_macros() {
    let source = "\u{feff}#![allow(unused)]
        /// Before.
        #[::roundel::collective(Reduce, cpu_only,)]
        #[inline]
        pub(crate) fn first(at: Ring) {}
        mod inner { fn outer() { #[collective(Reduce)] fn r#second(_: Ring) {} } }
        macro_rules! make { ($name:ident) => { #[collective(Reduce)] fn $name(at: Ring) {} } }
        const TEXT: &str = stringify!(#[collective(Reduce)] fn quoted(at: Ring) {});
        #[not_collective(Reduce)] fn unmarked() {}
        #[collective(Reduce)] fn third(at: Ring) {}";
    let found = definitions(&source.replace('\n', "\r\n"));
    let names: Vec<&str> = found
        .iter()
        .map(|found| found.program.name.as_str())
        .collect();
    assert_eq!(names, ["first", "second", "third"]);
    assert_eq!((found[0].cpu_only, found[0].attributes.len()), (true, 2));
    assert!(!found[1].cpu_only);
    assert!(parse::file("fn broken( {").is_err());
}

#[test]
fn bad_signatures() {
    for (source, text, message) in [
        (
            "#[collective] fn f(at: Ring) {}",
            "collective",
            "name the collective",
        ),
        (
            "#[collective(Allreduce)] fn f(at: Ring) {}",
            "Allreduce",
            "did you mean `AllReduce`?",
        ),
        (
            "#[collective(Reduce, fast)] fn f(at: Ring) {}",
            "fast",
            "expected one of `name`, `cpu_only`",
        ),
        (
            "#[collective(Reduce, cpu_only, cpu_only)] fn f(at: Ring) {}",
            "cpu_only",
            "given twice",
        ),
        (
            "#[collective(Reduce, name = \"A-b\")] fn f(at: Ring) {}",
            "\"A-b\"",
            "name consists of",
        ),
        (
            "#[collective(Reduce)] fn f() {}",
            "()",
            "takes one parameter",
        ),
        (
            "#[collective(Reduce)] fn f(at: &Ring) {}",
            "at: &Ring",
            "takes one parameter",
        ),
        (
            "#[collective(Reduce)] fn f(at: Torus) {}",
            "Torus",
            "unknown shape",
        ),
        (
            "#[collective(Reduce)] fn f(at: Pair) {}",
            "at: Pair",
            "`SendRecv` takes a `Pair`",
        ),
        (
            "#[collective(Reduce)] async fn f(at: Ring) {}",
            "async",
            "plain `fn`",
        ),
        (
            "#[collective(Reduce)] fn f(at: Ring) -> i32 {}",
            "-> i32",
            "plain `fn`",
        ),
        ("#[collective(Reduce)] struct S;", "struct", "expected `fn`"),
    ] {
        assert_one_error(source, text, message);
    }
}

#[test]
fn bad_statements() {
    for (body, text, message) in [
        ("while true {}", "while", "the only loop is `for`"),
        ("return;", "return", "expected a primitive"),
        ("println!();", "println!();", "expected a primitive"),
        ("#[cfg(test)] copy(chunk(0));", "#", "takes no attributes"),
        ("let mut x = 1; let y = x;", "mut x", "cannot be `mut`"),
        ("let x;", "let x;", "expected `let name = value;`"),
        ("let at = 1;", "at", "cannot hide the parameter"),
        ("for i in [1, 2] {}", "[1, 2]", "expected `a..b`"),
        ("for i in (1..) {}", "1..", "needs both ends"),
        ("let x = 1; require(true);", "require", "belongs at the top"),
        ("chunks(1); chunks(2);", "chunks(2)", "declared twice"),
        (
            "require(at.rank > 0);",
            "rank",
            "facts that all ranks share",
        ),
        (
            "match at.position { _ => {} }",
            "at.position",
            "of a `Tree` or a `Pair`",
        ),
        ("concurrently({});", "concurrently", "2 to 4 roles"),
        (
            "for _ in 0..1 { concurrently({}, {}) }",
            "concurrently",
            "inside a loop",
        ),
        (
            "concurrently({}, concurrently({}, {}))",
            "concurrently",
            "inside a role",
        ),
        (
            "copy(chunk(0)); if true { concurrently({}, {}) }",
            "concurrently",
            "before or after",
        ),
        ("concurrently(share(101, {}), {})", "101", "from 1 to 100"),
        ("share(1, {})", "share", "only wraps a role"),
    ] {
        assert_one_error(&source("AllReduce Ring", body), text, message);
    }
}

#[test]
fn bad_expressions() {
    for (expr, text, message) in [
        ("1 + true", "true", "expected an integer, found a `bool`"),
        ("!1", "1", "expected a `bool`, found an integer"),
        ("true == 1", "1", "expected a `bool`"),
        (
            "if true { 1 } else { false }",
            "{ false }",
            "expected an integer",
        ),
        ("if true { 1 }", "if", "needs an `else`"),
        ("1.5", "1.5", "only types are"),
        ("3000000000", "3000000000", "does not fit"),
        ("x", "x", "unknown variable `x`"),
        ("at.rnak", "rnak", "did you mean `rank`?"),
        ("at.len()", "len", "not a method"),
        ("at.parent", "parent", "belongs to a `Tree`"),
        ("at.root", "root", "only `Broadcast` and `Reduce`"),
        ("at.others", "others", "a list of peers"),
        ("at.len.cbrt()", "cbrt", "unknown method"),
        ("at.rank_of(1)", "rank_of", "takes 2 arguments"),
        ("1 as i32", "1 as i32", "made of literals"),
    ] {
        assert_one_error(
            &source("AllReduce Ring", &format!("let x = {expr};")),
            text,
            message,
        );
    }
}

#[test]
fn bad_primitives() {
    for (body, text, message) in [
        (
            "recvReduceSned(chunk(0))",
            "recvReduceSned",
            "did you mean `recvReduceSend`?",
        ),
        (
            "recv_cpy_send(chunk(0))",
            "recv_cpy_send",
            "did you mean `recv_copy_send`?",
        ),
        ("send(0)", "send", "`chunk(i)`, `chunk(a..b)` or"),
        ("send(chunk(0)).too(1)", "too", "did you mean `to`?"),
        ("send(chunk(0)).to(1).to(2)", "to", "given twice"),
        ("send(chunk(0)).from(1)", "from", "receives nothing"),
        (
            "send(chunk(0)).accumulate(f32)",
            "accumulate",
            "does not reduce",
        ),
        (
            "recvReduceCopy(chunk(0)).accumulate(f64)",
            "f64",
            "only accumulator",
        ),
        (
            "recv(chunk(0)).from([1, 2])",
            "[1, 2]",
            "receives from one peer",
        ),
        (
            "recv(chunk(0)).writing(input)",
            "input",
            "writes only `output` or `scratch`",
        ),
        (
            "offer(chunk(0)).reading(scratch)",
            "scratch",
            "reads only `input` or `output`",
        ),
        (
            "directRecv(chunk(0)).writing(scratch)",
            "scratch",
            "writes only `output`",
        ),
    ] {
        assert_one_error(&source("AllReduce Ring", body), text, message);
    }
}

#[test]
fn mistakes_that_depend_on_the_heading() {
    for (heading, body, text, message) in [
        (
            "AllGather Ring",
            "chunks(2);",
            "chunks(2)",
            "cannot declare `chunks`",
        ),
        (
            "AllGather Ring",
            "recvReduceCopy(chunk(0))",
            "recvReduceCopy",
            "has no reduction",
        ),
        ("Reduce Mesh", "send(chunk(0))", "send", "needs `.to(..)`"),
        (
            "Reduce Tree",
            "match at.position { Root => {} }",
            "at.position",
            "does not cover `Middle` or `Leaf`",
        ),
        (
            "Reduce Tree",
            "match at.position { _ => {} Leaf => {} }",
            "Leaf",
            "already cover",
        ),
        (
            "Reduce Tree",
            "match at.position { Leef => {} _ => {} }",
            "Leef",
            "did you mean `Leaf`?",
        ),
        (
            "Reduce Tree",
            "match at.position { _ if true => {} }",
            "_ if true",
            "no guard",
        ),
    ] {
        assert_one_error(&source(heading, body), text, message);
    }
}

#[test]
fn every_error_is_reported() {
    let found = errors(&source(
        "AllReduce Ring",
        "let x = nope; sned(chunk(x)); if 1 { recv(chunk(true)) }",
    ));
    let texts: Vec<&str> = found.iter().map(|(text, _)| text.as_str()).collect();
    assert_eq!(texts, ["nope", "sned", "1", "true"]);
}

#[test]
fn depth_is_bounded() {
    let nested = |depth| format!("let x = {}1{};", "(".repeat(depth), ")".repeat(depth));
    let negated = |depth| format!("let x = {}1;", "- ".repeat(depth));
    let summed = |depth| format!("let x = 1{};", " + 1".repeat(depth));
    let chained = |depth| format!("{}{{}}", "if false {} else ".repeat(depth));
    for body in [
        nested(31),
        negated(240),
        summed(120),
        chained(60),
        "if true {} ".repeat(1000),
    ] {
        let program = program("SendRecv Pair", &body);
        assert!(program.to_string().len() > 30);
        assert!(
            roundel_dsl::check(&program)
                .unwrap_err()
                .message
                .ends_with("never written")
        );
    }
    for (body, message) in [
        (nested(20_000), "nested more than 32 deep"),
        (negated(20_000), "runs past 256 tokens"),
        (summed(20_000), "runs past 256 tokens"),
        (chained(20_000), "runs past 256 tokens"),
    ] {
        let error = parse::file(&source("AllReduce Ring", &body))
            .unwrap()
            .remove(0)
            .unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
    }
}

#[test]
fn misuses_of_the_accumulator() {
    for (heading, body, message) in [
        (
            "AllReduce Ring",
            "copy(chunk(0..2)).writing(accumulator)",
            "one chunk, not a range",
        ),
        (
            "AllReduce Ring",
            "copySend(chunk(0)).writing(accumulator)",
            "cannot write the accumulator",
        ),
        (
            "Broadcast Ring",
            "send(chunk(0)).reading(accumulator)",
            "has no reduction",
        ),
    ] {
        let (primitive, _) = body.split_once('(').unwrap();
        assert_one_error(&source(heading, body), primitive, message);
    }
}
