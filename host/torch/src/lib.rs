//! What the Python package calls. Buffers are addresses, which it keeps valid until their calls have ended.

mod handshake;
mod header;
mod mailbox;
mod matching;
mod rank;

use std::time::Duration;

use pyo3::prelude::*;
use roundel::{Config, Error};
use roundel_foreign::{lock, log};

pyo3::import_exception!(roundel_torch._error, RoundelError);

fn raise(error: Error) -> PyErr {
    RoundelError::new_err((
        error.to_string(),
        format!("{:?}", error.kind()),
        error.culprit(),
    ))
}

fn config(timeout: Duration) -> Config {
    log::start();
    Config::new().timeout(timeout)
}

#[pyfunction]
fn unique_id() -> PyResult<Vec<u8>> {
    log::start();
    Ok(Config::new().fresh_id().map_err(raise)?.to_bytes().to_vec())
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        handshake::Handshake, handshake::respond, mailbox::Mailbox, rank::Rank, unique_id,
    };
}
