//! Groups. Outside one, each call or job is a group of its own.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::thread::{Builder, JoinHandle};

use roundel::Call;
use roundel::raw::{Operation, Rank};

use crate::comm::{Comm, Handle, ended};
use crate::lock;
use crate::status::{Code, Error, Result, entry, misuse, remember, without_panic};

/// Work that waits for other ranks on the host, and so gets a thread.
pub(crate) struct Job {
    pub work: Box<dyn FnOnce() -> Result<()> + Send>,
    pub claim: Claim,
    /// Where the caller keeps the handle of the communicator that it makes.
    pub slot: *mut Handle,
}

/// Keeps a job's communicators in progress, until dropped.
pub(crate) struct Claim {
    made: Option<Arc<Comm>>,
    used: Option<Arc<Comm>>,
    is_blocking: bool,
}

impl Claim {
    pub(crate) fn new(made: Option<&Arc<Comm>>, used: Option<&Arc<Comm>>) -> Self {
        let claim = Self {
            made: made.cloned(),
            used: used.cloned(),
            is_blocking: used.or(made).is_none_or(|comm| comm.settings.is_blocking),
        };
        for mut state in claim.comms().map(|comm| comm.state()) {
            (state.jobs, state.deferred_jobs) = (state.jobs + 1, state.deferred_jobs + 1);
            state.background_jobs += usize::from(!claim.is_blocking);
        }
        claim
    }

    fn comms(&self) -> impl Iterator<Item = &Arc<Comm>> {
        self.made.iter().chain(&self.used)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.comms().for_each(|comm| comm.end_job(self.is_blocking));
    }
}

#[derive(Default)]
struct Group {
    depth: usize,
    calls: Vec<Placed>,
    jobs: Vec<Job>,
    /// The threads of aborted ranks, whose kernels may be queued behind those of a rank that is aborted later.
    leavers: Vec<JoinHandle<()>>,
    /// After one, nothing in the group runs.
    refusal: Option<Error>,
}

thread_local! {
    /// It has no destructor, so it still works for those of the program.
    static OPEN: RefCell<ManuallyDrop<Group>> = RefCell::default();
}

/// Gives `item` back unless a group is open, in which case it is `added`.
fn defer<T>(item: Result<T>, add: impl FnOnce(&mut Group, T)) -> Result<Option<T>> {
    if OPEN.with_borrow(|group| group.depth == 0) {
        return item.map(Some);
    }
    OPEN.with_borrow_mut(|group| match item {
        Ok(item) => {
            add(group, item);
            Ok(None)
        }
        Err(refusal) => {
            group.refusal.get_or_insert_with(|| refusal.clone());
            Err(refusal)
        }
    })
}

/// # Safety
///
/// The call meets the terms of [`Call::untyped`], from now on.
pub(crate) unsafe fn submit_call(call: Result<Placed>) -> Result {
    let Some((comm, call)) = defer(call, |group, call| group.calls.push(call))? else {
        return Ok(Code::Success);
    };
    // SAFETY: the caller's promise.
    unsafe {
        match call.operation() {
            Operation::Send { .. } | Operation::Recv { .. } => run_calls(&[(comm, call)]),
            _ => run_collective(&comm, &call),
        }
    }
}

/// # Safety
///
/// A blocking job's slot is null, or valid until its group has ended.
pub(crate) unsafe fn submit_job(job: Result<Job>) -> Result {
    match defer(job, |group, job| group.jobs.push(job))? {
        // SAFETY: the caller's promise.
        Some(job) => unsafe { run_jobs(vec![job], None) },
        None => Ok(Code::Success),
    }
}

/// Waits for a thread, now or when the group ends.
pub(crate) fn join(leaver: JoinHandle<()>) {
    if let Ok(Some(leaver)) = defer(Ok(leaver), |group, leaver| group.leavers.push(leaver)) {
        drop(leaver.join());
    }
}

/// What [`run_calls`] does with just one, without its lists.
///
/// # Safety
///
/// As for [`submit_call`].
unsafe fn run_collective(comm: &Comm, call: &Call<'static>) -> Result {
    comm.with_rank(|rank| {
        // SAFETY: the caller's promise.
        let outcome = unsafe { Rank::run_untyped(&[(rank, call)]) };
        if outcome.is_err() {
            comm.state().is_reported |= rank.error().is_some();
        }
        Ok(outcome.map(|()| Code::Success)?)
    })
}

/// # Safety
///
/// As for [`submit_call`].
unsafe fn run_calls(calls: &[Placed]) -> Result {
    // In one order, so that two threads cannot each hold what the other needs.
    let mut comms = Vec::from_iter(calls.iter().map(|(comm, _)| comm));
    comms.sort_by_key(|comm| comm.handle);
    comms.dedup_by_key(|comm| comm.handle);
    let ranks = Vec::from_iter(comms.iter().map(|comm| lock(&comm.rank)));
    let (mut placed, mut unpaired) = (Vec::with_capacity(calls.len()), BTreeMap::new());
    for (comm, call) in calls {
        let index = comms.partition_point(|other| other.handle < comm.handle);
        let rank = ranks[index].as_ref().ok_or_else(ended)?;
        match call.operation() {
            Operation::Send { peer } if peer == rank.rank() => {
                *unpaired.entry(index).or_insert(0) += 1
            }
            Operation::Recv { peer } if peer == rank.rank() => {
                *unpaired.entry(index).or_insert(0) -= 1
            }
            _ => {}
        }
        placed.push((rank, call));
    }
    if unpaired.values().any(|&count: &isize| count != 0) {
        return Err(misuse(
            "a rank's send to itself and its receive must be in one group",
        ));
    }
    // SAFETY: the caller's promise.
    let Err(failure) = (unsafe { Rank::run_untyped(&placed) }) else {
        return Ok(Code::Success);
    };
    for (comm, rank) in comms.iter().zip(&ranks) {
        comm.state().is_reported |= rank.as_ref().is_some_and(|rank| rank.error().is_some());
    }
    Err(failure.into())
}

/// Starts them all, since they may wait for each other. With a refusal, they fail without running.
///
/// # Safety
///
/// As for [`submit_job`].
unsafe fn run_jobs(jobs: Vec<Job>, refusal: Option<&Error>) -> Result {
    let started = Vec::from_iter(jobs.into_iter().map(|job| {
        let (made, is_awaited, slot) = (
            job.claim.made.clone(),
            job.claim.is_blocking || refusal.is_some(),
            job.slot,
        );
        let slot = if job.claim.is_blocking {
            slot
        } else {
            std::ptr::null_mut()
        };
        (made, is_awaited, slot, spawn(job, refusal.cloned()))
    }));
    let mut outcome = Ok(Code::Success);
    for (made, is_awaited, slot, thread) in started {
        let ended = match thread {
            Ok(_) if !is_awaited => Ok(Code::InProgress),
            Ok(thread) => (thread.join().unwrap_or_else(|_| Err(ended()))).map(|()| Code::Success),
            Err(error) => Err(error),
        };
        if let (Err(error), Some(made)) = (&ended, made) {
            made.state().failure = Some(error.clone());
            // SAFETY: the caller's promise.
            if let Some(slot) = unsafe { slot.as_mut() } {
                *slot = Handle::NULL;
                drop(Comm::remove(made.handle));
            }
        }
        outcome = outcome
            .and_then(|so_far| ended.map(|code| if code == Code::Success { so_far } else { code }));
    }
    outcome
}

fn spawn(Job { work, claim, .. }: Job, refusal: Option<Error>) -> Result<JoinHandle<Result<()>>> {
    claim
        .comms()
        .for_each(|comm| comm.state().deferred_jobs -= 1);
    let thread = Builder::new().name("roundel-job".into()).spawn(move || {
        let claim = claim;
        refusal
            .map_or_else(|| without_panic(work), Err)
            .inspect_err(|error| {
                remember(&error.message);
                claim
                    .made
                    .iter()
                    .for_each(|comm| comm.state().failure = Some(error.clone()));
                claim
                    .used
                    .iter()
                    .for_each(|comm| comm.state().is_reported |= claim.is_blocking);
            })
    });
    thread.map_err(|error| Error {
        code: Code::SystemError,
        message: format!("cannot start a thread: {error}"),
    })
}

/// Ends one level, and gives the group if that was the last.
fn close() -> Result<Option<Group>> {
    let group = OPEN.with_borrow_mut(|group| -> Result<_> {
        group.depth = (group.depth.checked_sub(1))
            .ok_or_else(|| misuse("no group has been started on this thread"))?;
        Ok((group.depth == 0).then(|| std::mem::take(&mut **group)))
    })?;
    Ok(group.map(|mut group| {
        (group.leavers.drain(..)).for_each(|leaver| drop(leaver.join()));
        group
    }))
}

/// A call, and the communicator that it was made on.
type Placed = (Arc<Comm>, Call<'static>);

/// Ends one level, and if that was the last gives the group's calls, none of which runs.
pub(crate) fn end_unrun() -> Result<Option<Vec<Placed>>> {
    let Some(group) = close()? else {
        return Ok(None);
    };
    let has_jobs = !group.jobs.is_empty();
    let refusal = (group.refusal).or_else(|| {
        has_jobs.then(|| misuse("only collectives, sends and receives can be simulated"))
    });
    // SAFETY: promised to `submit_job`.
    unsafe { run_jobs(group.jobs, refusal.as_ref()) }?;
    refusal.map_or(Ok(Some(group.calls)), Err)
}

/// Ends one level, and if that was the last runs the group.
fn end() -> Result {
    let Some(group) = close()? else {
        return Ok(Code::Success);
    };
    // SAFETY: promised to `submit_job` and `submit_call`.
    unsafe {
        let code = run_jobs(group.jobs, group.refusal.as_ref())?;
        group.refusal.map_or(Ok(()), Err)?;
        run_calls(&group.calls).map(|_| code)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> Code {
    entry("ncclGroupStart", || {
        OPEN.with_borrow_mut(|group| group.depth += 1);
        Ok(Code::Success)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> Code {
    entry("ncclGroupEnd", end)
}
