//! The built-in algorithms. They are written in the same language as yours, and run by the same code.

mod one_shot_all_reduce;
mod ordered_all_reduce;
mod ordered_reduce_scatter;
mod ring_all_gather;
mod ring_all_reduce;
mod ring_broadcast;
mod ring_reduce;
mod ring_reduce_scatter;
mod send_recv;
mod tree_all_reduce;
mod two_shot_all_reduce;
mod wide_all_reduce;
mod wide_reduce_scatter;

pub use one_shot_all_reduce::*;
pub use ordered_all_reduce::*;
pub use ordered_reduce_scatter::*;
pub use ring_all_gather::*;
pub use ring_all_reduce::*;
pub use ring_broadcast::*;
pub use ring_reduce::*;
pub use ring_reduce_scatter::*;
pub use send_recv::*;
pub use tree_all_reduce::*;
pub use two_shot_all_reduce::*;
pub use wide_all_reduce::*;
pub use wide_reduce_scatter::*;

/// Every built-in algorithm. Where two would cost the same, the earlier is chosen.
pub fn all() -> Vec<crate::Algorithm> {
    vec![
        ring_all_reduce(),
        tree_all_reduce(),
        one_shot_all_reduce(),
        two_shot_all_reduce(),
        ring_all_gather(),
        ring_reduce_scatter(),
        ring_broadcast(),
        ring_reduce(),
        send_recv(),
        ordered_all_reduce(),
        ordered_reduce_scatter(),
        wide_all_reduce(),
        wide_reduce_scatter(),
    ]
}
