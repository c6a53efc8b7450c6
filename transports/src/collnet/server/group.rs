//! One group's thread. It reads, folds and writes whatever it can, and otherwise sleeps.
//!
//! A member that goes does not end the others' connections: they may have answers still to get, and if they need it,
//! its going is the error and not the reducer's.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use roundel_device::wire::{FIRST_SLOT, Format, SLOTS};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use super::budget::{Budget, Share};
use super::fold;
use super::member::Member;
use crate::connection::{Relay, Staging};
use crate::control::{Membership, Progress, Shape};
use crate::fault::{ErrorKind, Fault};
use crate::local::memory::{Allocation, HostMemory, Memory};
use crate::os::lock;

/// What a member takes beside its slots: counters, queues, and a share of a thread.
const OVERHEAD: u64 = 64 << 10;
/// A rank asks each node that it is told of, and follows their waits to any others.
const MOST_TOLD: usize = 4;

#[derive(Debug)]
pub(super) struct ReductionGroup {
    shape: Shape,
    /// The slots from which every member's answers are sent.
    answers: Allocation,
    /// Wakes the thread.
    bell: OwnedFd,
    board: Mutex<Board>,
    _share: Share,
}

/// What the group's thread shares with the control thread.
#[derive(Debug)]
struct Board {
    /// By node.
    memberships: Vec<LocalDevice>,
    /// The first that has not been folded.
    step: u64,
    arrivals: Vec<(usize, Member)>,
    thread: Option<JoinHandle<()>>,
    is_stopped: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum LocalDevice {
    Empty,
    /// Its next slice has not come.
    Unheard,
    /// Its answers leave no slot for the next.
    Unread,
    Ready,
    Left,
}

impl LocalDevice {
    fn of(member: &Member, step: u64) -> Self {
        if member.answers.head() + SLOTS <= step {
            Self::Unread
        } else if member.slices.tail() <= step {
            Self::Unheard
        } else {
            Self::Ready
        }
    }
}

impl ReductionGroup {
    /// Takes the whole group's memory from the budget, so that groups which are half there cannot starve each other.
    pub(super) fn new(nodes: u32, shape: Shape, budget: &Budget) -> Result<Self, Fault> {
        let stride = u64::from(Format::stride(shape.slot_len));
        // A stream's reader may hold one more slot's worth.
        let share = budget.take((u64::from(nodes) + 1) * ((SLOTS + 1) * stride + OVERHEAD))?;
        Ok(Self {
            shape,
            answers: HostMemory.allocate((SLOTS * stride) as usize, &[])?,
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
                .map_err(|error| Fault::system("start a group", error))?,
            board: Mutex::new(Board {
                memberships: vec![LocalDevice::Empty; nodes as usize],
                step: shape.first_step,
                arrivals: Vec::new(),
                thread: None,
                is_stopped: false,
            }),
            _share: share,
        })
    }

    /// Fails unless there is such a place to be had.
    pub(super) fn check(&self, membership: Membership, shape: Shape) -> Result<(), Fault> {
        let (memberships, own) = (&lock(&self.board).memberships, self.shape);
        let message = if (membership.nodes as usize, shape) != (memberships.len(), own) {
            format!(
                "it has {} nodes and {shape:?}, but its group has {} and {own:?}",
                membership.nodes,
                memberships.len()
            )
        } else if memberships[membership.node as usize] != LocalDevice::Empty {
            format!("node {} has joined its group already", membership.node)
        } else {
            return Ok(());
        };
        Err(Fault::new(ErrorKind::Mismatch, message))
    }

    /// A new member's FIFOs, for its slices and for its answers.
    pub(super) fn stage(&self) -> Result<[Staging; 2], Fault> {
        let Shape {
            slot_len,
            first_step,
        } = self.shape;
        let staging = |counters, slots| {
            let staging = Staging {
                counters,
                slots,
                on_gpu: None,
                slot_len,
                first_step,
            };
            staging.set_head(first_step);
            staging.set_tail(first_step);
            staging
        };
        let own = HostMemory.allocate(Format::connection_len(slot_len), &[])?;
        Ok([
            staging(own.clone(), own.after(FIRST_SLOT)),
            staging(HostMemory.allocate(FIRST_SLOT, &[])?, self.answers.clone()),
        ])
    }

    /// A member that is not taken finds its stream closed.
    pub(super) fn admit(self: Arc<Self>, node: u32, member: Member) {
        let (mut board, node) = (lock(&self.board), node as usize);
        if board.is_stopped || board.memberships[node] != LocalDevice::Empty {
            return;
        }
        if board.thread.is_none() {
            let group = Arc::clone(&self);
            let builder = std::thread::Builder::new().name("roundel-group".into());
            match builder.spawn(move || group.run()) {
                Ok(thread) => board.thread = Some(thread),
                Err(error) => return tracing::warn!(%error, "cannot start a group's thread"),
            }
        }
        board.memberships[node] = LocalDevice::Unheard;
        board.arrivals.push((node, member));
        self.ring();
    }

    /// `None` unless the asker's node is a member.
    pub(super) fn progress(&self, asker: u32) -> Option<Progress> {
        let board = lock(&self.board);
        if matches!(
            board.memberships.get(asker as usize)?,
            LocalDevice::Empty | LocalDevice::Left
        ) {
            return None;
        }
        let others = |wanted: LocalDevice| {
            let found = (0..).zip(&board.memberships);
            found.filter_map(move |(node, &membership)| {
                (membership == wanted && node != asker).then_some(node)
            })
        };
        let unheard = [LocalDevice::Left, LocalDevice::Empty, LocalDevice::Unheard]
            .into_iter()
            .flat_map(others);
        Some(Progress {
            step: board.step,
            unheard: unheard.take(MOST_TOLD).collect(),
            unread: others(LocalDevice::Unread).take(MOST_TOLD).collect(),
        })
    }

    /// Closes its members' connections, and waits for its thread.
    pub(super) fn stop(&self) {
        let thread = {
            let mut board = lock(&self.board);
            board.is_stopped = true;
            board.thread.take()
        };
        self.ring();
        drop(thread.map(JoinHandle::join));
    }

    fn ring(&self) {
        // It fails only if the bell is ringing already.
        let _ = rustix::io::write(&self.bell, &1_u64.to_ne_bytes());
    }

    fn run(&self) {
        // A thread inherits the mode of the one that made it.
        let _mode = crate::os::DefaultFloatMode::enter();
        let (mut members, mut step) = {
            let board = lock(&self.board);
            (
                Vec::from_iter(board.memberships.iter().map(|_| None)),
                board.step,
            )
        };
        loop {
            let mut has_moved = pump(&mut members, |member| &mut *member.receiver);
            // One at a time, so that an answer leaves while it is still in the cache.
            if fold_step(&members, step) {
                (step, has_moved) = (step + 1, true);
            }
            // Before any answer leaves, or a rank that took it and left would seem to be lacking.
            if !self.post(&mut members, step, &mut has_moved) {
                return;
            }
            has_moved |= pump(&mut members, |member| &mut *member.sender);
            if !has_moved {
                self.sleep(&mut members);
            }
        }
    }

    /// Shows how the members stand, admits those that have arrived, and tells whether to go on.
    fn post(&self, members: &mut [Option<Member>], step: u64, has_moved: &mut bool) -> bool {
        let mut board = lock(&self.board);
        for (node, member) in board.arrivals.drain(..) {
            (members[node], *has_moved) = (Some(member), true);
        }
        board.step = step;
        for (membership, member) in board.memberships.iter_mut().zip(&*members) {
            *membership = match member {
                Some(member) => LocalDevice::of(member, step),
                None if *membership == LocalDevice::Empty => LocalDevice::Empty,
                None => LocalDevice::Left,
            };
        }
        if members.iter().all(Option::is_none) {
            board.thread = None;
            return false;
        }
        !board.is_stopped
    }

    fn sleep(&self, members: &mut [Option<Member>]) {
        let control_planes = || {
            (0..)
                .zip(&*members)
                .filter_map(|(node, member)| Some((node, member.as_ref()?)))
        };
        let (nodes, mut watched): (Vec<usize>, Vec<_>) = control_planes()
            .filter_map(|(node, member)| Some((node, member.departure()?)))
            .unzip();
        watched.push(PollFd::new(&self.bell, PollFlags::IN));
        let relays = control_planes().flat_map(|(_, member)| [&member.receiver, &member.sender]);
        watched.extend(relays.filter_map(|relay| relay.interest()));
        // An interruption only makes the sleep shorter.
        let _ = poll(&mut watched, None);
        let has_event = |index: usize| !watched[index].revents().is_empty();
        if has_event(nodes.len()) {
            let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        }
        let gone = (0..nodes.len()).filter(|&index| has_event(index));
        for node in Vec::from_iter(gone.map(|index| nodes[index])) {
            members[node] = None;
        }
    }
}

/// Pumps one relay of each member, drops those whose links have broken, and tells whether anything has changed.
fn pump(members: &mut [Option<Member>], relay: fn(&mut Member) -> &mut dyn Relay) -> bool {
    let mut has_moved = false;
    for (node, membership) in members.iter_mut().enumerate() {
        let Some(member) = membership else { continue };
        has_moved |= relay(member).pump().unwrap_or_else(|error| {
            tracing::debug!(node, %error, "a member has left its group");
            *membership = None;
            true
        });
    }
    has_moved
}

/// Folds a step if every member is ready for it, and tells whether all were.
fn fold_step(members: &[Option<Member>], step: u64) -> bool {
    let ready = members.iter().map(|member| {
        (member.as_ref()).filter(|member| LocalDevice::of(member, step) == LocalDevice::Ready)
    });
    let Some(ready) = ready.collect::<Option<Vec<_>>>() else {
        return false;
    };
    let slices = Vec::from_iter(ready.iter().map(|member| &member.slices));
    // SAFETY: a group has members, and staged them all alike. Each is ready, so its slice has come and its sender is
    // done with the answer's slot.
    let len = unsafe { fold::answer(&slices, &ready[0].answers, step) };
    for member in ready {
        member.slices.set_head(step + 1);
        member.answers.publish(step, len);
    }
    true
}
