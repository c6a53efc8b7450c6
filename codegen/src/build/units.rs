//! From the reductions and stages in a package's source to the PTX that is linked into kernels.

use std::collections::HashSet;
use std::path::PathBuf;

use nvptx_builder::Target;

use super::Error;
use super::output::Built;
use super::pipeline::{Compilation, Pipeline};
use crate::marked::Unit;
use crate::reduction::Reductions;
use crate::stage;

/// Those that do not parse are left to the macro, which reports them with a span.
pub(super) fn in_files(files: &[PathBuf]) -> Vec<Unit> {
    let mut units = Vec::new();
    for text in (files.iter()).filter_map(|file| std::fs::read_to_string(file).ok()) {
        let reductions = Reductions::all_in(&text);
        units.extend(reductions.iter().flatten().flat_map(Reductions::units));
        units.extend(stage::units_in(&text));
    }
    units
}

pub(super) fn compile_all(
    pipeline: &Pipeline,
    mut units: Vec<Unit>,
    targets: &[Target],
) -> Result<Vec<Built>, Error> {
    let mut seen = HashSet::new();
    units.retain(|unit| seen.insert(unit.hash));
    // A failure gives only a name, and units of different kinds or modules may share theirs.
    let numbers = Vec::from_iter((0..units.len()).map(|number| number.to_string()));
    let compilations = Vec::from_iter(units.iter().zip(&numbers).flat_map(|(unit, name)| {
        targets.iter().map(|&target| Compilation {
            name,
            source: &unit.source,
            target,
            is_unit: true,
        })
    }));
    let compiled = pipeline.run(&compilations).map_err(|error| match error {
        Error::Kernels { name, cause, .. } => refusal(
            &units[name.parse().unwrap_or(0)],
            format!("it may use only `core`, `f16`, `bf16` and what is marked with it; {cause}"),
        ),
        other => other,
    })?;
    let mut compiled = compiled.into_iter();
    let build = |unit: &Unit| {
        let ptx = Vec::from_iter(targets.iter().copied().zip(compiled.by_ref()));
        if ptx.iter().any(|(_, ptx)| ptx.text.contains("trap;")) {
            let why = "it can panic, as in a division by zero or an index out of range";
            return Err(refusal(unit, why.into()));
        }
        Ok(Built {
            hash: unit.hash,
            stem: format!("{}_{}", unit.kind, unit.name),
            ptx,
        })
    };
    units.iter().map(build).collect()
}

fn refusal(unit: &Unit, why: String) -> Error {
    let name = unit.name.clone();
    match unit.kind {
        "reduction" => Error::Reduction { name, why },
        kind => Error::Stage { kind, name, why },
    }
}
