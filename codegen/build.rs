//! Embeds the device crate's GPU sources, so that an installed binary can still compile kernels.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let root = Path::new(roundel_device::SOURCE_DIR);
    println!("cargo::rerun-if-changed={}", root.display());

    let mut files = Vec::new();
    collect(root, &mut files).map_err(|error| {
        let root = root.display();
        io::Error::other(format!(
            "cannot read {root}: {error}; if the checkout has moved, run `cargo clean`"
        ))
    })?;
    files.sort();
    let mut table = String::from("&[\n");
    let mut stage = String::new();
    for file in &files {
        let name = file.strip_prefix(root).map_err(io::Error::other)?;
        // Leaving these out keeps cached PTX valid when only a stage's code, the CPU's or a test changes.
        if name
            .parent()
            .is_some_and(|folder| folder.ends_with("stage"))
        {
            stage += &module(name, &fs::read_to_string(file)?);
        } else if !name.starts_with("arch/cpu") && !name.ends_with("tests.rs") {
            table += &format!("({name:?}, include_str!({file:?})),\n");
        }
    }
    let out_dir = env::var("OUT_DIR").map_err(io::Error::other)?;
    fs::copy(
        root.join("custom.rs"),
        Path::new(&out_dir).join("custom.rs"),
    )?;
    fs::write(Path::new(&out_dir).join("stage.rs"), stage)?;
    fs::write(Path::new(&out_dir).join("device_sources.rs"), table + "]\n")
}

/// A file as a module of a stage's own crate, where those of `stage/` and `arch/nvptx/stage/` are siblings.
fn module(name: &Path, text: &str) -> String {
    match name.file_stem().unwrap_or_default().to_string_lossy() {
        stem if stem == "mod" => String::new(),
        stem => format!("pub mod {stem} {{\n{text}}}\n"),
    }
}

fn collect(folder: &Path, files: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            collect(&path, files)?;
        } else if path.is_file() && path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    Ok(())
}
