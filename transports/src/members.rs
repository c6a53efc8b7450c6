//! Where the ranks of a communicator live, and so how each pair is linked. All ranks work it out alike.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::connection::Transport;
use crate::fault::{ErrorKind, Fault};

/// Equal for two ranks exactly when they share an address space.
pub(crate) type ProcessToken = u128;

/// What a rank tells the others of its GPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    /// Names the device in every process.
    pub device: u64,
    /// Names the context within its process.
    pub context: u64,
    /// The compute capability, such as 90.
    pub capability: u32,
    /// The architecture of the PTX that it runs.
    pub target: u32,
    /// The blocks that it is sure to hold at once.
    pub resident_blocks: u32,
    /// The other devices that it can map, each with whether all atomics work across that link.
    pub peers: Vec<(u64, bool)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub process: ProcessToken,
    pub gpu: Option<Gpu>,
}

/// How two ranks reach each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Path {
    /// Where their FIFOs lie.
    pub transport: Transport,
    /// Whether they share an address space.
    pub is_within_process: bool,
    /// Whether it has atomics and keeps 128-byte stores whole, as one GPU and NVLink do.
    pub is_coherent: bool,
}

impl Path {
    /// Whether one rank may touch the other's buffers.
    pub fn allows_direct(self) -> bool {
        self.transport == Transport::P2p && self.is_within_process && self.is_coherent
    }
}

/// Every rank's place.
#[derive(Debug, Default)]
pub struct Members {
    all: Vec<Member>,
    forced: Option<Transport>,
    process_count: usize,
    /// By rank: whether another in its process has the same GPU.
    is_crowded: Vec<bool>,
}

impl Members {
    pub(crate) fn new(all: Vec<Member>, forced: Option<Transport>) -> Result<Self, Fault> {
        let seat = |member: &Member| Some((member.process, member.gpu.as_ref()?.device));
        let mut tenants = HashMap::<_, usize>::new();
        for seat in all.iter().filter_map(seat) {
            *tenants.entry(seat).or_default() += 1;
        }
        let members = Self {
            forced,
            process_count: HashSet::<_>::from_iter(all.iter().map(|member| member.process)).len(),
            is_crowded: (all.iter())
                .map(|member| seat(member).is_some_and(|seat| tenants[&seat] > 1))
                .collect(),
            all,
        };
        if forced == Some(Transport::P2p) {
            members.check_p2p()?;
        }
        Ok(members)
    }

    fn check_p2p(&self) -> Result<(), Fault> {
        let why = if self.gpu(0).is_none() {
            (self.process_count > 1)
                .then(|| "on the CPU it needs all ranks in one process".to_owned())
        } else {
            (self.pairs().find(|&[a, b]| !self.can_map(a, b)))
                .map(|[a, b]| format!("ranks {a} and {b} cannot map each other's GPU memory"))
        };
        why.map_or(Ok(()), |why| {
            let message = format!("the P2P transport was forced, but {why}");
            Err(Fault::new(ErrorKind::InvalidArgument, message))
        })
    }

    /// How many address spaces the ranks live in.
    pub fn process_count(&self) -> usize {
        self.process_count
    }

    /// A rank's GPU; nothing on the CPU backend.
    pub fn gpu(&self, rank: usize) -> Option<&Gpu> {
        self.all[rank].gpu.as_ref()
    }

    /// Every two different ranks, once.
    pub fn pairs(&self) -> impl Iterator<Item = [usize; 2]> + use<> {
        let ranks = self.all.len();
        (0..ranks).flat_map(move |a| (a + 1..ranks).map(move |b| [a, b]))
    }

    /// The path between two ranks, which is the same both ways.
    pub fn path(&self, a: usize, b: usize) -> Path {
        let transport = self.forced.unwrap_or(if self.can_map(a, b) {
            Transport::P2p
        } else {
            Transport::Shm
        });
        let is_coherent = match self.gpu(a).zip(self.gpu(b)) {
            None => true,
            // PCIe has only some of the atomics, so a link with all of them is NVLink.
            Some((a, b)) => {
                let is_near = a.device == b.device
                    || a.peers.contains(&(b.device, true)) && b.peers.contains(&(a.device, true));
                transport == Transport::P2p && is_near
            }
        };
        Path {
            transport,
            is_within_process: self.all[a].process == self.all[b].process,
            is_coherent,
        }
    }

    fn can_map(&self, a: usize, b: usize) -> bool {
        let is_within_process = self.all[a].process == self.all[b].process;
        let Some((first, second)) = self.gpu(a).zip(self.gpu(b)) else {
            return is_within_process;
        };
        let maps = |own: &Gpu, other: &Gpu| own.peers.iter().any(|peer| peer.0 == other.device);
        let are_peers = maps(first, second) && maps(second, first);
        if is_within_process {
            return first.context == second.context || are_peers;
        }
        // Allocating memory for IPC can wait for a context's kernels, and one of those may be a rank's that waits
        // for the allocating rank. Also, only one context on a device can open a handle.
        (are_peers || first.device == second.device) && !self.is_crowded[a] && !self.is_crowded[b]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Devices 0 and 1 are joined by NVLink, 0 and 2 by PCIe, and 3 reaches nothing.
    fn member(process: ProcessToken, device: u64) -> Member {
        let peers = [
            &[(1, true), (2, false)][..],
            &[(0, true)],
            &[(0, false)],
            &[],
        ];
        let gpu = Gpu {
            device,
            context: 100 + device,
            capability: 90,
            target: 90,
            resident_blocks: 64,
            peers: peers[device as usize].to_vec(),
        };
        Member {
            process,
            gpu: Some(gpu),
        }
    }

    #[test]
    fn each_pair_gets_what_its_link_can_do() {
        use Transport::{P2p, Shm};
        // The transport, whether lines stay whole, and whether direct primitives may skip the FIFO.
        for (others, expected) in [
            (&[(0, 0)][..], (P2p, true, true)),
            (&[(0, 1)], (P2p, true, true)),
            (&[(0, 2)], (P2p, false, false)),
            (&[(0, 3)], (Shm, false, false)),
            (&[(1, 0)], (P2p, true, false)),
            (&[(1, 1)], (P2p, true, false)),
            (&[(1, 3)], (Shm, false, false)),
            (&[(1, 1), (1, 1)], (Shm, false, false)),
        ] {
            let seats = [(0, 0)].iter().chain(others);
            let all = seats.map(|&(process, device)| member(process, device));
            let members = Members::new(all.collect(), None).unwrap();
            let path = members.path(0, 1);
            let found = (path.transport, path.is_coherent, path.allows_direct());
            assert_eq!((found, members.path(1, 0)), (expected, path), "{others:?}");
        }
    }

    #[test]
    fn forcing_p2p_names_a_pair_that_cannot_have_it() {
        let all = vec![member(0, 0), member(0, 1), member(0, 2)];
        let fault = Members::new(all, Some(Transport::P2p)).unwrap_err();
        assert!(
            fault.message.contains("ranks 1 and 2 cannot map"),
            "{fault}"
        );
    }
}
