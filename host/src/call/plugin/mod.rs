//! Collectives and reductions that a program loads as it runs.

pub mod file;
mod reduction;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::{LazyLock, Mutex};

use roundel_settings::{Variables, value};
use roundel_transports::lock;

use self::file::{Contents, DEVICE_HASH};
use self::reduction::Reduction;
use super::algorithm::interpreted;
use super::custom::Custom;
use super::ptx::leak_ptx;
use crate::{Algorithm, DataType, Element, Error, Op, Ptx, Result};

const VARIABLE: &str = "ROUNDEL_PLUGINS";

/// The collectives and reductions of a file from `roundel build`. They stay loaded until the process ends.
///
/// ```no_run
/// # fn run(comm: &roundel::Communicator, flags: &mut [u32]) -> roundel::Result<()> {
/// // SAFETY: `roundel build` made this file.
/// let plugin = unsafe { roundel::Plugin::load("mine.roundel") }?;
/// for &algorithm in plugin.algorithms() {
///     comm.register(algorithm)?;
/// }
/// comm.all_reduce_in_place(flags, plugin.reduction("either")?)
/// # }
/// ```
#[derive(Clone, Copy)]
pub struct Plugin(&'static Loaded);

struct Loaded {
    path: String,
    algorithms: Vec<Algorithm>,
    /// For each of those, whether it is marked `cpu_only`.
    are_cpu_only: Vec<bool>,
    architecture: String,
    reductions: Vec<Reduction>,
}

impl Plugin {
    /// Reads a plugin, and checks its collectives.
    ///
    /// # Safety
    ///
    /// The file holds code, as a shared library does. Damage is found, but nobody may have forged it.
    pub unsafe fn load(path: impl AsRef<Path>) -> Result<Self> {
        /// By a hash of the file, so that loading one again takes no more memory.
        static LOADED: Mutex<BTreeMap<u128, Plugin>> = Mutex::new(BTreeMap::new());
        let path = path.as_ref();
        let refusal = |why| Error::invalid(format!("cannot load {}: {why}", path.display()));
        let bytes = file::read(path).map_err(refusal)?;
        let key = xxhash_rust::xxh3::xxh3_128(&bytes);
        if let Some(&known) = lock(&LOADED).get(&key) {
            return Ok(known);
        }
        let contents = Contents::decode(&bytes).map_err(refusal)?;
        // SAFETY: the caller's promise.
        let loaded =
            unsafe { Loaded::new(path.display().to_string(), contents) }.map_err(refusal)?;
        Ok(*lock(&LOADED)
            .entry(key)
            .or_insert_with(|| Self(Box::leak(Box::new(loaded)))))
    }

    /// Those that `ROUNDEL_PLUGINS` names. Every communicator has their algorithms.
    pub fn from_environment() -> Result<&'static [Self]> {
        static PLUGINS: LazyLock<Result<Vec<Plugin>>> = LazyLock::new(|| {
            let list = Variables::REAL.text(VARIABLE).unwrap_or_default();
            let paths = list
                .split(':')
                .map(value::tidy)
                .filter(|path| !path.is_empty());
            // SAFETY: whoever sets the environment chooses the process's code, as with `LD_PRELOAD`.
            let loaded = paths
                .map(|path| unsafe { Plugin::load(path) })
                .collect::<Result<_>>();
            loaded.map_err(|error| Error::invalid(format!("{VARIABLE}: {error}")))
        });
        PLUGINS.as_deref().map_err(Clone::clone)
    }

    /// Its collectives, to [register](crate::Communicator::register) or [prefer](crate::Config::prefer).
    pub fn algorithms(self) -> &'static [Algorithm] {
        &self.0.algorithms
    }

    /// Those that are meant for a backend.
    #[doc(hidden)]
    pub fn algorithms_on(self, gpus: bool) -> impl Iterator<Item = Algorithm> {
        let marked = self.0.algorithms.iter().zip(&self.0.are_cpu_only);
        marked
            .filter(move |&(_, &cpu_only)| !(gpus && cpu_only))
            .map(|(&algorithm, _)| algorithm)
    }

    /// An error of one that the variable names.
    pub(crate) fn blame(self, error: &Error) -> Error {
        Error::invalid(format!("{VARIABLE}: in {}, {error}", self.0.path))
    }

    /// The names of its reductions' functions.
    pub fn reductions(self) -> impl Iterator<Item = &'static str> {
        self.0.reductions.iter().map(|reduction| reduction.name)
    }

    /// The reduction by a function of `T`s. One of structs takes any `T` of their size.
    pub fn reduction<T: Element>(self, name: &str) -> Result<Op<T>> {
        // SAFETY: its elements have the size of `T`'s data type, and one function gave both its codes.
        self.untyped_reduction(name, T::DATA_TYPE)
            .map(|custom| unsafe { custom.0.op() })
    }

    /// [`Self::reduction`], for other languages.
    #[doc(hidden)]
    pub fn untyped_reduction(self, name: &str, data_type: DataType) -> Result<Custom> {
        let Loaded {
            path,
            architecture,
            reductions,
            ..
        } = self.0;
        let Some(reduction) = reductions.iter().find(|known| known.name == name) else {
            let known = Vec::from_iter(self.reductions()).join(", ");
            let known = if known.is_empty() { "none" } else { &known };
            return Err(Error::invalid(format!(
                "{path} has no reduction `{name}`; it has {known}"
            )));
        };
        let found = match architecture == std::env::consts::ARCH {
            true => reduction.combiner(data_type),
            false => Err(format!(
                "was built for {architecture}; run `roundel build` on that file here"
            )),
        };
        (found.map(Custom))
            .map_err(|why| Error::invalid(format!("reduction `{name}` of {path} {why}")))
    }
}

impl Loaded {
    /// # Safety
    ///
    /// `roundel build` made the contents.
    unsafe fn new(path: String, mut contents: Contents) -> Result<Self, String> {
        let is_stale = contents.device_hash != DEVICE_HASH;
        if is_stale {
            contents.ptx.clear();
        }
        let why = if is_stale {
            "another release of Roundel built"
        } else {
            "it is `cpu_only`, or has no kernels in"
        };
        let excuse =
            Some(&*format!("{why} {path}; run this release's `roundel build` on that file").leak());
        let ptx_of = |hash: u64| -> Ptx {
            let modules = contents.ptx.iter().filter(|(owner, ..)| *owner == hash);
            let mut ptx =
                leak_ptx(modules.map(|(_, target, module)| (target.clone(), module.clone())));
            ptx.excuse = excuse;
            ptx
        };
        let (mut algorithms, mut are_cpu_only) = (Vec::new(), Vec::new());
        let wrong = |error| {
            format!("a collective is wrong, as `roundel check` shows of that file: {error}")
        };
        for definition in roundel_dsl::parse::file(&contents.source).map_err(wrong)? {
            let definition = definition.map_err(wrong)?;
            let (program, report) = (&definition.program, definition.check().map_err(wrong)?);
            // SAFETY: it has just been checked, and PTX with its hash is for this release's kernels.
            let algorithm = unsafe {
                interpreted(
                    program,
                    report,
                    definition.on_request,
                    ptx_of(program.hash()),
                )
            };
            are_cpu_only.push(definition.cpu_only);
            algorithms.push(algorithm.map_err(|error| error.to_string())?);
        }
        // SAFETY: the caller's promise.
        let reduction =
            |(name, hash, library)| unsafe { Reduction::new(name, hash, ptx_of(hash), library) };
        let reductions = contents.reductions.into_iter().map(reduction).collect();
        Ok(Self {
            path,
            algorithms,
            are_cpu_only,
            architecture: contents.architecture,
            reductions,
        })
    }
}

impl fmt::Debug for Plugin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Plugin").field(&self.0.path).finish()
    }
}
