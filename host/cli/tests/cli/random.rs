//! Random programs: whatever the checker accepts gives right results.

use fastrand::Rng;
use gpu_emulator::testing::Emulator;
use roundel_dsl::parse;

use crate::{Outcome, roundel, with_file};

/// An all-reduce over a grid of 6 ranks, with random sides, directions and parts, which may be interleaved. Each choice may be a wrong one.
fn composed(name: usize, random: &mut Rng) -> String {
    let mut pick = |right: &[&'static str], wrong: &'static str| match random.u8(..12) {
        0 => wrong,
        _ => right[random.usize(..right.len())],
    };
    let (side, parts) = (
        pick(&["1", "2", "3", "6"], "4"),
        pick(&["1", "2", "3"], "0"),
    );
    let turn = pick(&["1", "-1"], "2");
    let order = pick(&[".step_by(6)", ".step_by(6).rev()"], ".rev().step_by(6)");
    let middle = pick(
        &["ring_all_reduce", "ring_all_reduce"],
        "ring_reduce_scatter",
    );
    let (between, reading) = (
        pick(&["output", "scratch"], "output"),
        pick(&["output"], "input"),
    );
    let layout = pick(&["1", "PARTS"], "2");
    let mine = pick(
        &["column * rows", "(column * column).isqrt() * rows"],
        "row * SIDE",
    );
    format!(
        "#[collective(AllReduce)]
        fn drawn_{name}(at: Mesh) {{
            const SIDE: i32 = {side};
            const PARTS: i32 = {parts};
            const GAP: i32 = {layout};
            fn place(at: Mesh) -> (i32, i32) {{ (at.rank / SIDE, ({turn} * at.rank) % SIDE) }}
            fn rank(row: i32, column: i32) -> i32 {{ row * SIDE + ({turn} * column) % SIDE }}
            fn part(at: Mesh, first: i32) {{
                let ((row, column), rows) = (place(at), at.len.div_ceil(SIDE));
                let mine = first + GAP * {mine};
                run(ring_reduce_scatter).over(SIDE, column, |member| rank(row, member)).on(chunk((first..first + 6 * GAP).step_by(GAP))).writing({between});
                run({middle}).over(rows, row, |member| rank(member, column)).on(chunk((mine..mine + rows * GAP).step_by(GAP))).reading({between});
                run(ring_all_gather).over(SIDE, column, |member| rank(row, member)).on(chunk((first..first + 6 * GAP).step_by(GAP))).reading({reading});
            }}
            require(at.len == 6);
            chunks(6 * PARTS);
            for first in (0..6 * PARTS){order} {{ part(at, if GAP == 1 {{ first }} else {{ first / 6 }}); }}
        }}\n"
    )
}

/// An all-reduce of 4 ranks, whose chunks fall into interleaved classes. Each class is summed up a random tree and handed
/// down another, through random buffers. Nothing keeps those choices from clashing, and some statements are damaged.
fn trees(name: usize, random: &mut Rng) -> String {
    let (stride, count, mut body) = (random.i32(1..=3), random.i32(1..=3), Vec::new());
    for class in 0..stride {
        let first = class + stride * random.i32(-count..count);
        let chunks = format!(
            "chunk(({first}..{}).step_by({stride}))",
            first + stride * count - random.i32(0..stride)
        );
        let mut say = |rank: usize, primitive: &str, modifiers: String| {
            body.push(format!(
                "if at.rank == {rank} {{ {primitive}({chunks}){modifiers}; }}"
            ));
        };
        let (mut ranks, mut held) = (Vec::from_iter(0..4), ["input"; 4]);
        random.shuffle(&mut ranks);
        for left in (1..4).rev() {
            let (from, to) = (ranks[left], ranks[random.usize(..left)]);
            let (own, mut spare) = (held[to], ["output", "scratch"][random.usize(..2)]);
            say(from, "send", format!(".reading({}).to({to})", held[from]));
            if spare == own || random.u8(..3) == 0 {
                say(
                    to,
                    "recvReduceCopy",
                    format!(".from({from}).reading({own}).writing({spare})"),
                );
            } else {
                say(to, "recv", format!(".from({from}).writing({spare})"));
                let mut other = own;
                if own != "input" && random.bool() {
                    (other, spare) = (spare, other);
                }
                say(to, "reduce", format!(".reading({other}).writing({spare})"));
            }
            held[to] = spare;
        }
        say(ranks[0], "copy", format!(".reading({})", held[ranks[0]]));
        for done in 1..4 {
            let (from, to) = (ranks[random.usize(..done)], ranks[done]);
            let [gives, takes] = [
                ["send", "recv"],
                ["directSend", "directRecv"],
                ["offer", "read"],
            ][random.usize(..3)];
            say(from, gives, format!(".reading(output).to({to})"));
            say(to, takes, format!(".from({from})"));
        }
    }
    let place = random.usize(..body.len() - 1);
    match random.u8(..10) {
        0 => drop(body.remove(place)),
        1 => body.swap(place, place + 1),
        2 => body[place] = body[place].replace("step_by(", "step_by(1 + "),
        3 => body[place] = body[place].replace("scratch", "output"),
        4 => body.insert(place, body[place].clone()),
        _ => {}
    }
    let option = if random.bool() {
        "out_of_place_only"
    } else {
        ""
    };
    let (chunks, body) = (stride * count, body.join("\n"));
    format!(
        "#[collective(AllReduce, {option})] fn drawn_{name}(at: Mesh) {{ require(at.len == 4); chunks({chunks});\n{body} }}\n"
    )
}

/// Those of so many programs that the checker accepts. It must take some, and refuse some.
fn accepted(program: fn(usize, &mut Rng) -> String, count: usize) -> Vec<String> {
    let mut random = Rng::with_seed(22);
    let is_accepted = |source: &String| {
        parse::file(source)
            .unwrap()
            .remove(0)
            .unwrap()
            .check()
            .is_ok()
    };
    let accepted = Vec::from_iter(
        (0..count)
            .map(|name| program(name, &mut random))
            .filter(is_accepted),
    );
    assert!(
        (count / 3..=count - count / 6).contains(&accepted.len()),
        "{} accepted",
        accepted.len()
    );
    accepted
}

fn conform(programs: &[String], ranks: usize) {
    let arguments =
        format!("conformance --file mine.rs --ranks {ranks} --transport p2p --sample 128");
    let report = with_file(&arguments, programs.concat()).success();
    assert_eq!(
        report.matches("`drawn_").count(),
        programs.len(),
        "{report}"
    );
}

#[test]
fn composed_programs_give_right_results() {
    conform(&accepted(composed, 48), 6);
}

#[test]
fn programs_with_strides_and_local_folds_give_right_results() {
    conform(&accepted(trees, 96), 4);
}

/// Each program takes seconds to compile, so one with everything has to stand for the rest.
#[test]
#[cfg_attr(not(roundel_has_ptx), ignore = "needs PTX")]
fn so_does_one_on_gpus() {
    let parts = [
        "reduce(",
        "step_by(2)",
        "offer",
        "directSend",
        "out_of_place_only",
    ];
    let has_all = |program: &String| {
        parts.iter().all(|part| program.contains(part)) && !program.contains("chunks(2)")
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &file,
        accepted(trees, 96).into_iter().find(has_all).unwrap(),
    )
    .unwrap();
    let mut command =
        roundel("conformance --backend cuda --ranks 4 --transport p2p --sample 64 --file");
    command
        .arg(file.path())
        .env("CUDA_VISIBLE_DEVICES", "0,1,2,3");
    let report = Outcome::of(Emulator::new().devices(4).sm(90).apply(&mut command)).success();
    assert!(report.contains("`drawn_"), "{report}");
}
