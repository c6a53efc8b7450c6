//! `ncclGroupSimulateEnd`, which gives the planner's time for a group and runs nothing.

use std::collections::BTreeMap;

use roundel::raw::Operation;

use crate::group;
use crate::status::{Code, entry, invalid};

const MAGIC: u32 = 0x7468_5283;

/// `ncclSimInfo_t`.
#[repr(C)]
struct Info {
    size: usize,
    magic: u32,
    version: u32,
    microseconds: f32,
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupSimulateEnd(info: Option<&mut Info>) -> Code {
    entry("ncclGroupSimulateEnd", || {
        let Some(calls) = group::end_unrun()? else {
            return Ok(Code::Success);
        };
        let info = info.filter(|info| info.magic == MAGIC && info.size >= size_of::<Info>());
        let info = info.ok_or_else(|| invalid("info must start as NCCL_SIM_INFO_INITIALIZER"))?;
        // A rank's collectives run in turn, and then its sends and receives together. Ranks run side by side.
        let mut ranks = BTreeMap::new();
        for (comm, call) in &calls {
            let time = comm.with_rank(|rank| Ok(rank.nanoseconds(call)?))?;
            let (collectives, sends) = ranks.entry(comm.handle).or_insert((0.0, 0.0));
            match call.operation() {
                Operation::Send { .. } | Operation::Recv { .. } => *sends = time.max(*sends),
                _ => *collectives += time,
            }
        }
        let totals = ranks
            .values()
            .map(|(collectives, sends)| collectives + sends);
        info.microseconds = (totals.fold(0.0, f64::max) / 1e3) as f32;
        Ok(Code::Success)
    })
}
