//! The suite fails, with a message, when it should. Its unit tests damage outputs, inputs and guards.

use roundel::collectives::ring_all_reduce;
use roundel::conformance::Suite;
use roundel::{DataType, Protocol, collective};
use roundel_tests::on_threads;

use crate::support::config;

#[collective(AllReduce, name = "ring", cpu_only)]
fn namesake(at: Mesh) {
    send(chunk(0)).to(at.others);
    recvReduceCopy(chunk(0)).from(at.others);
}

#[test]
fn a_suite_that_could_try_nothing_fails() {
    let suite = || Suite::new(ring_all_reduce());
    for (suite, cause) in [
        (suite().ranks([]), "rank counts is empty"),
        (suite().protocols([]), "is empty"),
        (suite().data_types([]), "is empty"),
        (suite().ranks(1..), "more than 4096 rank counts"),
        (suite().ranks([0]), "not 0"),
        (suite().ranks([usize::MAX]), "a communicator has 1 to"),
    ] {
        let message = suite.run().unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_built_in_is_not_tested_in_place_of_its_namesake() {
    let message = Suite::new(namesake()).run().unwrap_err().to_string();
    assert!(
        message.ends_with(
            "another all_reduce `ring` is already registered; give this one another `name`"
        ),
        "{message}"
    );
}

#[test]
fn ranks_with_different_suites_all_fail() {
    let messages = on_threads(&config(), 3, |comm| {
        let seed = u64::from(comm.rank() == 1);
        let suite = Suite::new(ring_all_reduce())
            .protocols([Protocol::Ll])
            .data_types([DataType::I32])
            .seed(seed);
        suite.run_rank(&comm).unwrap_err().to_string()
    });
    for (message, seed) in messages.iter().zip([0, 1, 0]) {
        let start = format!("all_reduce `ring` failed with seed {seed}, 3 ranks, LL, int32, ");
        assert!(message.starts_with(&start), "{message}");
    }
}

#[test]
fn a_rank_that_never_comes_is_a_failure_and_not_a_hang() {
    let comms = config()
        .timeout(std::time::Duration::from_millis(100))
        .init_all(2)
        .unwrap();
    let message = Suite::new(ring_all_reduce())
        .run_rank(&comms[0])
        .unwrap_err()
        .to_string();
    assert!(
        message.contains("rank 0 waited 100ms for rank 1"),
        "{message}"
    );
}
