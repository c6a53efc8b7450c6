//! Communicators that are made from another: split and shrink.

use std::ffi::c_int;
use std::sync::Arc;

use roundel::raw::Rank;
use roundel::{Call, UniqueId};

use crate::comm::{Comm, Handle, ended};
use crate::config::{CommConfig, Settings};
use crate::group::{Claim, Job, submit_job};
use crate::status::{Code, Error, Result, below, entry, invalid, required};

const NO_COLOR: c_int = -1;
const SHRINK_DEFAULT: c_int = 0;
const SHRINK_ABORT: c_int = 1;

/// Clears the caller's handle, and reads the child's settings, which by default are the parent's.
///
/// # Safety
///
/// `slot` and `config` are null or valid.
unsafe fn begin(
    parent: Handle,
    slot: *mut Handle,
    config: *const CommConfig,
) -> Result<(Arc<Comm>, Settings)> {
    // SAFETY: the caller's promise.
    *required("newcomm", unsafe { slot.as_mut() })? = Handle::NULL;
    let parent = Comm::find(parent)?;
    let settings = match config.is_null() {
        true => parent.settings.clone(),
        // SAFETY: the same.
        false => unsafe { Settings::read(config) }?,
    };
    Ok((parent, settings))
}

/// A job in which `make` gives the rank of a child, if there are settings for one.
///
/// # Safety
///
/// `slot` is valid.
unsafe fn job(
    parent: Arc<Comm>,
    settings: Option<Settings>,
    slot: *mut Handle,
    make: impl FnOnce(&Comm, &roundel::Config) -> Result<Option<Rank>> + Send + 'static,
) -> Job {
    let child = settings.map(|settings| Comm::new(parent.place, parent.device, settings));
    if let Some(child) = &child {
        child.state().parent = Some(parent.state().abort.clone());
        // SAFETY: the caller's promise.
        unsafe { slot.write(child.shared.handle) };
    }
    Job {
        claim: Claim::new(child.as_ref(), Some(&parent)),
        slot,
        work: Box::new(move || {
            let rank = make(&parent, &child.as_ref().unwrap_or(&parent).config())?;
            child
                .into_iter()
                .zip(rank)
                .for_each(|(child, rank)| child.install(rank));
            Ok(())
        }),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommSplit(
    parent: Handle,
    color: c_int,
    key: c_int,
    slot: *mut Handle,
    config: *const CommConfig,
) -> Code {
    let split = || {
        // SAFETY: the C caller's promise.
        let (parent, settings) = unsafe { begin(parent, slot, config) }?;
        parent.ready()?;
        let color = (color != NO_COLOR).then_some(color as u32 as usize);
        // Keys are signed.
        let key = key.abs_diff(c_int::MIN) as usize;
        let make = move |parent: &Comm, config: &_| {
            parent.with_rank(|rank| {
                rank.configure_children(config);
                Ok(rank.split(color, key)?)
            })
        };
        // SAFETY: `begin` has found it not null.
        Ok(unsafe { job(parent, color.map(|_| settings), slot, make) })
    };
    // SAFETY: the C caller's promise.
    entry("ncclCommSplit", || unsafe { submit_job(split()) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommShrink(
    parent: Handle,
    excluded: *const c_int,
    count: c_int,
    slot: *mut Handle,
    config: *const CommConfig,
    flags: c_int,
) -> Code {
    let shrink = || {
        // SAFETY: the C caller's promise.
        let (parent, settings) = unsafe { begin(parent, slot, config) }?;
        let (own, ranks) = match flags {
            SHRINK_DEFAULT => parent.ready()?,
            SHRINK_ABORT => parent.shape()?,
            _ => {
                return Err(invalid(format!(
                    "{flags} is not one of the NCCL_SHRINK flags"
                )));
            }
        };
        if excluded.is_null() || count < 1 || count as usize >= ranks {
            return Err(invalid(format!(
                "the list of excluded ranks must hold at least one of the {ranks}, and not all"
            )));
        }
        // SAFETY: the C caller's promise.
        let excluded = unsafe { std::slice::from_raw_parts(excluded, count as usize) };
        let excluded = excluded
            .iter()
            .map(|&rank| below("rank", rank, ranks))
            .collect::<Result<Vec<_>>>()?;
        let kept = Vec::from_iter((0..ranks).filter(|rank| !excluded.contains(rank)));
        let place = (kept.binary_search(&own))
            .map_err(|_| invalid(format!("rank {own} is excluded, and so must not call this")))?;
        let make = move |parent: &Comm, config: &_| {
            let rank = match flags {
                SHRINK_ABORT => regroup(parent, &excluded, &kept, config)?,
                _ => {
                    let id = parent.with_rank(|rank| share_id(rank, &kept, config))?;
                    parent.place.init_rank(config, &id, place, kept.len())?
                }
            };
            Ok(Some(rank))
        };
        // SAFETY: `begin` has found it not null.
        Ok(unsafe { job(parent, Some(settings), slot, make) })
    };
    // SAFETY: the C caller's promise.
    entry("ncclCommShrink", || unsafe { submit_job(shrink()) })
}

/// Ends the parent, which may have failed already.
fn regroup(
    parent: &Comm,
    excluded: &[usize],
    kept: &[usize],
    config: &roundel::Config,
) -> Result<Rank> {
    let abort = parent.state().abort.clone();
    abort.abort();
    let mut rank = parent.shared.rank.lock().take().ok_or_else(ended)?;
    rank.configure_children(config);
    let (rank, survivors) = rank.shrink(excluded)?;
    // Callers ask the parent whether the shrink has succeeded.
    parent.state().abort = roundel::AbortHandle::new();
    // Callers work out their new ranks from their own list.
    match Vec::from_iter(kept.iter().filter(|rank| !survivors.contains(rank))) {
        lost if lost.is_empty() => Ok(rank),
        lost => Err(Error {
            code: Code::RemoteError,
            message: format!("ranks {lost:?} were not excluded, but are lost too"),
        }),
    }
}

/// The first of these ranks makes an id and sends it to the others, so that the excluded need do nothing.
fn share_id(rank: &Rank, kept: &[usize], config: &roundel::Config) -> Result<UniqueId> {
    let is_first = rank.rank() == kept[0];
    let mut bytes = if is_first {
        config.fresh_id()?.to_bytes()
    } else {
        [0; 128]
    };
    rank.run_on_host(&mut bytes, |bytes| match is_first {
        true => kept[1..]
            .iter()
            .map(|&peer| Call::send(bytes, peer))
            .collect(),
        false => vec![Call::recv(bytes, kept[0])],
    })?;
    Ok(UniqueId::from_bytes(&bytes)?)
}
