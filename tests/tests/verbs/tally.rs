//! What a process's RDMA connections did, from the event that each end logs as it closes.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::Mutex;

use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

#[derive(Clone, Debug, Default)]
pub(crate) struct Tally {
    pub steps: u64,
    pub splits: u64,
    pub flushes: u64,
    /// Each end's port, and its peer's GID.
    pub paths: BTreeSet<String>,
    /// What was logged, warnings included.
    pub messages: BTreeSet<String>,
}

static TALLY: Mutex<Option<Tally>> = Mutex::new(None);

impl Tally {
    /// Of the ends that close during `body`. A process can do this once.
    pub(crate) fn of(body: impl FnOnce()) -> Self {
        tracing::subscriber::set_global_default(Listener).unwrap();
        body();
        TALLY
            .lock()
            .unwrap()
            .take()
            .expect("no RDMA connection was made")
    }
}

impl Visit for Tally {
    fn record_u64(&mut self, field: &Field, value: u64) {
        match field.name() {
            "steps" => self.steps += value,
            "splits" => self.splits += value,
            "flushes" => self.flushes += value,
            _ => {}
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        let texts = match field.name() {
            "path" => &mut self.paths,
            "message" => &mut self.messages,
            _ => return,
        };
        texts.insert(format!("{value:?}"));
    }
}

struct Listener;

impl Subscriber for Listener {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().ends_with("::verbs::ends") || *metadata.level() == Level::WARN
    }

    fn event(&self, event: &Event<'_>) {
        event.record(TALLY.lock().unwrap().get_or_insert_default());
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
