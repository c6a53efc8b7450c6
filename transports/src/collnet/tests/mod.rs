//! Ranks and reducers in one process, over loopback. The tests play the kernels.

mod failures;
mod harness;
mod refusals;
mod traffic;
mod verbs;
