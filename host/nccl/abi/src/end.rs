//! Finalize, destroy and abort.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use roundel::raw::Rank;

use crate::comm::{Comm, Handle};
use crate::group::{self, Claim, Job, submit_job};
use crate::status::{Code, entry, invalid};

/// How long an abort gives a rank to leave in good order.
const GRACE: Duration = Duration::from_millis(200);

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(handle: Handle) -> Code {
    entry("ncclCommFinalize", || {
        if handle == Handle::NULL {
            return Ok(Code::Success);
        }
        let job = Comm::find(handle).and_then(|comm| {
            if comm.state().is_finalized {
                return Err(invalid("the communicator has been finalized already"));
            }
            comm.ready()?;
            comm.state().is_finalized = true;
            let own = Arc::clone(&comm);
            Ok(Job {
                work: Box::new(move || own.with_rank(|rank| Ok(rank.synchronize()?))),
                claim: Claim::new(None, Some(&comm)),
                slot: std::ptr::null_mut(),
            })
        });
        // SAFETY: the slot is null.
        unsafe { submit_job(job) }
    })
}

/// It lets a failed kernel end, so it is the program's last chance to hear of that.
#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(handle: Handle) -> Code {
    entry("ncclCommDestroy", || {
        if handle == Handle::NULL {
            return Ok(Code::Success);
        }
        let comm = Comm::find(handle)?;
        if comm.state().is_in_open_group() {
            return Err(invalid(
                "the communicator is part of a group that has not ended",
            ));
        }
        // Meanwhile another thread can still abort it.
        let outcome = comm.take_rank().map_or(Ok(()), |rank| rank.destroy());
        drop(Comm::remove(handle));
        match outcome {
            Err(failure) if !comm.state().is_reported => Err(failure.into()),
            _ => Ok(Code::Success),
        }
    })
}

/// NCCL's abort concerns one rank, and programs end with it while their peers are still receiving. So a rank that has
/// nothing left to do only leaves.
#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(handle: Handle) -> Code {
    entry("ncclCommAbort", || {
        if handle == Handle::NULL {
            return Ok(Code::Success);
        }
        let comm = Comm::remove(handle)?;
        let (abort, parent, is_deferred) = {
            let state = comm.state();
            (
                state.abort.clone(),
                state.parent.clone(),
                state.is_in_open_group(),
            )
        };
        let throw = || {
            parent
                .iter()
                .chain([&abort])
                .for_each(|handle| handle.abort())
        };
        if is_deferred {
            throw();
            return Ok(Code::Success);
        }
        let (has_left, leaving) = mpsc::channel();
        // Dropping the last reference waits for any call, which only the abort below may end.
        let own = Arc::clone(&comm);
        let leave = move || {
            // With no rank, another thread may be stuck destroying it.
            // A failed kernel would fail the context if its rank were merely dropped.
            let had_rank = own.take_rank().map(Rank::destroy).is_some();
            let _ = has_left.send(had_rank);
        };
        let leaver = thread::Builder::new()
            .name("roundel-job".into())
            .spawn(leave);
        if leaving.recv_timeout(GRACE) != Ok(true) {
            throw();
        }
        drop(leaver.map(group::join));
        Ok(Code::Success)
    })
}
