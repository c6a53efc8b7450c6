//! The algorithms of `--file`, which run with no crate round them.

use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use miniz_oxide::deflate::compress_to_vec_zlib;
use roundel::Algorithm;
use roundel::raw::{interpreted, leak_ptx, newest_target};
use roundel_dsl::parse::Definition;

use crate::backend::Backend;
use crate::source::{Source, title};
use crate::values;

/// A file's collectives, none of them checked yet.
pub(crate) struct File {
    source: Source,
    definitions: Vec<Definition>,
}

impl File {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let source = Source::read(path)?;
        let definitions = source
            .definitions()?
            .into_iter()
            .collect::<syn::Result<_>>();
        let definitions = definitions.map_err(|errors| wrong(&source, errors))?;
        Ok(Self {
            source,
            definitions,
        })
    }

    /// Keeps those of a name, if one is given, and of some collectives. There is at least one.
    pub(crate) fn only(
        mut self,
        name: Option<&str>,
        is_wanted: impl Fn(roundel::Collective) -> bool,
    ) -> Result<Self> {
        let (all, name) = (self.titles(), name.map(values::normalise));
        self.definitions.retain(|Definition { program, .. }| {
            is_wanted(program.collective) && name.as_ref().is_none_or(|name| *name == program.name)
        });
        ensure!(
            !self.definitions.is_empty(),
            "{} has no such algorithm; it has {all}",
            self.source.path
        );
        Ok(self)
    }

    pub(crate) fn single(self, backend: &Backend) -> Result<Algorithm> {
        if self.definitions.len() > 1 {
            bail!(
                "{} has {}; choose one by its collective, or with --algo",
                self.source.path,
                self.titles()
            );
        }
        Ok(self.load(Some(backend))?.remove(0))
    }

    fn titles(&self) -> String {
        Vec::from_iter(self.definitions.iter().map(title)).join(", ")
    }

    /// Checks each, and compiles it if the backend has GPUs.
    pub(crate) fn load(&self, backend: Option<&Backend>) -> Result<Vec<Algorithm>> {
        let targets = match backend.filter(|backend| backend.is_cuda()) {
            Some(backend) => targets(&backend.capabilities()?)?,
            None => Vec::new(),
        };
        let load = |definition: &Definition| {
            let report = definition
                .check()
                .map_err(|errors| wrong(&self.source, errors))?;
            ensure!(
                targets.is_empty() || !definition.cpu_only,
                "{} is marked `cpu_only`; add --backend cpu",
                title(definition)
            );
            let mut modules = Vec::new();
            for target in &targets {
                // The message already tells its causes.
                let ptx = roundel_codegen::compile(&definition.program, target)
                    .map_err(|error| anyhow!("{error}"))?;
                modules.push((target.clone(), compress_to_vec_zlib(ptx.as_bytes(), 1)));
            }
            // SAFETY: the report is the checker's on this program, and the PTX was compiled from it.
            Ok(unsafe {
                interpreted(
                    &definition.program,
                    report,
                    definition.on_request,
                    leak_ptx(modules),
                )
            }?)
        };
        self.definitions.iter().map(load).collect()
    }
}

/// Every algorithm of a file, if one is named.
pub(crate) fn load(path: Option<&Path>, backend: Option<&Backend>) -> Result<Vec<Algorithm>> {
    path.map_or(Ok(Vec::new()), |path| File::read(path)?.load(backend))
}

fn wrong(source: &Source, errors: syn::Error) -> anyhow::Error {
    source.report(errors);
    anyhow!("{} has a collective that is wrong", source.path)
}

/// For each kind of GPU, the newest target that a build would have for it.
fn targets(capabilities: &[u32]) -> Result<Vec<String>> {
    let built =
        roundel_codegen::internals::check_toolchain().map_err(|error| anyhow!("{error}"))?;
    let built = Vec::from_iter(built.iter().map(ToString::to_string));
    let mut targets = Vec::new();
    for &capability in capabilities {
        let Some((_, newest)) = newest_target(built.iter().map(String::as_str), capability) else {
            bail!("ROUNDEL_PTX_TARGETS has no target for sm_{capability}");
        };
        targets.push(newest.to_owned());
    }
    targets.sort_unstable();
    targets.dedup();
    Ok(targets)
}
