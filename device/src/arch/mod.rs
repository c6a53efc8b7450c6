//! What differs between machines: waiting, and the innermost move.

#[cfg(not(target_arch = "nvptx64"))]
pub mod cpu;
#[cfg(target_arch = "nvptx64")]
pub mod nvptx;
