//! A block's part in an epilogue: the whole rows of its own share of the output, or the row that it is the last to complete.
//!
//! It is compiled as a kernel, whose body the host appends to an algorithm's. A warp takes a few tiles of a row at a
//! time, with eight columns of each in a thread, and leaves a reduction's totals in shared memory.

use core::arch::asm;
use core::mem::{transmute, zeroed};

use super::epilogue::{
    ARGUMENTS_AT, Arguments, Columns, Extent, MOST_FOLDS, RowFold, Rowwise, TILE, TOTALS, fold_of,
    passes,
};
use super::memory::{self, each, pointer};

const WARP: u32 = 32;
/// The consecutive columns of a thread.
const PACK: usize = TILE / WARP as usize;
/// The rows whose totals shared memory holds.
const BATCH: u32 = 16;

/// The bytes of `roundel_totals`. An epilogue declares that itself, since here it would be in every codec's module too.
pub const TOTALS_LEN: usize = 4 * MOST_FOLDS * BATCH as usize * TOTALS;

/// The kernel's parameter.
#[repr(C)]
pub struct Parameter([u8; ARGUMENTS_AT], Arguments);

macro_rules! pure {
    ($class:ident $type:ty, $($instruction:tt)*) => {{
        let value: $type;
        // SAFETY: it touches no memory that changes.
        unsafe { asm!($($instruction)*, value = out($class) value, options(pure, nomem, nostack)) };
        value
    }};
}

/// Reading the argument itself could copy it to the stack.
#[inline(always)]
fn arguments() -> Arguments {
    macro_rules! words {
        ($($word:literal)*) => {[$(pure!(
            reg64 u64, "ld.param.u64 {value}, [roundel_epilogue_param_0+{at}];", at = const ARGUMENTS_AT + 8 * $word
        )),*]};
    }
    // SAFETY: it is plain words.
    unsafe { transmute::<[u64; 16], _>(words!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)) }
}

/// No role of an algorithm has this barrier or the one before, so a warp may wait here while others are still at theirs.
#[inline(always)]
fn sync_block() {
    // SAFETY: it touches no memory.
    unsafe { asm!("barrier.sync 15;", options(nostack)) }
}

/// The balanced tree over the lanes' values, in every lane.
#[inline(always)]
fn fold_lanes<const N: usize>(fold: RowFold, mut values: [f32; N]) -> [f32; N] {
    each::<5>(
        #[inline(always)]
        |level| {
            each::<N>(
                #[inline(always)]
                |index| {
                    let other: f32;
                    // SAFETY: it touches no memory.
                    unsafe {
                        asm!(
                            "shfl.sync.bfly.b32 {}, {}, {}, 31, 0xffffffff;",
                            lateout(reg32) other, in(reg32) values[index], in(reg32) 1_u32 << level,
                            options(nostack, nomem),
                        );
                    }
                    values[index] = fold.of(values[index], other);
                },
            )
        },
    );
    values
}

/// The address in shared memory of one total of a reduction over a row of the batch.
#[inline(always)]
fn total_at(pass: usize, row: u32, total: u32) -> u32 {
    pure!(reg32 u32, "mov.u32 {value}, roundel_totals;")
        + 4 * ((pass as u32 * BATCH + row) * TOTALS as u32 + total)
}

/// A thread's columns in a few consecutive tiles. Those past the row's end read its last pack or zeros, and write nothing.
struct Tiles<'a, const IS_PACKED: bool> {
    arguments: &'a Arguments,
    row: u64,
    first: u32,
}

impl<const IS_PACKED: bool> Tiles<'_, IS_PACKED> {
    #[inline(always)]
    fn unclamped(&self, index: usize) -> u32 {
        self.first + (index / PACK * TILE + index % PACK) as u32
    }

    #[inline(always)]
    fn exists(&self, index: usize) -> bool {
        let index = if IS_PACKED { index / PACK * PACK } else { index };
        self.unclamped(index) < self.arguments.row_len as u32
    }

    #[inline(always)]
    fn clamped(&self, index: usize) -> usize {
        let width = if IS_PACKED { PACK } else { 1 };
        let last = self.arguments.row_len as u32 - width as u32;
        self.unclamped(index / width * width).min(last) as usize + index % width
    }

    #[inline(always)]
    fn address<E>(&self, operand: usize, extent: Extent, index: usize) -> u64 {
        // Single columns are at constant offsets from the first, so that they share its registers.
        let column = match IS_PACKED {
            true => self.clamped(index) as u64,
            false => u64::from(self.first) + (index / PACK * TILE + index % PACK) as u64,
        };
        let element = match extent {
            Extent::Whole => self.row * self.arguments.row_len + column,
            Extent::PerColumn => column,
            Extent::PerRow => self.row,
        };
        self.arguments.operands[operand] + element * size_of::<E>() as u64
    }
}

impl<const IS_PACKED: bool, const COLUMNS: usize> Columns<COLUMNS> for Tiles<'_, IS_PACKED> {
    #[inline(always)]
    fn arguments(&self) -> &Arguments {
        self.arguments
    }

    #[inline(always)]
    fn column(&self, index: usize) -> usize {
        self.clamped(index)
    }

    #[inline(always)]
    unsafe fn load<E: Copy>(&self, operand: usize, extent: Extent) -> [E; COLUMNS] {
        // SAFETY: the caller's promise, and every column exists or is clamped to the row.
        unsafe {
            let mut values = zeroed::<[E; COLUMNS]>();
            each::<COLUMNS>(
                #[inline(always)]
                |index| {
                    let address = self.address::<E>(operand, extent, index);
                    if extent == Extent::PerRow || !IS_PACKED && self.exists(index) {
                        values[index] = pointer::<E>(address).read();
                    } else if IS_PACKED && index % PACK == 0 {
                        let pack = values.as_mut_ptr().add(index).cast();
                        memory::read(address, pack, size_of::<[E; PACK]>());
                    }
                },
            );
            values
        }
    }

    #[inline(always)]
    unsafe fn store<E: Copy>(&self, operand: usize, extent: Extent, values: [E; COLUMNS]) {
        each::<COLUMNS>(
            #[inline(always)]
            // SAFETY: the caller's promise, and these columns exist.
            |index| unsafe {
                let address = self.address::<E>(operand, extent, index);
                if extent == Extent::PerRow {
                    if index == 0 && self.first == 0 {
                        pointer::<E>(address).write(values[0]);
                    }
                } else if !IS_PACKED && self.exists(index) {
                    pointer::<E>(address).write(values[index]);
                } else if IS_PACKED && index % PACK == 0 && self.exists(index) {
                    let pack = values.as_ptr().add(index).cast();
                    memory::write(address, pack, size_of::<[E; PACK]>());
                }
            },
        );
    }
}

/// The body of an epilogue's kernel.
///
/// # Safety
///
/// The whole block comes here, with arguments that meet the terms of [`Rowwise::apply`]. Its rows of the collective's
/// result are complete once all its threads have.
#[inline(always)]
pub unsafe fn run<F: Rowwise>() {
    let arguments = &arguments();
    let block = pure!(reg32 u32, "mov.u32 {value}, %ctaid.x;") >> arguments.sharers_log as u32;
    let first = u64::from(block) * arguments.block_rows;
    let end = (first + arguments.block_rows).min(arguments.rows);
    // SAFETY: the caller's promise.
    unsafe {
        if arguments.sharers_log != 0 && !is_last_sharer(arguments, block) {
            return;
        }
        // A warp has two tiles' loads in flight, unless their values or addresses would spill from the registers.
        if arguments.is_packed == 0 {
            core::hint::cold_path();
            run_rows::<F, false, 1, PACK>(arguments, first, end)
        } else if const { F::READ_BYTES > 12 } {
            run_rows::<F, true, 1, PACK>(arguments, first, end)
        } else {
            run_rows::<F, true, 2, { 2 * PACK }>(arguments, first, end)
        }
    }
}

/// Counts the block among those that share a row. The last sees all their stores, and leaves the count at zero. No block
/// waits for another, so none can hang on one that has failed.
#[inline(always)]
unsafe fn is_last_sharer(arguments: &Arguments, row: u32) -> bool {
    let others: u32 = (1 << arguments.sharers_log as u32) - 1;
    let is_last: u32;
    // SAFETY: the arguments name the count. The first barrier puts the block's stores before its release, and the
    // second its loads after its acquire.
    unsafe {
        asm!(
            "{{ .reg .pred first, last; .reg .b32 before;",
            "mov.u32 before, %tid.x; setp.eq.u32 first, before, 0; mov.u32 before, 0xffffffff;",
            "barrier.sync 15;",
            "@first atom.acq_rel.gpu.global.inc.u32 before, [{count}], {others};",
            "setp.eq.u32 last, before, {others};",
            "barrier.red.or.pred last, 14, last;",
            "selp.u32 {is_last}, 1, 0, last; }}",
            count = in(reg64) arguments.arrivals + 4 * u64::from(row),
            others = in(reg32) others,
            is_last = out(reg32) is_last,
            options(nostack),
        );
    }
    is_last != 0
}

#[inline(always)]
unsafe fn run_rows<F: Rowwise, const IS_PACKED: bool, const TILES: usize, const COLUMNS: usize>(
    arguments: &Arguments,
    mut first: u64,
    end: u64,
) {
    while first < end {
        let rows = (end - first).min(BATCH.into()) as u32;
        passes!(F, PASS => {
            sync_block();
            // SAFETY: the barrier follows the collective's stores, and the totals of the passes before.
            unsafe { run_pass::<F, PASS, IS_PACKED, TILES, COLUMNS>(arguments, first, rows) }
        });
        first += u64::from(rows);
    }
}

/// Shares the tiles of a batch of rows among the warps.
#[inline(always)]
unsafe fn run_pass<
    F: Rowwise,
    const PASS: usize,
    const IS_PACKED: bool,
    const TILES: usize,
    const COLUMNS: usize,
>(
    arguments: &Arguments,
    first_row: u64,
    rows: u32,
) {
    const ROUND: u32 = (TOTALS * TILE) as u32;
    let thread = pure!(reg32 u32, "mov.u32 {value}, %tid.x;");
    let warps = pure!(reg32 u32, "mov.u32 {value}, %ntid.x;") / WARP;
    let (lane, row_len) = (thread % WARP, arguments.row_len as u32);
    let span_len = (TILES * TILE) as u32;
    let spans = row_len.min(ROUND).div_ceil(span_len);
    let (fold, reduces) = const { (fold_of::<F>(PASS), PASS < F::FOLDS.len()) };
    let (mut row, mut span) = (0, thread / WARP);
    loop {
        // This is shorter than a division, for the few turns that it takes.
        while span >= spans {
            (row, span) = (row + 1, span - spans);
        }
        if row >= rows {
            return;
        }
        let mut totals = [0.0; MOST_FOLDS];
        each::<PASS>(
            #[inline(always)]
            |earlier| {
                let mut total = RowFold::IDENTITY;
                if lane < spans * TILES as u32 {
                    // SAFETY: an earlier pass has written it.
                    unsafe {
                        asm!(
                            "ld.shared.f32 {}, [{}];", out(reg32) total, in(reg32) total_at(earlier, row, lane),
                            options(pure, readonly, nostack),
                        );
                    }
                }
                [totals[earlier]] = fold_lanes(F::FOLDS[earlier], [total]);
            },
        );
        let (mut sums, mut start) = ([RowFold::IDENTITY; TILES], span * span_len);
        loop {
            let at = Tiles::<IS_PACKED> {
                arguments,
                row: first_row + u64::from(row),
                first: start + lane * PACK as u32,
            };
            // SAFETY: the caller's promise.
            let operands = unsafe { F::apply::<PASS, COLUMNS>(&at, totals) };
            if reduces {
                let found = fold_lanes::<TILES>(fold, fold_packs(fold, &at, operands));
                each::<TILES>(
                    #[inline(always)]
                    |tile| sums[tile] = fold.of(sums[tile], found[tile]),
                );
            }
            start += ROUND;
            if start >= row_len {
                break;
            }
        }
        if reduces && lane == 0 {
            each::<TILES>(
                #[inline(always)]
                |tile| {
                    let address = total_at(PASS, row, span * TILES as u32 + tile as u32);
                    // SAFETY: this warp alone writes it, between two barriers.
                    unsafe {
                        asm!("st.shared.f32 [{}], {};", in(reg32) address, in(reg32) sums[tile], options(nostack));
                    }
                },
            );
        }
        span += warps;
    }
}

/// The balanced tree over a thread's columns of each tile.
#[inline(always)]
fn fold_packs<const IS_PACKED: bool, const TILES: usize, const COLUMNS: usize>(
    fold: RowFold,
    at: &Tiles<'_, IS_PACKED>,
    operands: [f32; COLUMNS],
) -> [f32; TILES] {
    let present = #[inline(always)]
    |exists: bool, value: f32| core::hint::select_unpredictable(exists, value, RowFold::IDENTITY);
    let one = #[inline(always)]
    |index: usize| present(IS_PACKED || at.exists(index), operands[index]);
    let two = #[inline(always)]
    |index: usize| fold.of(one(index), one(index + 1));
    let four = #[inline(always)]
    |index: usize| fold.of(two(index), two(index + 2));
    let mut totals = [0.0; TILES];
    each::<TILES>(
        #[inline(always)]
        |tile| {
            let index = tile * PACK;
            totals[tile] = present(at.exists(index), fold.of(four(index), four(index + 4)));
        },
    );
    totals
}
