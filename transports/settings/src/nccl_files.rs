//! NCCL's configuration files, in which a cluster's image sets variables for every job.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use crate::nccl::PREFIX;
use crate::text;

const MOST_BYTES: u64 = 1 << 20;

/// The `NCCL_` variables that the user's file and the machine's set.
#[derive(Debug, Default)]
pub struct NcclFiles {
    /// Each with the file that sets it.
    values: BTreeMap<String, (String, PathBuf)>,
    /// One for each file that is there, or was named, and cannot be used.
    pub warnings: Vec<String>,
}

impl NcclFiles {
    /// Those of this process, which it reads once.
    pub fn real() -> &'static Self {
        static FILES: LazyLock<NcclFiles> = LazyLock::new(|| {
            let named = env::var("NCCL_CONF_FILE").unwrap_or_default();
            let own = match crate::value::tidy(&named) {
                "" => env::home_dir()
                    .map(|home| home.join(".nccl.conf"))
                    .filter(|path| path.exists()),
                named => Some(named.into()),
            };
            let machine = Some(PathBuf::from("/etc/nccl.conf")).filter(|path| path.exists());
            NcclFiles::read(own.iter().chain(&machine).map(PathBuf::as_path))
        });
        &FILES
    }

    /// As in NCCL, the first line to set a variable wins.
    fn read<'a>(paths: impl IntoIterator<Item = &'a Path>) -> Self {
        let mut files = Self::default();
        for path in paths {
            let text =
                text::read_at_most(path, MOST_BYTES).and_then(|bytes| match bytes.len() as u64 {
                    ..=MOST_BYTES => text::decode(&bytes),
                    _ => Err(format!("it is larger than {} MiB", MOST_BYTES >> 20)),
                });
            let text = text.unwrap_or_else(|why| {
                let warning = format!(
                    "NCCL's configuration file {} is ignored, since {why}",
                    path.display()
                );
                files.warnings.push(warning);
                String::new()
            });
            for (name, value) in text.lines().filter_map(assignment) {
                (files.values.entry(name.into())).or_insert_with(|| (value.into(), path.into()));
            }
        }
        files
    }

    pub(crate) fn value(&self, name: &str) -> Option<String> {
        self.values.get(name).map(|(value, _)| value.clone())
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &String> {
        self.values.keys()
    }

    /// The file that gives a variable its value, unless the environment does.
    pub fn source(&self, name: &str) -> Option<&Path> {
        let (_, path) = self.values.get(name)?;
        env::var_os(name).is_none().then_some(path)
    }
}

/// People also write these files as they would a shell's, with `export` and with remarks after the values.
fn assignment(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.split_once('=')?;
    let name = name.trim().trim_start_matches("export ").trim_start();
    let value = [" #", "\t#"].iter().fold(value, |value, mark| {
        value.split(mark).next().unwrap_or(value)
    });
    name.starts_with(PREFIX).then_some((name, value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_file_and_line_win_however_they_were_saved() {
        let folder = tempfile::tempdir().unwrap();
        let [own, machine, missing] =
            ["own", "machine", "missing"].map(|name| folder.path().join(name));
        let saved = "\u{feff}NCCL_IB_TC=106 # lossless\r\n#NCCL_IB_SL=9\r\n\r\n export NCCL_IB_HCA ==mlx5_0\r\nNCCL_IB_TC=1";
        std::fs::write(
            &own,
            Vec::from_iter(saved.encode_utf16().flat_map(u16::to_le_bytes)),
        )
        .unwrap();
        std::fs::write(
            &machine,
            "NCCL_IB_TC=2\nNCCL_IB_SL=3\nPATH=/x\nNCCL_DEBUG\n",
        )
        .unwrap();
        let files = NcclFiles::read([&*missing, &own, &machine]);
        let found = Vec::from_iter(
            files
                .names()
                .map(|name| format!("{name}={}", files.value(name).unwrap())),
        );
        assert_eq!(
            found,
            ["NCCL_IB_HCA==mlx5_0", "NCCL_IB_SL=3", "NCCL_IB_TC=106"]
        );
        assert!(
            matches!(&files.warnings[..], [only] if only.contains("missing is ignored, since it cannot be read"))
        );
    }
}
