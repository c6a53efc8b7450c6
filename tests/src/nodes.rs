//! Network namespaces that stand in for machines.

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader};
use std::process::{Child, Command, Stdio};

/// They last until this is dropped, or its process ends. `scripts/nodes` gives their addresses.
pub struct Nodes {
    holder: Child,
    entries: Vec<String>,
}

impl Nodes {
    /// With each node's link shaped to a rate, such as `500mbit`, if one is given.
    pub fn new(count: usize, rate: Option<&str>) -> io::Result<Self> {
        Self::with_links(count, 1, rate)
    }

    /// The same, with so many links from each node.
    pub fn with_links(count: usize, links: usize, rate: Option<&str>) -> io::Result<Self> {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/nodes"));
        let mut holder = command
            .env("LINKS", links.to_string())
            .arg(count.to_string())
            .args(rate)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let lines = holder
            .stdout
            .take()
            .map(BufReader::new)
            .into_iter()
            .flat_map(BufRead::lines);
        let nodes = Self {
            entries: lines.take(count).collect::<io::Result<_>>()?,
            holder,
        };
        match nodes.entries.len() == count {
            true => Ok(nodes),
            false => Err(io::Error::other(
                "scripts/nodes could not make network namespaces",
            )),
        }
    }

    /// Runs a program on one of them.
    pub fn command(&self, node: usize, program: impl AsRef<OsStr>) -> Command {
        let mut words = self.entries[node].split(' ');
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words).arg(program);
        command
    }
}

impl Drop for Nodes {
    fn drop(&mut self) {
        // Waiting closes its input.
        drop(self.holder.wait());
    }
}
