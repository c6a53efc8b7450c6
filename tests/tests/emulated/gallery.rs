//! The gallery's algorithms.

use roundel::conformance::Suite;

macro_rules! conform {
    ($($algorithm:ident: $ranks:expr,)*) => {$(
        #[test]
        #[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
        fn $algorithm() {
            crate::specialised::passes(|| Suite::new(roundel_gallery::$algorithm()), $ranks);
        }
    )*};
}

conform! {
    swing: 4,
    pat: 5,
    two_way_ring: 3,
    torus: 4,
    tree_of_4: 6,
    tree_of_8: 3,
    composed: 4,
}
