//! The kernels of an algorithm, a reduction or a stage.

use std::fmt;

use crate::{Error, ErrorKind, Result};

/// Targets, each with its compressed PTX.
type Modules = &'static [(&'static str, &'static [u8])];

/// What a build script leaves for the macros: by hash, the modules.
pub type PtxTable = &'static [(u64, Modules)];

/// An algorithm's PTX, for each target that the build chose. A CPU-only build has none.
#[derive(Clone, Copy)]
pub struct Ptx {
    modules: Modules,
    /// Why there are none, if that is not for want of a target.
    pub(crate) excuse: Option<&'static str>,
}

/// The entry of the build script's table for the IR with this hash.
pub const fn find_ptx(mut table: PtxTable, hash: u64) -> Ptx {
    while let [(key, modules), rest @ ..] = table {
        if *key == hash {
            return Ptx {
                modules,
                excuse: None,
            };
        }
        table = rest;
    }
    Ptx {
        modules: &[],
        excuse: None,
    }
}

/// PTX that lives as long as the process, from each target and its compressed module.
pub fn leak_ptx(modules: impl IntoIterator<Item = (String, Vec<u8>)>) -> Ptx {
    let modules = modules
        .into_iter()
        .map(|(target, module)| (&*target.leak(), &*module.leak()));
    Ptx {
        modules: Vec::from_iter(modules).leak(),
        excuse: None,
    }
}

impl Ptx {
    /// The targets, such as `sm_90`.
    pub fn targets(self) -> impl Iterator<Item = &'static str> {
        self.modules.iter().map(|&(target, _)| target)
    }

    /// Why a target that it lacks is missing.
    pub(crate) fn cure(self) -> String {
        match Vec::from_iter(self.targets()).join(", ") {
            none if none.is_empty() => (self.excuse)
                .unwrap_or("it is CPU-only, or was built without PTX")
                .to_owned(),
            built => format!("it was built for {built}; set ROUNDEL_PTX_TARGETS to choose others"),
        }
    }

    /// The module for a target.
    pub fn text(self, target: &str) -> Result<String> {
        let Some((_, compressed)) = self.modules.iter().find(|(built, _)| *built == target) else {
            let cure = self.cure();
            return Err(Error::invalid(format!(
                "there is no PTX for {target}: {cure}"
            )));
        };
        let text = miniz_oxide::inflate::decompress_to_vec_zlib(compressed)
            .ok()
            .and_then(|bytes| String::from_utf8(bytes).ok());
        text.ok_or_else(|| {
            Error::new(
                ErrorKind::Internal,
                format!("the embedded PTX for {target} is damaged"),
            )
        })
    }
}

impl fmt::Debug for Ptx {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_tuple("Ptx")
            .field(&self.targets().collect::<Vec<_>>())
            .finish()
    }
}
