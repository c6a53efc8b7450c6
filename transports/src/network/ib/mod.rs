//! InfiniBand and RoCE.

use std::io;

use serde::{Deserialize, Serialize};

use super::relay::{Relay, Staging};
use crate::options::Options;

/// An active port, as other ranks hear of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    /// Its device, such as `mlx5_0`.
    pub device: String,
    /// Counted from 1.
    pub number: u8,
    /// RoCE and InfiniBand cannot reach each other.
    pub is_roce: bool,
}

/// How one end of a connection works.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    /// An index into [`Verbs::ports`].
    pub port: usize,
    pub is_sender: bool,
    /// The logical channels that its steps take in turn. Both ends have the same.
    pub lanes: usize,
    /// Whether a loop-back read must end before the kernel is shown what has arrived.
    pub flushes: bool,
}

/// A rank's RDMA devices.
#[derive(Debug)]
pub(crate) struct Verbs {}

/// An end with its memory registered and its queue pairs made, which has not met its peer.
#[derive(Debug)]
pub(crate) struct Prepared {}

impl Verbs {
    /// Those with an active port that the options admit, or why there is none.
    pub fn open(_options: &Options) -> Result<Self, String> {
        Err("this build lacks the `ib` feature".into())
    }

    pub fn ports(&self) -> Vec<Port> {
        Vec::new()
    }

    /// Fails if the NIC cannot register the slots, as when they are a GPU's and GPUDirect is missing.
    pub fn prepare(&self, _staging: Staging, _terms: Terms) -> io::Result<Prepared> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl Prepared {
    /// What the other end must be told.
    pub fn greeting(&self) -> Vec<u8> {
        Vec::new()
    }

    /// The receiver connects first, and its greeting then travels back to the sender.
    pub fn connect(self, _greeting: &[u8]) -> io::Result<Box<dyn Relay>> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
