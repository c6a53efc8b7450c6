//! Where a rank runs, and how it describes that to the others.

use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, OnceLock};

use crate::config::Options;
use crate::config::id::{derived, random};
use crate::fault::Fault;
use crate::job::member::{Gpu, Member, ProcessToken};
use crate::local::memory::{HostMemory, Memory};
use crate::net::Network;

/// Where a rank runs.
#[derive(Clone, Debug)]
pub struct LocalDevice {
    /// `None` on the CPU backend.
    pub gpu: Option<Gpu>,
    /// Where its connections lie.
    pub memory: Arc<dyn Memory>,
}

impl LocalDevice {
    /// On the CPU.
    pub fn host() -> Self {
        Self {
            gpu: None,
            memory: Arc::new(HostMemory),
        }
    }

    pub(crate) fn member(
        &self,
        options: &Options,
        network: &Network,
        socket: usize,
        address: Option<SocketAddr>,
    ) -> Result<Member, Fault> {
        let host = || {
            rustix::system::uname()
                .nodename()
                .to_string_lossy()
                .into_owned()
        };
        Ok(Member {
            process: process_token()?,
            machine: machine_token(&host()),
            ipc: ipc_token(),
            interfaces: Vec::new(),
            name: options.node.clone().unwrap_or_else(host),
            is_labelled: options.node.is_some(),
            socket,
            address,
            nics: network.nics(),
            gpu: self.gpu.clone(),
            location: network.location.clone(),
        })
    }
}

fn process_token() -> Result<ProcessToken, Fault> {
    static SEED: OnceLock<u128> = OnceLock::new();
    let fresh = random()?;
    // A forked child inherits the seed, but not the process id.
    Ok(SEED.get_or_init(|| fresh) ^ u128::from(std::process::id()))
}

/// Memory is shared over abstract sockets, which reach as far as a network namespace, and only within one user.
/// A host's name says nothing of that, and stands in only where there is no `/proc`.
fn machine_token(host: &str) -> u128 {
    let boot =
        std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| host.into());
    let namespace =
        std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |namespace| namespace.ino());
    derived(0, format!("{boot} {namespace} {}", outer_user()).as_bytes())
}

/// This user's id outside its user namespace. Two containers' roots may be different users of the machine.
fn outer_user() -> u64 {
    let own = u64::from(rustix::process::geteuid().as_raw());
    let map = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    let translate = |line: &str| {
        let mut numbers = line
            .split_whitespace()
            .map(|number| number.parse::<u64>().ok());
        let [inner, outer, len] = [numbers.next()??, numbers.next()??, numbers.next()??];
        (inner..inner + len)
            .contains(&own)
            .then(|| own - inner + outer)
    };
    map.lines().find_map(translate).unwrap_or(own)
}

/// The host's memory passes between any two ranks of a node as a descriptor, but CUDA shares a GPU's through the
/// system's IPC objects too.
fn ipc_token() -> u64 {
    let namespace =
        std::fs::metadata("/proc/thread-self/ns/ipc").map_or(0, |namespace| namespace.ino());
    namespace << 32 ^ std::fs::metadata("/dev/shm").map_or(0, |folder| folder.dev())
}
