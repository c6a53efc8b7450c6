//! A role's first warp, its control warp: lane `i` tends the `i`th peer of each side.

use core::hint::select_unpredictable as select;

use super::block::{LinkId, block, manifest};
use super::end::End;
use super::registration;
use super::switch::Part;
use crate::arch::nvptx::form::Form;
use crate::arch::nvptx::mean::Weights;
use crate::arch::nvptx::role::Role;
use crate::arch::nvptx::shared::read;
use crate::arch::nvptx::wait::Outcome;
use crate::arch::nvptx::work::{Here, InShared, field, geometry};
use crate::arch::nvptx::{Uses, multimem, peers, ptx};
use crate::element::Packing;
use crate::geometry::{PACK, Pass, Piece};
use crate::launch::{Cause, Side};
use crate::schedule::Buffer;
use crate::wire::{Format, Protocol};

const FORMAT: Format = Format::of(Protocol::Simple);
/// From this length on, a slice takes longer to copy than the control warp does to start the next.
const SHORTEST_OVERLAPPED: u32 = 16 << 10;

/// Publishes the tails that the lanes of a role's control warp have put off. They all call it.
#[inline(always)]
pub unsafe fn publish_due(role: Role) {
    let due = manifest(role.index).due(role.thread());
    if due.tail.get() != 0 {
        ptx::fence_system();
        // SAFETY: the address is a link's tail, and the fence follows the workers' stores to its slot.
        unsafe { ptx::store_relaxed(due.tail.get(), due.step.get()) };
        due.tail.set(0);
    }
    // Another lane may publish the same tail next.
    ptx::sync_warp();
}

/// One lane, during one primitive. All the lanes call each method.
///
/// The unsafe methods require that the block holds a valid work and route.
pub struct ControlWarp<S> {
    form: Form,
    role: Role,
    pass: Pass,
    from: End<S>,
    to: End<S>,
}

impl<S: Uses> ControlWarp<S> {
    #[inline(always)]
    pub fn new(form: Form, role: Role, pass: Pass) -> Self {
        Self {
            form,
            role,
            pass,
            from: End::NONE,
            to: End::NONE,
        }
    }

    /// Finds its links, given each side's count of peers and the number of this lane's, and describes the primitive.
    #[inline(always)]
    pub fn connect(&mut self, direct: bool, from: (u32, i32), to: (u32, i32)) {
        let (lane, here) = (self.role.thread(), Here::new(InShared));
        let find = #[inline(always)]
        |peer: i32, side: Side, direct: bool| {
            let id = LinkId::to(peer, side);
            let direct = direct && read(&id.link().peer_registration) != 0;
            End::new(id, direct, peers::kind::<S>(&here, peer))
        };
        if lane < from.0 {
            let direct = direct && (self.form.has(Form::WRITTEN) | self.form.has(Form::READ));
            self.from = find(from.1, Side::Receiver, direct);
        }
        if lane < to.0 {
            let direct = direct && (self.form.has(Form::WRITE) | self.form.has(Form::OFFER));
            self.to = find(to.1, Side::Sender, direct);
        }
        let place = peers::place::<S>(&here, from);
        if lane == 0 {
            let manifest = manifest(self.role.index);
            manifest
                .from_count
                .set(from.0 + u32::from(self.folds_target()));
            manifest.to_count.set(to.0);
            manifest.place.set(place);
            let form = self
                .form
                .with_if(self.from.part() == Part::Owner, Form::PULLS);
            manifest
                .form
                .set(form.with_if(self.to.part() == Part::Owner, Form::CASTS));
        }
    }

    /// The workers then read the target as they would one peer's slot.
    #[inline(always)]
    fn folds_target(&self) -> bool {
        S::LOCAL_FOLDS && self.form.has(Form::HELD)
    }

    #[inline(always)]
    fn reads_peer(&self) -> bool {
        self.from.direct && self.form.has(Form::READ)
    }

    #[inline(always)]
    fn writes_peer(&self) -> bool {
        self.to.direct && self.form.has(Form::WRITE)
    }

    /// Starts a slice.
    #[inline(always)]
    pub fn begin(&mut self) {
        if self.from.exists() {
            self.from.begin();
        }
        if self.to.exists() {
            self.to.begin();
        }
    }

    /// Waits until this lane's peers are ready for the slice. They may be waiting for a tail that is due.
    #[inline(always)]
    pub unsafe fn wait(&self) -> Outcome {
        let (from, to, role_index) = (self.from, self.to, self.role.index);
        // SAFETY: each end is used only if it exists, and its registration only if it is direct.
        unsafe {
            let has_credit = #[inline(always)]
            || !to.exists() || to.has_credit();
            let has_data = #[inline(always)]
            || !from.exists() || from.has_data();
            if ptx::any(self.writes_peer() || !has_credit() || !has_data()) {
                publish_due(self.role);
                to.id.wait(role_index, Cause::AwaitsCredit, has_credit)?;
                if self.writes_peer() {
                    registration::await_open(role_index, to.id)?;
                }
                from.id.wait(role_index, Cause::AwaitsData, has_data)?;
            }
            if to.part() != Part::None {
                multimem::fence();
            }
            if from.exists() {
                from.check_header()?;
            }
        }
        Ok(())
    }

    /// Claims the registrations that the slice needs, whose chunks start at `first`.
    #[inline(always)]
    pub unsafe fn claim(&mut self, first: u32) -> Outcome {
        // SAFETY: a direct end exists.
        unsafe {
            if self.reads_peer() {
                self.from.claim_offer(first)?;
            }
            if self.writes_peer() {
                self.to.claim(Buffer::Output)?;
            }
        }
        Ok(())
    }

    /// The distance between the pieces of a range, in a slot.
    #[inline(always)]
    fn spacing(&self, skip: u32) -> u32 {
        let packing = Packing {
            shift: field!(InShared, work.arithmetic.packing.shift),
            len: field!(InShared, work.arithmetic.packing.len),
        };
        FORMAT.lines(packing.on_wire(geometry::<S>(InShared).pitch(&self.pass, skip))) * FORMAT.line
    }

    /// Puts the `index`th piece of a slice into the manifest.
    #[inline(always)]
    pub fn describe(&self, piece: &Piece, index: u32, skip: u32) {
        let (lane, manifest) = (self.role.thread(), manifest(self.role.index));
        let locate = #[inline(always)]
        |buffer: Buffer| geometry::<S>(InShared).locate(piece, buffer);
        let (in_input, in_output) = (locate(Buffer::Input), locate(Buffer::Output));
        let (input, output) = (
            field!(InShared, work.input.address) + in_input,
            field!(InShared, work.output.address) + in_output,
        );
        let scratch = block().scratch.get() + locate(Buffer::Scratch);
        let local = #[inline(always)]
        |part: fn(Buffer) -> Form| {
            let address = select(self.form.has(part(Buffer::Scratch)), scratch, 0);
            let address = select(self.form.has(part(Buffer::Output)), output, address);
            select(self.form.has(part(Buffer::Input)), input, address)
        };
        let in_slot = u64::from(FORMAT.header + index * self.spacing(skip));
        let remote = #[inline(always)]
        |end: End<S>| {
            if end.claimed {
                let progress = end.id.progress();
                let is_input = progress.granted_buffer.get() == Buffer::Input;
                progress.registered.get() + select(is_input, in_input, in_output)
            } else if end.direct {
                0
            } else {
                end.slot + in_slot
            }
        };

        let (source, mut target) = (local(Form::source), local(Form::target));
        let (mut from, mut to) = (0, 0);
        if self.from.exists() {
            from = remote(self.from);
            if self.from.direct && !self.reads_peer() {
                // The peer has written the target itself.
                (from, target) = (target, 0);
            }
            manifest.from(lane).set(from);
        }
        if self.folds_target() && lane == 0 {
            manifest.from(0).set(target);
        }
        if self.to.exists() {
            to = remote(self.to);
            manifest.to(lane).set(to);
        }

        // Only lane 0's verdicts are kept, and it has a peer if any lane does.
        if !self.from.exists() & (source == target) & !self.form.is_scaled(InShared) {
            target = 0;
        }
        let has_operand = self.from.exists() | (source != 0);
        let is_needed = has_operand & (ptx::any(to != 0) | (target != 0));
        let misaligned = ptx::ballot(!((source | target | from | to) as u32).is_multiple_of(PACK));
        if lane == 0 {
            manifest.misaligned.set(misaligned);
            manifest.source.set(source);
            manifest.target.set(target);
            manifest.len.set(select(is_needed, piece.len, 0));
        }
    }

    /// Amends the manifest of [`Self::describe`], if the primitive uses the accumulator.
    #[inline(always)]
    pub fn describe_accumulator(&self, piece: &Piece) {
        let manifest = manifest(self.role.index);
        let room = block().scratch.get() - u64::from(geometry::<S>(InShared).total_from_end(piece));
        let (resumes, suspends) = (self.form.has(Form::RESUMES), self.form.has(Form::SUSPENDS));
        if self.role.thread() != 0 || !(resumes | suspends) {
            return;
        }
        if resumes {
            manifest.source.set(room);
            manifest.place.set(0);
        }
        if suspends {
            manifest.target.set(room);
        }
        manifest.len.set(piece.len);
    }

    /// Amends the manifest of the `index`th piece, in an average that weighs its operands.
    #[inline(always)]
    pub unsafe fn describe_weights(&self, index: u32) {
        let (role_index, manifest) = (self.role.index, manifest(self.role.index));
        if self.role.thread() == 0 {
            // SAFETY: the caller's promise, and the runner has given the form its turn.
            let weights = unsafe {
                Weights::find(
                    InShared,
                    role_index,
                    self.form,
                    index,
                    manifest.from_count.get(),
                )
            };
            manifest.weights.set(weights);
        }
    }

    /// Writes what the outgoing slot holds besides data. By now every incoming header has passed its check.
    #[inline(always)]
    pub unsafe fn label(&self, first: u32, count: u32, skip: u32) {
        if !self.to.exists() {
            return;
        }
        // SAFETY: the end exists, and has its credit.
        unsafe {
            self.to.write_header();
            if self.to.is_relayed() {
                self.to
                    .write_length(FORMAT.header + count * self.spacing(skip));
                if S::NETWORK {
                    self.to.ask_fold(count * self.spacing(skip));
                }
            }
            if self.to.direct && self.form.has(Form::OFFER) {
                let is_input = self.form.has(Form::source(Buffer::Input));
                self.to
                    .offer(select(is_input, Buffer::Input, Buffer::Output), first);
            }
        }
    }

    /// Returns the registrations and, unless the slice failed, tells the peers that its step is done.
    ///
    /// Only a tail needs a fence, which waits for the slice's stores to arrive. After a long slice both are put off
    /// until the workers have started on the next, unless the control warp has to wait first.
    #[inline(always)]
    pub unsafe fn publish(&mut self, failed: bool, skip: u32) {
        let is_switched = (self.from.part() != Part::None) | (self.to.part() != Part::None);
        let is_plain = !(is_switched | self.from.claimed | self.to.claimed);
        let is_put_off = is_plain && !self.to.direct && self.spacing(skip) >= SHORTEST_OVERLAPPED;
        if is_switched {
            multimem::fence();
        }
        if !is_plain || self.to.exists() && !is_put_off {
            ptx::fence_system();
        }
        // SAFETY: each end is used only if it exists, and the barrier and any fence follow the workers' accesses.
        unsafe {
            self.from.give_back();
            self.to.give_back();
            if !failed && self.to.exists() {
                let (tail, step) = (read(&self.to.id.link().tail), self.to.advance());
                if is_put_off {
                    let due = manifest(self.role.index).due(self.role.thread());
                    due.tail.set(tail);
                    due.step.set(step);
                } else {
                    self.to.publish(tail, step);
                }
            }
            if !failed && self.from.exists() {
                let head = read(&self.from.id.link().head);
                self.from.publish(head, self.from.advance());
            }
        }
        // Another lane may tend these links in the next primitive.
        ptx::sync_warp();
    }
}
