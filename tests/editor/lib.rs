//! Programs that `scripts/check-editor` type-checks as an editor sees them. This crate stands in for `roundel`, which
//! takes far longer to build.

extern crate self as roundel;

#[path = "../../host/collectives/mod.rs"]
pub mod collectives;
#[path = "../../examples/gallery/src/lib.rs"]
pub mod gallery;
#[path = "../../host/src/language/mod.rs"]
pub mod language;

pub mod corners;
pub mod manual {
    include!(env!("MANUAL"));
}
#[cfg(wrong)]
pub mod wrong;

pub use roundel_macros::{collective, helper};

#[derive(Clone)]
pub struct Algorithm;
pub struct Ptx;

pub mod __private {
    pub const fn find_ptx(_table: &[()], _hash: u64) -> crate::Ptx {
        crate::Ptx
    }
}

#[derive(PartialEq)]
pub struct Collective;

impl Algorithm {
    pub fn collective(&self) -> Collective {
        Collective
    }

    pub fn name(&self) -> &str {
        ""
    }
}
