//! Kernel source to PTX: from the cache where possible, and otherwise compiled in parallel.

use std::collections::BTreeSet;
use std::hash::Hash;
use std::num::NonZero;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{env, fs, panic, thread};

use nvptx_builder::{Compiler, Library, Target};
use xxhash_rust::xxh3::Xxh3;

use super::Error;
use super::cache::{Cache, Ptx};
use crate::kernels::max_threads;

/// The path and text of each file of the device crate that the GPU needs.
const DEVICE_SOURCES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/device_sources.rs"));

const MAX_CACHE_BYTES: u64 = 256 << 20;

/// Stands for the device crate's code and the generator's, and so for what kernels and the host agree on.
pub fn device_hash() -> u64 {
    let mut hash = Xxh3::new();
    for (name, text) in DEVICE_SOURCES {
        hash.update(name.as_bytes());
        hash.update(text.as_bytes());
    }
    hash.update(
        concat!(
            include_str!("../kernels.rs"),
            include_str!("../schedule.rs")
        )
        .as_bytes(),
    );
    hash.digest()
}

pub(super) struct Compilation<'a> {
    /// The collective's name, for errors.
    pub name: &'a str,
    pub source: &'a str,
    pub target: Target,
    /// Whether it is a user's code, which uses nothing of the device crate, and whose loops are to be unrolled.
    pub is_unit: bool,
}

pub(super) struct Pipeline {
    compiler: Compiler,
    cache: Cache,
    /// Has been fed the part of the key that all compilations share.
    shared_key: Xxh3,
}

impl Pipeline {
    /// Writes to `fallback_dir` if `cache_dir` is absent or read-only.
    pub(super) fn new(cache_dir: Option<&Path>, fallback_dir: &Path) -> Result<Self, Error> {
        let cache_dir = cache_dir.unwrap_or(fallback_dir);
        let compiler = Compiler::find(cache_dir)?;
        let mut shared_key = Xxh3::new();
        (compiler.fingerprint(), DEVICE_SOURCES).hash(&mut shared_key);
        let (compiler, cache) = match Cache::open(cache_dir) {
            Ok(cache) => (compiler, cache),
            Err(_) => (
                compiler.building_core_in(fallback_dir),
                Cache::open(fallback_dir).map_err(Error::at(fallback_dir))?,
            ),
        };
        Ok(Self {
            compiler,
            cache,
            shared_key,
        })
    }

    pub(super) fn has(&self, source: &str, target: Target) -> bool {
        self.cache.has(self.key(source, target))
    }

    /// Returns each compilation's normalised PTX, in order.
    pub(super) fn run(&self, compilations: &[Compilation]) -> Result<Vec<Ptx>, Error> {
        let mut results = in_parallel(compilations, |compilation| {
            Ok(self
                .cache
                .load(self.key(compilation.source, compilation.target)))
        })?;
        let mut misses: Vec<_> = (0..compilations.len())
            .filter(|&index| results[index].is_none())
            .collect();
        if !misses.is_empty() {
            // Long compilations first, so that none is left running alone at the end.
            misses.sort_by_key(|&index| std::cmp::Reverse(compilations[index].source.len()));
            let targets: BTreeSet<_> = misses
                .iter()
                .filter(|&&index| !compilations[index].is_unit)
                .map(|&index| compilations[index].target)
                .collect();
            let devices = self.compile_device(&Vec::from_iter(targets))?;
            let compiled = in_parallel(&misses, |&index| {
                self.compile_kernels(&compilations[index], &devices)
            })?;
            for (index, ptx) in misses.into_iter().zip(compiled) {
                results[index] = Some(ptx);
            }
            self.cache.trim(MAX_CACHE_BYTES);
        }
        Ok(results.into_iter().flatten().collect())
    }

    fn key(&self, source: &str, target: Target) -> u128 {
        let mut key = self.shared_key.clone();
        (source, target).hash(&mut key);
        key.digest128()
    }

    fn compile_device(&self, targets: &[Target]) -> Result<Vec<(Target, Library)>, Error> {
        let dir = tempfile::tempdir().map_err(Error::at(&env::temp_dir()))?;
        for (name, text) in DEVICE_SOURCES {
            let path = dir.path().join(name);
            fs::create_dir_all(path.parent().unwrap_or(dir.path()))
                .and_then(|()| fs::write(&path, text))
                .map_err(Error::at(&path))?;
        }
        let root = dir.path().join("lib.rs");
        in_parallel(targets, |&target| {
            Ok((
                target,
                self.compiler.library("roundel_device", &root, target)?,
            ))
        })
    }

    fn compile_kernels(
        &self,
        compilation: &Compilation,
        devices: &[(Target, Library)],
    ) -> Result<Ptx, Error> {
        let &Compilation {
            name,
            source,
            target,
            is_unit,
        } = compilation;
        let compiler = match is_unit {
            true => &self.compiler.clone().unrolling(),
            false => &self.compiler,
        };
        let device = devices.iter().filter(|(built_for, _)| *built_for == target);
        let libraries: Vec<_> = device.map(|(_, library)| library).collect();
        let raw = compiler
            .kernels(source, &libraries, target, max_threads)
            .map_err(|cause| Error::Kernels {
                name: name.to_owned(),
                target,
                cause,
            })?;
        let ptx = Ptx::new(nvptx_builder::normalise(&raw));
        self.cache.store(self.key(source, target), &ptx);
        Ok(ptx)
    }
}

/// Maps `items` on as many threads as cargo allows, and starts nothing new after a failure.
fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R, Error> + Sync,
) -> Result<Vec<R>, Error> {
    let allowed = env::var("NUM_JOBS")
        .ok()
        .and_then(|compilations| compilations.parse().ok());
    let threads = allowed
        .or_else(|| thread::available_parallelism().ok())
        .map_or(1, NonZero::get);
    let next = AtomicUsize::new(0);
    let worker = || {
        let mut done = Vec::new();
        loop {
            let index = next.fetch_add(1, Relaxed);
            let Some(item) = items.get(index) else {
                return done;
            };
            done.push((
                index,
                work(item).inspect_err(|_| next.store(items.len(), Relaxed)),
            ));
        }
    };
    let mut done: Vec<_> = thread::scope(|scope| {
        let workers: Vec<_> = (0..threads.min(items.len()))
            .map(|_| scope.spawn(worker))
            .collect();
        let joined = workers.into_iter().map(|worker| worker.join());
        joined
            .flat_map(|done| done.unwrap_or_else(|payload| panic::resume_unwind(payload)))
            .collect()
    });
    done.sort_by_key(|&(index, _)| index);
    done.into_iter().map(|(_, result)| result).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parallel_work_keeps_its_order_and_its_first_error() {
        let items: Vec<u32> = (0..1000).collect();
        assert_eq!(in_parallel(&items, |&item| Ok(item)).unwrap(), items);

        let fail_from_500 = |&item: &u32| match item {
            ..500 => Ok(()),
            _ => Err(Error::Setting(item.to_string())),
        };
        assert_eq!(
            in_parallel(&items, fail_from_500).unwrap_err().to_string(),
            "500"
        );
    }
}
