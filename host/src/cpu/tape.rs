//! Times a rank's jobs and their slices, for `ROUNDEL_RECORD`.

use roundel_device::arch::cpu::{Links, Role, Stop, Task, Turn, Work};
use roundel_device::schedule as device;
use roundel_dsl::ir::{Buffer, Inbound, Outbound, Primitive};
use roundel_transports::{Lane, Record};
use rustc_hash::FxHashMap;

use crate::record::{Recorder, Slice};

/// Of one job. Later ones are left out.
const MOST_SLICES: usize = 1 << 16;

pub(super) struct Tape {
    pub recorder: Recorder,
    /// Of each lane's running job: when its group started, and its slices so far.
    running: FxHashMap<Lane, (u64, Vec<Slice>)>,
}

impl Tape {
    pub fn new(recorder: Recorder) -> Box<Self> {
        Box::new(Self {
            recorder,
            running: FxHashMap::default(),
        })
    }

    /// The first jobs of these lanes start together.
    #[cold]
    pub fn start(&mut self, lanes: impl Iterator<Item = Lane>) {
        let now = self.recorder.now();
        self.running
            .extend(lanes.map(|lane| (lane, (now, Vec::new()))));
    }

    /// As [`Task::advance`], for the role and channel of a job in a lane.
    ///
    /// # Safety
    ///
    /// The same.
    #[cold]
    pub unsafe fn advance(
        &mut self,
        (task, role): (&mut Task, &Role),
        (lane, channel, number): (Lane, u32, Option<u8>),
        work: &Work,
        links: &mut Links,
        turn: &mut Turn,
    ) -> Result<(), Stop> {
        let slices = &mut self.running.entry(lane).or_default().1;
        for _ in 0..turn.most_slices {
            let (primitive, start) = (task.primitive(role), self.recorder.now());
            let mut step = Turn {
                most_slices: 1,
                ..Turn::new(0)
            };
            // SAFETY: passed on from the caller.
            let outcome = unsafe { task.advance(role, work, links, &mut step) };
            let Some(primitive) = primitive.filter(|_| step.progress > 0) else {
                return outcome;
            };
            turn.progress += 1;
            if slices.len() < MOST_SLICES {
                slices.push(Slice(
                    channel,
                    number,
                    name(primitive).into(),
                    start,
                    self.recorder.now(),
                ));
            }
        }
        Err(Stop::Waiting)
    }

    #[cold]
    pub fn end(&mut self, record: &Record) {
        let (start, slices) = self.running.entry(record.lane).or_default();
        self.recorder.write(
            record,
            [*start, self.recorder.now()],
            std::mem::take(slices),
        );
    }
}

/// The device crate has no dependencies, and so its own copy of these types.
fn name(primitive: device::Primitive) -> &'static str {
    let own = Primitive {
        inbound: primitive.inbound.map(|inbound| match inbound {
            device::Inbound::Fifo => Inbound::Fifo,
            device::Inbound::Written => Inbound::Written,
            device::Inbound::Read => Inbound::Read,
        }),
        source: primitive.source.and(Some(Buffer::Input)),
        target: primitive.target.and(Some(Buffer::Output)),
        outbound: primitive.outbound.map(|outbound| match outbound {
            device::Outbound::Fifo => Outbound::Fifo,
            device::Outbound::Write => Outbound::Write,
            device::Outbound::Offer => Outbound::Offer,
        }),
        wide: false,
    };
    own.name().unwrap_or("transfer")
}
