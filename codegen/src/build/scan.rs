//! Finding a package's Rust files, and the paths that tell cargo when they change.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

/// Where cargo finds new crates by itself, so that a file can join the package with no edit to another.
const CARGO_FOLDERS: [&str; 4] = ["benches", "examples", "src", "tests"];

#[derive(Default)]
pub(super) struct Sources {
    /// In a fixed order.
    pub files: Vec<PathBuf>,
    /// Files and folders that cover `files`, and nothing that a build writes.
    pub watched: Vec<PathBuf>,
    /// Folders that would bring new files if they were created.
    pub absent: Vec<PathBuf>,
}

pub(super) fn package(root: &Path, out_dir: &Path) -> Sources {
    let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let mut walk = Walk {
        root,
        out_dir: real(out_dir),
        // A link to a folder above the package would lead back into it.
        visited: real(root).ancestors().map(Path::to_owned).collect(),
        sources: Sources::default(),
    };
    // The root is never watched whole: the lock file and the target folder may appear in it.
    walk.contents(root);
    let folders = CARGO_FOLDERS.iter().map(|name| root.join(name));
    Sources {
        absent: folders.filter(|folder| !folder.exists()).collect(),
        ..walk.sources
    }
}

struct Walk<'a> {
    root: &'a Path,
    out_dir: PathBuf,
    visited: HashSet<PathBuf>,
    sources: Sources,
}

impl Walk<'_> {
    /// Returns whether no folder under `folder` was skipped.
    fn contents(&mut self, folder: &Path) -> bool {
        let Ok(entries) = fs::read_dir(folder) else {
            return false;
        };
        let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
        paths.sort();
        let mut complete = true;
        for path in paths {
            if path.is_dir() {
                complete &= self.folder(&path);
            } else if path.is_file() && path.extension().is_some_and(|extension| extension == "rs")
            {
                self.sources.watched.push(path.clone());
                self.sources.files.push(path);
            }
        }
        complete
    }

    fn folder(&mut self, folder: &Path) -> bool {
        let Ok(real) = folder.canonicalize() else {
            return false;
        };
        if self.is_foreign(folder) || self.out_dir.starts_with(&real) || !self.visited.insert(real)
        {
            return false;
        }
        let watched_before = self.sources.watched.len();
        let complete = self.contents(folder);
        let holds_rust = self.sources.watched.len() > watched_before;
        // Watching the folder catches new files too, but cargo would also look into whatever was skipped.
        if complete
            && (holds_rust
                || CARGO_FOLDERS
                    .iter()
                    .any(|name| folder == self.root.join(name)))
        {
            self.sources.watched.truncate(watched_before);
            self.sources.watched.push(folder.to_owned());
        }
        complete
    }

    /// Whether the folder is hidden, another package, or a build's output.
    fn is_foreign(&self, folder: &Path) -> bool {
        folder
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
            || folder == self.root.join("target")
            || ["Cargo.toml", "CACHEDIR.TAG"]
                .iter()
                .any(|marker| folder.join(marker).exists())
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn only_the_packages_own_files_are_read_and_watched() {
        let outer = tempfile::tempdir().unwrap();
        let root = outer.path().join("package");
        for file in [
            "../outside.rs",
            ".git/hook.rs",
            "build.rs",
            "cli/Cargo.toml",
            "cli/main.rs",
            "collectives/ring.rs",
            "docs/notes.md",
            "examples/README.md",
            "old-output/CACHEDIR.TAG",
            "old-output/made.rs",
            "output/debug/out/made.rs",
            "src/lib.rs",
            "src/target/mod.rs",
            "target/made.rs",
            "tests/all.rs",
            "tests/fixture/Cargo.toml",
            "tests/fixture/lib.rs",
        ] {
            fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            fs::write(root.join(file), "").unwrap();
        }
        symlink(".", root.join("collectives/again")).unwrap();
        symlink("..", root.join("up")).unwrap();
        symlink("nowhere", root.join("dangling.rs")).unwrap();

        let sources = package(&root, &root.join("output/debug/out"));
        let under_root = |names: &[&str]| Vec::from_iter(names.iter().map(|name| root.join(name)));
        assert_eq!(
            sources.files,
            under_root(&[
                "build.rs",
                "collectives/ring.rs",
                "src/lib.rs",
                "src/target/mod.rs",
                "tests/all.rs"
            ])
        );
        assert_eq!(
            sources.watched,
            under_root(&[
                "build.rs",
                "collectives/ring.rs",
                "examples",
                "src",
                "tests/all.rs"
            ])
        );
        assert_eq!(sources.absent, under_root(&["benches"]));
    }
}
