use std::io;
use std::path::{Path, PathBuf};

/// Why no PTX was produced.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The compiler has no `core` for the GPU, and no source to build it from.
    #[error(
        "Rust {version} has no `core` library for nvptx64-nvidia-cuda; \
         run `rustup target add nvptx64-nvidia-cuda`, or without rustup \
         `micromamba create -y -p {} -c conda-forge --no-deps rust-src={version}`",
        source_prefix.display()
    )]
    MissingCore {
        /// The compiler's version.
        version: String,
        /// Where the library source may be installed.
        source_prefix: PathBuf,
        /// The files looked for. The error goes away once any of them exists.
        searched: Vec<PathBuf>,
    },
    /// The name is not that of a supported GPU architecture.
    #[error("unknown PTX target `{0}`; the targets are {known}", known = crate::target::known_names())]
    UnknownTarget(String),
    /// `rustc` could not be started, or did not describe itself.
    #[error("cannot run `{}`: {reason}; compiling to PTX needs a Rust toolchain", program.display())]
    NoCompiler {
        /// The program tried.
        program: PathBuf,
        /// What went wrong.
        reason: String,
    },
    /// `rustc` rejected a crate.
    #[error("compiling `{name}` for the GPU failed ({status}):\n{diagnostics}")]
    Compile {
        /// The crate's name.
        name: String,
        /// How `rustc` ended.
        status: std::process::ExitStatus,
        /// What `rustc` printed.
        diagnostics: String,
    },
    /// The PTX calls functions that it does not define, so no driver would load it.
    #[error("the PTX calls functions that it does not define: {}", .0.join(", "))]
    Unresolved(Vec<String>),
    /// A file could not be read or written.
    #[error("{}: {cause}", path.display())]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
}

impl Error {
    pub(crate) fn at(path: &Path) -> impl FnOnce(io::Error) -> Self {
        let path = path.to_owned();
        |cause| Self::Io { path, cause }
    }
}
