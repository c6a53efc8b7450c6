//! What a build leaves behind: the table that the macro includes, and PTX for people to read.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use nvptx_builder::Target;

use super::Error;
use super::cache::Ptx;
use super::settings::Settings;

/// One collective's PTX.
pub(super) struct Built {
    pub hash: u64,
    /// Such as `all_reduce_ring`.
    pub stem: String,
    pub ptx: Vec<(Target, Ptx)>,
}

pub(super) fn write(settings: &Settings, built: &[Built]) -> Result<(), Error> {
    let table = write_table(&settings.out_dir, built)?;
    println!("cargo::rustc-env=ROUNDEL_PTX_TABLE={}", table.display());
    write_copies(
        &profile_dir(&settings.out_dir)
            .join("ptx")
            .join(&settings.package),
        built,
    )
}

/// Writes one expression of type `&[(u64, &[(&str, &[u8])])]`: by IR hash, then by target, the compressed PTX.
fn write_table(out_dir: &Path, built: &[Built]) -> Result<PathBuf, Error> {
    const BLOBS: &str = "roundel_ptx";
    let _ = fs::remove_dir_all(out_dir.join(BLOBS));
    let mut table = String::from("&[\n");
    for Built { hash, ptx, .. } in built {
        let [a, b, c, d] = [48, 32, 16, 0].map(|shift| (hash >> shift) as u16);
        // The suffix keeps a last group such as `_0f32` from looking like one.
        table += &format!("    (0x{a:04x}_{b:04x}_{c:04x}_{d:04x}_u64, &[\n");
        for (target, ptx) in ptx {
            let blob = format!("{BLOBS}/{hash:016x}.{target}.zlib");
            write_file(&out_dir.join(&blob), &ptx.compressed)?;
            table += &format!("        (\"{target}\", include_bytes!(\"{blob}\")),\n");
        }
        table += "    ]),\n";
    }
    table += "]\n";
    let path = out_dir.join("roundel_ptx.rs");
    write_file(&path, table.as_bytes())?;
    Ok(path)
}

fn write_copies(folder: &Path, built: &[Built]) -> Result<(), Error> {
    let _ = fs::remove_dir_all(folder);
    let mut taken = HashSet::new();
    for Built { hash, stem, ptx } in built {
        // Different modules may use one name.
        let stem = if taken.insert(stem) {
            stem.clone()
        } else {
            format!("{stem}-{hash:016x}")
        };
        for (target, ptx) in ptx {
            write_file(
                &folder.join(format!("{stem}.{target}.ptx")),
                ptx.text.as_bytes(),
            )?;
        }
    }
    Ok(())
}

/// Cargo keeps `OUT_DIR` two or three levels under `<profile>/build`.
fn profile_dir(out_dir: &Path) -> &Path {
    let build = out_dir
        .ancestors()
        .skip(2)
        .take(2)
        .find(|dir| dir.ends_with("build"));
    build.and_then(Path::parent).unwrap_or(out_dir)
}

fn write_file(path: &Path, contents: &[u8]) -> Result<(), Error> {
    path.parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| fs::write(path, contents))
        .map_err(Error::at(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_replace_stale_ones_and_never_each_other() {
        let folder = tempfile::tempdir().unwrap();
        let built = |hash, stem: &str| Built {
            hash,
            stem: stem.to_owned(),
            ptx: vec![("sm_90".parse().unwrap(), Ptx::new(hash.to_string()))],
        };
        write_copies(folder.path(), &[built(1, "stale")]).unwrap();
        write_copies(folder.path(), &[built(2, "ring"), built(3, "ring")]).unwrap();

        let read = |name| fs::read_to_string(folder.path().join(name)).ok();
        assert_eq!(read("stale.sm_90.ptx"), None);
        assert_eq!(read("ring.sm_90.ptx").as_deref(), Some("2"));
        assert_eq!(
            read("ring-0000000000000003.sm_90.ptx").as_deref(),
            Some("3")
        );
    }
}
