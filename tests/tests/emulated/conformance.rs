//! The conformance suite within one process: a thread per rank and one thread for all, over P2P and SHM.

use roundel::Algorithm;
use roundel::collectives::*;
use roundel::conformance::Suite;
use roundel_tests::custom::*;

use crate::support::{algorithms, config, contexts, emulator, on_threads, sample, with_buffers};

/// `ranks` is for a sample, and a full run tries every count.
fn passes(algorithm: Algorithm, target: u32, ranks: &[usize]) {
    emulator().sm(target).run(|| {
        let mut suite = Suite::new(algorithm)
            .on_gpus(contexts(0..8))
            .seed(target.into())
            .sample(sample(32));
        if sample(32).get() > 1 {
            suite = suite.ranks(ranks.to_vec());
        }
        let report = suite.run().unwrap();
        println!("{report}");
        let lacks_fp8 = target < 90 && algorithm.collective().reduces();
        assert_eq!(
            report
                .to_string()
                .split_once("GPUs rule out ")
                .map(|(_, what)| what),
            lacks_fp8.then_some("fp8")
        );
        assert!(report.cases() >= 16 * ranks.len(), "{report}");
    });
}

macro_rules! conform {
    ($($algorithm:ident: $on_sm_75:expr, $on_sm_90:expr;)*) => {
        $(mod $algorithm {
            #[test]
            #[cfg_attr(not(all(has_default_targets, is_thorough)), ignore = "needs the default PTX, and ROUNDEL_TEST_THOROUGH")]
            fn sm_75() {
                super::passes(super::$algorithm(), 75, &$on_sm_75);
            }

            #[test]
            #[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
            fn sm_90() {
                super::passes(super::$algorithm(), 90, &$on_sm_90);
            }
        })*

        #[test]
        #[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
        fn none_is_left_out() {
            let tested = [$($algorithm().to_string()),*];
            for algorithm in algorithms().into_iter().filter(|it| !it.is_on_request()) {
                assert!(tested.contains(&algorithm.to_string()), "{algorithm} has no test");
            }
        }
    };
}

conform! {
    ring_all_reduce: [1, 5], [1, 2];
    tree_all_reduce: [4], [7];
    one_shot_all_reduce: [4], [5];
    two_shot_all_reduce: [5], [4];
    ring_all_gather: [4], [1, 5];
    ring_reduce_scatter: [5], [4];
    all_pairs_all_gather: [3], [8, 9];
    all_pairs_reduce_scatter: [6], [2, 8];
    direct_reduce_scatter: [3], [4];
    ring_broadcast: [3], [4];
    ring_reduce: [4], [6];
    two_shot_broadcast: [2], [4];
    two_shot_reduce: [2], [4];
    send_recv: [1, 4], [2];
    halving_doubling: [4], [4];
    binomial: [5], [4];
    relay: [4], [5];
    reduce_then_share: [3], [2];
    interleaved: [3], [4];
}

/// With 10 ranks they take their longer ways, and `wide` forwards.
#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn algorithms_on_request() {
    let is_sample = sample(2).get() > 1;
    for (target, ranks) in [(90, 10), (75, 10), (90, 4), (75, 4)]
        .into_iter()
        .take(if is_sample { 1 } else { 4 })
    {
        emulator().sm(target).run(|| {
            on_threads(
                &with_buffers(config(), 1024),
                (0..8).cycle().take(ranks),
                |rank| {
                    for algorithm in algorithms().into_iter().filter(|it| it.is_on_request()) {
                        let suite = Suite::new(algorithm).sample(sample(64));
                        assert!(suite.run_rank(&rank.comm).unwrap().cases() >= 9);
                    }
                },
            );
        });
    }
}
