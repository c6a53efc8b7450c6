//! Aborts ranks, those that have yet to start included.

use std::sync::{Arc, Mutex, Weak};

use crate::control::Desk;
use crate::handle::Handle;
use crate::lock;

/// Its copies are one switch.
#[derive(Clone, Debug, Default)]
pub struct Switch(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    is_thrown: bool,
    ranks: Vec<Weak<Desk>>,
}

impl Switch {
    /// Makes it abort this rank, at once if it has been thrown.
    pub fn attach(&self, handle: &Handle) {
        let mut state = lock(&self.0);
        state.ranks.retain(|rank| rank.strong_count() > 0);
        state.ranks.push(Arc::downgrade(&handle.0));
        if state.is_thrown {
            handle.mark_aborted();
        }
    }

    /// Whether it has been thrown.
    pub fn is_thrown(&self) -> bool {
        lock(&self.0).is_thrown
    }

    /// Its ranks that still exist.
    pub fn ranks(&self) -> Vec<Handle> {
        lock(&self.0)
            .ranks
            .iter()
            .filter_map(Weak::upgrade)
            .map(Handle)
            .collect()
    }

    /// Aborts its ranks, and returns once their peers have been told.
    pub fn throw(&self) {
        lock(&self.0).is_thrown = true;
        let ranks = self.ranks();
        // All first, so that their own threads tell their peers side by side.
        ranks.iter().for_each(Handle::mark_aborted);
        ranks.iter().for_each(Handle::spread_fault);
    }
}
