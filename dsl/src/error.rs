//! What the checker reports.

use crate::ir::Site;

/// Why a program is wrong.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct CheckError {
    /// The statement most likely at fault.
    pub site: Site,
    /// The number of ranks with which it fails.
    pub ranks: usize,
    /// A whole sentence, such as "with 3 ranks, rank 1's chunk 2 lacks rank 0's input".
    pub message: String,
}

/// A mistake, not yet told in which case it shows.
#[derive(Debug)]
pub(crate) struct Fault {
    pub site: Site,
    pub message: String,
}

/// Returns a [`Fault`] at a site, with a formatted message.
macro_rules! fault {
    ($site:expr, $($message:tt)+) => {
        return Err($crate::error::Fault { site: $site, message: format!($($message)+) })
    };
}
pub(crate) use fault;

/// A count with its noun, such as "1 rank" or "3 ranks".
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
