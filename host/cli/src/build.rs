//! `roundel build`.

use std::collections::HashSet;
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use roundel::collectives::is_reserved;
use roundel::raw::plugin_file::{Contents, DEVICE_HASH, MAGIC};
use roundel_codegen::internals::{Compiled, compile_plugin};
use roundel_codegen::reduction::Reductions;
use roundel_dsl::parse::{self, Definition};

use crate::output;
use crate::source::{Source, title};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A Rust file with items marked `#[collective]` or `#[reduction]`, or a plugin to compile again
    file: PathBuf,
    /// Where to write the plugin [default: the file, with the extension `roundel`]
    #[arg(short, long)]
    output: Option<PathBuf>,
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    let source = Source::read(&arguments.file)?;
    let path =
        (arguments.output.clone()).unwrap_or_else(|| arguments.file.with_extension("roundel"));
    check_replaceable(&path)?;
    let (definitions, reductions) = match checked_items(&source.text) {
        Ok(items) => items,
        Err(errors) => {
            errors.into_iter().for_each(|error| source.report(error));
            return Ok(ExitCode::FAILURE);
        }
    };
    let names = reductions
        .iter()
        .flat_map(Reductions::names)
        .map(|name| format!("reduction `{name}`"));
    let titles = Vec::from_iter(definitions.iter().map(title).chain(names));
    ensure!(
        !titles.is_empty(),
        "{} has nothing marked `#[collective(..)]` or `#[reduction]`",
        source.path
    );
    let mut seen = HashSet::new();
    for title in &titles {
        ensure!(
            seen.insert(title),
            "{} has more than one {title}, and a plugin's are found by name",
            source.path
        );
    }

    // The message already tells its causes.
    let Compiled { ptx, reductions } =
        compile_plugin(&definitions, &reductions).map_err(|error| anyhow!("{error}"))?;
    let mut targets = Vec::from_iter(ptx.iter().map(|(_, target, _)| target.clone()));
    targets.sort_unstable();
    targets.dedup();
    targets.insert(0, "the CPU".into());
    let contents = Contents {
        source: source.text,
        device_hash: DEVICE_HASH,
        ptx,
        architecture: std::env::consts::ARCH.into(),
        reductions,
    };
    replace(&path, &contents.encode())
        .with_context(|| format!("cannot write {}", path.display()))?;
    output::print(format!(
        "{}: {}; for {}",
        path.display(),
        titles.join(", "),
        targets.join(", ")
    ))?;
    Ok(ExitCode::SUCCESS)
}

fn checked_items(text: &str) -> Result<(Vec<Definition>, Vec<Reductions>), Vec<syn::Error>> {
    let mut errors = Vec::new();
    let checked = |definition: syn::Result<Definition>| {
        let definition: Definition = definition?;
        if is_reserved(definition.program.collective, &definition.program.name) {
            let message = format!(
                "{} is built in; give this one another `name`",
                title(&definition)
            );
            return Err(syn::Error::new(definition.ident.span(), message));
        }
        definition.check().map(|_| definition)
    };
    let definitions = parse::file(text)
        .map_err(|error| vec![error])?
        .into_iter()
        .map(checked);
    let definitions = definitions
        .filter_map(|found| found.map_err(|error| errors.push(error)).ok())
        .collect();
    let reductions = Reductions::all_in(text).into_iter();
    let reductions = reductions
        .filter_map(|found| found.map_err(|error| errors.push(error)).ok())
        .collect();
    match errors.is_empty() {
        true => Ok((definitions, reductions)),
        false => Err(errors),
    }
}

/// A slip in `--output` must not cost anyone their source.
fn check_replaceable(path: &Path) -> Result<()> {
    let is_plugin = || fs::read(path).is_ok_and(|bytes| bytes.starts_with(MAGIC));
    let is_free = fs::metadata(path).map_or(true, |found| {
        found.is_file() && (found.size() == 0 || is_plugin())
    });
    ensure!(is_free, "{} exists, and is not a plugin", path.display());
    Ok(())
}

/// A job that starts meanwhile finds the old file or the new.
fn replace(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let path = std::path::absolute(path)?;
    let mut file = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(path.parent().unwrap_or(&path))?;
    file.write_all(bytes)?;
    file.persist(&path)?;
    Ok(())
}
