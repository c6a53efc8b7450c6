//! What the C library and the Python package need beside [`roundel::raw`]: their callers' GPUs, and a log.

pub mod gpu;
pub mod log;
mod place;

pub use place::Place;
pub use roundel_transports::lock;
