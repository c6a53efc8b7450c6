//! Warnings that people must see, whether or not their program collects logs.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::sync::Mutex;
use std::time::Duration;

use tracing::subscriber::NoSubscriber;

use super::lock;

/// Logs a warning, or writes it to the standard error if no `tracing` subscriber is installed.
pub fn warn(message: &str) {
    if tracing::dispatcher::get_default(|dispatch| dispatch.is::<NoSubscriber>()) {
        // One write, so that the lines of several ranks do not mix. `eprintln!` would panic on a closed pipe.
        let _ = io::stderr().write_all(format!("roundel: warning: {message}\n").as_bytes());
    } else {
        tracing::warn!("{message}");
    }
}

/// [`warn`], unless this process has already given the same warning.
pub fn warn_once(message: &str) {
    static GIVEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let is_new = lock(&GIVEN).insert(message.to_owned());
    if is_new {
        warn(message);
    }
}

/// When to warn of a wait: after a minute, or half the timeout, and then each time that it has doubled.
#[derive(Debug)]
pub(crate) struct Warnings(Duration);

impl Warnings {
    pub(crate) fn before(timeout: Duration) -> Self {
        Self((timeout / 2).clamp(Duration::from_nanos(1), Duration::from_secs(60)))
    }

    /// Leaves out those that were due by then.
    pub(crate) fn skip(&mut self, waited: Duration) {
        while self.due(waited).is_some() {}
    }

    /// The time that has just been passed, if one has.
    pub(crate) fn due(&mut self, waited: Duration) -> Option<Duration> {
        let due = (waited >= self.0).then_some(self.0)?;
        self.0 = due.saturating_mul(2);
        Some(due)
    }
}
