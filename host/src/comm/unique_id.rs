//! The id by which ranks in different processes find each other.

use std::fmt;
use std::str::FromStr;

use roundel_transports::{JobId, default_address};

use crate::{Config, Error, Result};

/// Names one communicator. Make it on any rank, and hand it to the others as bytes or text.
///
/// It holds the job's secret, so pass it by a pipe or the environment, not on a command line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct UniqueId(pub(crate) JobId);

impl UniqueId {
    /// A fresh id for ranks on any machines. This process must live until they have joined, since they find each
    /// other through a port of its own, which its first id opens.
    ///
    /// If `ROUNDEL_COMM_ID` or `NCCL_COMM_ID` is set, every rank that calls this gets an id for that address instead.
    pub fn new() -> Result<Self> {
        Config::new().unique_id()
    }

    /// A fresh id for ranks on this machine. Neither it nor they open any port.
    pub fn local() -> Result<Self> {
        JobId::local().map(Self).map_err(Error::from_fault)
    }

    /// Its bytes.
    pub fn to_bytes(&self) -> [u8; 128] {
        self.0.to_bytes()
    }

    /// The id that gave these bytes.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        JobId::from_bytes(bytes)
            .map(Self)
            .map_err(Error::from_fault)
    }
}

impl Config {
    /// [`UniqueId::new`], on the interface that these settings choose.
    pub fn unique_id(&self) -> Result<UniqueId> {
        UniqueId::fixed(&self.options()?)?.map_or_else(|| self.fresh_id(), Ok)
    }

    /// The same whatever `ROUNDEL_COMM_ID` says, for a caller that hands it round.
    #[doc(hidden)]
    pub fn fresh_id(&self) -> Result<UniqueId> {
        let id = default_address(&self.options()?).and_then(JobId::reachable_at);
        id.map(UniqueId).map_err(Error::from_fault)
    }
}

impl fmt::Display for UniqueId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.to_text())
    }
}

impl FromStr for UniqueId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        JobId::from_text(text).map(Self).map_err(Error::from_fault)
    }
}
