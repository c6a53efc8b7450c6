//! Memory that a NIC can reach, on the host or a GPU.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use super::bindings::{ACCESS_LOCAL_WRITE, ACCESS_RELAXED_ORDERING, Mr, Owned, Sge};
use super::device::Device;
use super::ports::Nic;
use crate::local::memory::{Allocation, DmaBuf};
use crate::net::ib::greeting::Remote;
use crate::os::lock;

/// How a NIC reaches a GPU's memory. Its first connection on a GPU finds out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) enum GpuAccess {
    #[default]
    Untried,
    DmaBuf,
    /// By address, through the `nvidia-peermem` module.
    Peermem,
    /// Trying again would only use more of the GPU's memory, and perhaps wait to allocate that.
    Refused(String),
}

impl GpuAccess {
    pub(super) fn refusal(&self) -> Option<String> {
        match self {
            Self::Refused(why) => Some(why.clone()),
            _ => None,
        }
    }

    /// Tries the ways that may work, and remembers the first answer. A later failure is only for want of room, and
    /// one without `by_dma_buf` says nothing of that way.
    fn register<T>(
        &mut self,
        by_dma_buf: Option<impl FnOnce() -> io::Result<T>>,
        by_address: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        let is_probe = *self == Self::Untried && by_dma_buf.is_some();
        let first = match (&*self, by_dma_buf) {
            (Self::Refused(why), _) => return Err(io::Error::other(why.clone())),
            (Self::Peermem, _) | (_, None) => String::new(),
            (_, Some(register)) => match register() {
                Err(error) if is_probe => format!("as a dma-buf ({error}) or "),
                outcome => return outcome.inspect(|_| *self = Self::DmaBuf),
            },
        };
        let outcome = by_address().map_err(|error| {
            format!(
                "it cannot register a GPU's memory {first}by address ({error}); that takes NVIDIA's open kernel modules on \
                 Linux 5.12 or later, or else the nvidia-peermem module, and `ulimit -l` must allow it"
            )
        });
        if is_probe {
            *self = outcome
                .as_ref()
                .err()
                .cloned()
                .map_or(Self::Peermem, Self::Refused);
        }
        outcome.map_err(io::Error::other)
    }
}

#[derive(Debug)]
pub(super) struct Registered {
    // It is withdrawn from the NIC before the memory is let go.
    region: Owned<Mr>,
    memory: Allocation,
    _device: Arc<Device>,
}

impl Registered {
    /// `on_gpu` is `None` for the host's memory.
    pub(super) fn new(
        nic: &Nic,
        memory: &Allocation,
        len: usize,
        on_gpu: Option<&Result<DmaBuf, String>>,
        access: u32,
    ) -> io::Result<Self> {
        let (api, domain, address) = (nic.device.api, nic.device.domain.get(), memory.address);
        // Pinned for reading only, an untouched page would stay the shared page of zeros to the NIC.
        let strict = access | ACCESS_LOCAL_WRITE;
        // Nothing is read before its completion, so PCI may reorder the writes. A NIC that cannot ignores the flag.
        let relaxed = strict | ACCESS_RELAXED_ORDERING;
        // SAFETY: the region is new. The allocation outlives it, and no Rust reference points into that.
        let by_address = || unsafe {
            let made = match api.ibv_reg_mr_iova2 {
                Some(register) => register(domain, address as usize, len, address, relaxed),
                None => (api.ibv_reg_mr)(domain, address as usize, len, strict),
            };
            Owned::new(made, api.ibv_dereg_mr)
        };
        let by_dma_buf = |exported: &Result<DmaBuf, String>| {
            let register = api
                .ibv_reg_dmabuf_mr
                .ok_or(io::Error::other("libibverbs is too old"))?;
            let DmaBuf { file, offset } = exported.clone().map_err(io::Error::other)?;
            // SAFETY: the region is new, and the descriptor stands for the allocation, which outlives it.
            unsafe {
                let made = register(domain, offset, len, address, file.as_raw_fd(), relaxed);
                Owned::new(made, api.ibv_dereg_mr)
            }
        };
        let region = match on_gpu {
            Some(exported) => lock(&nic.device.gpu_access).register(nic.options.allows_dma_buf.then_some(|| by_dma_buf(exported)), by_address),
            None => by_address().map_err(|error| {
                io::Error::other(format!(
                    "cannot register {len} bytes: {error}; raise the limit on locked memory with `ulimit -l`"
                ))
            }),
        };
        Ok(Self {
            region: region?,
            memory: memory.clone(),
            _device: Arc::clone(&nic.device),
        })
    }

    pub(super) fn local(&self, addr: u64, len: usize) -> Sge {
        Sge {
            addr,
            length: len as u32,
            lkey: self.region.lkey,
        }
    }

    pub(super) fn remote(&self, address: u64) -> Remote {
        Remote {
            address,
            key: self.region.rkey,
        }
    }

    pub(super) fn start(&self) -> u64 {
        self.memory.address
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    /// The ways that each of three registrations tries, on a NIC where those named work.
    fn tries(working: &[&str]) -> (Vec<&'static str>, GpuAccess) {
        let (tried, mut access) = (RefCell::new(Vec::new()), GpuAccess::default());
        let attempt = |way: &'static str| {
            tried.borrow_mut().push(way);
            working
                .contains(&way)
                .then_some(())
                .ok_or(io::Error::other(format!("no {way}")))
        };
        for _ in 0..3 {
            let outcome = access.register(Some(|| attempt("dma-buf")), || attempt("peermem"));
            assert_eq!(outcome.is_ok(), !working.is_empty());
        }
        (tried.take(), access)
    }

    #[test]
    fn a_way_that_has_failed_is_not_tried_again() {
        assert_eq!(
            tries(&["dma-buf", "peermem"]),
            (vec!["dma-buf"; 3], GpuAccess::DmaBuf)
        );
        assert_eq!(
            tries(&["peermem"]),
            (
                vec!["dma-buf", "peermem", "peermem", "peermem"],
                GpuAccess::Peermem
            )
        );
        let (tried, access) = tries(&[]);
        assert_eq!(tried, ["dma-buf", "peermem"]);
        let why = access.refusal().unwrap();
        assert!(
            why.contains("(no dma-buf) or by address (no peermem)"),
            "{why}"
        );
    }

    #[test]
    fn only_a_first_try_of_both_ways_rules_a_nic_out() {
        let fail = || Err::<(), _>(io::Error::other("no room"));
        for (before, by_dma_buf) in [
            (GpuAccess::DmaBuf, Some(fail)),
            (GpuAccess::Peermem, Some(fail)),
            (GpuAccess::Untried, None),
        ] {
            let mut access = before.clone();
            assert!(access.register(by_dma_buf, fail).is_err());
            assert_eq!(access, before);
        }
    }
}
