//! How a warp moves its units of one piece: it loads its own operand, folds in the peers', sends and stores.

mod fold;

use core::hint::select_unpredictable as select;
use core::marker::PhantomData;

use super::context::Context;
use super::ends::End;
use super::fan::{Fan, Tending};
use super::format::{Lines, Words};
use super::local::{self, Fit};
use super::unit::{self, Burst, OnWire};
use crate::arch::nvptx::form::Form;
use crate::arch::nvptx::ptx::{self, WARP};
use crate::arch::nvptx::reduction::{Reduction, Wide};
use crate::arch::nvptx::role::Role;
use crate::arch::nvptx::work::{self, Fields, Here, field};
use crate::arch::nvptx::{Uses, word};
use crate::geometry::Piece;
use crate::schedule::Buffer;

/// How a primitive is compiled.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u64)]
pub enum Kind {
    /// Its form is known only when it runs.
    Called,
    /// Its form is a constant. The kernel sums, or only moves bytes.
    Inlined,
    /// Besides that, each peer has a chunk of its own, which the lane that tends it knows.
    Batch,
}

/// A primitive, and its peers. It has no padding, which LLVM would carry round a loop on the stack.
#[derive(Clone, Copy)]
pub struct Shape {
    pub form: Form,
    pub kind: Kind,
    /// Unless this is a batch, one that is wider than 1 has been [parted](Fan::parted).
    pub from: Fan,
    pub to: Fan,
    /// How many peers come before the local operand in the fold.
    pub place: u32,
}

impl Shape {
    #[inline(always)]
    pub fn is_inlined(self) -> bool {
        self.kind != Kind::Called
    }

    #[inline(always)]
    fn is_batch(self) -> bool {
        self.kind == Kind::Batch
    }

    /// As [`ptx::afresh`], which would hide a constant form.
    #[inline(always)]
    pub fn afresh(mut self) -> Self {
        if !self.is_inlined() {
            self.form = self.form.afresh();
        }
        (self.from, self.to) = (self.from.afresh(), self.to.afresh());
        self
    }
}

/// A piece in one of the rank's buffers. In a batch, each lane has its own peer's.
#[derive(Clone, Copy)]
struct Local {
    address: u64,
    len: u32,
}

/// One warp, during one piece. All its lanes call each method.
pub struct Mover<S, L, R, F> {
    here: Here<F>,
    role: Role,
    shape: Shape,
    reduction: R,
    /// Each is meaningless if the form has none.
    source: Local,
    target: Local,
    /// The unit that is next, and in a batch the first lane of the group of peers.
    unit: u32,
    base: u32,
    lane: u32,
    kind: PhantomData<(S, L)>,
}

impl<S: Uses, L: Lines, R: Reduction, F: Fields> Mover<S, L, R, F> {
    /// The piece is one of a valid work, which stays for as long as this is used.
    #[inline(always)]
    pub unsafe fn new(context: &Context<F>, mut shape: Shape, piece: &Piece) -> Self {
        let Context {
            here,
            role,
            geometry,
            ..
        } = *context;
        let (work, form, reduction) = (here.work, shape.form, R::new());
        let len = select(
            shape.is_batch() & (ptx::lane() >= shape.from.count + shape.to.count),
            0,
            piece.len,
        );
        let locate = #[inline(always)]
        |part: fn(Buffer) -> Form| {
            let address = if form.has(part(Buffer::Input)) {
                field!(work, work.input.address) + geometry.locate(piece, Buffer::Input)
            } else if form.has(part(Buffer::Scratch)) {
                here.scratch() + geometry.locate(piece, Buffer::Scratch)
            } else if S::ACCUMULATOR && form.has(part(Buffer::Accumulator)) {
                here.scratch() - u64::from(geometry.total_from_end(piece))
            } else {
                field!(work, work.output.address) + geometry.locate(piece, Buffer::Output)
            };
            Local { address, len }
        };
        if S::ACCUMULATOR && form.has(Form::RESUMES) {
            shape.place = 0;
        }
        Self {
            here,
            role,
            shape,
            reduction,
            source: locate(Form::source),
            target: locate(Form::target),
            unit: role.warp.wrapping_sub(1),
            base: 0,
            lane: ptx::lane(),
            kind: PhantomData,
        }
    }

    /// Whether the fold is wider than the elements.
    #[inline(always)]
    fn is_wide(&self) -> bool {
        let Shape { form, from, .. } = self.shape;
        let accumulates = S::ACCUMULATOR && form.has(Form::RESUMES) | form.has(Form::SUSPENDS);
        S::WIDE_FOLDS
            && (form.has(Form::WIDE) & (from.count > 0) | accumulates)
            && self.reduction.pairs() > 0
    }

    /// Whether it reads or writes the accumulator as a buffer like the rest, as types no narrower than `f32` do.
    #[inline(always)]
    fn copies(&self, part: Form) -> bool {
        S::ACCUMULATOR && self.shape.form.has(part) && self.reduction.pairs() == 0
    }

    #[inline(always)]
    fn has_source(&self) -> bool {
        self.shape.form.has_source() || self.copies(Form::RESUMES)
    }

    /// How many pieces a thread holds at once.
    #[inline(always)]
    fn places(&self) -> usize {
        if self.shape.is_batch() { L::WIDTH } else { 1 }
    }

    /// Where this thread's part of the unit starts in a piece.
    #[inline(always)]
    fn at(&self) -> u32 {
        self.unit * L::PAYLOAD + L::offsets(self.lane).0
    }

    /// Whether the host has found the block to be plain, as far as the code takes notice.
    #[inline(always)]
    fn is_plain(&self) -> bool {
        self.shape.is_inlined()
            && work::channel(self.here.work) < field!(self.here.work, plain_blocks)
    }

    /// Calls `access` with the fit that this unit of a piece needs, as a constant.
    #[inline(always)]
    fn fitted(&self, Local { address, len }: Local, mut access: impl FnMut(Fit)) {
        let shape = self.shape;
        if !shape.is_inlined() {
            if local::whole_len::<L>(address as u32, len) >= (self.unit + 1) * L::PAYLOAD {
                access(Fit::Whole);
            } else {
                core::hint::cold_path();
                access(Fit::Bytes);
            }
            return;
        }
        let is_plain = self.is_plain();
        // One LL line takes so few instructions that fetching them from afar would cost more than passing them by.
        if L::WORDS * self.places() == 1 {
            match is_plain {
                true => access(Fit::Whole),
                false => access(Fit::Halves),
            }
        } else if is_plain {
            access(Fit::Whole);
        } else {
            core::hint::cold_path();
            let whole_len = local::whole_len::<L>(ptx::afresh(address as u32), ptx::afresh(len));
            let is_rough = whole_len < (ptx::afresh(self.unit) + 1) * L::PAYLOAD;
            let is_rough = if shape.is_batch() {
                ptx::any(is_rough)
            } else {
                is_rough
            };
            match is_rough {
                true => access(Fit::Halves),
                false => access(Fit::Whole),
            }
        }
    }

    /// For each place, this thread's address in its piece, and the bytes of the piece from there on.
    #[inline(always)]
    fn spots(&self, Local { address, len }: Local) -> [(u64, i32); unit::WIDEST] {
        let (at, mut spots) = (self.at(), const { [(0, 0); unit::WIDEST] });
        unroll!(
            index < L::WIDTH,
            if index < self.places() {
                let lane = self.shape.to.lane(self.base + index as u32);
                let (address, len) = match self.shape.is_batch() {
                    true => (word::from_lane(address, lane), ptx::shuffle(len, lane)),
                    false => (address, len),
                };
                spots[index] = (address + u64::from(at), len.wrapping_sub(at) as i32);
            }
        );
        spots
    }

    /// Asks for the local operand of the unit that is next.
    #[inline(always)]
    unsafe fn load(&self) -> Burst {
        if !self.has_source() {
            return unit::EMPTY;
        }
        // SAFETY: the caller's promise.
        unsafe { self.load_from(self.source) }
    }

    #[inline(always)]
    unsafe fn load_from(&self, piece: Local) -> Burst {
        let (mut own, spots) = (unit::EMPTY, self.spots(piece));
        self.fitted(
            piece,
            #[inline(always)]
            |fit| {
                unroll!(
                    index < L::WIDTH,
                    if index < self.places() {
                        // SAFETY: it stays within the piece.
                        own[index] =
                            unsafe { local::load::<L>(fit, spots[index].0, spots[index].1) };
                    }
                );
            },
        );
        own
    }

    /// Applies the rank's factor, if it is due. Even where it is not, the warp waits here for its load.
    #[inline(always)]
    fn scaled(&self, mut own: Burst) -> Burst {
        let work = self.here.work;
        if R::FOLDS && !self.is_plain() && self.shape.form.is_scaled(work) {
            core::hint::cold_path();
            let factor = self.reduction.factor(work);
            unroll!(
                index < L::WIDTH,
                if index < self.places() {
                    unroll!(
                        word < L::WORDS,
                        own[index][word] = self.reduction.multiply(own[index][word], factor)
                    );
                }
            );
        }
        own
    }

    #[inline(always)]
    unsafe fn store(&self, spots: [(u64, i32); unit::WIDEST], words: Burst) {
        self.fitted(
            self.target,
            #[inline(always)]
            |fit| {
                unroll!(
                    index < L::WIDTH,
                    if index < self.places() {
                        // SAFETY: it stays within the piece.
                        unsafe {
                            local::store::<L>(fit, spots[index].0, spots[index].1, words[index])
                        };
                    }
                );
            },
        );
    }

    /// Whether each operand is asked for before the unit's turn. The first is then on its way while the ends are
    /// opened, for the price of a second copy of the loads.
    #[inline(always)]
    fn loads_ahead(&self) -> bool {
        !self.shape.is_inlined() || self.shape.from.tending == Tending::Nobody
    }

    /// What [`Self::run`] takes.
    #[inline(always)]
    pub unsafe fn begin(&self) -> Burst {
        // SAFETY: the caller's promise.
        if self.loads_ahead() {
            unsafe { self.load() }
        } else {
            unit::EMPTY
        }
    }

    /// Moves the warp's units of a slice's `index`th piece, whose lines take `len` bytes of each slot from `start` on.
    #[inline(always)]
    pub unsafe fn run(
        &mut self,
        mut own: Burst,
        [from, to]: [End; 2],
        start: u32,
        len: u32,
        index: u32,
    ) {
        if self.unit * L::ON_WIRE >= len {
            return;
        }
        // SAFETY: the buffers are touched only within the piece, and the slots only in its lines.
        unsafe {
            loop {
                let shape = self.shape;
                if !self.loads_ahead() {
                    own = self.load();
                }
                let on_wire = OnWire::<L, F> {
                    at: start + self.unit * L::ON_WIRE + L::offsets(self.lane).1,
                    end: start + len,
                    work: self.here.work,
                    role: self.role,
                    format: PhantomData,
                };
                if shape.is_batch() && shape.from.width > 0 {
                    own = on_wire.receive(shape.from, from, self.base, |_| [0; 4]);
                } else if S::LOCAL_FOLDS && shape.form.has(Form::HELD) {
                    own[0] = self.fold_target(self.scaled(own)[0], index);
                } else if const { S::WIDE_FOLDS && R::MOST_PAIRS > 0 } && self.is_wide() {
                    own[0] = self.fold_sparingly::<Wide>(on_wire, from, self.scaled(own)[0], index);
                } else if const { S::PAIRWISE && S::FANS && Self::IS_CRAMPED }
                    && !shape.is_inlined()
                    && !shape.from.is_empty()
                {
                    own[0] = self.fold_sparingly::<u64>(on_wire, from, self.scaled(own)[0], index);
                } else if !shape.from.is_empty() {
                    let operand = #[inline(always)]
                    || self.scaled(own)[0];
                    own[0] = self.fold::<u64>(on_wire, from, operand, index, None);
                } else {
                    own = self.scaled(own);
                }
                if shape.is_batch() && shape.to.width > 0 {
                    on_wire.send(
                        shape.to,
                        to,
                        self.base,
                        #[inline(always)]
                        |place| own[place],
                    );
                } else if shape.to.width > 0 {
                    self.send_to_all(on_wire, to, own[0]);
                }
                if shape.form.has_target() || self.copies(Form::SUSPENDS) {
                    self.store(self.spots(self.target), own);
                }
                if shape.is_batch()
                    && shape.from.goes_beyond(self.base) | shape.to.goes_beyond(self.base)
                {
                    self.base += L::WIDTH as u32;
                } else {
                    (self.base, self.unit) = (0, self.unit + self.role.threads / WARP - 1);
                    if self.unit * L::ON_WIRE >= len {
                        return;
                    }
                }
                core::hint::cold_path();
                (self.lane, self.unit) = (ptx::afresh(self.lane), ptx::afresh(self.unit));
                self.shape = shape.afresh();
                if self.loads_ahead() {
                    own = self.load();
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn send_to_all(&self, on_wire: OnWire<L, F>, to: End, words: Words) {
        let (fan, mut base) = (self.shape.to, 0);
        // An inlined primitive seldom has nobody to send to, and its stores are masked anyway.
        if !self.shape.is_inlined() && fan.is_empty() {
            return;
        }
        loop {
            // SAFETY: the caller's promise.
            unsafe {
                on_wire.send(
                    fan,
                    to,
                    base,
                    #[inline(always)]
                    |_| words,
                )
            };
            if !(S::FANS && fan.goes_beyond(base)) {
                return;
            }
            base += fan.width;
        }
    }
}
