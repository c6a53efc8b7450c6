use roundel::Stage;
use roundel::collectives::ring_all_reduce;

use crate::{RIGHT, WRONG, built_in, with_file};

fn assert_emits(flags: &str, stage: Stage<'_>) {
    let arguments = format!("emit mine.rs {flags}");
    let emitted = with_file(&arguments, built_in("ring_all_reduce.rs")).success();
    let built = ring_all_reduce().snapshot(stage).unwrap();
    assert!(emitted.trim_end() == built.trim_end(), "{flags} differs");
}

#[test]
fn the_ir_and_the_rust_are_those_of_the_build() {
    assert_emits("--ir", Stage::Ir);
    assert_emits("--rust", Stage::Rust);
}

#[test]
#[cfg_attr(not(roundel_has_ptx), ignore = "this build has no PTX")]
fn the_ptx_is_that_of_the_build() {
    for target in ring_all_reduce().ptx().targets() {
        let flags = match target {
            "sm_90" => "--ptx".to_owned(),
            _ => format!("--ptx --target {target}"),
        };
        assert_emits(&flags, Stage::Ptx(target));
    }
    assert_ne!(ring_all_reduce().ptx().targets().count(), 0);
}

#[test]
fn a_name_picks_one_of_several() {
    let alone = with_file("emit mine.rs --ir", RIGHT).success();
    for name in ["swap", "pairs"] {
        let arguments = format!("emit mine.rs --ir --name {name}");
        assert_eq!(
            with_file(&arguments, [RIGHT, WRONG].concat()).success(),
            alone
        );
    }
}

#[test]
fn what_cannot_be_emitted_is_refused() {
    let both = [RIGHT, WRONG].concat();
    let cpu_only = RIGHT.replace("AllReduce,", "AllReduce, cpu_only,");
    for (flags, source, cause) in [
        ("--ir", WRONG, "with 3 ranks"),
        ("--ptx", WRONG, "with 3 ranks"),
        ("--ir", &both, "--name with one of swap, neighbour"),
        ("--ir --name other", &both, "no collective named `other`"),
        ("", RIGHT, "--ir|--rust|--ptx"),
        ("--ir --rust", RIGHT, "cannot be used with"),
        ("--ptx --target sm_1", RIGHT, "`sm_1`"),
        ("--ptx", &cpu_only, "cpu_only"),
    ] {
        with_file(&format!("emit mine.rs {flags}"), source).refusal(cause);
    }
}
