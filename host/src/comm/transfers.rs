//! Sends and receives that begin at any time, and end in any order.

use std::time::Duration;

use roundel_transports::Lane;

use super::rank::AnyEngine;
use crate::backend::Engine;
use crate::backend::cpu::{BackgroundRun, Cpu};
use crate::call::Operation;
use crate::{Call, Communicator, Error, Result};

/// A communicator that runs sends and receives in the background of one thread, where a [`Group`](crate::Group) would
/// have to know them all beforehand. Each peer can have one send and one receive running.
///
/// Nothing moves outside [`Self::advance`].
#[derive(Debug)]
pub struct Transfers(Communicator);

impl Transfers {
    /// Takes over a communicator.
    pub fn new(comm: Communicator) -> Self {
        Self(comm)
    }

    /// See [`Communicator::set_timeout`].
    pub fn set_timeout(&self, timeout: Duration) {
        self.0.set_timeout(timeout);
    }

    /// Starts a send to another rank, or a receive from one.
    ///
    /// # Safety
    ///
    /// Its buffer stays as good as borrowed until it no longer [runs](Self::is_running), or this is dropped.
    pub unsafe fn start(&mut self, call: Call<'_>) -> Result<()> {
        let rank = self.0.rank();
        let [sender, receiver] = match call.operation {
            Operation::Send { peer } if peer != rank => [rank, peer],
            Operation::Recv { peer } if peer != rank => [peer, rank],
            _ => {
                return Err(Error::invalid(
                    "a transfer is a send to another rank, or a receive from one",
                ));
            }
        };
        if self.is_running(sender, receiver) {
            return Err(Error::invalid(format!(
                "a transfer from rank {sender} to rank {receiver} is still running"
            )));
        }
        self.with_engine(|engine| {
            engine.begin()?;
            engine.prepare(&call)?;
            engine.commit().start();
            Ok(())
        })
    }

    fn with_engine<T>(&self, act: impl FnOnce(&mut Engine<Cpu>) -> T) -> T {
        match &mut *self.0.rank.engine.borrow_mut() {
            AnyEngine::Cpu(engine) => act(engine),
            AnyEngine::Cuda(_) => unreachable!("a `Communicator` is on the CPU"),
        }
    }

    /// Whether this rank's end of a transfer between these ranks has started, and has neither ended nor failed.
    pub fn is_running(&self, sender: usize, receiver: usize) -> bool {
        let ranks = self.0.ranks();
        sender < ranks
            && receiver < ranks
            && self.with_engine(|engine| engine.backend.is_running(Lane::between(sender, receiver)))
    }

    /// Moves data until a transfer ends, none runs, or it `is_interrupted`. An error ends them all.
    ///
    /// Only a receive from a peer that `is_awaited` can time out or lose that peer, so one may be started on the chance.
    pub fn advance(
        &mut self,
        is_awaited: impl Fn(usize) -> bool,
        is_interrupted: impl Fn() -> bool,
    ) -> Result<()> {
        let rank = self.0.rank();
        let is_awaited = |sender, _| sender == rank || is_awaited(sender);
        self.advance_awaiting(is_awaited, is_interrupted)
    }

    /// [`Self::advance`], where sends too need not be awaited. `is_awaited` takes the sender and the receiver.
    #[doc(hidden)]
    pub fn advance_awaiting(
        &mut self,
        is_awaited: impl Fn(usize, usize) -> bool,
        is_interrupted: impl Fn() -> bool,
    ) -> Result<()> {
        let is_needed = |lane: Lane| (lane.pair()).is_none_or(|[from, to]| is_awaited(from, to));
        let background = BackgroundRun {
            is_needed: &is_needed,
            is_interrupted: &is_interrupted,
        };
        // SAFETY: promised to `Self::start`.
        self.with_engine(|engine| unsafe { engine.backend.advance(&background) })
    }
}

impl Drop for Transfers {
    fn drop(&mut self) {
        self.with_engine(|engine| engine.backend.cancel());
    }
}
