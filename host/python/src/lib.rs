//! The native module of the `roundel` package. `python/roundel/_native.pyi` documents it.

mod array;
mod blocking;
mod calls;
mod communicator;
mod error;
mod group;
mod names;
mod options;
mod request;
mod streams;
mod torch;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        array::View, array::shared::SharedArray, communicator::Communicator, communicator::Plan,
        communicator::Registration, communicator::unique_id, group::Group, group::is_open,
        request::Epilogue, streams::Overlap, torch::handshake::Handshake,
        torch::handshake::respond, torch::mailbox::Mailbox,
    };
}
