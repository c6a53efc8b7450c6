//! Calls that run together.

use std::cell::RefMut;

use crate::cpu::{Engine, drive};
use crate::{Call, Communicator, Result};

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
    /// If any has a wrong argument, none runs. If one fails, so does each communicator with a call unfinished.
    pub fn run(self) -> Result<()> {
        let mut engines = gather(
            &self.calls,
            Communicator::engine,
            Engine::begin,
            Engine::prepare,
        )?;
        // SAFETY: `self` holds the calls until this returns.
        unsafe { drive(&mut engines) }
    }
}

/// The engine of each communicator that the calls name, begun once and with its calls prepared in order.
pub(crate) fn gather<'a, Comm, Call, E>(
    calls: &[(&'a Comm, Call)],
    engine: impl Fn(&'a Comm) -> RefMut<'a, E>,
    begin: impl Fn(&mut E) -> Result<()>,
    prepare: impl Fn(&mut E, &Call) -> Result<()>,
) -> Result<Vec<RefMut<'a, E>>> {
    let (mut comms, mut engines) = (Vec::<&Comm>::new(), Vec::<RefMut<'a, E>>::new());
    for (comm, call) in calls {
        let known = comms.iter().rposition(|known| std::ptr::eq(*known, *comm));
        let index = known.unwrap_or(comms.len());
        if known.is_none() {
            comms.push(comm);
            begin(engines.push_mut(engine(comm)))?;
        }
        prepare(&mut engines[index], call)?;
    }
    Ok(engines)
}
