//! Calls that run together.

use roundel_transports::DefaultFloatMode;
use rustc_hash::FxHashMap;

use super::rank::{AnyEngine, with_engine};
use super::{Rank, input_copy};
use crate::backend::Backend;
use crate::call::Operation;
use crate::plan::MOST_RANKS;
use crate::{Call, Communicator, Error, Result};

/// The collectives, sends and receives of one rank in one group. Each takes a few hundred bytes.
const MOST_REQUESTS: usize = 1 << 20;

/// Calls that progress together, so that none has to end before another can start.
///
/// Use one where ranks send to each other, or where one thread drives several ranks. A communicator's
/// collectives still run in the order given, and so do its sends to one peer.
///
/// ```
/// use roundel::{Call, Communicator, Group, Op};
///
/// let comms = Communicator::init_all(3)?;
/// let mut buffers = [[1, 2], [10, 20], [100, 200]];
/// let mut group = Group::new();
/// for (comm, buffer) in comms.iter().zip(&mut buffers) {
///     group.push(comm, Call::all_reduce_in_place(buffer, Op::Sum));
/// }
/// group.run()?;
/// assert_eq!(buffers, [[111, 222]; 3]);
/// # Ok::<(), roundel::Error>(())
/// ```
#[derive(Debug, Default)]
#[must_use = "a group does nothing until it is run"]
pub struct Group<'a> {
    calls: Vec<(&'a Communicator, Call<'a>)>,
}

impl<'a> Group<'a> {
    /// An empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds one rank's call.
    pub fn push(&mut self, comm: &'a Communicator, call: Call<'a>) {
        self.calls.push((comm, call));
    }

    /// Runs every call, and returns when all have ended.
    ///
    /// If any has a wrong argument, or a rank has more than 2^20 collectives, sends and receives, none runs. If one
    /// fails, so does each communicator with a call unfinished.
    pub fn run(self) -> Result<()> {
        run(self.calls.iter().map(|(comm, call)| (&comm.rank, call)))
    }
}

/// Runs or enqueues calls, whose buffers lie in their ranks' memory. If any has a wrong argument, none starts.
#[inline]
pub(super) fn run<'a>(
    calls: impl ExactSizeIterator<Item = (&'a Rank, &'a Call<'a>)> + Clone,
) -> Result<()> {
    check_size(calls.clone())?;
    match calls.clone().any(|(rank, call)| rank.may_copy_input(call)) {
        true => input_copy::run(&mut { calls }),
        false => run_as_given(calls),
    }
}

#[inline]
pub(super) fn run_as_given<'a>(
    calls: impl Iterator<Item = (&'a Rank, &'a Call<'a>)> + Clone,
) -> Result<()> {
    let mut ranks = calls.clone().map(|(rank, _)| rank);
    match ranks.next() {
        None => Ok(()),
        // The usual group needs no lists.
        Some(first) if ranks.all(|rank| std::ptr::eq(rank, first)) => {
            first.run_all(calls.map(|(_, call)| call))
        }
        Some(_) => run_on_several(&mut { calls }),
    }
}

fn run_on_several<'a>(calls: &mut dyn Iterator<Item = (&'a Rank, &'a Call<'a>)>) -> Result<()> {
    let _mode = DefaultFloatMode::enter();
    let (mut ranks, mut engines) = (Vec::<&Rank>::new(), Vec::new());
    for (rank, call) in calls {
        let known = ranks.iter().rposition(|known| std::ptr::eq(*known, rank));
        let index = known.unwrap_or(ranks.len());
        if known.is_none() {
            ranks.push(rank);
            with_engine!(*engines.push_mut(rank.engine.borrow_mut()), engine => engine.begin())?;
        }
        with_engine!(engines[index], engine => engine.prepare(call))?;
    }

    let (mut cpus, mut gpus) = (Vec::new(), Vec::new());
    for engine in &mut engines {
        match &mut **engine {
            AnyEngine::Cpu(engine) => cpus.push_mut(engine).seal()?,
            AnyEngine::Cuda(engine) => gpus.push_mut(engine).seal()?,
        }
    }
    for (index, gpu) in gpus.iter().enumerate() {
        (gpus[..index].iter()).try_for_each(|earlier| earlier.backend.check_apart(&gpu.backend))?;
    }
    // SAFETY: the calls are borrowed until this returns.
    unsafe {
        // The GPUs come first, since their calls are only enqueued. A launch takes a lock that CPU ranks have no use for.
        if !gpus.is_empty() {
            Backend::submit(&mut Vec::from_iter(
                gpus.into_iter().map(|engine| engine.commit()),
            ))?;
        }
        Backend::submit(&mut Vec::from_iter(
            cpus.into_iter().map(|engine| engine.commit()),
        ))
    }
}

/// Refuses a group that is too large, before any of it is connected.
#[inline]
fn check_size<'a>(calls: impl ExactSizeIterator<Item = (&'a Rank, &'a Call<'a>)>) -> Result<()> {
    if calls.len() <= MOST_REQUESTS / (2 * MOST_RANKS) {
        return Ok(());
    }
    let mut totals = FxHashMap::default();
    for (comm, call) in calls {
        let (rank, ranks) = (comm.rank(), comm.ranks());
        let total = totals.entry(std::ptr::from_ref(comm)).or_insert(0);
        // Every rank counts as the root does, so that all refuse the same group.
        *total += match call.operation {
            Operation::AllToAll { .. }
            | Operation::AllToAllRanges { .. }
            | Operation::Uneven { .. } => 2 * ranks,
            Operation::Gather { .. } | Operation::Scatter { .. } => ranks,
            _ => 1,
        };
        if *total > MOST_REQUESTS {
            return Err(Error::invalid(format!(
                "rank {rank} has more than {MOST_REQUESTS} collectives, sends and receives in one group; split it"
            )));
        }
    }
    Ok(())
}
