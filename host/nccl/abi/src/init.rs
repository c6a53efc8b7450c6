//! Ids, and the calls that start a communicator from nothing.

use std::ffi::c_int;
use std::sync::Arc;

use roundel::UniqueId;
use roundel_foreign::{Place, gpu};

use crate::comm::{Comm, Handle};
use crate::config::{CommConfig, Settings};
use crate::group::{Claim, Job, submit_job};
use crate::status::{Code, Result, below, entry, invalid, required};

/// Far more than a communicator can have, and few enough to list.
const ABSURD: c_int = 1 << 16;

/// `ncclUniqueId`.
#[repr(C)]
pub(crate) struct Id([u8; 128]);

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: Option<&mut Id>) -> Code {
    entry("ncclGetUniqueId", || {
        *required("uniqueId", id)? = Id(UniqueId::new()?.to_bytes());
        Ok(Code::Success)
    })
}

fn rank_count(ranks: c_int) -> Result<usize> {
    match ranks {
        1..ABSURD => Ok(ranks as usize),
        _ => Err(invalid(format!("a communicator cannot have {ranks} ranks"))),
    }
}

/// # Safety
///
/// `slot` and `config` are null or valid, and `slot` stays so until the group ends.
unsafe fn init_rank(
    slot: *mut Handle,
    ranks: c_int,
    id: Result<&Id>,
    rank: c_int,
    config: *const CommConfig,
) -> Result {
    let job = || {
        // SAFETY: the caller's promise.
        let handle = required("comm", unsafe { slot.as_mut() })?;
        *handle = Handle::NULL;
        // SAFETY: the same.
        let settings = unsafe { Settings::read(config) }?;
        let ranks = rank_count(ranks)?;
        let (rank, id) = (below("rank", rank, ranks)?, UniqueId::from_bytes(&id?.0)?);
        let ordinal = gpu::is_present().then(gpu::current).transpose()?;
        let comm = Comm::new(
            ordinal.map_or(Place::Host, Place::Gpu),
            ordinal.unwrap_or(0) as i32,
            settings,
        );
        *handle = comm.shared.handle;
        let own = Arc::clone(&comm);
        Ok(Job {
            work: Box::new(move || {
                own.install(own.place.init_rank(&own.config(), &id, rank, ranks)?);
                Ok(())
            }),
            claim: Claim::new(Some(&comm), None),
            slot,
        })
    };
    // SAFETY: the caller's promise.
    unsafe { submit_job(job()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRank(
    slot: *mut Handle,
    ranks: c_int,
    id: Id,
    rank: c_int,
) -> Code {
    // SAFETY: the C caller's promise.
    entry("ncclCommInitRank", || unsafe {
        init_rank(slot, ranks, Ok(&id), rank, std::ptr::null())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRankConfig(
    slot: *mut Handle,
    ranks: c_int,
    id: Id,
    rank: c_int,
    config: *const CommConfig,
) -> Code {
    // SAFETY: the C caller's promise.
    entry("ncclCommInitRankConfig", || unsafe {
        init_rank(slot, ranks, Ok(&id), rank, config)
    })
}

/// All ranks have the same ids in the same order, so the first is enough.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRankScalable(
    slot: *mut Handle,
    ranks: c_int,
    rank: c_int,
    id_count: c_int,
    ids: Option<&Id>,
    config: *const CommConfig,
) -> Code {
    entry("ncclCommInitRankScalable", || {
        let id = match (1..=ranks).contains(&id_count) {
            true => required("commIds", ids),
            false => Err(invalid(format!("{ranks} ranks cannot have {id_count} ids"))),
        };
        // SAFETY: the C caller's promise.
        unsafe { init_rank(slot, ranks, id, rank, config) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitAll(
    slots: *mut Handle,
    ranks: c_int,
    devices: *const c_int,
) -> Code {
    entry("ncclCommInitAll", || {
        required("comms", (!slots.is_null()).then_some(()))?;
        let count = rank_count(ranks)?;
        // SAFETY: the C caller's promise: each array has an entry for every rank, and the config is null.
        let (slots, devices, settings) = unsafe {
            let listed =
                (!devices.is_null()).then(|| std::slice::from_raw_parts(devices, count).to_vec());
            (
                std::slice::from_raw_parts_mut(slots, count),
                listed.unwrap_or_else(|| (0..ranks).collect()),
                Settings::read(std::ptr::null())?,
            )
        };
        slots.fill(Handle::NULL);
        let place = |&device: &c_int| match usize::try_from(device) {
            Ok(ordinal) if gpu::is_present() => Ok(Place::Gpu(ordinal)),
            Ok(_) => Ok(Place::Host),
            Err(_) => Err(invalid(format!("there is no device {device}"))),
        };
        let places = devices.iter().map(place).collect::<Result<Vec<_>>>()?;
        for ((slot, (device, &place)), rank) in slots
            .iter_mut()
            .zip(devices.into_iter().zip(&places))
            .zip(Place::init_all(&places, &settings.config)?)
        {
            let comm = Comm::new(place, device, settings.clone());
            comm.state().abort = rank.abort_handle();
            comm.install(rank);
            *slot = comm.shared.handle;
        }
        Ok(Code::Success)
    })
}
