//! Collectives generated from a small, checked language.
//!
//! ```
//! use roundel::{Communicator, Op};
//!
//! let ranks = Communicator::init_all(4)?.into_iter().map(|comm| {
//!     std::thread::spawn(move || {
//!         let mut values = [comm.rank() as f32; 1024];
//!         comm.all_reduce_in_place(&mut values, Op::Sum).map(|()| values[0])
//!     })
//! });
//! for rank in ranks.collect::<Vec<_>>() {
//!     assert_eq!(rank.join().unwrap()?, 6.0);
//! }
//! # Ok::<(), roundel::Error>(())
//! ```
//!
//! A [`Communicator`] is one rank. A [`Call`] describes an operation, and can force how it runs; a [`Group`]
//! runs several together. [`collective`] defines an [`Algorithm`] of your own, in a small [`language`]. These run on
//! the CPU, and [`cuda`] has their counterparts for GPUs.

#![cfg_attr(
    not(feature = "tools"),
    allow(
        dead_code,
        unused_imports,
        reason = "the tools alone use some of the runtime"
    )
)]

// The macro's output names this crate, in the built-in collectives too.
extern crate self as roundel;

// These are layers, in the order that `docs/architecture.md` gives. Each uses only those below it.
mod backend;
mod call;
#[path = "../stages/codecs.rs"]
pub mod codecs;
#[path = "../collectives/mod.rs"]
pub mod collectives;
mod comm;
#[path = "../stages/epilogues.rs"]
pub mod epilogues;
mod error;
pub mod language;
#[path = "../stages/local_sum.rs"]
mod local_sum;
mod plan;
#[cfg(feature = "tools")]
mod tools;
mod trace;

pub use call::Call;
pub use call::algorithm::{Algorithm, Stage};
pub use call::custom::CustomOp;
pub use call::element::{Element, Op};
pub use call::plugin::Plugin;
pub use call::ptx::Ptx;
pub use call::shared_buffer::SharedBuffer;
pub use call::stage::codec::Codec;
pub use call::stage::epilogue::Epilogue;
pub use call::summation::invariant_sum;
pub use comm::{
    AbortHandle, AnyCommunicator, Background, Communicator, Config, Group, Launcher, Pending,
    Reducer, Transfers, UniqueId, cuda,
};
pub use error::{Error, Result};
pub use float8::{F8E4M3, F8E5M2};
pub use half::{bf16, f16};
pub use plan::Plan;
pub use roundel_device::element::DataType;
pub use roundel_device::stage::epilogue::Row;
pub use roundel_device::stage::float::Float;
pub use roundel_device::wire::Protocol;
pub use roundel_dsl::ir::Collective;
pub use roundel_macros::{codec, collective, epilogue, helper, reduction};
pub use roundel_settings::Summation;
pub use roundel_transports::{ErrorKind, Transport};
#[cfg(feature = "tools")]
pub use tools::{Explanation, conformance, perf, sim, topo, tune};

/// For the command, the C library and the Python package, which learn their backend, types and buffers only at run
/// time. It can change in any release.
#[doc(hidden)]
pub mod raw {
    pub use roundel_transports::{SharedAllocation, interruptible, is_interrupted};

    pub use crate::backend::cuda::{Marker, OwnStream, SharedMemory, is_capturing, newest_target};
    pub use crate::call::Operation;
    pub use crate::call::algorithm::interpreted;
    pub use crate::call::custom::Custom;
    pub use crate::call::element::{Factor, Reduction};
    pub use crate::call::plugin::file as plugin_file;
    pub use crate::call::ptx::leak_ptx;
    pub use crate::call::stage::Operand;
    pub use crate::call::untyped::Buffer;
    pub use crate::comm::Rank;
    pub use crate::plan::SHORTEST_SHARED_BLOCK;
    #[cfg(feature = "tools")]
    pub use crate::tools::PeerInfo;
}

/// For the macro's output only. It can change in any release.
#[doc(hidden)]
pub mod __private {
    pub use bytemuck;
    pub use roundel_device as device;
    pub use roundel_device::arch::cpu::reduce::Combine;
    pub use roundel_device::stage;
    pub use roundel_dsl::{Needs, Report, Uncodable};

    pub use crate::call::algorithm::{Definition, record};
    pub use crate::call::custom::{Combiner, carrier_of, size_of_plain};
    pub use crate::call::element::sealed::Sealed;
    pub use crate::call::ptx::{PtxTable, find_ptx};
    pub use crate::call::stage::codec::CodecVariant;
    pub use crate::call::stage::epilogue::{EpilogueVariant, Parameter};
}
