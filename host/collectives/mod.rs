//! The built-in algorithms. They are written in the same language as yours, and run by the same code.

mod all_pairs_all_gather;
mod all_pairs_all_to_all;
mod all_pairs_reduce_scatter;
mod binomial_broadcast;
mod bruck_all_gather;
mod bruck_reduce_scatter;
mod collnet_chain_all_reduce;
mod collnet_direct_all_reduce;
mod direct_reduce_scatter;
mod halving_doubling_all_reduce;
mod nvls;
mod one_shot_all_reduce;
mod ordered_all_reduce;
mod ordered_reduce;
mod ordered_reduce_scatter;
mod pairwise;
mod ring_all_gather;
mod ring_all_reduce;
mod ring_broadcast;
mod ring_reduce;
mod ring_reduce_scatter;
mod send_recv;
mod tree_all_reduce;
mod two_level_all_gather;
mod two_level_all_reduce;
mod two_level_all_to_all;
mod two_level_reduce_scatter;
mod two_shot_all_reduce;
mod two_shot_broadcast;
mod two_shot_reduce;
mod wide;

pub use all_pairs_all_gather::*;
pub use all_pairs_all_to_all::*;
pub use all_pairs_reduce_scatter::*;
pub use binomial_broadcast::*;
pub use bruck_all_gather::*;
pub use bruck_reduce_scatter::*;
pub use collnet_chain_all_reduce::*;
pub use collnet_direct_all_reduce::*;
pub use direct_reduce_scatter::*;
pub use halving_doubling_all_reduce::*;
pub use nvls::*;
pub use one_shot_all_reduce::*;
pub use ordered_all_reduce::*;
pub use ordered_reduce::*;
pub use ordered_reduce_scatter::*;
pub use pairwise::*;
pub use ring_all_gather::*;
pub use ring_all_reduce::*;
pub use ring_broadcast::*;
pub use ring_reduce::*;
pub use ring_reduce_scatter::*;
pub use send_recv::*;
pub use tree_all_reduce::*;
pub use two_level_all_gather::*;
pub use two_level_all_reduce::*;
pub use two_level_all_to_all::*;
pub use two_level_reduce_scatter::*;
pub use two_shot_all_reduce::*;
pub use two_shot_broadcast::*;
pub use two_shot_reduce::*;
pub use wide::*;

/// Those that every GPU loads. Users' algorithms may take the names of the others, which can then grow in number.
pub(crate) fn basic() -> [crate::Algorithm; 9] {
    [
        ring_all_reduce(),
        tree_all_reduce(),
        one_shot_all_reduce(),
        two_shot_all_reduce(),
        ring_all_gather(),
        ring_reduce_scatter(),
        ring_broadcast(),
        ring_reduce(),
        send_recv(),
    ]
}

/// Whether a basic algorithm has this name, so that no other may.
#[doc(hidden)]
pub fn is_reserved(collective: crate::Collective, name: &str) -> bool {
    (basic().iter()).any(|known| known.collective() == collective && known.name() == name)
}

/// The general algorithms. Each runs on any communicator of up to 16 ranks, under every protocol.
pub fn all() -> Vec<crate::Algorithm> {
    let for_summations = [
        ordered_all_reduce(),
        ordered_reduce_scatter(),
        wide_all_reduce(),
        wide_reduce_scatter(),
        ordered_reduce(),
        wide_reduce(),
    ];
    let within_a_node = [
        all_pairs_all_gather(),
        all_pairs_reduce_scatter(),
        direct_reduce_scatter(),
        two_shot_broadcast(),
        two_shot_reduce(),
    ];
    [&basic()[..], &within_a_node, &for_summations].concat()
}

/// The others. Each needs more than two ranks, nodes of some shape, reducers, a switch, or asking for.
pub fn specialised() -> Vec<crate::Algorithm> {
    vec![
        halving_doubling_all_reduce(),
        two_level_all_reduce(),
        bruck_all_gather(),
        bruck_reduce_scatter(),
        two_level_all_gather(),
        two_level_reduce_scatter(),
        binomial_broadcast(),
        two_level_all_to_all(),
        all_pairs_all_to_all(),
        collnet_direct_all_reduce(),
        collnet_chain_all_reduce(),
        nvls_all_reduce(),
        nvls_all_gather(),
        nvls_reduce_scatter(),
        nvls_tree_all_reduce(),
        nvls_collnet_all_reduce(),
        pairwise_one_shot_all_reduce(),
        pairwise_two_shot_all_reduce(),
        pairwise_all_reduce(),
        pairwise_reduce_scatter(),
        pairwise_reduce(),
    ]
}

/// Every built-in algorithm. Where two would cost the same, the earlier is chosen.
pub fn every() -> Vec<crate::Algorithm> {
    [all(), specialised()].concat()
}
