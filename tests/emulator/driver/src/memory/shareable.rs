//! The nameless files behind physical memory and multicast objects. A descriptor of one is its shareable handle.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::process;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, ensure, error};

/// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR`.
pub(super) const DESCRIPTOR: u64 = 1;
const PREFIX: &str = "emulated ";

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
pub(super) enum Content {
    Memory { physical: u32 },
    Multicast { devices: usize },
    Pool { physical: u32 },
}

/// What never changes about a file. It is the file's name, so a stranger's file is refused without being opened.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
pub(super) struct Label {
    key: (u32, u64),
    pub content: Content,
    pub len: usize,
    pub is_shareable: bool,
}

pub(super) fn host_refused(error: impl std::fmt::Display) -> Error {
    error!(OUT_OF_MEMORY, "the host refused: {error}")
}

/// Whether a mask of handle types asks for sharing.
pub(super) fn is_shareable(handle_types: u64) -> Result<bool> {
    ensure!(
        handle_types & !DESCRIPTOR == 0,
        NOT_SUPPORTED,
        "the emulator shares only by file descriptor, not by handle types {handle_types:#x}"
    );
    Ok(handle_types != 0)
}

impl Label {
    pub(super) fn new(content: Content, len: usize, is_shareable: bool) -> Self {
        Self {
            key: (process::id(), fastrand::u64(..)),
            content,
            len,
            is_shareable,
        }
    }

    /// Tells its file from all others.
    pub(super) fn key(&self) -> u64 {
        self.key.1
    }

    pub(super) fn create_file(&self) -> Result<File> {
        let json = serde_json::to_string(self).map_err(host_refused)?;
        let file = memfd_create(format!("{PREFIX}{json}"), MemfdFlags::CLOEXEC);
        file.map(File::from).map_err(host_refused)
    }
}

/// One process's descriptor, which any process can follow through `/proc`.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct Descriptor {
    pub process: u32,
    number: i32,
}

impl Descriptor {
    pub(super) fn own(number: i32) -> Self {
        let process = process::id();
        Self { process, number }
    }

    pub(super) fn of(file: &File) -> Self {
        Self::own(file.as_raw_fd())
    }

    fn path(self) -> String {
        format!("/proc/{}/fd/{}", self.process, self.number)
    }

    /// The file's label, if it is one of ours.
    pub(super) fn label(self) -> Option<Label> {
        let target = fs::read_link(self.path()).ok()?;
        let name = target.to_str()?.strip_prefix("/memfd:")?;
        let json = name.strip_prefix(PREFIX)?.trim_end_matches(" (deleted)");
        serde_json::from_str(json).ok()
    }

    /// Opens the file afresh. A duplicate would share its position.
    pub(super) fn open(self) -> Result<File> {
        let file = File::options().read(true).write(true).open(self.path());
        file.map_err(host_refused)
    }
}

/// What this process has open, so that it has each thing once however often that is imported.
pub(super) struct Registry<T>(Mutex<Vec<(Label, Weak<T>)>>);

impl<T> Registry<T> {
    pub(super) const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    pub(super) fn find_or(&self, label: Label, open: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|(_, thing)| thing.strong_count() > 0);
        let known = all.iter().find(|(other, _)| *other == label);
        if let Some(thing) = known.and_then(|(_, thing)| thing.upgrade()) {
            return Ok(thing);
        }
        let thing = Arc::new(open()?);
        all.push((label, Arc::downgrade(&thing)));
        Ok(thing)
    }
}
