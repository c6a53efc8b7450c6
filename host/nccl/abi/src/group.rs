//! Groups. Outside one, each call or job is a group of its own.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::thread::{Builder, JoinHandle};

use roundel::Call;
use roundel::raw::{Operation, Rank};

use crate::comm::{Comm, Handle, ended};
use crate::seat::{Held, Seat};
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
    static OPEN: RefCell<ManuallyDrop<Group>> = const {
        RefCell::new(ManuallyDrop::new(Group {
            depth: 0,
            calls: Vec::new(),
            jobs: Vec::new(),
            leavers: Vec::new(),
            refusal: None,
        }))
    };
}

/// Keeps the open group from running, if there is one.
#[cold]
pub(crate) fn refuse(refusal: &Error) {
    OPEN.with_borrow_mut(|group| {
        if group.depth > 0 {
            group.refusal.get_or_insert_with(|| refusal.clone());
        }
    });
}

#[inline(always)]
fn is_open() -> bool {
    OPEN.with_borrow(|group| group.depth > 0)
}

/// Gives `item` back unless a group is open, in which case it is `added`.
fn defer<T>(item: T, add: impl FnOnce(&mut Group, T)) -> Option<T> {
    if !is_open() {
        return Some(item);
    }
    OPEN.with_borrow_mut(|group| add(group, item));
    None
}

/// # Safety
///
/// The call meets the terms of [`Call::untyped`], from now on.
#[inline(always)]
pub(crate) unsafe fn submit_call(seat: Held, call: Call<'static>) -> Result {
    if is_open() {
        let mut calls = OPEN.with_borrow_mut(|group| std::mem::take(&mut group.calls));
        calls.push((seat, call));
        OPEN.with_borrow_mut(|group| group.calls = calls);
        return Ok(Code::Success);
    }
    // SAFETY: the caller's promise.
    seat.with_rank(|rank| unsafe { run_on(&seat, rank, &[(rank, &call)]) })
}

/// # Safety
///
/// A blocking job's slot is null, or valid until its group has ended.
pub(crate) unsafe fn submit_job(job: Result<Job>) -> Result {
    match defer(job.inspect_err(refuse)?, |group, job| group.jobs.push(job)) {
        // SAFETY: the caller's promise.
        Some(job) => unsafe { run_jobs(vec![job], None) },
        None => Ok(Code::Success),
    }
}

/// Waits for a thread, now or when the group ends.
pub(crate) fn join(leaver: JoinHandle<()>) {
    if let Some(leaver) = defer(leaver, |group, leaver| group.leavers.push(leaver)) {
        drop(leaver.join());
    }
}

/// Refuses a rank's sends to itself, unless these calls have as many receives.
#[inline]
fn check_pairs(rank: &Rank, calls: &[(&Rank, &Call<'_>)]) -> Result<()> {
    let own = calls.iter().filter(|(other, _)| std::ptr::eq(*other, rank));
    let unpaired = own.map(|(_, call)| match call.operation() {
        Operation::Send { peer } => isize::from(peer == rank.rank()),
        Operation::Recv { peer } => -isize::from(peer == rank.rank()),
        _ => 0,
    });
    match unpaired.sum() {
        0_isize => Ok(()),
        _ => Err(misuse(
            "a rank's send to itself and its receive must be in one group",
        )),
    }
}

/// Runs calls that are all of one rank.
///
/// # Safety
///
/// As for [`submit_call`].
#[inline]
unsafe fn run_on(seat: &Seat, rank: &Rank, calls: &[(&Rank, &Call<'_>)]) -> Result {
    check_pairs(rank, calls)?;
    // SAFETY: the caller's promise.
    unsafe { Rank::run_untyped(calls) }.inspect_err(|_| seat.note_report(rank))?;
    Ok(Code::Success)
}

/// # Safety
///
/// As for [`submit_call`].
unsafe fn run_calls(calls: &[Placed]) -> Result {
    if let [(first, _), rest @ ..] = calls
        && rest.iter().all(|(seat, _)| seat.handle == first.handle)
    {
        return first.with_rank(|rank| {
            let placed = Vec::from_iter(calls.iter().map(|(_, call)| (&*rank, call)));
            // SAFETY: the caller's promise.
            unsafe { run_on(first, rank, &placed) }
        });
    }
    // In one order, so that two threads cannot each hold what the other needs.
    let mut seats = Vec::from_iter(calls.iter().map(|(seat, _)| seat));
    seats.sort_by_key(|seat| seat.handle);
    seats.dedup_by_key(|seat| seat.handle);
    let locked = Vec::from_iter(seats.iter().map(|seat| seat.lock()));
    let ranks = locked.iter().map(|rank| rank.as_ref().ok_or_else(ended));
    let ranks = ranks.collect::<Result<Vec<_>>>()?;
    let placed = Vec::from_iter(calls.iter().map(|(seat, call)| {
        let index = seats.partition_point(|other| other.handle < seat.handle);
        (ranks[index], call)
    }));
    (ranks.iter()).try_for_each(|rank| check_pairs(rank, &placed))?;
    // SAFETY: the caller's promise.
    let Err(failure) = (unsafe { Rank::run_untyped(&placed) }) else {
        return Ok(Code::Success);
    };
    (seats.iter().zip(ranks)).for_each(|(seat, rank)| seat.note_report(rank));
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
type Placed = (Held, Call<'static>);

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
    // The usual group has only calls.
    let calls = OPEN.with_borrow_mut(|group| {
        let is_usual = group.jobs.is_empty() && group.leavers.is_empty() && group.refusal.is_none();
        (group.depth == 1 && is_usual).then(|| {
            group.depth = 0;
            std::mem::take(&mut group.calls)
        })
    });
    if let Some(calls) = calls {
        // SAFETY: promised to `submit_call`.
        return unsafe { run_calls(&calls) };
    }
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
