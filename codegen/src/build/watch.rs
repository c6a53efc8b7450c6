//! Telling cargo when to run the build script again.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

pub(super) fn variables(names: &[&str]) {
    names
        .iter()
        .for_each(|name| println!("cargo::rerun-if-env-changed={name}"));
}

pub(super) fn existing(paths: &[PathBuf]) {
    // Cargo would misread any other name, find no such file, and rerun the script on every build.
    let readable = paths
        .iter()
        .filter_map(|path| path.to_str())
        .filter(|path| !path.contains('\n'));
    readable.for_each(|path| println!("cargo::rerun-if-changed={path}"));
}

/// Reruns the script when any of `absent` comes to exist. Each call in a script needs its own `label`.
///
/// Cargo takes a missing path as changed on every build. But within a watched folder it ignores a dangling link, and
/// notices once the link leads somewhere.
pub fn rerun_when_created(label: &str, absent: &[PathBuf]) {
    let Some(out_dir) = std::env::var_os("OUT_DIR") else {
        return;
    };
    let folder = Path::new(&out_dir).join(format!("roundel_awaited_{label}"));
    if link_all(absent, &folder).is_ok() {
        existing(&[folder]);
    }
}

fn link_all(absent: &[PathBuf], folder: &Path) -> io::Result<()> {
    let _ = fs::remove_dir_all(folder);
    fs::create_dir(folder)?;
    #[cfg(unix)]
    for (index, path) in absent.iter().enumerate().filter(|(_, path)| !path.exists()) {
        std::os::unix::fs::symlink(path, folder.join(index.to_string()))?;
    }
    // A folder made during this run would itself count as a change.
    File::open(folder)?.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(1))
}
