//! Roundel's language for collectives: its parser, IR and checker. This crate does no I/O.

mod case;
mod check;
mod collective;
mod error;
mod eval;
mod interpret;
pub mod ir;
mod layout;
mod one_sided;
#[cfg(feature = "parse")]
pub mod parse;
mod peers;
mod promise;
pub mod script;
mod text;

pub use check::{
    Combination, Coverage, Report, Uncodable, check, check_covering, check_layout,
    check_layout_briefly, check_roots, combinations, encodings, is_covered, sampled_roots,
};
pub use error::CheckError;
pub use interpret::OneWayTurn;
pub use ir::{Collective, Program, Shape, Site};
pub use layout::{Layout, TreeSide};
pub use peers::Needs;
pub use script::{Load, Profile};
