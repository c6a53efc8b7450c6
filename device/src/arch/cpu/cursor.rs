//! One role on one channel: the outer and inner loops, as a cursor that can stop at any wait.

use super::ipc_registration::call_in;
use super::links::Links;
use super::memory::Mapped;
use super::recording::Role;
use super::reduce::Folds;
use super::registration::{Registration, Span};
use super::slice::{NARROW, Slice, WIDE};
use super::stage::MoveCoded;
use super::wait_reason::{self, WaitReason};
use crate::element::Arithmetic;
use crate::geometry::{Geometry, Pass};
use crate::schedule::Primitive;
use crate::wire::Protocol;

/// One rank's part in one call: what all its cursors share.
#[derive(Clone, Copy)]
pub struct Work {
    /// The caller's input; empty where the rank has none.
    pub input: Span,
    /// The caller's output; empty where the rank has none.
    pub output: Span,
    /// Where chunks lie.
    pub geometry: Geometry,
    /// The protocol of every link that it uses.
    pub protocol: Protocol,
    /// The call's arithmetic.
    pub arithmetic: Arithmetic,
    /// The functions for that arithmetic.
    pub folds: Folds,
    /// What takes their place if messages are encoded. No link is then direct, or driven as a stream.
    pub codec: Option<MoveCoded>,
    /// Whether each fold is a balanced tree.
    pub is_pairwise: bool,
    /// What every header must hold.
    pub digest: u64,
    /// Whether direct primitives skip the FIFO where they can. Only under Simple, and unscaled.
    pub direct: bool,
    /// The offsets and lengths of the input and the output among this process's shared buffers, each empty if it lies
    /// elsewhere. All ranks have them or none, and only where `direct` could be.
    pub ipc_registrations: Option<[Span; 2]>,
    /// Whether the output is too large for the cache, and is better written past it.
    pub bypasses_cache: bool,
    /// Whether its folds ask for their lines ahead of time.
    pub looks_ahead: bool,
    /// Whether slices drive their links' [`Stream`](super::Stream)s themselves. Only under Simple.
    pub drives_sockets: bool,
}

/// Why a cursor has not ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// It needs data, a credit or a registration from a peer.
    Waiting,
    /// A peer sent data of another call.
    Mismatch {
        /// That peer.
        peer: usize,
    },
    /// It can go on once a peer's shared buffers are [mapped](Links::open_window).
    Unmapped {
        /// That peer.
        peer: usize,
    },
    /// A peer has failed, and took back its buffers in the middle of a slice.
    Seized {
        /// That peer.
        peer: usize,
    },
    /// The schedule reached outside a buffer, which was left untouched.
    OutOfBounds,
    /// A user's function panicked.
    Panicked,
}

/// One turn that a thread gives its cursors.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    /// How often a cursor may look again for a message. It is 0 unless the thread has nothing else to do.
    pub spins: u32,
    /// Counts whatever moved.
    pub progress: u64,
    /// After so many slices, a cursor stops as if it had to wait.
    pub most_slices: u64,
}

impl Turn {
    /// One in which nothing has moved yet.
    #[inline]
    pub const fn new(spins: u32) -> Self {
        Self {
            spins,
            progress: 0,
            most_slices: u64::MAX,
        }
    }
}

/// How far a role has come.
#[derive(Clone, Copy, Debug)]
pub struct Cursor {
    scratch: Span,
    pass: Pass,
    /// The end of the channel's share.
    end: u64,
    /// The index of the next primitive; the number of primitives once all passes are done.
    step: usize,
    skip: u32,
}

impl Cursor {
    /// Starts a role on the call's `channel`th channel, and opens its registrations.
    #[inline]
    pub fn start(role: &Role, work: &Work, links: &Links, channel: u32, scratch: Span) -> Self {
        if work.direct {
            own_registrations(role, work, links)
                .for_each(|registration| registration.open([work.input, work.output]));
        }
        if let Some(buffers) = work.ipc_registrations {
            let (read, written) = own_ipc_registrations(role, work, links);
            read.chain(written)
                .for_each(|registration| registration.open(buffers));
        }
        let (offset, end) = work.geometry.share(channel);
        Self {
            scratch,
            pass: work.geometry.pass(offset, end),
            end,
            step: 0,
            skip: 0,
        }
    }

    /// A role on a call's only channel, with no registration or scratch, that has done the primitives before `step`.
    #[cold]
    pub fn resume(work: &Work, step: usize) -> Self {
        let end = work.geometry.block_len;
        Self {
            scratch: Span::default(),
            pass: work.geometry.pass(0, end),
            end,
            step,
            skip: 0,
        }
    }

    /// Runs until the role ends or must wait, adding the slices that it moved to `turn`.
    ///
    /// # Safety
    ///
    /// The arguments are those of [`Self::start`], and the role is bound to these links and passed the checker.
    /// From `start` until this succeeds or [`Self::revoke`] returns, the input may be read and the output and
    /// scratch written, and nothing but this call's cursors touches them. Input and output are disjoint, or in
    /// place as the collective defines it.
    #[inline]
    pub unsafe fn advance(
        &mut self,
        role: &Role,
        work: &Work,
        links: &mut Links,
        turn: &mut Turn,
    ) -> Result<(), Stop> {
        let specialised = match (work.protocol, role.is_narrow) {
            (Protocol::Simple, true) => Self::advance_as::<{ Protocol::Simple as usize }, NARROW>,
            (Protocol::Ll, true) => Self::advance_as::<{ Protocol::Ll as usize }, NARROW>,
            (Protocol::Ll128, true) => Self::advance_as::<{ Protocol::Ll128 as usize }, NARROW>,
            (Protocol::Simple, false) => Self::advance_as::<{ Protocol::Simple as usize }, WIDE>,
            (Protocol::Ll, false) => Self::advance_as::<{ Protocol::Ll as usize }, WIDE>,
            (Protocol::Ll128, false) => Self::advance_as::<{ Protocol::Ll128 as usize }, WIDE>,
        };
        // SAFETY: passed on from the caller.
        unsafe { specialised(self, role, work, links, turn) }
    }

    /// # Safety
    ///
    /// As for [`Self::advance`].
    unsafe fn advance_as<const PROTOCOL: usize, const OPERANDS: usize>(
        &mut self,
        role: &Role,
        work: &Work,
        links: &mut Links,
        turn: &mut Turn,
    ) -> Result<(), Stop> {
        let before = turn.progress;
        while let Some(step) = role.steps.get(self.step) {
            let slice = Slice::<OPERANDS> {
                protocol: Protocol::ALL[PROTOCOL],
                spins: turn.spins,
                work,
                step,
                scratch: self.scratch,
                pass: &self.pass,
                skip: self.skip,
            };
            // SAFETY: passed on from the caller.
            unsafe { slice.run(links) }?;
            turn.progress += 1;
            self.skip += work.geometry.slice_len;
            if self.skip >= self.pass.chunk_len {
                self.skip = 0;
                self.step += 1;
                let next_offset = self.pass.offset + u64::from(self.pass.len);
                if self.step == role.steps.len() && next_offset < self.end {
                    self.step = 0;
                    self.pass = work.geometry.pass(next_offset, self.end);
                }
            }
            if turn.progress - before == turn.most_slices {
                return Err(Stop::Waiting);
            }
        }
        if work.direct || work.has_shared_buffers() {
            for &link in &role.readers {
                let link = &mut links.senders[link];
                let is_registered = work.direct && link.direct
                    || work.has_shared_buffers() && link.ipc_registration.is_some();
                if is_registered && !link.end.is_drained() {
                    return Err(Stop::Waiting);
                }
            }
            Self::revoke(role, work, links);
        }
        Ok(())
    }

    /// Where its present pass starts in a block. It has done its part in all before.
    pub fn offset(&self) -> u64 {
        self.pass.offset
    }

    /// The primitive of its next slice.
    pub fn primitive(&self, role: &Role) -> Option<Primitive> {
        role.steps.get(self.step).map(|step| step.primitive)
    }

    /// Each peer that it waits for, what for, and the step of their connection.
    #[cold]
    pub fn wait_reasons(
        &self,
        role: &Role,
        work: &Work,
        links: &mut Links,
    ) -> Vec<(usize, WaitReason, u64)> {
        match role.steps.get(self.step) {
            Some(step) => wait_reason::of_primitive(step, work, links),
            None => wait_reason::of_readers(&role.readers, links),
        }
    }

    /// Closes the role's registrations. A peer holds one for a slice at most, and never while it waits.
    ///
    /// Returns whether another process was cut off while it wrote. It may yet finish that slice, within the whole pages
    /// of the output.
    pub fn revoke(role: &Role, work: &Work, links: &Links) -> bool {
        for registration in own_registrations(role, work, links).filter(|_| work.direct) {
            while !registration.try_close() {
                std::thread::yield_now();
            }
        }
        let (read, written) = own_ipc_registrations(role, work, links);
        read.for_each(|registration| _ = call_in(&registration));
        written.filter(call_in).count() > 0
    }
}

impl Work {
    /// Whether other processes may touch one of its buffers.
    #[inline(always)]
    fn has_shared_buffers(&self) -> bool {
        (self.ipc_registrations).is_some_and(|[input, output]| input.size() + output.size() > 0)
    }
}

/// The registrations by which other processes read this rank's buffers, and those by which they write.
fn own_ipc_registrations<'a>(
    role: &'a Role,
    work: &Work,
    links: &'a Links,
) -> (
    impl Iterator<Item = Registration<'a, Mapped>> + use<'a>,
    impl Iterator<Item = Registration<'a, Mapped>> + use<'a>,
) {
    let (digest, has_shared_buffers) = (work.digest, work.has_shared_buffers());
    let readers = role.readers.iter().map(|&link| &links.senders[link]);
    let writers = role.writers.iter().map(|&link| &links.receivers[link]);
    (
        (readers.filter(move |link| has_shared_buffers && link.ipc_registration.is_some()))
            .map(move |link| link.own_registration(digest)),
        (writers.filter(move |link| has_shared_buffers && link.ipc_registration.is_some()))
            .map(move |link| link.own_registration(digest)),
    )
}

fn own_registrations<'a>(
    role: &'a Role,
    work: &Work,
    links: &'a Links,
) -> impl Iterator<Item = Registration<'a, Mapped>> {
    let digest = work.digest;
    let readers = role
        .readers
        .iter()
        .map(|&link| &links.senders[link])
        .filter(|link| link.direct);
    let writers = role
        .writers
        .iter()
        .map(|&link| &links.receivers[link])
        .filter(|link| link.direct);
    readers
        .map(move |link| link.own_registration(digest))
        .chain(writers.map(move |link| link.own_registration(digest)))
}
