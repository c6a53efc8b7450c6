//! Writing to streams that their readers may close, on which `println!` would panic.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};

/// Whether anybody still reads the standard output.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    Present,
    Gone,
}

/// Writes a line to the standard output.
pub fn print(line: impl Display) -> Result<Reader> {
    match writeln!(io::stdout(), "{line}") {
        Ok(()) => Ok(Reader::Present),
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(Reader::Gone),
        Err(error) => Err(error).context("cannot write to the standard output"),
    }
}

/// Writes a line to the standard error, whose own failure has nowhere to be told.
pub fn complain(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}
