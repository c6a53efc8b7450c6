use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;
use xxhash_rust::xxh3::Xxh3;

use crate::rustc::{self, Rustc};
use crate::sysroot::Core;
use crate::{Error, Target, ptx};

/// The code that chooses flags or edits PTX, so that a change to it invalidates callers' caches.
const RECIPE: [&str; 6] = [
    include_str!("compiler.rs"),
    include_str!("normalise.rs"),
    include_str!("ptx.rs"),
    include_str!("rustc.rs"),
    include_str!("sysroot.rs"),
    include_str!("target.rs"),
];

/// LLVM's usual pipeline does all forced inlining first, and then takes the square of a kernel's length to put its
/// variables in registers. Doing that for each callee before it is inlined gives the same code in a sixth of the time.
const PASSES: &str =
    "-Cpasses=cgscc(inline<only-mandatory>,function(sroa,early-cse,simplifycfg)),lto-pre-link<O3>";

/// A Rust compiler that can produce PTX. Several threads may use it at once.
#[derive(Clone, Debug)]
pub struct Compiler {
    rustc: Rustc,
    core: Core,
    build_dir: PathBuf,
    unrolls: bool,
}

/// A crate compiled for one target, for kernels to use. Dropping it deletes its files.
#[derive(Debug)]
pub struct Library {
    name: String,
    dir: TempDir,
}

impl Compiler {
    /// Finds the compiler (`RUSTC`, or else `rustc`) and a `core` for the GPU. Compiles nothing yet.
    ///
    /// `core` is the toolchain's own if it has the target. Otherwise the first compilation builds it into
    /// `cache_dir`, from the toolchain's `rust-src` or from the prefix `cache_dir/rust-src-<version>`.
    pub fn find(cache_dir: &Path) -> Result<Self, Error> {
        let rustc = Rustc::from_env()?;
        let core = Core::find(&rustc, cache_dir)?;
        Ok(Self {
            rustc,
            core,
            build_dir: cache_dir.to_owned(),
            unrolls: false,
        })
    }

    /// Builds `core`, if it must be built, under `dir` instead of the cache folder.
    #[must_use]
    pub fn building_core_in(self, dir: &Path) -> Self {
        Self {
            build_dir: dir.to_owned(),
            ..self
        }
    }

    /// Has [`Self::kernels`] unroll even long loops of a constant count, so that the arrays they index stay in registers.
    #[must_use]
    pub fn unrolling(self) -> Self {
        Self {
            unrolls: true,
            ..self
        }
    }

    /// A hash of everything but the sources and arguments that decides the PTX, for use in a cache key.
    pub fn fingerprint(&self) -> u128 {
        let mut hasher = Xxh3::new();
        hasher.update(self.rustc.description.as_bytes());
        hasher.update(&[u8::from(self.core == Core::Installed)]);
        RECIPE
            .iter()
            .for_each(|source| hasher.update(source.as_bytes()));
        hasher.digest128()
    }

    /// Compiles the edition 2024 crate rooted at the file `root`, which may depend on `core` alone.
    pub fn library(&self, name: &str, root: &Path, target: Target) -> Result<Library, Error> {
        let dir = scratch_dir()?;
        let root = std::path::absolute(root).map_err(Error::at(root))?;
        let mut command = self.command(name, &root, target, dir.path())?;
        rustc::run(name, command.arg("--crate-type=rlib"))?;
        Ok(Library {
            name: name.to_owned(),
            dir,
        })
    }

    /// Compiles a crate of `extern "ptx-kernel"` functions to self-contained PTX.
    ///
    /// `source` is the whole crate; it or a library supplies the panic handler. Every entry is declared to run with
    /// at most the threads a block that `max_threads` gives for its name, which caps its registers so that such a block can launch.
    pub fn kernels(
        &self,
        source: &str,
        libraries: &[&Library],
        target: Target,
        max_threads: impl Fn(&str) -> u32,
    ) -> Result<String, Error> {
        let dir = scratch_dir()?;
        let command = |name: &str, source: &str| {
            let root = dir.path().join(name).with_extension("rs");
            fs::write(&root, source).map_err(Error::at(&root))?;
            let mut command = self.command(name, &root, target, dir.path())?;
            command.arg("-Clto=fat").args(
                self.unrolls
                    .then_some("-Cllvm-args=-unroll-threshold=10000"),
            );
            for library in libraries {
                command.arg("-L").arg(library.dir.path());
                command.args(["--extern", &library.name]);
            }
            Ok::<_, Error>(command)
        };

        // Linking is a step of its own, since rustc runs no link-time passes when it is given a pipeline.
        let mut compile = command("kernels", source)?;
        compile.args(["--crate-type=rlib", "-Cno-prepopulate-passes", PASSES]);
        rustc::run("kernels", &mut compile)?;

        let mut link = command("linked", "#![no_std] extern crate kernels;")?;
        // Without `link`, rustc skips LTO and leaves the libraries' functions undefined.
        link.args(["--crate-type=staticlib", "--emit=asm,link"]);
        // A GPU fetches instructions in order, and LLVM would leave a loop's cold blocks in the midst of it.
        link.arg("-Cllvm-args=-force-loop-cold-block");
        rustc::run("kernels", link.arg("-L").arg(dir.path()))?;

        let output = dir.path().join("linked.s");
        let ptx = fs::read_to_string(&output).map_err(Error::at(&output))?;
        let unresolved = ptx::external_functions(&ptx);
        if !unresolved.is_empty() {
            return Err(Error::Unresolved(unresolved));
        }
        Ok(ptx::limit_threads(&ptx, max_threads))
    }

    fn command(
        &self,
        name: &str,
        root: &Path,
        target: Target,
        out_dir: &Path,
    ) -> Result<Command, Error> {
        let mut command = self.rustc.compile(name, root, out_dir);
        command
            .args(target.rustc_flags())
            .args(root.parent().map(|folder| rustc::remap(folder, name)))
            .arg("--sysroot")
            .arg(self.core.sysroot(&self.rustc, &self.build_dir)?);
        Ok(command)
    }
}

fn scratch_dir() -> Result<TempDir, Error> {
    TempDir::with_prefix("nvptx-builder-").map_err(Error::at(&std::env::temp_dir()))
}
