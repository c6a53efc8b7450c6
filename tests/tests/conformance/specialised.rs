//! The algorithms that need many ranks, several nodes or reducers.

use std::num::NonZero;

use roundel::collectives::*;
use roundel::conformance::Suite;
use roundel::{Algorithm, Call, Communicator, Config, Op, Protocol, Reducer, UniqueId};
use roundel_tests::{custom, on_threads};

use crate::support::config;

/// `ROUNDEL_TEST_SAMPLE` replaces `one_in`, and brings the suite's own rank counts.
pub(crate) fn sampled(suite: Suite, ranks: &[usize], one_in: usize) -> Suite {
    match std::env::var("ROUNDEL_TEST_SAMPLE") {
        Ok(one_in) => suite.sample(one_in.parse().unwrap()),
        Err(_) => suite
            .ranks(ranks.to_vec())
            .sample(NonZero::new(one_in).unwrap()),
    }
}

fn passes(algorithm: Algorithm, ranks: &[usize]) {
    let report = sampled(Suite::new(algorithm), ranks, 4).run().unwrap();
    println!("{report}");
    assert!(
        !report
            .skipped_ranks()
            .iter()
            .any(|skipped| ranks.contains(skipped)),
        "{report}"
    );
    assert!(report.cases() >= 20 * ranks.len(), "{report}");
}

macro_rules! conform {
    ($($algorithm:ident: $ranks:expr,)*) => {
        mod conforms {$(
            #[test]
            fn $algorithm() {
                super::passes(super::$algorithm(), &$ranks);
            }
        )*}

        #[test]
        fn none_is_left_out() {
            let tested = [$($algorithm().to_string()),*];
            for algorithm in specialised().into_iter().filter(|it| !it.name().starts_with("nvls")) {
                assert!(tested.contains(&algorithm.to_string()), "{algorithm} has no test");
            }
        }
    };
}

conform! {
    halving_doubling_all_reduce: [4, 7, 9],
    two_level_all_reduce: [6],
    two_level_all_gather: [4, 6],
    two_level_reduce_scatter: [4, 6],
    bruck_all_gather: [3, 8, 11],
    bruck_reduce_scatter: [3, 8, 11],
    binomial_broadcast: [3, 9],
    two_level_all_to_all: [1, 3],
    pairwise_one_shot_all_reduce: [4, 7, 8],
    pairwise_two_shot_all_reduce: [5, 8],
    pairwise_all_reduce: [1, 6, 11],
    pairwise_reduce_scatter: [7, 9],
    pairwise_reduce: [3, 13],
    all_pairs_all_to_all: [1, 2, 5],
    collnet_direct_all_reduce: [2, 6],
    collnet_chain_all_reduce: [6],
}

#[test]
fn the_two_level_all_to_all_conforms_across_nodes() {
    for nodes in [2, 3] {
        let suite = Suite::new(two_level_all_to_all()).ranks([6]).nodes(nodes);
        assert!(
            suite
                .sample(NonZero::new(4).unwrap())
                .run()
                .unwrap()
                .cases()
                >= 20
        );
    }
}

#[test]
fn the_cpu_has_no_switch() {
    let report = Suite::new(nvls_all_reduce()).ranks([2]).run().unwrap();
    assert_eq!((report.cases(), report.skipped_ranks()), (0, &[2][..]));
    assert!(
        report.to_string().contains("it needs ROUNDEL_NVLS"),
        "{report}"
    );
}

/// Two ranks on each of two nodes.
fn on_nodes<R: Send>(config: &Config, body: impl Fn(Communicator) -> R + Sync) -> Vec<R> {
    let id = UniqueId::new().unwrap();
    let run = |rank: usize| {
        let config = (config.clone().variable("ROUNDEL_SOCKET_IFNAME", "lo"))
            .variable("ROUNDEL_NODE", ["a", "b"][rank / 2]);
        body(config.init_rank(&id, rank, 4).unwrap())
    };
    std::thread::scope(|scope| {
        [0, 1, 2, 3]
            .map(|rank| scope.spawn(move || run(rank)))
            .map(|thread| thread.join().unwrap())
    })
    .into()
}

fn chosen(comm: &Communicator, call: Call<'_>) -> &'static str {
    comm.run(call).unwrap();
    comm.last_plan().unwrap().algorithm().name()
}

#[test]
fn a_list_of_algorithms_counts_a_hub_only_where_there_is_one() {
    let reducer = Reducer::start("127.0.0.1:0").unwrap();
    let listed = config().variable("ROUNDEL_ALGO", "CollnetChain,NVLS");
    for (config, uses_it) in [
        (listed.clone(), false),
        (listed.reducers([reducer.address()]), true),
    ] {
        on_nodes(&config, |comm| {
            let mut values = [comm.rank() as i32; 100];
            assert_eq!(
                chosen(&comm, Call::all_reduce_in_place(&mut values, Op::Sum)) == "collnet_chain",
                uses_it
            );
            assert_eq!(values, [6; 100]);
            // No reducer runs a user's function, so the list does not bind this call.
            assert_ne!(
                chosen(
                    &comm,
                    Call::all_reduce_in_place(&mut [0.0], roundel_extensions::LOG_SUM_EXP)
                ),
                "collnet_chain"
            );
        });
    }
}

#[test]
fn a_hub_that_cannot_serve_a_call_says_why() {
    let reducer = Reducer::start("127.0.0.1:0").unwrap();
    for (config, protocol, why) in [
        (config(), Protocol::Simple, "it needs ROUNDEL_REDUCERS"),
        (
            config().reducers([reducer.address()]),
            Protocol::Ll,
            "carry only Simple",
        ),
    ] {
        on_nodes(&config, |comm| {
            let mut values = [1];
            let call = Call::all_reduce_in_place(&mut values, Op::Sum)
                .algorithm("collnet_direct")
                .protocol(protocol);
            let error = comm.run(call).unwrap_err().to_string();
            assert!(error.contains(why), "{error}");
            comm.barrier().unwrap();
        });
    }
}

#[test]
fn a_dead_reducer_is_named_on_every_rank() {
    let reducer = std::sync::Mutex::new(Some(Reducer::start("127.0.0.1:0").unwrap()));
    let address = reducer.lock().unwrap().as_ref().unwrap().address();
    let errors = on_nodes(&config().reducers([address]), |comm| {
        let sum = || {
            comm.run(Call::all_reduce_in_place(&mut [1; 1000], Op::Sum).algorithm("collnet_direct"))
        };
        sum().unwrap();
        comm.run(Call::barrier().algorithm("ring"))?;
        drop(reducer.lock().unwrap().take());
        sum()
    });
    for error in errors {
        assert!(
            error
                .as_ref()
                .unwrap_err()
                .to_string()
                .contains(&address.to_string()),
            "{error:?}"
        );
    }
}

#[test]
fn an_all_to_all_takes_two_levels_only_when_asked() {
    for (config, expected) in [
        (config(), "pair"),
        (config().variable("ROUNDEL_ALGO", "two_level"), "pair"),
        (config().prefer(two_level_all_to_all()), "two_level"),
        (
            config().variable("ROUNDEL_ALGO", "alltoall:two_level"),
            "two_level",
        ),
    ] {
        on_nodes(&config, |comm| {
            let (rank, mut output) = (comm.rank(), [0; 4]);
            let input = [0, 1, 2, 3].map(|peer| 10 * rank as u8 + peer);
            assert_eq!(
                chosen(&comm, Call::all_to_all(&input, &mut output)),
                expected
            );
            assert_eq!(output, [0, 10, 20, 30].map(|from| from + rank as u8));
        });
    }
}

#[test]
fn a_users_algorithm_keeps_a_name_that_a_built_in_has_too() {
    on_threads(
        &config().variable("ROUNDEL_ALGO", "halving_doubling"),
        4,
        |comm| {
            comm.register(custom::halving_doubling()).unwrap();
            comm.all_reduce_in_place(&mut [1], Op::Sum).unwrap();
            let ir = |algorithm: Algorithm| algorithm.snapshot(roundel::Stage::Ir).unwrap();
            assert_eq!(
                ir(comm.last_plan().unwrap().algorithm()),
                ir(custom::halving_doubling())
            );
        },
    );
}
