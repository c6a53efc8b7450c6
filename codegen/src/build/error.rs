use std::io;
use std::path::{Path, PathBuf};

/// Why a collective was not compiled to PTX.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An environment variable is missing, has a bad value, or asks for the impossible.
    #[error("{0}")]
    Setting(String),
    /// The toolchain cannot compile for the target.
    #[error(transparent)]
    Toolchain(#[from] nvptx_builder::Error),
    /// One collective's kernels did not compile.
    #[error("collective `{name}`, for {target}: {cause}")]
    Kernels {
        /// The collective's name.
        name: String,
        /// The GPU architecture.
        target: nvptx_builder::Target,
        /// What the compiler said.
        cause: nvptx_builder::Error,
    },
    /// A user's reduction cannot run on a GPU.
    #[error("reduction `{name}` cannot run on a GPU, so change it or mark it `cpu_only`: {why}")]
    Reduction {
        /// The function's name.
        name: String,
        /// What is wrong.
        why: String,
    },
    /// A user's epilogue or codec cannot run on a GPU.
    #[error("{kind} `{name}` cannot run on a GPU, so change it or mark it `cpu_only`: {why}")]
    Stage {
        /// Which of the two it is.
        kind: &'static str,
        /// Its name.
        name: String,
        /// What is wrong.
        why: String,
    },
    /// A plugin's reduction did not compile for the CPU.
    #[error(
        "reduction `{name}` does not compile; a plugin's may use only `std`, `f16`, `bf16` and what is marked with it: {why}"
    )]
    Library {
        /// The function's name.
        name: String,
        /// What the compiler said.
        why: String,
    },
    /// A file could not be written.
    #[error("{}: {cause}", path.display())]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
}

impl Error {
    pub(super) fn at(path: &Path) -> impl FnOnce(io::Error) -> Self + use<> {
        let path = path.to_owned();
        |cause| Self::Io { path, cause }
    }
}
