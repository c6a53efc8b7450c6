//! The memory that ranks of one node share, which is all that P2P and SHM need.

mod inherited;
pub(crate) mod memory;
pub(crate) mod region;
pub(crate) mod shared_buffers;
pub(crate) mod slabs;
