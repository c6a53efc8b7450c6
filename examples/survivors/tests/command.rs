//! Runs the example.

#[test]
fn three_ranks_finish_what_four_began() {
    let output = std::process::Command::new(env!("CARGO_BIN_EXE_survivors"))
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{output:?}");
    for words in [
        "step 40 on 4 ranks",
        "rank 0 has exited",
        "going on with [1, 2, 3]",
        "3 ranks found y = 3.000 x + 2.000",
    ] {
        assert!(printed.contains(words), "{printed}");
    }
}
