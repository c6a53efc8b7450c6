//! Warnings that people must see, whether or not their program collects logs.

use std::io::{self, Write};

use tracing::subscriber::NoSubscriber;

/// Logs a warning, or writes it to the standard error if no `tracing` subscriber is installed.
pub fn warn(message: &str) {
    if tracing::dispatcher::get_default(|dispatch| dispatch.is::<NoSubscriber>()) {
        // One write, so that the lines of several ranks do not mix. `eprintln!` would panic on a closed pipe.
        let _ = io::stderr().write_all(format!("roundel: warning: {message}\n").as_bytes());
    } else {
        tracing::warn!("{message}");
    }
}
