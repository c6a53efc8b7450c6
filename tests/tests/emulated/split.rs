//! Communicators that are split from others.

use crate::support::{Rank, config, emulator, on_threads};

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn a_child_runs_on_its_parents_gpus() {
    emulator().run(|| {
        let places = on_threads(&config(), 0..5, |parent| {
            let rank = parent.comm.rank();
            let child = parent
                .comm
                .split((rank != 2).then_some(rank % 2), 5 - rank)
                .unwrap()
                .map(Rank::new);
            child
                .iter()
                .for_each(|child| child.all_reduce(0, 1000, |call| call));
            parent.all_reduce(1, 1000, |call| call);
            child.map(|Rank { comm, .. }| (comm.rank(), comm.ranks(), comm.context().ordinal()))
        });
        assert_eq!(
            places,
            [
                Some((1, 2, 0)),
                Some((1, 2, 1)),
                None,
                Some((0, 2, 3)),
                Some((0, 2, 4))
            ]
        );
    });
}
