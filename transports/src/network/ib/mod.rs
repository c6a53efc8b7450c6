//! InfiniBand and RoCE. `docs/infiniband.md` describes the protocol.

#[cfg(not(feature = "ib"))]
mod absent;
#[cfg(any(feature = "ib", test))]
mod address;
#[cfg(any(feature = "ib", test))]
mod flow;
#[cfg(any(feature = "ib", test))]
mod greeting;
#[cfg(feature = "ib")]
mod verbs;

use serde::{Deserialize, Serialize};

#[cfg(not(feature = "ib"))]
pub(crate) use absent::{Prepared, Verbs};
#[cfg(feature = "ib")]
pub(crate) use verbs::{Prepared, Verbs};

/// An active port, as other ranks hear of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    /// Its device, such as `mlx5_0`.
    pub device: String,
    /// Counted from 1.
    pub number: u8,
    /// It reaches only ports on the same.
    pub fabric: Fabric,
}

/// The earlier is the likelier to be meant for a job's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Fabric {
    InfiniBand,
    RoceV4,
    RoceV6,
    /// IPv6 too, as a port has before it is given any address.
    RoceLinkLocal,
}

/// The ports that a rank would use, or why there are none.
pub fn usable_ports(options: &crate::Options) -> Result<Vec<Port>, String> {
    Verbs::open(options).map(|verbs| verbs.ports())
}

/// How one end of a connection works.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "ib"), allow(dead_code))]
pub(crate) struct Terms {
    /// An index into [`Verbs::ports`].
    pub port: usize,
    pub is_sender: bool,
    /// The logical channels that its steps take in turn. Both ends have the same.
    pub lanes: usize,
    /// Whether a loop-back read must end before the kernel is shown what has arrived.
    pub flushes: bool,
}
