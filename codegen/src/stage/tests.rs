use super::*;

fn refusal(amend: Amend, source: &str) -> String {
    let found = units("stage", amend, TokenStream::new(), source.parse().unwrap());
    found
        .err()
        .map_or("accepted".into(), |error| error.to_string())
}

#[test]
fn what_is_no_epilogue_is_refused() {
    let with = |parameters: &str, body: &str| {
        format!("fn f(row: &Row, x: f32{parameters}) -> f32 {{ {body} }}")
    };
    for (source, why) in [
        (with("", "row.sum(x)"), "accepted"),
        (with("", "if x > 0.0 { row.max(x) } else { x }"), "accepted"),
        (with("", "loop { break row.sum(x) }"), "in a loop"),
        (with("", "(|| row.sum(x))()"), "or a closure"),
        (with("", "helper(row)"), "pass a helper their results"),
        (with("", "id!(row.sum(x))"), "outside any macro"),
        (
            with("", &["row.sum(x)"; 5].join("+")),
            "at most 4 reductions",
        ),
        (
            with("", "if cfg!(unix) { x } else { -x }"),
            "can be conditional",
        ),
        (with(", count: u32", "x"), "or a scalar, `f32`"),
        (with(", output: &mut f32", "x"), "other than `output`"),
        (
            with(", #[per_column] w: &mut f32", "x"),
            "none may write it",
        ),
        (with(", #[per_column] #[per_row] w: &f32", "x"), "not both"),
        (with(&", w: &f32".repeat(9), "x"), "at most 8 further"),
        ("fn f(row: &Row, x: &f32) -> f32 { *x }".into(), "by value"),
        (
            "fn f<T>(row: &Row, x: f32) -> T { x }".into(),
            "type of the collective's result",
        ),
        (
            "fn f(x: f32, y: f32) -> f32 { x }".into(),
            "an epilogue is a plain",
        ),
        (
            "unsafe fn f(row: &Row, x: f32) -> f32 { x }".into(),
            "an epilogue is a plain",
        ),
        (
            "mod m { fn f(row: &Row, x: f32) -> f32 { x } }".into(),
            "no public epilogue",
        ),
    ] {
        let found = refusal(epilogue::amend, &source);
        assert!(found.contains(why), "{source}: {found}");
    }
}

#[test]
fn reductions_are_numbered_in_the_order_that_they_run() {
    let source = "fn f(row: &Row, x: f32) -> f32 { row.sum(x - row.max(x)) }";
    let expanded = epilogue(quote!(cpu_only), source.parse().unwrap()).to_string();
    let expanded = expanded.replace(' ', "");
    assert!(
        expanded.contains("row.sum::<1>(x-(matchrow.max::<0>(x){"),
        "{expanded}"
    );
    assert!(
        expanded.contains("[RowFold::Max,RowFold::Sum]"),
        "{expanded}"
    );
}

#[test]
fn what_is_no_codec_is_refused() {
    for (source, why) in [
        (
            "mod m { fn decode(b: &[u8; 8]) -> [f32; 8] {} }",
            "accepted",
        ),
        (
            "mod m { fn decode(b: [u8; 8]) -> [f32; 8] {} }",
            "a codec is a module",
        ),
        (
            "mod m { struct B(u8); fn decode(b: &B) -> [f32; 8] {} }",
            "a block needs `#[repr(C)]`",
        ),
        ("mod m { #[cfg(unix)] struct B(u8); }", "can be conditional"),
        ("mod m { mod n {} }", "a codec is a module"),
        ("fn decode() {}", "a codec is a module"),
    ] {
        let found = refusal(codec::amend, source);
        assert!(found.contains(why), "{source}: {found}");
    }
}
