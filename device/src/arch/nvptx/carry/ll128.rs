//! LL128: eight lanes take a line, two words each, and the last word is the flag.
//!
//! This alone rests on the hardware: the 128 bytes that a warp stores in one instruction must appear together.

use core::hint::select_unpredictable;

use super::super::ptx::{self, WARP};
use super::super::reduction::{Reduction, Total};
use super::super::wait::{self, Outcome, Stop};
use super::super::word::{self, WORD};
use super::{Carrier, Job};
use crate::launch::Cause;
use crate::wire::{Format, Protocol, ll128};

/// The LL128 protocol.
pub struct Ll128;

const FORMAT: Format = Format::of(Protocol::Ll128);
/// The lanes that share a line.
const LANES: u32 = FORMAT.line / (2 * WORD);
/// The lines that a warp moves in one instruction.
const ROW: u32 = WARP / LANES;

impl Carrier for Ll128 {
    const PROTOCOL: Protocol = Protocol::Ll128;

    #[inline(always)]
    unsafe fn carry<R: Reduction, T: Total, const WORDS: usize>(job: Job<R>) -> Outcome {
        let is_aligned = ((job.source | job.target) as u32).is_multiple_of(WORD);
        let whole = if is_aligned { full_lines(job.len) } else { 0 };
        let (warp, last_warp) = (job.worker / WARP, job.workers / WARP - 1);
        // SAFETY: the caller's promise.
        unsafe {
            // Four rows, with the local operand beside them, would not fit the registers.
            if const { WORDS > 4 } {
                lines::<R, T, 4, true>(&job, warp, 0, whole)?;
            } else {
                lines::<R, T, 2, true>(&job, warp, 0, whole)?;
            }
            // The last warp is the likeliest to have had nothing to do.
            lines::<R, T, 2, false>(
                &job,
                last_warp - warp,
                whole,
                full_lines(job.len + FORMAT.payload - 1),
            )
        }
    }
}

/// `len / 120`, exact for any `u32`. Optimising for size would leave a division.
#[inline(always)]
fn full_lines(len: u32) -> u32 {
    const { assert!(FORMAT.payload == 120) };
    ((u64::from(len) * (1_u64 << 38).div_ceil(120)) >> 38) as u32
}

/// Moves the lines `start..end`, which must be full and aligned if `WHOLE`. A warp takes `N / 2` rows at a time.
#[inline(always)]
unsafe fn lines<R: Reduction, T: Total, const N: usize, const WHOLE: bool>(
    job: &Job<R>,
    warp: u32,
    start: u32,
    end: u32,
) -> Outcome {
    let (lane, rows) = (job.worker % WARP, N as u32 / 2);
    let (in_line, holds_flag) = (lane % LANES * 2 * WORD, lane % LANES == LANES - 1);
    // A whole warp goes round this loop together, and leaves it together.
    let mut first = start + warp * rows * ROW;
    while first < end {
        let line = first + lane / LANES;
        let at = line * FORMAT.payload + in_line;
        let has = #[inline(always)]
        |row: usize| line + row as u32 * ROW < end;
        let on_wire = #[inline(always)]
        |start: u64, row: usize| {
            start + u64::from(line * FORMAT.line) + row as u64 * u64::from(ROW * FORMAT.line)
        };
        // Whether a word is payload, where it lies in a buffer, and the piece's bytes from there on.
        let locate = #[inline(always)]
        |buffer: u64, word: usize| {
            let further = word as u32 / 2 * ROW * FORMAT.payload + word as u32 % 2 * WORD;
            let is_payload = has(word / 2) && !(word % 2 == 1 && holds_flag);
            let left = if is_payload {
                job.len as i32 - (at + further) as i32
            } else {
                0
            };
            (
                is_payload,
                buffer + u64::from(at) + u64::from(further),
                left,
            )
        };
        // SAFETY: the buffers are touched only within the piece, and the slots only in its lines.
        unsafe {
            let mut local = [0; N];
            if job.source != 0 {
                unroll!(word < N, {
                    let (is_payload, address, left) = locate(job.source, word);
                    local[word] = if WHOLE {
                        ptx::load_if(is_payload, address)
                    } else {
                        word::load(address, left)
                    };
                });
                local = job.scale(local);
            }
            let mut outcome = Ok(());
            let words = job.fold::<T, N>(
                #[inline(always)]
                |word| {
                    let (is_payload, offset, left) = locate(0, word);
                    (if WHOLE { is_payload } else { left > 0 }, offset as u32)
                },
                #[inline(always)]
                || local,
                #[inline(always)]
                |port| {
                    let (start, flag) = (port.address.get(), port.flag.get());
                    let arrived = wait::until(
                        job.role,
                        port.link.get(),
                        Cause::AwaitsData,
                        #[inline(always)]
                        || {
                            let mut all = true;
                            unroll!(row < N / 2, {
                                all &= ptx::load_relaxed_or(
                                    has(row),
                                    on_wire(start, row) + ll128::FLAG as u64,
                                    flag,
                                ) == flag;
                            });
                            all
                        },
                    );
                    outcome = outcome.and(arrived);
                    // Data is read only after its flag, so loads need not be whole as stores must.
                    let mut words = [0; N];
                    unroll!(row < N / 2, {
                        [words[2 * row], words[2 * row + 1]] = ptx::load_pair_relaxed_if(
                            has(row),
                            on_wire(start, row) + u64::from(in_line),
                        );
                    });
                    words
                },
            );
            if ptx::ballot(outcome.is_err()) != 0 {
                return Err(Stop);
            }
            if job.target != 0 {
                unroll!(word < N, {
                    let (is_payload, address, left) = locate(job.target, word);
                    if WHOLE {
                        ptx::store_if(is_payload, address, words[word]);
                    } else {
                        word::store(address, left, words[word]);
                    }
                });
            }
            job.send(
                #[inline(always)]
                |port| {
                    let (start, flag) = (port.address.get() + u64::from(in_line), port.flag.get());
                    unroll!(row < N / 2, {
                        let pair = [
                            words[2 * row],
                            select_unpredictable(holds_flag, flag, words[2 * row + 1]),
                        ];
                        ptx::store_pairs_together(has(row), on_wire(start, row), pair);
                    });
                },
            );
        }
        first += job.workers / WARP * rows * ROW;
    }
    Ok(())
}
