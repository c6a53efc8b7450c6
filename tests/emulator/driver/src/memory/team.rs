//! A multicast object's devices and their bindings, which processes share as a log of changes.
//!
//! It takes no lock, since a process that was stopped while holding one would hold up the others, as no real driver
//! lets it. The system orders the appends, and every process replays them alike, refusing the same ones.

use std::fs::File;
use std::io::{Seek, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{OFlags, fcntl_setfl};
use serde::{Deserialize, Serialize};

use super::shareable::{Descriptor, Label, host_refused};
use crate::error::{Result, bail, ensure};

#[derive(Deserialize, Serialize)]
pub(super) struct Binding {
    pub physical: u32,
    /// Its place in the object.
    pub range: Range<usize>,
    pub memory: Label,
    pub memory_offset: usize,
    pub binder: Descriptor,
}

/// One line of the log, as JSON. Devices are physical, since processes number them differently.
#[derive(Deserialize, Serialize)]
pub(super) enum Change {
    Add { physical: u32 },
    Bind(Binding),
    Unbind { physical: u32, range: Range<usize> },
    Leave { process: u32 },
}

pub(super) struct Team {
    pub members: Vec<u32>,
    pub bindings: Vec<Binding>,
    devices: usize,
    /// It is opened for this process alone, so its position is where this process last appended.
    log: File,
    replayed: u64,
}

impl Team {
    pub(super) fn new(devices: usize, log: File) -> Result<Self> {
        fcntl_setfl(&log, OFlags::APPEND).map_err(host_refused)?;
        Ok(Self {
            members: Vec::new(),
            bindings: Vec::new(),
            devices,
            log,
            replayed: 0,
        })
    }

    /// Takes in what other processes have changed.
    pub(super) fn catch_up(&mut self) -> Result {
        let end = self.log.metadata().map_err(host_refused)?.len();
        self.replay(end).map(drop)
    }

    pub(super) fn change(&mut self, change: &Change) -> Result {
        let json = serde_json::to_string(change).map_err(host_refused)?;
        // The first line feed ends whatever a killed process left half written.
        (self.log.write_all(format!("\n{json}\n").as_bytes())).map_err(host_refused)?;
        let end = self.log.stream_position().map_err(host_refused)?;
        self.replay(end)?
    }

    /// Applies the whole lines before `end`, and returns what came of the last.
    fn replay(&mut self, end: u64) -> Result<Result> {
        let mut text = vec![0; (end - self.replayed) as usize];
        (self.log.read_exact_at(&mut text, self.replayed)).map_err(host_refused)?;
        let mut outcome = Ok(());
        let lines = text.split_inclusive(|&byte| byte == b'\n');
        for line in lines.filter(|line| line.ends_with(b"\n")) {
            self.replayed += line.len() as u64;
            if let Ok(change) = serde_json::from_slice(line) {
                outcome = self.apply(change);
            }
        }
        Ok(outcome)
    }

    fn apply(&mut self, change: Change) -> Result {
        match change {
            Change::Add { physical } => {
                ensure!(
                    !self.members.contains(&physical),
                    INVALID_VALUE,
                    "GPU {physical} has already been added"
                );
                ensure!(
                    self.members.len() < self.devices,
                    INVALID_VALUE,
                    "the team already has its {} devices",
                    self.devices
                );
                self.members.push(physical);
                // Sums must not depend on which rank came first, or a seed would not repeat them.
                self.members.sort_unstable();
            }
            Change::Bind(new) => {
                let (physical, range) = (new.physical, &new.range);
                let overlaps = |it: &Binding| {
                    it.physical == physical
                        && it.range.start < range.end
                        && range.start < it.range.end
                };
                ensure!(
                    !self.bindings.iter().any(overlaps),
                    INVALID_VALUE,
                    "GPU {physical} already has memory bound there"
                );
                self.bindings.push(new);
            }
            Change::Unbind { physical, range } => {
                let matches = |it: &Binding| it.physical == physical && it.range == range;
                let Some(index) = self.bindings.iter().position(matches) else {
                    bail!(
                        INVALID_VALUE,
                        "GPU {physical} has no binding of exactly {} bytes at offset {}",
                        range.len(),
                        range.start
                    );
                };
                self.bindings.swap_remove(index);
            }
            Change::Leave { process } => self.bindings.retain(|it| it.binder.process != process),
        }
        Ok(())
    }
}
