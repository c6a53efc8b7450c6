//! From the collectives in a package's source to the PTX that the macro embeds.

mod cache;
mod error;
mod output;
mod pipeline;
mod plugin;
mod scan;
mod settings;
mod units;
mod watch;

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;

use nvptx_builder::{Compiler, Target};
use roundel_dsl::ir::Program;
use roundel_dsl::parse::Definition;
use roundel_settings::{Scope, Unknown, names_in};

pub use error::Error;
pub use pipeline::device_hash;
pub use plugin::{Compiled, compile_plugin};
pub use settings::{cache_dir, ptx_is_required};
pub use watch::rerun_when_created;

use crate::kernels;
use output::Built;
use pipeline::{Compilation, Pipeline};
use settings::Settings;

/// Compiles the package's collectives to PTX. Calling it is all that a `build.rs` has to do:
///
/// ```no_run
/// roundel_codegen::build()
/// ```
///
/// Copies of the PTX go to `target/<profile>/ptx/<package>/`, and the package sees `cfg(roundel_has_ptx)`. If the
/// toolchain cannot compile for a GPU, the build warns and goes on without either.
///
/// | Variable | Meaning |
/// |---|---|
/// | `ROUNDEL_PTX_TARGETS` | The GPU architectures, `sm_75,sm_80,sm_90` by default, or `none`. |
/// | `ROUNDEL_REQUIRE_PTX` | `1` turns the warning into an error. |
/// | `ROUNDEL_CACHE_DIR` | Where builds share their work, `~/.cache/roundel` by default. |
pub fn build() {
    run(|warning| println!("cargo::warning={warning}"));
}

/// [`build`] for a package whose dependency has already warned. Returns the targets that got PTX.
pub fn build_quietly() -> Vec<Target> {
    run(|_| ())
}

/// The PTX that [`build`] makes of a checked program for a target such as `sm_90`.
///
/// It comes from the cache that builds use, or from `rustc`, which must be installed.
pub fn compile(program: &Program, target: &str) -> Result<String, Error> {
    let target = target_for(program, target.parse()?).ok_or_else(|| {
        Error::Setting(format!(
            "`{}` uses the switch, which needs sm_90 or later",
            program.name
        ))
    })?;
    let (pipeline, _fallback) = pipeline_outside_cargo()?;
    let source = kernels::source(program);
    let compilation = Compilation {
        name: &program.name,
        source: &source,
        target,
        is_unit: false,
    };
    Ok(pipeline.run(&[compilation])?.remove(0).text)
}

/// It works in the temporary folder if there is no cache.
fn pipeline_outside_cargo() -> Result<(Pipeline, tempfile::TempDir), Error> {
    let fallback = tempfile::tempdir().map_err(Error::at(&std::env::temp_dir()))?;
    let pipeline = Pipeline::new(cache_dir()?.as_deref(), fallback.path())?;
    Ok((pipeline, fallback))
}

/// The targets for which a build would make PTX here and now, or why it could not.
pub fn check_toolchain() -> Result<Vec<Target>, Error> {
    let ((targets, _), cache_dir) = (settings::targets_and_requirement()?, cache_dir()?);
    if !targets.is_empty() {
        Compiler::find(&cache_dir.unwrap_or_else(std::env::temp_dir))?;
    }
    Ok(targets)
}

fn run(warn: impl Fn(String)) -> Vec<Target> {
    try_build(warn).unwrap_or_else(|error| {
        error
            .to_string()
            .lines()
            .for_each(|line| println!("cargo::error={line}"));
        Vec::new()
    })
}

fn try_build(warn: impl Fn(String)) -> Result<Vec<Target>, Error> {
    println!("cargo::rustc-check-cfg=cfg(roundel_has_ptx)");
    watch::variables(&settings::VARIABLES);
    for unknown in Unknown::in_environment() {
        // Others are reported where a program runs.
        if names_in(Scope::Build).any(|name| name == unknown.nearest) {
            // Cargo repeats a warning until the script runs again.
            watch::variables(&[&unknown.name]);
            warn(unknown.to_string());
        }
    }
    let settings = Settings::from_env()?;
    if settings.targets.is_empty() {
        output::write(&settings, &[])?;
        return Ok(Vec::new());
    }

    match Pipeline::new(cache_dir()?.as_deref(), &settings.out_dir) {
        Ok(pipeline) => {
            let sources = scan::package(&settings.package_dir, &settings.out_dir);
            watch::existing(&sources.watched);
            rerun_when_created("sources", &sources.absent);
            let definitions = sources.files.iter().flat_map(|file| gpu_definitions(file));
            let mut built = compile_all(&pipeline, definitions, &settings.targets)?;
            let units = units::in_files(&sources.files);
            built.extend(units::compile_all(&pipeline, units, &settings.targets)?);
            output::write(&settings, &built)?;
            println!("cargo::rustc-cfg=roundel_has_ptx");
            Ok(settings.targets)
        }
        Err(Error::Toolchain(
            ref error @ nvptx_builder::Error::MissingCore { ref searched, .. },
        )) => {
            if settings.require_ptx {
                return Err(Error::Setting(format!(
                    "ROUNDEL_REQUIRE_PTX is set, but {error}"
                )));
            }
            warn(format!(
                "building for the CPU only (ROUNDEL_PTX_TARGETS=none silences this): {error}"
            ));
            rerun_when_created("core", searched);
            output::write(&settings, &[])?;
            Ok(Vec::new())
        }
        Err(error) => Err(error),
    }
}

/// Errors are dropped here and in [`compile_all`], because the macro reports them with a span.
fn gpu_definitions(file: &Path) -> impl Iterator<Item = Definition> + use<> {
    std::fs::read_to_string(file)
        .ok()
        .filter(|text| text.contains("collective"))
        .and_then(|text| roundel_dsl::parse::file(&text).ok())
        .into_iter()
        .flatten()
        .flatten()
        .filter(|definition| !definition.cpu_only)
}

fn compile_all(
    pipeline: &Pipeline,
    definitions: impl Iterator<Item = Definition>,
    targets: &[Target],
) -> Result<Vec<Built>, Error> {
    let mut seen = HashSet::new();
    let mut accepted: Vec<(Program, String)> = Vec::new();
    for definition in definitions {
        if seen.insert(definition.program.hash())
            && let Some(source) = source_if_right(pipeline, &definition, targets)
        {
            accepted.push((definition.program, source));
        }
    }

    let mut compilations = Vec::new();
    for (program, source) in &accepted {
        compilations.extend(targets_for(program, targets).map(|target| Compilation {
            name: &program.name,
            source,
            target,
            is_unit: false,
        }));
    }
    let mut results = pipeline.run(&compilations)?.into_iter();
    let built = accepted.iter().map(|(program, _)| Built {
        hash: program.hash(),
        stem: format!("{}_{}", program.collective.name(), program.name),
        ptx: targets_for(program, targets)
            .zip(results.by_ref())
            .collect(),
    });
    Ok(built.collect())
}

/// `multimem` came with Hopper, and its sums in `f32` with PTX 8.2. A one-sided schedule uses it where it can.
fn target_for(program: &Program, target: Target) -> Option<Target> {
    match program.needs().switch {
        true => (target.capability() >= 90).then(|| target.with_isa(82)),
        false if program.is_one_sided() && target.capability() >= 90 => Some(target.with_isa(82)),
        false => Some(target),
    }
}

fn targets_for(program: &Program, targets: &[Target]) -> impl Iterator<Item = Target> {
    targets
        .iter()
        .filter_map(|&target| target_for(program, target))
}

/// The kernels' source, unless the checker rejects the program. What is in the cache has passed before.
fn source_if_right(
    pipeline: &Pipeline,
    definition: &Definition,
    targets: &[Target],
) -> Option<String> {
    // Lowering is entitled to a checked program, so its panic is a bug only if this one is right.
    let source = catch_unwind(AssertUnwindSafe(|| kernels::source(&definition.program)));
    let is_cached = |source: &String| {
        let mut targets = targets_for(&definition.program, targets).peekable();
        targets.peek().is_some() && targets.all(|target| pipeline.has(source, target))
    };
    if !source.as_ref().is_ok_and(is_cached) {
        definition.check().ok()?;
    }
    Some(source.unwrap_or_else(|panic| resume_unwind(panic)))
}
