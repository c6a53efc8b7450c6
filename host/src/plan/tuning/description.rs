//! A cluster's nodes, links and rates, as a file gives them.

use roundel_transports::Members;
use serde::{Deserialize, Serialize};

use crate::Transport;
use crate::plan::BackendKind;
use crate::plan::rates::{ByProtocol, Local, Rates, Wire, Worker};
use crate::plan::stored::by_name;
use crate::plan::topology::Topology;

/// As many as a pass can have chunks.
pub(crate) const MOST_RANKS: usize = 4096;
const MOST_NICS: usize = 64;
/// Keeps every sum and quotient of rates finite.
const LARGEST_FIGURE: f64 = 1e12;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Description {
    /// Only where it has a file to itself.
    pub(crate) format_version: Option<u64>,
    #[serde(with = "by_name")]
    pub backend: BackendKind,
    pub nodes: usize,
    pub ranks_per_node: usize,
    pub worker: Worker,
    /// Each is needed only if some ranks use it.
    pub local: Option<Local>,
    pub network: Option<Wire>,
}

impl Description {
    /// A real job's, with the assumed rates. Where its links differ, the worst count.
    pub(crate) fn of(members: &Members, topology: &Topology) -> Self {
        let (settings, ranks) = (members.settings(), topology.ranks());
        let pairs = topology
            .layout(0)
            .ring()
            .windows(2)
            .map(|pair| [pair[0], pair[1]]);
        let paths = Vec::from_iter(
            pairs
                .filter(|&pair| !topology.is_far(pair))
                .map(|[a, b]| members.path(a, b)),
        );
        let (backend, coherent) = (
            BackendKind::of(settings),
            paths.iter().all(|path| path.is_coherent),
        );
        let assumed = Rates::assumed(
            backend,
            coherent,
            members.network().unwrap_or(Transport::Socket),
        );
        let mut sizes = vec![0; ranks];
        (0..ranks).for_each(|rank| sizes[topology.island(rank)] += 1);
        let is_all_p2p = paths.iter().all(|path| path.transport == Transport::P2p);
        Self {
            format_version: None,
            backend,
            nodes: sizes.iter().filter(|&&size| size > 0).count(),
            ranks_per_node: sizes.into_iter().max().unwrap_or(1),
            worker: assumed.worker,
            local: (!paths.is_empty()).then_some(Local {
                transport: if is_all_p2p {
                    Transport::P2p
                } else {
                    Transport::Shm
                },
                direct: settings.direct && paths.iter().all(|path| path.allows_direct()),
                ..assumed.local
            }),
            network: members.network().map(|transport| Wire {
                nics: members.nic_counts(transport)[1].min(MOST_NICS),
                ..assumed.network
            }),
        }
    }

    pub(crate) fn rates(&self) -> Rates {
        let assumed = Rates::assumed(self.backend, true, Transport::Socket);
        Rates {
            backend: self.backend,
            worker: self.worker,
            local: self.local.unwrap_or(assumed.local),
            network: self.network.unwrap_or(assumed.network),
        }
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        let Rates {
            worker,
            local,
            network,
            ..
        } = self.rates();
        let each =
            |name, ByProtocol { simple, ll, ll128 }| [simple, ll, ll128].map(|value| (name, value));
        let amounts = [
            ("worker.call_us", worker.call_us),
            ("worker.direct_call_us", worker.direct_call_us),
            ("network.message_us", network.message_us),
            ("network.burst_bytes", network.burst_bytes),
        ];
        let by_protocol = [
            each("worker.slice_us", worker.slice_us),
            each("local.latency_us", local.latency_us),
            each("network.latency_us", network.latency_us),
        ];
        let mut amounts = amounts.iter().chain(by_protocol.as_flattened());
        if let Some((name, value)) =
            amounts.find(|(_, value)| !(0.0..=LARGEST_FIGURE).contains(value))
        {
            return Err(format!(
                "{name} is {value}, but must be from 0 to {LARGEST_FIGURE:e}"
            ));
        }
        let speeds = [
            ("worker.own_gb_per_s", worker.own_gb_per_s),
            ("worker.direct_gb_per_s", worker.direct_gb_per_s),
            ("local.gb_per_s", local.gb_per_s),
            ("network.gb_per_s", network.gb_per_s),
            ("network.host_gb_per_s", network.host_gb_per_s),
        ];
        let mut speeds = speeds
            .into_iter()
            .chain(each("worker.fifo_gb_per_s", worker.fifo_gb_per_s));
        if let Some((name, value)) =
            speeds.find(|(_, value)| !(1.0 / LARGEST_FIGURE..=f64::INFINITY).contains(value))
        {
            return Err(format!("{name} is {value}, but must be above 0"));
        }
        let counts = [
            ("nodes", self.nodes, MOST_RANKS),
            ("ranks_per_node", self.ranks_per_node, MOST_RANKS),
            ("network.nics", network.nics, MOST_NICS),
        ];
        if let Some((name, count, most)) = counts
            .into_iter()
            .find(|(_, count, most)| !(1..=*most).contains(count))
        {
            return Err(format!("{name} is {count}, but must be from 1 to {most}"));
        }
        Err(match network.transport {
            _ if local.transport.is_network() => "local.transport must be P2P or SHM",
            Transport::P2p | Transport::Shm => "network.transport must be Socket or IB",
            Transport::Socket if network.nics > 1 => {
                "network.nics must be 1 with sockets, which use one interface"
            }
            _ => return Ok(()),
        }
        .into())
    }
}
