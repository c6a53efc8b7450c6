//! Compiles a file's collectives and reductions with no package round them.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use miniz_oxide::deflate::compress_to_vec_zlib;
use roundel_dsl::parse::Definition;

use super::{Error, compile_all, pipeline_outside_cargo, settings, units};
use crate::reduction::Reductions;

/// A plugin's code. Each module and library is compressed with zlib.
#[derive(Debug, Default)]
pub struct Compiled {
    /// The hash of an algorithm or a reduction, a target, and its PTX.
    pub ptx: Vec<(u64, String, Vec<u8>)>,
    /// Each reduction's name and hash, and its shared library for this machine.
    pub reductions: Vec<(String, u64, Vec<u8>)>,
}

/// Compiles checked collectives, and reductions, for the targets that a build would have.
pub fn compile_plugin(definitions: &[Definition], all: &[Reductions]) -> Result<Compiled, Error> {
    let mut compiled = Compiled::default();
    for reductions in all {
        for function in &reductions.functions {
            let name = function.label();
            let library = shared_library(&name, &reductions.source_for_plugin(function))?;
            compiled
                .reductions
                .push((name, function.hash, compress_to_vec_zlib(&library, 6)));
        }
    }
    let (targets, _) = settings::targets_and_requirement()?;
    if targets.is_empty() {
        return Ok(compiled);
    }
    let (pipeline, _fallback) = pipeline_outside_cargo()?;
    let for_gpus = definitions
        .iter()
        .filter(|definition| !definition.cpu_only)
        .cloned();
    let units = all.iter().flat_map(Reductions::units).collect();
    let mut built = units::compile_all(&pipeline, units, &targets)?;
    built.extend(compile_all(&pipeline, for_gpus, &targets)?);
    for owner in built {
        let modules = owner.ptx.into_iter();
        (compiled.ptx)
            .extend(modules.map(|(target, ptx)| (owner.hash, target.to_string(), ptx.compressed)));
    }
    Ok(compiled)
}

fn shared_library(name: &str, source: &str) -> Result<Vec<u8>, Error> {
    let program = env::var_os("RUSTC").map_or("rustc".into(), PathBuf::from);
    let dir = tempfile::tempdir().map_err(Error::at(&env::temp_dir()))?;
    let (root, library) = (
        dir.path().join("generated.rs"),
        dir.path().join("reduction.so"),
    );
    fs::write(&root, source).map_err(Error::at(&root))?;
    let output = Command::new(&program)
        .args(["--edition=2024", "--crate-type=cdylib", "--cap-lints=allow"])
        .args(["-Copt-level=3", "-Clto=fat", "-Cstrip=symbols"])
        .arg(format!("--remap-path-prefix={}=", dir.path().display()))
        .args([root.as_os_str(), "-o".as_ref(), library.as_os_str()])
        .output();
    let output = output.map_err(|error| nvptx_builder::Error::NoCompiler {
        program,
        reason: error.to_string(),
    })?;
    if !output.status.success() {
        let why = String::from_utf8_lossy(&output.stderr).into_owned();
        return Err(Error::Library {
            name: name.to_owned(),
            why,
        });
    }
    fs::read(&library).map_err(Error::at(&library))
}
