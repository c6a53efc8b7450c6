//! One block's accesses to global memory: checked, counted, and on a hostile run made weak.

use std::sync::Arc;
use std::sync::atomic::{self, Ordering};

use fastrand::Rng;

use super::line::{Line, Patch, line_of, word_of};
use super::weak::{DeviceState, Weak};
use super::{AddressSpace, Link, Mapping, Refusal, low_bytes};
use crate::instruction::{Access, Scope};
use crate::{FaultKind, Widths};

/// An allocation that the block has touched, and how.
struct Used {
    mapping: Arc<Mapping>,
    loads: Widths,
    stores: Widths,
}

impl Drop for Used {
    fn drop(&mut self) {
        self.mapping.traffic.add(self.loads, self.stores);
    }
}

/// Every access must be aligned to its length.
pub struct Global {
    space: Arc<dyn AddressSpace>,
    /// The latest comes first.
    used: Vec<Used>,
    /// What the current instruction has stored to the line that it is at.
    open: Option<Line>,
    /// The line that the current instruction has last loaded from.
    loading: Option<u64>,
    weak: Option<Weak>,
}

impl Global {
    pub fn new(space: Arc<dyn AddressSpace>, random: Option<Rng>) -> Self {
        Self {
            space,
            used: Vec::new(),
            open: None,
            loading: None,
            weak: random.map(Weak::new),
        }
    }

    /// Puts the allocation of an access first.
    #[inline]
    fn select(&mut self, address: u64, len: u32) -> Result<(), Refusal> {
        match self.used.first() {
            Some(used) if used.mapping.holds(address, len) => Ok(()),
            _ => self.select_another(address, len),
        }
    }

    fn select_another(&mut self, address: u64, len: u32) -> Result<(), Refusal> {
        let known = self
            .used
            .iter()
            .position(|used| used.mapping.holds(address, 1));
        if known.is_none() {
            let mapping = self.space.resolve(address).map_err(|why| Refusal {
                kind: FaultKind::OutOfBounds,
                why,
            })?;
            self.used.push(Used {
                mapping: Arc::new(mapping),
                loads: Widths::default(),
                stores: Widths::default(),
            });
        }
        let index = known.unwrap_or(self.used.len() - 1);
        self.used.swap(0, index);
        match &self.used[0].mapping {
            mapping if mapping.holds(address, len) => Ok(()),
            mapping => Err(Refusal::beyond(
                mapping.len,
                format_args!("at {:#x}", mapping.base),
            )),
        }
    }

    #[inline]
    pub fn load(
        &mut self,
        device: &DeviceState,
        address: u64,
        access: &Access,
    ) -> Result<u128, Refusal> {
        self.select(address, access.len)?;
        let Used { mapping, loads, .. } = &mut self.used[0];
        loads.record(access.len, 1);
        let stays_whole = self.loading.replace(line_of(address)) == Some(line_of(address))
            && mapping.link != Link::Pcie;
        if let Some(weak) = self.weak.as_mut().filter(|_| !stays_whole) {
            weak.prepare_load(device, mapping, address, access.scope);
        }
        let (shift, mask) = (address % 8 * 8, low_bytes(access.len));
        let read = |address: u64| {
            let found = match &self.weak {
                Some(weak) => weak.read(device, mapping, address),
                None => Patch {
                    value: mapping.read(address),
                    mask: 0,
                },
            };
            match mapping.is_initialised(address, mask << shift & !found.mask) {
                true => Ok(u128::from(found.value >> shift & mask)),
                false => Err(Refusal::uninitialised()),
            }
        };
        let low = read(address & !7)?;
        Ok(if access.len == 16 {
            low | read(address + 8)? << 64
        } else {
            low
        })
    }

    /// Follows an instruction's last load.
    pub fn end_loads(&mut self) {
        self.loading = None;
    }

    /// [`Self::end_stores`] must follow an instruction's last.
    #[inline]
    pub fn store(
        &mut self,
        device: &mut DeviceState,
        address: u64,
        access: &Access,
        value: u128,
    ) -> Result<(), Refusal> {
        self.select(address, access.len)?;
        self.used[0].stores.record(access.len, 1);
        if self
            .open
            .as_ref()
            .is_some_and(|line| line.address != line_of(address))
        {
            self.end_stores(device, access);
        }
        let line = self
            .open
            .get_or_insert_with(|| Line::new(self.used[0].mapping.clone(), line_of(address)));
        let (shift, mask) = (address % 8 * 8, low_bytes(access.len));
        line.add(
            word_of(address),
            Patch {
                value: (value as u64) << shift,
                mask: mask << shift,
            },
        );
        if access.len == 16 {
            line.add(
                word_of(address) + 1,
                Patch {
                    value: (value >> 64) as u64,
                    mask,
                },
            );
        }
        Ok(())
    }

    pub fn end_stores(&mut self, device: &mut DeviceState, access: &Access) {
        match (self.open.take(), &mut self.weak) {
            (Some(line), Some(weak)) => weak.store(device, line, access.scope),
            (Some(line), None) => line.write(),
            (None, _) => {}
        }
    }

    /// Gives the old value.
    pub fn update(
        &mut self,
        device: &mut DeviceState,
        address: u64,
        len: u32,
        new: impl Fn(u64) -> u64,
    ) -> Result<u64, Refusal> {
        self.select(address, len)?;
        let mapping = &self.used[0].mapping;
        if let Some(weak) = &mut self.weak {
            weak.flush_line(device, address);
        }
        if !mapping.is_initialised(address & !7, low_bytes(len) << (address % 8 * 8)) {
            return Err(Refusal::uninitialised());
        }
        let old = mapping.update(address, len, new);
        if let Some(weak) = &mut self.weak {
            weak.renew_line(device, address);
        }
        Ok(old)
    }

    pub fn release(&mut self, device: &mut DeviceState, scope: Option<Scope>) {
        let Some(scope) = scope else { return };
        if let Some(weak) = &mut self.weak {
            weak.release(device, scope);
        }
        // The host's own memory may be weak too, between processes.
        atomic::fence(Ordering::SeqCst);
    }

    pub fn acquire(&mut self, device: &DeviceState, scope: Option<Scope>) {
        if let (Some(weak), Some(scope)) = (&mut self.weak, scope) {
            weak.acquire(device, scope);
        }
    }

    /// Its threads have all exited, so every store must now arrive.
    pub fn retire(&mut self) {
        if let Some(weak) = &mut self.weak {
            weak.hoards = false;
        }
    }

    /// Lets time pass, and tells whether any stores were still on their way.
    pub fn drift(&mut self, device: &mut DeviceState, is_idle: bool) -> bool {
        self.weak
            .as_mut()
            .is_some_and(|weak| weak.drift(device, is_idle))
    }

    /// Adds the block's share to each allocation's traffic.
    pub fn finish(&mut self) {
        self.used.clear();
    }
}
