//! From the reductions in a package's source to the PTX that is linked into kernels.

use std::collections::HashSet;
use std::path::PathBuf;

use nvptx_builder::Target;

use super::Error;
use super::output::Built;
use super::pipeline::{Compilation, Pipeline};
use crate::reduction::Reductions;

/// Those that do not parse are left to the macro, which reports them with a span.
pub(super) fn in_files(files: &[PathBuf]) -> Vec<Reductions> {
    (files.iter())
        .filter_map(|file| std::fs::read_to_string(file).ok())
        .filter(|text| text.contains("reduction"))
        .flat_map(|text| Reductions::all_in(&text))
        .flatten()
        .collect()
}

pub(super) fn compile_all(
    pipeline: &Pipeline,
    all: &[Reductions],
    targets: &[Target],
) -> Result<Vec<Built>, Error> {
    let (mut seen, mut built) = (HashSet::new(), Vec::new());
    for reductions in all {
        for function in &reductions.functions {
            if reductions.cpu_only || !seen.insert(function.hash) {
                continue;
            }
            let (name, source) = (
                function.name.to_string(),
                reductions.source_for_gpu(function),
            );
            let refusal = |why: String| Error::Reduction {
                name: name.clone(),
                why,
            };
            let compilations = Vec::from_iter(targets.iter().map(|&target| Compilation {
                name: &name,
                source: &source,
                target,
            }));
            let ptx = pipeline.run(&compilations).map_err(|error| match error {
                Error::Kernels { cause, .. } => refusal(format!(
                    "it may use only `core`, `f16`, `bf16` and what is marked with it; {cause}"
                )),
                other => other,
            })?;
            if ptx.iter().any(|ptx| ptx.text.contains("trap;")) {
                return Err(refusal(
                    "it can panic, as in a division by zero or an index out of range".into(),
                ));
            }
            built.push(Built {
                hash: function.hash,
                stem: format!("reduction_{name}"),
                ptx: targets.iter().copied().zip(ptx).collect(),
            });
        }
    }
    Ok(built)
}
