//! What only `roundel_torch` needs: its rendezvous, and sends with tags.

pub mod handshake;
mod header;
pub mod mailbox;
mod matching;

use pyo3::PyErr;

pyo3::import_exception!(roundel_torch._error, RoundelError);

fn raise(error: roundel::Error) -> PyErr {
    RoundelError::new_err(crate::error::arguments(&error))
}
