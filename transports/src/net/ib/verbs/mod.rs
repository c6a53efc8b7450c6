//! The transport over libibverbs.

mod bindings;
mod completions;
mod device;
mod ends;
mod events;
mod pair;
mod ports;
mod prepared;
mod registered;
#[cfg(test)]
mod tests;

use std::io;

pub(crate) use ports::Verbs;
pub(crate) use prepared::Prepared;

/// For `map_err`.
fn cannot(action: &str) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::other(format!("cannot {action}: {error}"))
}

/// For the verbs that return an error number.
fn check(action: &str, status: i32) -> io::Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(cannot(action)(io::Error::from_raw_os_error(status.abs()))),
    }
}
