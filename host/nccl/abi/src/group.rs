//! Groups. Outside one, each call or job is a group of its own.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::thread::{Builder, JoinHandle};

use arrayvec::ArrayVec;
use roundel::Call;
use roundel::raw::{Operation, Rank};

use crate::comm::{Comm, Handle, ended};
use crate::shared_rank::{Held, SharedRank};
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

    /// The last group's empty list of calls, which saves the next an allocation.
    static SPARE: Cell<Vec<Placed>> = const { Cell::new(Vec::new()) };
}

/// So many calls of one rank are listed on the stack.
const FEW_CALLS: usize = 16;
/// A thread keeps room for so many calls between groups, at about 200 bytes each.
const SPARE_CALLS: usize = 1024;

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

/// Runs the call that `make` gives, or adds it to the open group.
///
/// # Safety
///
/// The call meets the terms of [`Call::untyped`], from now on.
#[inline(always)]
pub(crate) unsafe fn submit_call(
    shared: Held,
    make: impl FnOnce() -> Result<Call<'static>>,
) -> Result {
    // SAFETY: it has no destructor, so it lasts as long as this thread.
    let mut group = unsafe { &*OPEN.with(std::ptr::from_ref) }.borrow_mut();
    if group.depth > 0 {
        // With room made first, nothing comes between making the call and storing it.
        group.calls.reserve(1);
        group.calls.push((shared, make()?));
        return Ok(Code::Success);
    }
    drop(group);
    // SAFETY: the caller's promise.
    unsafe { run_alone(&shared, &make()?) }
}

/// # Safety
///
/// As for [`submit_call`].
#[inline(never)]
unsafe fn run_alone(shared: &SharedRank, call: &Call<'_>) -> Result {
    // SAFETY: the caller's promise.
    shared.with_rank(|rank| unsafe { run_on(shared, rank, &[(rank, call)]) })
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

/// Returns 1 for a rank's send to itself, and -1 for its receive.
#[inline]
fn own_balance(rank: &Rank, call: &Call<'_>) -> isize {
    match call.operation() {
        Operation::Send { peer } => isize::from(peer == rank.rank()),
        Operation::Recv { peer } => -isize::from(peer == rank.rank()),
        _ => 0,
    }
}

/// Takes the sum of [`own_balance`] over a rank's calls.
#[inline]
fn check_pairs(unpaired: isize) -> Result<()> {
    match unpaired {
        0 => Ok(()),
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
unsafe fn run_on(shared: &SharedRank, rank: &Rank, calls: &[(&Rank, &Call<'_>)]) -> Result {
    check_pairs(calls.iter().map(|(_, call)| own_balance(rank, call)).sum())?;
    // SAFETY: the caller's promise.
    unsafe { Rank::run_untyped(calls) }.inspect_err(|_| shared.note_report(rank))?;
    Ok(Code::Success)
}

/// # Safety
///
/// As for [`submit_call`].
unsafe fn run_calls(calls: &[Placed]) -> Result {
    if let [(first, _), rest @ ..] = calls
        && rest.iter().all(|(shared, _)| shared.handle == first.handle)
    {
        return first.with_rank(|rank| {
            let each = calls.iter().map(|(_, call)| (&*rank, call));
            let (mut few, many);
            let placed = if calls.len() <= FEW_CALLS {
                few = ArrayVec::<_, FEW_CALLS>::new();
                few.extend(each);
                &few[..]
            } else {
                many = Vec::from_iter(each);
                &many[..]
            };
            // SAFETY: the caller's promise.
            unsafe { run_on(first, rank, placed) }
        });
    }
    // In one order, so that two threads cannot each hold what the other needs.
    let mut distinct = Vec::from_iter(calls.iter().map(|(shared, _)| shared));
    distinct.sort_by_key(|shared| shared.handle);
    distinct.dedup_by_key(|shared| shared.handle);
    let locked = Vec::from_iter(distinct.iter().map(|shared| shared.lock()));
    let ranks = locked.iter().map(|rank| rank.as_ref().ok_or_else(ended));
    let ranks = ranks.collect::<Result<Vec<_>>>()?;
    let mut unpaired = vec![0; ranks.len()];
    let placed = Vec::from_iter(calls.iter().map(|(shared, call)| {
        let index = distinct.partition_point(|other| other.handle < shared.handle);
        unpaired[index] += own_balance(ranks[index], call);
        (ranks[index], call)
    }));
    unpaired.into_iter().try_for_each(check_pairs)?;
    // SAFETY: the caller's promise.
    let Err(failure) = (unsafe { Rank::run_untyped(&placed) }) else {
        return Ok(Code::Success);
    };
    (distinct.iter().zip(ranks)).for_each(|(shared, rank)| shared.note_report(rank));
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
                drop(Comm::remove(made.shared.handle));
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
    if let Some(mut calls) = calls {
        // SAFETY: promised to `submit_call`.
        let outcome = unsafe { run_calls(&calls) };
        calls.clear();
        calls.shrink_to(SPARE_CALLS);
        // The list is gone if a destructor of the program's calls in.
        let _ = SPARE.try_with(|spare| spare.set(calls));
        return outcome;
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
        OPEN.with_borrow_mut(|group| {
            if group.depth == 0 {
                group.calls = SPARE.try_with(Cell::take).unwrap_or_default();
            }
            group.depth += 1;
        });
        Ok(Code::Success)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> Code {
    entry("ncclGroupEnd", end)
}
