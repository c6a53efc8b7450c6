//! Each stage from the source to PTX, so that a review shows what an edit does to the kernels.

use doubling::{RECURSIVE_DOUBLING_PTX, recursive_doubling};
use insta::assert_snapshot;
use roundel::Stage;

#[test]
fn ir() {
    assert_snapshot!(recursive_doubling().snapshot(Stage::Ir).unwrap());
}

#[test]
fn rust() {
    assert_snapshot!(recursive_doubling().snapshot(Stage::Rust).unwrap());
}

/// One kernel, because the whole module is too long to review.
#[cfg_attr(not(roundel_has_ptx), ignore = "needs PTX")]
#[cfg_attr(roundel_has_ptx, rustversion::attr(not(stable(1.95.0)), ignore = "the snapshot is of Rust 1.95.0's PTX"))]
#[test] // Last, or it would not see the `ignore` that rustversion adds.
fn ptx() {
    let module = RECURSIVE_DOUBLING_PTX.text("sm_90").unwrap();
    let heading = ".entry roundel_all_reduce_recursive_doubling_ll_sum_f32(";
    let entry = module.split("\n\n").find(|item| item.contains(heading));
    assert_snapshot!(entry.unwrap());
}
