//! Turns each primitive of a one-sided schedule into addresses, one for each lane of a warp.

use core::marker::PhantomData;

use super::block;
use super::mover::{self, Lanes};
use crate::arch::nvptx::form::Form;
use crate::arch::nvptx::mean::{self, Weights};
use crate::arch::nvptx::peers::{self, tended, wrapped};
use crate::arch::nvptx::reduction::{Reduction, Wide};
use crate::arch::nvptx::work::{self, Fields, Here, InShared, field};
use crate::arch::nvptx::{Uses, multimem, ptx};
use crate::geometry::Blocks;
use crate::launch::rendezvous::{MAX_RANKS, MULTICAST_BLOCKS};
use crate::schedule::{Buffer, Chunks, Inbound, Outbound, Peers, Primitive, Primitives, Schedule};

/// Chunks that lie side by side start on cache lines.
const LINE: u64 = 128;

/// How far into the input this lane's peer is to read. In a collective that permutes, only the offer says which block.
#[inline(always)]
pub fn offered<S: Schedule + Uses>(here: &Here<impl Fields>) -> u64 {
    if const { !matches!(S::BLOCKS, Blocks::InBoth) } {
        return 0;
    }
    let mut offers = Offers {
        ranks: field!(here.work, work.routes.ranks),
        chunk: 0,
    };
    S::pass(0, here, &mut offers);
    let geometry = work::geometry::<S>(here.work);
    wrapped(offers.chunk, geometry.chunks as i32) as u64 * geometry.block_len
}

/// Finds the one chunk that is offered to this lane's peer.
struct Offers {
    ranks: i32,
    chunk: i32,
}

impl Primitives for Offers {
    #[inline(always)]
    fn transfer<From: Peers, To: Peers>(
        &mut self,
        primitive: Primitive,
        Chunks { first, .. }: Chunks,
        _: From,
        to: To,
    ) {
        if primitive.outbound == Some(Outbound::Offer) {
            for index in 0..to.count() {
                if wrapped(to.get(index), self.ranks) == ptx::lane() as i32 {
                    self.chunk = first;
                }
            }
        }
    }
}

/// Does this thread's part in the work, and tells whether the rank writes to peers. The block's shared memory is filled.
#[inline(never)]
pub unsafe fn run<S: Schedule + Uses, R: Reduction>() -> bool {
    let geometry = work::geometry::<S>(InShared);
    let own = &block().buffers[field!(InShared, work.routes.rank) as usize % MAX_RANKS];
    let multicast = if cfg!(sm_90) {
        [own[0].get(), own[1].get()]
    } else {
        [0; 2]
    };
    let mut blocks = field!(InShared, block_count);
    if cfg!(sm_90) && multicast[0] | multicast[1] != 0 {
        blocks = blocks.min(MULTICAST_BLOCKS);
        multimem::fence();
    }
    if work::channel(InShared) >= blocks {
        return false;
    }
    let mut runner = Runner::<S, R> {
        chunk_len: match S::BLOCKS {
            Blocks::One => {
                u64::from((geometry.block_len.div_ceil(LINE) as u32).div_ceil(geometry.chunks))
                    * LINE
            }
            _ => geometry.block_len,
        },
        blocks,
        multicast,
        issued: 0,
        has_written: false,
        kind: PhantomData,
    };
    S::pass(0, &Here::new(InShared), &mut runner);
    if cfg!(sm_90) && multicast[1] != 0 {
        multimem::fence();
    }
    runner.has_written
}

struct Runner<S, R> {
    chunk_len: u64,
    /// How many share the data.
    blocks: u32,
    /// The multicast addresses of the input and the output, or zeros.
    multicast: [u64; 2],
    /// The primitives so far.
    issued: u32,
    has_written: bool,
    kind: PhantomData<(S, R)>,
}

/// The address of a peer's input (0) or output (1).
#[inline(always)]
fn of_peer(peer: i32, buffer: usize) -> u64 {
    block().buffers[peer as usize % MAX_RANKS][buffer].get()
}

impl<S: Uses, R: Reduction> Primitives for Runner<S, R> {
    #[inline(always)]
    fn transfer<From: Peers, To: Peers>(
        &mut self,
        primitive: Primitive,
        Chunks { first, .. }: Chunks,
        from: From,
        to: To,
    ) {
        let form = Form::of(primitive).in_turn::<R>(&mut self.issued);
        // The meetings stand for these.
        if primitive.outbound == Some(Outbound::Offer)
            || primitive.inbound == Some(Inbound::Written)
        {
            return;
        }
        let (here, geometry, lane) = (
            Here::new(InShared),
            work::geometry::<S>(InShared),
            ptx::lane(),
        );
        let start = wrapped(first, geometry.chunks as i32) as u64 * self.chunk_len;
        let is_one_block = matches!(S::BLOCKS, Blocks::One);
        let len = match is_one_block {
            true => geometry.block_len.saturating_sub(start).min(self.chunk_len),
            false => geometry.block_len,
        };
        let offset = #[inline(always)]
        |buffer: Buffer| {
            if is_one_block || S::BLOCKS.divide(buffer) {
                start
            } else {
                0
            }
        };
        let own = #[inline(always)]
        |buffer: Buffer| match buffer {
            Buffer::Input => field!(InShared, work.input.address) + offset(buffer),
            _ => field!(InShared, work.output.address) + offset(buffer),
        };

        let (from, to) = (tended::<S, _>(&here, from), tended::<S, _>(&here, to));
        let in_offer = if matches!(S::BLOCKS, Blocks::InBoth) {
            0
        } else {
            offset(Buffer::Input)
        };
        let mut sources = Lanes {
            count: from.0,
            word: of_peer(from.1, 0) + in_offer,
        };
        let place = peers::place::<S>(&here, from);
        if let Some(source) = primitive.source {
            sources = sources.with(place, own(source));
        }
        let is_scaled = R::FOLDS && field!(InShared, work.arithmetic.scaled);
        let mut targets = Lanes {
            count: to.0,
            word: of_peer(to.1, 1) + offset(Buffer::Output),
        };
        // In place, a copy's data is already where it belongs.
        let is_there =
            from.0 == 0 && !is_scaled && primitive.source.map(own) == primitive.target.map(own);
        if let Some(target) = primitive.target.filter(|_| !is_there) {
            targets.word = if lane == to.0 {
                own(target)
            } else {
                targets.word
            };
            targets.count += 1;
        }
        if targets.count == 0 {
            return;
        }
        self.has_written |= to.0 > 0;

        let others = field!(InShared, work.routes.ranks) as u32 - 1;
        let through_switch = #[inline(always)]
        |buffer: Buffer, is_of_all: bool| match self.multicast[buffer as usize]
        {
            start if start != 0 && is_of_all => start + offset(buffer),
            _ => 0,
        };
        let pull = through_switch(
            Buffer::Input,
            R::FOLDS && primitive.source == Some(Buffer::Input) && from.0 == others,
        );
        let cast = through_switch(Buffer::Output, primitive.target.is_some() && to.0 == others);
        let (sources, targets) = ((sources.count, sources.word), (targets.count, targets.word));
        // With one operation there is one rounding either way.
        let is_wide =
            const { R::MOST_PAIRS > 0 } && primitive.wide && sources.0 >= 3 && R::new().pairs() > 0;
        macro_rules! fold_and_copy {
            ($total:ty, $rows:literal, $has_terms:literal, $switch:expr, $terms:expr) => {
                // SAFETY: every rank has lent buffers of the call's length, and the chunk lies within them.
                unsafe {
                    mover::fold_and_copy::<S, R, $total, $rows, $has_terms>(sources, targets, $switch, $terms, len, self.blocks)
                }
            };
        }
        // A block's rate is its bytes in flight over the memory's latency, so fewer operands get more rows.
        let operands = if pull != 0 { 1 } else { sources.0 };
        if const { !R::FOLDS } {
            fold_and_copy!(u64, 8, false, (0, cast), (0, 0));
        } else if is_scaled || mean::is_weighed::<R>(InShared) && sources.0 > 1 {
            core::hint::cold_path();
            // SAFETY: the form has its turn.
            let terms = unsafe { terms(form, from, place, is_scaled) };
            if const { R::MOST_PAIRS > 0 } && is_wide {
                fold_and_copy!(Wide, 1, true, (0, 0), terms);
            } else {
                fold_and_copy!(u64, 1, true, (0, 0), terms);
            }
        } else if const { R::MOST_PAIRS > 0 } && is_wide {
            fold_and_copy!(Wide, 1, false, (0, cast), (0, 0));
        } else if const { R::IS_INLINE } && operands <= 2 {
            fold_and_copy!(u64, 4, false, (pull, cast), (0, 0));
        } else if const { R::IS_INLINE } && operands <= 4 {
            fold_and_copy!(u64, 2, false, (0, cast), (0, 0));
        } else {
            fold_and_copy!(u64, 1, false, (pull, cast), (0, 0));
        }
    }
}

/// The `terms` of [`mover::fold_and_copy`], for a primitive whose local operand has a place among its peers'.
///
/// The work scales, or else it weighs and the form has its turn.
#[inline(always)]
unsafe fn terms(form: Form, (count, peer): (u32, i32), place: u32, is_scaled: bool) -> (u32, u64) {
    let factor = #[inline(always)]
    |rank: i32| block().factors[rank as usize % MAX_RANKS].get();
    let (own, of_peer) = if is_scaled {
        (factor(field!(InShared, work.routes.rank)), factor(peer))
    } else {
        // SAFETY: the caller's promise.
        let weights = unsafe { Weights::find(InShared, 0, form, 0, count) };
        (weights.0, weights.of(1 + ptx::lane()))
    };
    let terms = Lanes {
        count,
        word: of_peer,
    };
    // Only inputs are scaled, and peers offer nothing else.
    let unscaled = u32::from(form.has(Form::source(Buffer::Output))) << place;
    (
        if is_scaled { !unscaled } else { 0 },
        if form.has_source() {
            terms.with(place, own).word
        } else {
            of_peer
        },
    )
}
