//! InfiniBand and RoCE. `docs/network.md` describes the protocol.

mod address;
mod flow;
mod greeting;
mod verbs;

pub(crate) use self::verbs::{Prepared, Verbs};
use crate::topology::Port;

/// The ports that a rank would use, or why there are none.
pub fn usable_ports(options: &crate::config::Options) -> Result<Vec<Port>, String> {
    Verbs::open(options).map(|verbs| verbs.ports())
}

/// How one end of a connection works.
#[derive(Clone, Copy, Debug)]
pub(crate) struct EndParams {
    /// An index into [`Verbs::ports`].
    pub port: usize,
    pub is_sender: bool,
    /// The logical channels that its steps take in turn. Both ends have the same.
    pub lanes: usize,
    /// Whether a loop-back read must end before the kernel is shown what has arrived.
    pub flushes: bool,
}
