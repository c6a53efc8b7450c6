//! Executes loads, stores and atomics.

use std::ops::Range;

use super::turn::{Flow, Turn};
use super::warp::{RECENT, Warp};
use super::{Misstep, Stepped};
use crate::FaultKind;
use crate::instruction::{
    Access, FRAME_WINDOW, Instruction, Reach, SHARED_WINDOW, Space, TABLE_WINDOW, Update,
};
use crate::lanes::{self, Lanes, Row, WARP};
use crate::memory::{Refusal, from_bytes, low_bytes, to_bytes, within};

/// Each lane's bytes.
type Values = [u128; WARP];

/// The state space of an address, and its place there.
#[inline(always)]
fn locate(access: &Access, address: u64) -> Result<(Space, u64), Refusal> {
    if address & u64::from(access.len - 1) != 0 {
        return Err(Refusal {
            kind: FaultKind::Misaligned,
            why: "that is misaligned".into(),
        });
    }
    Ok(match (access.space, address & !u64::from(u32::MAX)) {
        (Space::Generic, SHARED_WINDOW) => (Space::Shared, address - SHARED_WINDOW),
        (Space::Generic, FRAME_WINDOW) => (Space::Frame, address - FRAME_WINDOW),
        (Space::Generic | Space::Global, TABLE_WINDOW) if matches!(access.reach, Reach::One) => {
            (Space::Tables, address - TABLE_WINDOW)
        }
        (Space::Generic, _) => (Space::Global, address),
        (space, _) => (space, address),
    })
}

/// Reads memory that no thread can change.
#[inline(always)]
fn read_fixed(bytes: &[u8], address: u64, access: &Access, what: &str) -> Result<u128, Refusal> {
    let range = within(address, access.len, bytes.len());
    Ok(from_bytes(
        &bytes[range.ok_or_else(|| Refusal::beyond(bytes.len(), what))?],
    ))
}

#[cold]
fn read_only() -> Refusal {
    Refusal {
        kind: FaultKind::Illegal,
        why: "the interpreter can only read a module's global variables".into(),
    }
}

#[cold]
fn refused(
    warp: &Warp,
    lane: usize,
    pc: u32,
    (verb, len, address): (&str, u32, u64),
    refusal: Refusal,
) -> Box<Misstep> {
    let why = format!("it {verb} {len} bytes at {address:#x}, but {}", refusal.why);
    warp.misstep(refusal.kind, 1 << lane, pc, why)
}

impl Turn<'_> {
    #[inline(always)]
    pub(crate) fn addresses(&self, warp: &Warp, instruction: &Instruction, access: &Access) -> Row {
        let bases = warp.row(self.kernel, instruction.inputs[0]);
        std::array::from_fn(|lane| bases[lane].wrapping_add(access.offset) & access.address_mask)
    }

    #[inline(always)]
    fn in_frame(&self, lane: usize, address: u64, len: u32) -> Result<Range<usize>, Refusal> {
        let frame_len = self.kernel.frame_len as usize;
        let range = within(address, len, frame_len)
            .ok_or_else(|| Refusal::beyond(frame_len, "of local memory"))?;
        Ok(lane * frame_len + range.start..lane * frame_len + range.end)
    }

    #[inline(always)]
    fn read(
        &mut self,
        warp: &Warp,
        lane: usize,
        address: u64,
        access: &Access,
    ) -> Result<u128, Refusal> {
        match locate(access, address)? {
            (Space::Shared, address) => self.shared.load(address, access.len),
            (Space::Frame, address) => Ok(from_bytes(
                &warp.frames[self.in_frame(lane, address, access.len)?],
            )),
            (Space::Parameters, address) => {
                read_fixed(&self.launch.parameters, address, access, "of parameters")
            }
            (Space::Tables, address) => {
                read_fixed(&self.kernel.tables, address, access, "of global variables")
            }
            (_, address) => {
                self.counters.loads.record(access.len, 1);
                if let Reach::Reduced(reduce) = access.reach {
                    self.counters.multimem_loads.record(access.len, 1);
                    return self.global.load_all(self.device, address, access, reduce);
                }
                self.global.load(self.device, address, access)
            }
        }
    }

    pub(crate) fn load(
        &mut self,
        warp: &mut Warp,
        instruction: &Instruction,
        access: &Access,
        lanes: Lanes,
        pc: u32,
    ) -> Stepped<Flow> {
        let addresses = self.addresses(warp, instruction, access);
        let mut read = |warp: &Warp, lane: usize| {
            let value = self.read(warp, lane, addresses[lane], access);
            value.map_err(|refusal| {
                refused(
                    warp,
                    lane,
                    pc,
                    ("loads", access.len, addresses[lane]),
                    refusal,
                )
            })
        };
        // Most loads of these spaces give a whole warp one value, and cannot be polls.
        let first = lanes::first(lanes);
        let is_still =
            matches!(access.space, Space::Shared | Space::Parameters) && access.scope.is_none();
        if is_still && lanes::each(lanes).all(|lane| addresses[lane] == addresses[first]) {
            let value = read(warp, first)?;
            for (index, &output) in (0..).zip(&instruction.outputs) {
                let element = element(access, value, index);
                warp.set(output, lanes, |_| element);
            }
            return Ok(Flow::Next);
        }
        let mut values = [0; WARP];
        // A line is written upwards, so whoever has read its last word then reads all of it, in another process too.
        for lane in (0..WARP).rev().filter(|lane| lanes >> lane & 1 == 1) {
            values[lane] = read(warp, lane)?;
        }
        self.global.end_loads();
        self.global.acquire(self.device, access.order.acquire);
        Ok(self.deliver(
            warp,
            (instruction, access),
            lanes,
            pc,
            (&addresses, &values),
        ))
    }

    /// Puts what was read into registers.
    #[inline(always)]
    fn deliver(
        &mut self,
        warp: &mut Warp,
        (instruction, access): (&Instruction, &Access),
        lanes: Lanes,
        pc: u32,
        (addresses, values): (&Row, &Values),
    ) -> Flow {
        for (index, &output) in (0..).zip(&instruction.outputs) {
            warp.set(output, lanes, |lane| element(access, values[lane], index));
        }
        match self.is_repeat(warp, access, lanes, pc, (addresses, values)) {
            true => Flow::Rest,
            false => self.dawdle(access),
        }
    }

    /// A hostile run often pauses after a strong access, which is where other blocks' timing matters most.
    fn dawdle(&mut self, access: &Access) -> Flow {
        let random = self.random.as_mut().filter(|_| access.scope.is_some());
        match random.is_some_and(|random| random.u32(..8) == 0) {
            true => Flow::Rest,
            false => Flow::Next,
        }
    }

    /// Whether an access that could take part in a wait did just what it did lately.
    #[inline(always)]
    fn is_repeat(
        &mut self,
        warp: &mut Warp,
        access: &Access,
        lanes: Lanes,
        pc: u32,
        (addresses, values): (&Row, &Values),
    ) -> bool {
        let is_global = matches!(
            locate(access, addresses[lanes::first(lanes)]),
            Ok((Space::Global, _))
        );
        if !is_global && access.scope.is_none() {
            return false;
        }
        let (latest, mut is_repeat) = (warp.latest.entry(pc).or_insert([0; WARP]), true);
        let mut all = u64::from(pc);
        for lane in lanes::each(lanes) {
            let parts = [
                addresses[lane],
                values[lane] as u64,
                (values[lane] >> 64) as u64,
            ];
            let digest = parts.into_iter().fold(1, mix);
            all = mix(all, digest);
            is_repeat &= std::mem::replace(&mut latest[lane], digest as u32) == digest as u32;
        }
        // One instruction may poll several places in turn.
        let recent = &mut warp.recent[all as usize % RECENT];
        is_repeat |= std::mem::replace(recent, all) == all;
        self.has_news |= !is_repeat;
        is_repeat
    }

    #[inline(always)]
    fn write(
        &mut self,
        warp: &mut Warp,
        lane: usize,
        address: u64,
        access: &Access,
        value: u128,
    ) -> Result<(), Refusal> {
        match locate(access, address)? {
            (Space::Shared, address) => self.shared.store(address, access.len, value),
            (Space::Frame, address) => {
                to_bytes(
                    value,
                    &mut warp.frames[self.in_frame(lane, address, access.len)?],
                );
                Ok(())
            }
            (Space::Tables, _) => Err(read_only()),
            (_, address) => {
                self.counters.stores.record(access.len, 1);
                if let Reach::All = access.reach {
                    self.counters.multimem_stores.record(access.len, 1);
                }
                self.global.store(self.device, address, access, value)
            }
        }
    }

    pub(crate) fn store(
        &mut self,
        warp: &mut Warp,
        instruction: &Instruction,
        access: &Access,
        lanes: Lanes,
        pc: u32,
    ) -> Stepped<Flow> {
        let (addresses, mut values) = (self.addresses(warp, instruction, access), [0; WARP]);
        for (index, &input) in (0..).zip(&instruction.inputs[1..]) {
            let (row, shift) = (warp.row(self.kernel, input), 8 * index * access.element_len);
            for lane in lanes::each(lanes) {
                values[lane] |= u128::from(row[lane] & low_bytes(access.element_len)) << shift;
            }
        }
        self.global.release(self.device, access.order.release);
        for lane in lanes::each(lanes) {
            let written = self.write(warp, lane, addresses[lane], access, values[lane]);
            written.map_err(|refusal| {
                refused(
                    warp,
                    lane,
                    pc,
                    ("stores", access.len, addresses[lane]),
                    refusal,
                )
            })?;
        }
        self.global.end_stores(self.device, access);
        self.is_repeat(warp, access, lanes, pc, (&addresses, &values));
        Ok(self.dawdle(access))
    }

    fn modify(
        &mut self,
        address: u64,
        access: &Access,
        new: impl Fn(u64) -> u64,
    ) -> Result<u128, Refusal> {
        match locate(access, address)? {
            (Space::Shared, address) => {
                let old = self.shared.load(address, access.len)?;
                self.shared
                    .store(address, access.len, new(old as u64).into())?;
                Ok(old)
            }
            (Space::Global, address) => {
                self.counters.atomics += 1;
                self.global
                    .update(self.device, address, access.len, new)
                    .map(u128::from)
            }
            (Space::Tables, _) => Err(read_only()),
            _ => Err(Refusal {
                kind: FaultKind::Illegal,
                why: "local memory has no atomics".into(),
            }),
        }
    }

    pub(crate) fn atomic(
        &mut self,
        warp: &mut Warp,
        instruction: &Instruction,
        (access, update): (&Access, Update),
        lanes: Lanes,
        pc: u32,
    ) -> Stepped<Flow> {
        let (addresses, mut values) = (self.addresses(warp, instruction, access), [0; WARP]);
        self.global.release(self.device, access.order.release);
        for lane in lanes::each(lanes) {
            let [b, c] = [1, 2].map(|index| {
                let input = instruction.inputs.get(index);
                input.map_or(0, |&input| {
                    warp.row(self.kernel, input)[lane] & low_bytes(access.len)
                })
            });
            let old = self.modify(addresses[lane], access, |old| update(old, b, c));
            values[lane] = old.map_err(|refusal| {
                refused(
                    warp,
                    lane,
                    pc,
                    ("updates", access.len, addresses[lane]),
                    refusal,
                )
            })?;
        }
        self.global.acquire(self.device, access.order.acquire);
        Ok(self.deliver(
            warp,
            (instruction, access),
            lanes,
            pc,
            (&addresses, &values),
        ))
    }
}

pub(crate) fn mix(digest: u64, part: u64) -> u64 {
    (digest ^ part)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .rotate_left(32)
}

/// One element of a value, extended to fill a register.
#[inline(always)]
fn element(access: &Access, value: u128, index: u32) -> u64 {
    let spare = 64 - 8 * access.element_len;
    let raised = ((value >> (8 * index * access.element_len)) as u64) << spare;
    if access.is_signed {
        (raised as i64 >> spare) as u64
    } else {
        raised >> spare
    }
}
