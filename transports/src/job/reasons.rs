//! Why two ranks have the link that they do, and whether their hardware allows a faster one.

use super::member::{Gpu, Nvlink};
use super::members::{Barrier, MOST_PEERS, Members};
use crate::config::Transport;
use crate::topology::P2pLevel;

impl Members {
    /// Why two ranks have the transport that they do.
    pub fn explain(&self, a: usize, b: usize) -> String {
        let (transport, settings) = (self.path(a, b).transport, self.settings());
        let remark = match self.nvlink(a, b) {
            Some(Nvlink::Down) => " (NVLink is down)",
            Some(Nvlink::Unconfirmed) => " (without NVML, no link counts as NVLink)",
            _ => "",
        };
        match (transport, self.level(a, b)) {
            _ if settings.transport == Some(transport) => "it was forced".into(),
            (Transport::Ib | Transport::Socket, _) if self.nodes()[a] == self.nodes()[b] => {
                "SHM is disabled".into()
            }
            (Transport::Ib, _) => "different nodes, both with RDMA ports".into(),
            (Transport::Socket, _) => format!(
                "different nodes, and {}",
                self.why_not_ib(a, b).unwrap_or_default()
            ),
            (Transport::P2p, _) if self.gpu(a).is_none() => "one process".into(),
            (Transport::P2p, P2pLevel::Local) => "one GPU".into(),
            (Transport::P2p, P2pLevel::Nvlink) => "peer access over NVLink".into(),
            (Transport::P2p, _) => format!("peer access over PCIe{remark}"),
            (Transport::Shm, level) => match self.barrier(a, b) {
                Some(barrier) => self.describe(barrier, a, b),
                None if !settings.allows_p2p => "P2P is disabled".into(),
                None if level <= settings.p2p_level => crowding(),
                None => format!(
                    "the GPUs' path is {}, and ROUNDEL_P2P_LEVEL or NCCL_P2P_LEVEL is {}{remark}",
                    level.name(),
                    settings.p2p_level.name()
                ),
            },
        }
    }

    pub(super) fn describe(&self, barrier: Barrier, a: usize, b: usize) -> String {
        match barrier {
            Barrier::Processes => "different processes of one node",
            Barrier::Contexts => "one process has different contexts on one GPU",
            Barrier::Mig => "a GPU is a MIG instance",
            Barrier::Unseen if let Some(why) = self.nvml_failure(a, b) => {
                return format!("CUDA hides a peer's GPU from a process, and {why}");
            }
            Barrier::Unseen => {
                "a process is isolated from its peer's GPU, as by a container or a cgroup"
            }
            Barrier::Containers => {
                "their containers have separate IPC namespaces or /dev/shm; share both, as `--ipc=host` does"
            }
            Barrier::NoPeerAccess => "the GPUs have no peer access",
            Barrier::NoPools => "a GPU has no memory pools that can be shared",
        }
        .into()
    }

    /// A warning, if two ranks' link is slower than their GPUs allow and the user did not ask for that. It names no
    /// rank, so that all pairs with one cause have one warning.
    pub(crate) fn shortfall(&self, a: usize, b: usize, is_level_chosen: bool) -> Option<String> {
        let (gpus, settings) = ([self.gpu(a)?, self.gpu(b)?], self.settings());
        let limit = match settings.transport {
            _ if self.nodes()[a] != self.nodes()[b] => return None,
            Some(Transport::P2p) => None,
            None if settings.allows_p2p => is_level_chosen.then_some(settings.p2p_level),
            _ => return None,
        };
        let (barrier, nvlink) = (self.barrier(a, b), self.nvlink(a, b));
        let may_have_nvlink = |gpu: &&Gpu| gpu.has_nvlink || gpu.nvml_failure.is_some();
        let best = match (barrier, nvlink) {
            (Some(Barrier::Unseen), _) if gpus.iter().all(may_have_nvlink) => P2pLevel::Nvlink,
            (_, Some(Nvlink::Down | Nvlink::Unconfirmed)) => P2pLevel::Nvlink,
            _ => self.level(a, b),
        };
        // GPUs that are known to be too far apart would go without P2P even if they could see each other.
        let is_located = |rank: usize| self.all()[rank].location.is_known();
        let is_moot = barrier == Some(Barrier::Unseen) && is_located(a) && is_located(b);
        if (limit.or(is_moot.then_some(settings.p2p_level))).is_some_and(|limit| best > limit) {
            return None;
        }
        let without_p2p = |why| format!("some of this node's GPUs go without P2P, since {why}");
        Some(match (barrier, nvlink) {
            (Some(Barrier::Mig), _) | (Some(Barrier::NoPeerAccess), Some(Nvlink::Absent)) => {
                return None;
            }
            (Some(barrier @ Barrier::Unseen), _) if self.nvml_failure(a, b).is_none() => {
                without_p2p(self.describe(barrier, a, b))
                    + "; let each process open its peers' GPUs, as `srun --gres-flags=allow-task-sharing` does"
            }
            (Some(barrier @ Barrier::NoPeerAccess), Some(Nvlink::Up)) => {
                without_p2p(self.describe(barrier, a, b)) + ", although NVLink joins them"
            }
            (Some(barrier), _) => without_p2p(self.describe(barrier, a, b)),
            (None, Some(Nvlink::Down)) => {
                "NVLink is down between some of this node's GPUs, so they use PCIe or host memory; see `nvidia-smi nvlink --status`".into()
            }
            (None, Some(Nvlink::Unconfirmed)) => format!(
                "{}, so no link counts as NVLink: GPUs go without LL128 and direct access, and perhaps without P2P",
                self.nvml_failure(a, b)?
            ),
            _ if self.path(a, b).transport == Transport::P2p => return None,
            _ if best <= settings.p2p_level => without_p2p(crowding()),
            _ => without_p2p(format!(
                "a host bridge may block their peer access; set ROUNDEL_P2P_LEVEL to SYS if it works on this machine, or to {} to silence this",
                settings.p2p_level.name()
            )),
        })
    }

    fn nvlink(&self, a: usize, b: usize) -> Option<Nvlink> {
        self.access(a, b).map(|access| access.nvlink)
    }

    fn nvml_failure(&self, a: usize, b: usize) -> Option<&str> {
        let failure = |rank| self.gpu(rank)?.nvml_failure.as_deref();
        failure(a.min(b)).or(failure(a.max(b)))
    }
}

fn crowding() -> String {
    format!("a GPU without NVSwitch can have only {MOST_PEERS} peers")
}
