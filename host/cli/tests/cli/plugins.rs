//! `roundel build`, and the plugins that it makes.

use std::fs;
use std::path::{Path, PathBuf};

use gpu_emulator::testing::Emulator;
use roundel::conformance::Suite;
use roundel::raw::plugin_file::{Contents, DEVICE_HASH};
use roundel::{Call, Communicator, Config, Group, Op, Plugin, bf16};
use tempfile::TempDir;

use crate::{Outcome, RIGHT, WRONG, roundel};

const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../samples/plugin-v1.roundel");

const REDUCTIONS: &str = "
    #[roundel::reduction]
    mod mine {
        use roundel::bf16;

        #[derive(Clone, Copy)]
        #[repr(C)]
        pub struct Span { low: u16, high: u16 }

        pub fn hull(a: Span, b: Span) -> Span { Span { low: a.low.min(b.low), high: a.high.max(b.high) } }
        pub fn mix(a: bf16, b: bf16) -> bf16 { a + a + b }
    }

    #[roundel::reduction(cpu_only)]
    fn quotient(a: u8, b: u8) -> u8 { b / a }
";

/// A folder with `mine.rs`, and its plugin for the CPU alone.
fn build(source: &str) -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("mine.rs"), source).unwrap();
    for_the_cpu("build mine.rs", folder.path()).success();
    let path = folder.path().join("mine.roundel");
    (folder, path)
}

fn for_the_cpu(arguments: &str, folder: &Path) -> Outcome {
    let settings = [
        ("ROUNDEL_PTX_TARGETS", "none"),
        ("ROUNDEL_REQUIRE_PTX", "0"),
    ];
    Outcome::of(roundel(arguments).envs(settings).current_dir(folder))
}

fn load(path: impl AsRef<Path>) -> roundel::Result<Plugin> {
    // SAFETY: `roundel build` made each of these files, and what the tests change in them is no code.
    unsafe { Plugin::load(path) }
}

fn rewrite(path: &Path, change: impl FnOnce(&mut Contents)) {
    let mut contents = Contents::decode(&fs::read(path).unwrap()).unwrap();
    change(&mut contents);
    fs::write(path, contents.encode()).unwrap();
}

fn all_reduce<T: roundel::Element>(
    comms: &[Communicator],
    buffers: &mut [Vec<T>],
    op: Op<T>,
) -> roundel::Result<()> {
    let mut group = Group::new();
    for (comm, buffer) in comms.iter().zip(buffers) {
        group.push(comm, Call::all_reduce_in_place(buffer, op));
    }
    group.run()
}

#[test]
fn a_program_loads_collectives_and_reductions_by_a_call() {
    let (_folder, path) = build(&(RIGHT.to_owned() + REDUCTIONS));
    let plugin = load(&path).unwrap();
    assert!(plugin.reductions().eq(["hull", "mix", "quotient"]));
    let [pairs] = *plugin.algorithms() else {
        panic!("{:?}", plugin.algorithms())
    };

    let comms = Config::new().prefer(pairs).init_all(3).unwrap();
    let mut spans = [0x0005_0004_u32, 0x0009_0007, 0x0003_0002].map(|span| vec![span; 5000]);
    all_reduce(&comms, &mut spans, plugin.reduction("hull").unwrap()).unwrap();
    assert!(spans.concat() == [0x0009_0002; 15_000]);
    assert_eq!(comms[0].last_plan().unwrap().algorithm().name(), "pairs");

    let (mix, value) = (plugin.reduction("mix").unwrap(), bf16::from_f32);
    let mut values = [1.0, 2.0, 8.0].map(|own| vec![value(own)]);
    all_reduce(&comms, &mut values, mix).unwrap();
    assert_eq!(values.concat(), [value(16.0); 3]);
    let samples = Vec::from_iter((0..200).map(|index| value(index as f32 / 7.0)));
    for algorithm in [pairs, roundel::collectives::ring_all_reduce()] {
        let suite = Suite::new(algorithm).reduction(mix, &samples).ranks([4]);
        assert!(suite.sample(16.try_into().unwrap()).run().unwrap().cases() > 10);
    }

    for (refused, cause) in [
        (
            plugin.reduction::<u8>("nix").err(),
            "has no reduction `nix`; it has hull, mix, quotient",
        ),
        (
            plugin.reduction::<roundel::f16>("mix").err(),
            "combines bfloat16, not half",
        ),
        (
            plugin.reduction::<u64>("hull").err(),
            "combines structs of 4 bytes, not 8",
        ),
        (
            all_reduce(
                &comms,
                &mut vec![vec![0_u8]; 3],
                plugin.reduction("quotient").unwrap(),
            )
            .err(),
            "the reduction's function panicked",
        ),
    ] {
        assert!(
            refused
                .as_ref()
                .is_some_and(|error| error.to_string().contains(cause)),
            "{refused:?}"
        );
    }

    rewrite(&path, |contents| contents.architecture = "vax".into());
    let error = load(&path)
        .unwrap()
        .reduction::<u8>("quotient")
        .unwrap_err()
        .to_string();
    assert!(
        error.ends_with("was built for vax; run `roundel build` on that file here"),
        "{error}"
    );
}

#[test]
fn a_variable_makes_a_plugins_algorithms_run_unless_they_are_on_request() {
    let asked = RIGHT.replace("name = \"pairs\"", "on_request");
    let [(_first, pairs), (_second, swap)] = [RIGHT, &asked].map(build);
    let perf = |plugins: String, algorithms: &str| {
        let variables = [("ROUNDEL_PLUGINS", &*plugins), ("ROUNDEL_ALGO", algorithms)];
        Outcome::of(
            roundel("perf all_reduce -b 1M -e 1M -n 1 --launch processes --json").envs(variables),
        )
    };
    let (pairs, swap) = (pairs.display(), swap.display());
    assert!(
        perf(format!("{swap}: '{pairs}' :\r"), "")
            .success()
            .contains("\"pairs\"")
    );
    assert!(!perf(swap.to_string(), "").success().contains("\"swap\""));
    assert!(
        perf(swap.to_string(), "swap")
            .success()
            .contains("\"swap\"")
    );
    let (_third, edited) = build(&RIGHT.replace("<= 4", "<= 3"));
    let clash = perf(format!("{pairs}:{}", edited.display()), "");
    assert!(
        clash.stderr.contains(&format!(
            "in {}, another all_reduce `pairs`",
            edited.display()
        )),
        "{clash:#?}"
    );
    let missing = perf("lost.roundel".into(), "");
    assert!(
        missing.code == Some(1)
            && missing
                .stderr
                .contains("ROUNDEL_PLUGINS: cannot load lost.roundel"),
        "{missing:#?}"
    );
    let doctor = Outcome::of(roundel("doctor").env("ROUNDEL_PLUGINS", "lost.roundel"));
    assert!(
        doctor.stdout.contains("cannot load lost.roundel"),
        "{doctor:#?}"
    );
}

#[test]
fn a_plugin_is_checked_as_it_loads() {
    let (folder, path) = build(RIGHT);
    let refusal = |path: &Path, cause: &str| {
        let error = load(path).unwrap_err().to_string();
        assert!(
            error.contains(cause) && error.contains(path.to_str().unwrap()),
            "{error}"
        );
    };
    refusal(
        &folder.path().join("mine.rs"),
        "it is not a plugin; `roundel build` makes one",
    );
    refusal(Path::new("/dev/zero"), "it is larger than 256 MiB");
    rewrite(&path, |contents| contents.source = WRONG.into());
    refusal(&path, "with 3 ranks");
    let told = for_the_cpu("check mine.roundel", folder.path());
    assert!(told.stderr.contains("mine.roundel:5:5"), "{told:#?}");
    let bytes = fs::read(&path).unwrap();
    fs::write(&path, &bytes[..bytes.len() - 1]).unwrap();
    refusal(&path, "it is damaged or cut short");
}

#[test]
fn a_build_that_fails_says_why_and_loses_nothing() {
    let (folder, path) = build(RIGHT);
    let before = fs::read(&path).unwrap();
    for_the_cpu("build mine.rs -o mine.rs", folder.path())
        .refusal("mine.rs exists, and is not a plugin");
    for (source, cause) in [
        (WRONG, "mine.rs:5:5"),
        (
            &RIGHT.replace("pairs", "tree"),
            "all_reduce `tree` is built in",
        ),
        ("fn main() {}", "has nothing marked"),
        (
            &format!("mod a {{ {RIGHT} }} mod b {{ {RIGHT} }}"),
            "more than one all_reduce `pairs`",
        ),
        (
            "#[reduction] fn f(a: u8) -> u8 { a }",
            "a reduction is a plain `fn(T, T) -> T`",
        ),
        (
            "#[reduction] fn f(a: u8, b: u8) -> u8 { elsewhere(a, b) }",
            "`elsewhere`",
        ),
        (
            "#[reduction] fn f(a: bool, b: bool) -> bool { a }",
            "`bool` is neither a built-in element",
        ),
        (
            &REDUCTIONS.replace("high: u16", "high: [bool; 2]"),
            "not all bits are a value of",
        ),
        (
            &REDUCTIONS.replace("high: u16", "high: u8"),
            "an element may have no padding",
        ),
    ] {
        fs::write(
            folder.path().join("mine.rs"),
            source.replace("a.high.max(b.high)", "a.high"),
        )
        .unwrap();
        let outcome = for_the_cpu("build mine.rs", folder.path());
        assert!(
            outcome.code == Some(1) && outcome.stderr.contains(cause),
            "{outcome:#?}"
        );
    }
    assert_eq!(fs::read(&path).unwrap(), before);
    fs::write(folder.path().join("mine.rs"), RIGHT).unwrap();
    for_the_cpu("build mine.rs -o missing/mine.roundel", folder.path())
        .refusal("cannot write missing/mine.roundel");
}

#[test]
fn the_first_format_still_loads() {
    let [chain] = *load(SAMPLE).unwrap().algorithms() else {
        panic!()
    };
    assert!(
        Suite::new(chain)
            .ranks([3])
            .sample(16.try_into().unwrap())
            .run()
            .unwrap()
            .cases()
            > 10
    );
}

#[test]
#[cfg_attr(not(roundel_has_ptx), ignore = "needs PTX")]
fn another_releases_kernels_are_refused_until_they_are_built_again() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("old.roundel");
    let perf = || {
        let mut command = roundel("perf broadcast --backend cuda -b 1K -e 1K -n 1");
        command
            .env("CUDA_VISIBLE_DEVICES", "0,1")
            .env("ROUNDEL_PLUGINS", &path);
        Outcome::of(Emulator::new().devices(2).sm(90).apply(&mut command))
    };
    let (_other, for_cpus) = build(&RIGHT.replace("AllReduce", "AllReduce, cpu_only"));
    fs::copy(for_cpus, &path).unwrap();
    perf().success();

    fs::copy(SAMPLE, &path).unwrap();
    rewrite(&path, |contents| contents.device_hash = !DEVICE_HASH);
    let stale = perf();
    assert!(
        stale.code == Some(1)
            && stale
                .stderr
                .contains("old.roundel; run this release's `roundel build` on that file"),
        "{stale:#?}"
    );

    let built = Outcome::of(
        roundel("build")
            .arg(&path)
            .env("ROUNDEL_PTX_TARGETS", "sm_90"),
    )
    .success();
    assert!(
        built.ends_with("broadcast `chain`; for the CPU, sm_90\n"),
        "{built}"
    );
    let table = perf().success();
    assert!(
        table.contains("Emulated") && table.contains("chain"),
        "{table}"
    );

    // The error of a driver that refuses PTX holds its reason.
    rewrite(&path, |contents| {
        let text = miniz_oxide::inflate::decompress_to_vec_zlib(&contents.ptx[0].2).unwrap();
        let text = String::from_utf8(text)
            .unwrap()
            .replace("ret;", "frobnicate;");
        contents.ptx[0].2 = miniz_oxide::deflate::compress_to_vec_zlib(text.as_bytes(), 1);
    });
    let refused = perf();
    let error = refused
        .stderr
        .lines()
        .find(|line| line.starts_with("error:"));
    assert!(
        error.is_some_and(
            |line| line.contains("roundel_broadcast_chain") && line.contains("frobnicate")
        ),
        "{refused:#?}"
    );
}
