//! Constants, helpers, tuples, and collectives that run others.

use roundel_device::schedule::{Chunks, Peers, Primitive, Primitives};
use roundel_dsl::parse::{self, Surroundings};
use roundel_dsl::{Layout, Program, TreeSide, check, check_layout};

use crate::syntax::assert_one_error;
use crate::{definitions, program, right, source};

/// The last collective of a file.
fn last(file: &str) -> Program {
    definitions(file).pop().unwrap().program
}

/// Whether a condition holds, as the checker evaluates it. `items` may be used.
fn holds(items: &str, condition: &str) -> Result<(), String> {
    let program = program("AllReduce Ring", &format!("{items} require({condition});"));
    program.admits(&Layout::single_node(12, TreeSide::A))
}

/// The values that a loop gives its variable, read from the chunks that it copies.
fn turns(range: &str) -> Vec<i32> {
    let body = format!("chunks(64); for turn in {range} {{ copy(chunk(turn)); }}");
    let layout = Layout::single_node(2, TreeSide::A);
    let mut firsts = Firsts(Vec::new());
    program("AllReduce Ring", &body)
        .interpret(&layout, [0; 3], &mut firsts)
        .unwrap();
    firsts.0
}

struct Firsts(Vec<i32>);

impl Primitives for Firsts {
    fn transfer<From: Peers, To: Peers>(
        &mut self,
        _: Primitive,
        Chunks { first, .. }: Chunks,
        _: From,
        _: To,
    ) {
        self.0.push(first);
    }
}

#[test]
fn methods_give_what_rust_gives() {
    for value in [0_i32, 1, 2, 7, 12, 99, 1290] {
        let reversed = (0..5).fold(0, |bits, place| bits << 1 | value >> place & 1);
        for (call, expected) in [
            ("pow(3)", value.pow(3)),
            ("isqrt()", value.isqrt()),
            ("trailing_zeros()", value.trailing_zeros() as i32),
            ("count_ones()", value.count_ones() as i32),
            ("div_ceil(7)", (value as u32).div_ceil(7) as i32),
            ("reverse_low_bits(5)", reversed),
            ("reverse_low_bits(0)", 0),
        ] {
            holds("", &format!("{value}.{call} == {expected}")).unwrap();
        }
        holds("", &format!("(-{value}).abs() == {value}")).unwrap();
    }
    for (value, problem) in [
        ("2.pow(31)", "overflows"),
        ("2.pow(-1)", "has a negative exponent"),
        ("(-1).isqrt()", "takes the root of a negative number"),
        ("1.div_ceil(0)", "divides by a number below 1"),
        (
            "1.reverse_low_bits(32)",
            "reverses a number of bits outside 0 to 31",
        ),
    ] {
        assert_eq!(
            holds("", &format!("{value} > 0")),
            Err(format!("`{value}` {problem}"))
        );
    }
}

#[test]
fn loops_step_as_rust_does() {
    macro_rules! compare {
        ($($range:expr),*) => {$(assert_eq!(turns(stringify!($range)), Vec::from_iter($range));)*};
    }
    compare!(
        (3..20).step_by(4),
        (3..=19).step_by(4),
        (3..19).step_by(4),
        (3..21).step_by(4).rev(),
        (3..21).rev().step_by(4),
        (3..21).rev().step_by(4).rev(),
        (5..5).step_by(2)
    );
}

#[test]
fn values_pass_through_constants_tuples_and_helpers() {
    let items = "
        const PAIR: (i32, bool) = (2 * THREE, true);
        const THREE: i32 = 3;
        fn swap((a, b): (i32, i32)) -> (i32, i32) { let (a, b) = (b, a); (a, b) }
        fn half(at: Mesh, up: bool) -> (i32, i32) { if up { (at.len / 2, at.len) } else { (0, at.len / 2) } }";
    holds(items, "PAIR.0 == 6 && PAIR.1").unwrap();
    holds(items, "swap((1, 2)).0 == 2 && swap(swap((1, 2))).0 == 1").unwrap();
    holds(items, "half(at, true).1 == 12 && half(at, false).1 == 6").unwrap();
    assert!(holds(items, "half(at, true).0 == 0").is_err());
}

#[test]
fn a_helper_hides_none_of_its_callers_variables() {
    let body = "
        fn pass(first: i32, peers: Peers) {
            let hop = 0;
            let (next, prev) = (hop, hop);
            recvReduceSend(chunk(first + hop + next + prev)).to(peers);
        }
        let (next, prev) = (at.prev, at.next);
        let (next, prev) = (prev, next);
        send(chunk(at.index - 1));
        for hop in 2..at.len { pass(at.index - hop, [next]); }
        recvReduceCopySend(chunk(at.index)).from(prev);
        for hop in 1..at.len - 1 { recvCopySend(chunk(at.index - hop)); }
        recv(chunk(at.index + 1));";
    check(&program("AllReduce Ring", body)).unwrap();
}

#[test]
fn each_module_has_its_own_items() {
    let file = "
        mod a { const N: i32 = 2; #[collective(AllReduce)] fn f(at: Ring) { chunks(N); } }
        mod b { #[collective(AllReduce)] fn f(at: Ring) { chunks(n()); } const N: i32 = 3; #[helper] fn n() -> i32 { N } }";
    let found = definitions(file).into_iter();
    let found = found.map(|definition| {
        (
            definition.program.chunks.to_string(),
            definition.constants[0].1.to_string(),
        )
    });
    assert_eq!(
        Vec::from_iter(found),
        [("2".into(), "2".into()), ("3".into(), "3".into())]
    );

    // The macro knows only where its attribute is.
    let line = file.lines().nth(2).unwrap();
    let Some(Surroundings::Module(module)) =
        parse::surroundings(file, 3, line.find('#').unwrap() + 1)
    else {
        panic!("the attribute is in a module");
    };
    let item = "fn f(at: Ring) { chunks(n()); }".parse().unwrap();
    let definition = parse::function("AllReduce".parse().unwrap(), item, module).unwrap();
    assert_eq!(definition.program.chunks.to_string(), "3");
}

#[test]
fn a_standard_collective_is_the_usual_ring() {
    let layout = Layout::new(&[0; 5], &[3, 1, 4, 0, 2], TreeSide::A);
    let sums = |program| roundel_dsl::combinations(&program, &layout, 0).unwrap();
    assert_eq!(
        sums(program("AllReduce Ring", "run(ring_all_reduce);")),
        sums(right("ring"))
    );
    for (collective, name) in [
        ("AllGather", "all_gather"),
        ("ReduceScatter", "reduce_scatter"),
    ] {
        check(&program(
            &format!("{collective} Ring"),
            &format!("run(ring_{name});"),
        ))
        .unwrap();
    }
}

const ROOTED: &str = "
    #[collective(Reduce)] fn fan_in(at: Mesh) {
        if at.rank == at.root { recvReduceCopy(chunk(0)).from(at.others); } else { send(chunk(0)).to(at.root); }
    }
    #[collective(Broadcast)] fn chain(at: Ring) {
        if at.rank == at.root { copySend(chunk(0)); } else if at.next == at.root { recv(chunk(0)); } else { recvCopySend(chunk(0)); }
    }
    #[collective(AllReduce)] fn both(at: Ring) {
        chunks(1);
        run(fan_in).root(0);
        run(chain).root(0).reading(output);
    }";

#[test]
fn runs_nest_with_roots_and_groups() {
    let body = "
        run(fan_in).over(node).root(-1).writing(scratch);
        if at.local_rank == at.local_len - 1 { run(both).over(rail).reading(scratch); }
        run(chain).over(node).root(-1).reading(output);";
    let whole = |body: &str| {
        last(&format!(
            "{ROOTED}{}",
            source("AllReduce Mesh", &format!("require(at.even_nodes); {body}"))
        ))
    };
    check(&whole(body)).unwrap();
    let layout = Layout::new(&[0, 0, 1, 1], &[0, 1, 2, 3], TreeSide::A);
    let error = check_layout(&whole(&body.replace(".reading(scratch)", "")), &layout).unwrap_err();
    assert_eq!(
        error.message,
        "with 4 ranks on nodes [0, 0, 1, 1], rank 0's chunk 0 lacks rank 0's input"
    );
}

#[test]
fn each_mistake_gives_one_error_with_its_cure() {
    for (body, text, message) in [
        ("let x = LIMIT;", "LIMIT", "in the same module and file"),
        (
            "const N: i32 = 1 / 0; let x = N + N;",
            "1 / 0",
            "divides by zero",
        ),
        ("const N: usize = 1; let x = N;", "usize", "only types are"),
        (
            "const N: i32 = at.len; let x = N;",
            "at.len",
            "made of literals",
        ),
        ("const N: i32 = N; let x = N;", "N", "uses itself"),
        (
            "fn f(x: i32) -> i32 { y } let y = 1; let z = f(1) + f(2);",
            "y",
            "unknown variable `y`",
        ),
        ("fn f(x: i32) {} f(1, 2);", "f", "takes 1 argument"),
        (
            "fn f(x: i32) {} f(true);",
            "true",
            "expected an integer, found a `bool`",
        ),
        ("fn f() {} let x = f();", "f", "gives no value"),
        ("fn f() -> i32 { 1 } f();", "f", "is not used"),
        ("fn f() { f(); } f();", "f", "uses itself"),
        ("fn f() {} f().to(1);", "to", "takes no modifiers"),
        (
            "fn f(at: Tree) {} f(at);",
            "at",
            "expected a `Tree`, found a `Ring`",
        ),
        (
            "fn hand_on() {} hand_no();",
            "hand_no",
            "did you mean `hand_on`?",
        ),
        (
            "let (a, b) = (1, 2, 3); let c = a + b;",
            "(a, b)",
            "expected a tuple of 2, found a tuple of 3",
        ),
        ("let a = (1, 2); let b = a.2;", "2", "has no part 2"),
        ("let a = (1, 2); let b = a + 1;", "a", "found a tuple of 2"),
        ("{ const N: i32 = 1; }", "const N: i32 = 1;", "top level"),
        (
            "run(ring_allreduce);",
            "ring_allreduce",
            "did you mean `ring_all_reduce`?",
        ),
        ("run(trial);", "trial", "uses itself"),
        ("run(ring_all_reduce).over(nodes);", "over", "`over(node)`"),
        (
            "run(ring_all_reduce).over(2, 0, |m| [m, m]);",
            "[m, m]",
            "expected one rank",
        ),
        (
            "run(ring_all_reduce).root(0);",
            "ring_all_reduce",
            "have a root",
        ),
        (
            "run(ring_all_reduce).writing(input);",
            "input",
            "writes only",
        ),
        ("run(chain);", "chain", "needs `.root(..)`"),
        (
            "run(fan_in).root(0).over(2, 0, |m| m);",
            "fan_in",
            "only over `node` or `rail`",
        ),
        (
            "plain();",
            "plain",
            "mark `plain` with `#[roundel::helper]`",
        ),
        ("chain();", "chain", "write `run(chain)`"),
    ] {
        let file = format!(
            "{} {ROOTED} fn plain() {{}}",
            source("AllReduce Ring", body)
        );
        assert_one_error(&file, text, message);
    }
    assert_one_error(
        &source("AllReduce Mesh", "run(ring_all_reduce);"),
        "ring_all_reduce",
        "with `.over(..)`",
    );
}

#[test]
fn what_grows_without_bound_is_refused() {
    let refusal = |body: String| {
        let error = parse::file(&source("AllReduce Ring", &body))
            .unwrap()
            .remove(0);
        error.unwrap_err().to_string()
    };
    let tower =
        |floors: usize, floor: &dyn Fn(usize) -> String| String::from_iter((1..=floors).map(floor));
    let doubled = "let x = x + x;".repeat(40);
    assert!(
        refusal(format!("let y = {{ let x = 1; {doubled} x }};")).contains("over 512 operators")
    );
    let calls = tower(7, &|n| {
        format!("fn f{n}() {{ {} }}", format!("f{}();", n - 1).repeat(30))
    });
    assert!(refusal(format!("fn f0() {{}} {calls} f7();")).contains("over 65536 statements"));
    let deep = tower(9, &|n| format!("const C{n}: i32 = C{};", n - 1));
    assert!(refusal(format!("const C0: i32 = 0; {deep} let x = C9;")).contains("over 8 deep"));
    let negated = tower(6, &|n| {
        format!("fn f{n}() -> i32 {{ {} f{}() }}", "- ".repeat(200), n - 1)
    });
    assert!(
        refusal(format!("fn f0() -> i32 {{ 1 }} {negated} let x = f6();"))
            .contains("over 256 deep")
    );
}

#[test]
fn a_runs_own_variables_are_out_of_its_callees_way() {
    let parts = "
        struct Buffer<const N: usize> { bytes: [u8; N] }
        const TWO: i32 = 2;
        #[collective(AllReduce)] fn twice(at: Ring) { chunks(TWO * at.len); let width = 1; run(ring_all_reduce); }
        #[collective(AllReduce)] fn none_alone(at: Ring) { chunks(at.len * (at.len - 1)); run(ring_all_reduce); }
        #[collective(AllReduce)] fn wide(at: Mesh) {
            copy(chunk(0)).writing(accumulator);
            copy(chunk(0)).reading(accumulator);
        }";
    for body in [
        "chunks(6 * at.len); run(twice);",
        "require(at.nodes == 1); run(none_alone).over(rail); run(ring_all_reduce).reading(output);",
        "run(wide).on(chunk(0..1)).writing(scratch); run(ring_all_reduce);",
    ] {
        let whole = source("AllReduce Ring", &format!("require(at.len <= 4); {body}"));
        check(&last(&format!("{parts}{whole}"))).unwrap();
    }
    let file = source("AllReduce Ring", "chunks(N);")
        + "#[helper] fn two() -> i32 { 2 } const N: i32 = two();";
    assert_one_error(&file, "two", "cannot use a helper");
}
