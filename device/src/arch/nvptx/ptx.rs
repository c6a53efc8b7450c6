//! The instructions that touch global memory or synchronise threads, each with its ordering and scope.
//!
//! A function that takes an address requires it to be global memory, valid and aligned for the access.

use core::arch::asm;

/// The threads of a warp.
pub const WARP: u32 = 32;

/// Evaluates one instruction that has no effect, and whose first operand is its result.
macro_rules! pure {
    ($class:ident $result:ty, $text:expr $(, $in_class:ident $operand:expr)*) => {{
        let result: $result;
        // SAFETY: the instruction only computes a register from registers.
        unsafe {
            core::arch::asm!(
                $text, out($class) result, $(in($in_class) $operand,)* options(pure, nomem, nostack),
            );
        }
        result
    }};
}
pub(super) use pure;

/// The same value, which LLVM must take for a new one. It would otherwise hoist all that depends on it out of
/// every loop, and hold it in registers.
#[inline(always)]
pub fn afresh(mut value: u32) -> u32 {
    // SAFETY: it does nothing.
    unsafe { asm!("// {}", inout(reg32) value, options(nomem, nostack)) };
    value
}

#[inline(always)]
pub fn thread() -> u32 {
    afresh(pure!(reg32 u32, "mov.u32 {}, %tid.x;"))
}

#[inline(always)]
pub fn threads() -> u32 {
    afresh(pure!(reg32 u32, "mov.u32 {}, %ntid.x;"))
}

#[inline(always)]
pub fn block_index() -> u32 {
    pure!(reg32 u32, "mov.u32 {}, %ctaid.x;")
}

/// Waits for `threads` threads at a barrier, orders their accesses, and tells whether any brought `true`.
#[inline(always)]
pub fn barrier_any(barrier: u32, threads: u32, value: bool) -> bool {
    let any: u32;
    // SAFETY: it touches no memory.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {value}, 0;",
            "barrier.red.or.pred p, {barrier}, {threads}, p;",
            "selp.u32 {any}, 1, 0, p; }}",
            any = lateout(reg32) any,
            value = in(reg32) u32::from(value),
            barrier = in(reg32) barrier,
            threads = in(reg32) threads,
            options(nostack),
        );
    }
    any != 0
}

/// Waits for the whole warp, and orders its accesses.
#[inline(always)]
pub fn sync_warp() {
    // SAFETY: it touches no memory.
    unsafe { asm!("bar.warp.sync 0xffffffff;", options(nostack)) }
}

/// Waits for the whole warp, and gives a bit for each lane that brought `true`.
#[inline(always)]
pub fn ballot(value: bool) -> u32 {
    let lanes: u32;
    // SAFETY: it touches no memory.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {value}, 0;",
            "vote.sync.ballot.b32 {lanes}, p, 0xffffffff; }}",
            lanes = lateout(reg32) lanes,
            value = in(reg32) u32::from(value),
            options(nostack),
        );
    }
    lanes
}

/// With the relaxed stores after it, releases all that this thread's barriers have ordered before it.
#[inline(always)]
pub fn fence_system() {
    // SAFETY: it touches no memory.
    unsafe { asm!("fence.acq_rel.sys;", options(nostack)) }
}

macro_rules! loads {
    ($($(#[$doc:meta])* $name:ident: $class:ident $value:ty = $opcode:literal;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub unsafe fn $name(address: u64) -> $value {
            let value;
            // SAFETY: the caller vouches for the address.
            unsafe {
                asm!(concat!($opcode, " {}, [{}];"), out($class) value, in(reg64) address, options(nostack));
            }
            value
        }
    )*};
}

loads! {
    /// Its address is in the kernel's parameter, and only an entry itself can do this.
    load_parameter: reg64 u64 = "ld.param.b64";
    load_byte: reg32 u32 = "ld.global.u8";
    load_u32: reg32 u32 = "ld.global.b32";
    load: reg64 u64 = "ld.global.b64";
    load_relaxed_u32: reg32 u32 = "ld.relaxed.sys.global.b32";
    load_relaxed: reg64 u64 = "ld.relaxed.sys.global.b64";
    load_acquire: reg64 u64 = "ld.acquire.sys.global.b64";
}

macro_rules! stores {
    ($($name:ident: $class:ident $value:ty = $opcode:literal;)*) => {$(
        #[inline(always)]
        pub unsafe fn $name(address: u64, value: $value) {
            // SAFETY: the caller vouches for the address.
            unsafe {
                asm!(concat!($opcode, " [{}], {};"), in(reg64) address, in($class) value, options(nostack));
            }
        }
    )*};
}

stores! {
    store_byte: reg32 u32 = "st.global.u8";
    store_u32: reg32 u32 = "st.global.b32";
    store: reg64 u64 = "st.global.b64";
    store_relaxed: reg64 u64 = "st.relaxed.sys.global.b64";
    store_release: reg64 u64 = "st.release.sys.global.b64";
}

/// 16-byte accesses. The memory model keeps each 64-bit element whole, and promises nothing of the pair.
macro_rules! pairs {
    ($($load:ident, $load_if:ident, $store:ident = $ordering:literal;)*) => {$(
        /// Gives zeros unless `wanted`. With no branch, several of these are in flight at once.
        #[inline(always)]
        pub unsafe fn $load_if(wanted: bool, address: u64) -> [u64; 2] {
            let (mut low, mut high) = (0, 0);
            // SAFETY: the caller vouches for the address, where it is wanted.
            unsafe {
                asm!(
                    "{{ .reg .pred p; setp.ne.u32 p, {}, 0;",
                    concat!("@p ld", $ordering, ".global.v2.b64 {{{}, {}}}, [{}]; }}"),
                    in(reg32) u32::from(wanted), inout(reg64) low, inout(reg64) high, in(reg64) address,
                    options(nostack),
                );
            }
            [low, high]
        }

        #[inline(always)]
        pub unsafe fn $load(address: u64) -> [u64; 2] {
            let (low, high);
            // SAFETY: the caller vouches for the address.
            unsafe {
                asm!(
                    concat!("ld", $ordering, ".global.v2.b64 {{{}, {}}}, [{}];"),
                    out(reg64) low, out(reg64) high, in(reg64) address, options(nostack),
                );
            }
            [low, high]
        }

        #[inline(always)]
        pub unsafe fn $store(address: u64, [low, high]: [u64; 2]) {
            // SAFETY: the caller vouches for the address.
            unsafe {
                asm!(
                    concat!("st", $ordering, ".global.v2.b64 [{}], {{{}, {}}};"),
                    in(reg64) address, in(reg64) low, in(reg64) high, options(nostack),
                );
            }
        }
    )*};
}

pairs! {
    load_pair, load_pair_if, store_pair = "";
    load_pair_relaxed, load_pair_relaxed_if, store_pair_relaxed = ".relaxed.sys";
}

#[inline(always)]
pub unsafe fn store_pair_if(wanted: bool, address: u64, [low, high]: [u64; 2]) {
    // SAFETY: the caller vouches for the address, where it is wanted.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {}, 0;",
            "@p st.global.v2.b64 [{}], {{{}, {}}}; }}",
            in(reg32) u32::from(wanted), in(reg64) address, in(reg64) low, in(reg64) high, options(nostack),
        );
    }
}

/// Gives zero unless `wanted`.
#[inline(always)]
pub unsafe fn load_if(wanted: bool, address: u64) -> u64 {
    let mut value = 0;
    // SAFETY: the caller vouches for the address, where it is wanted.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {}, 0;",
            "@p ld.global.b64 {}, [{}]; }}",
            in(reg32) u32::from(wanted), inout(reg64) value, in(reg64) address, options(nostack),
        );
    }
    value
}

#[inline(always)]
pub unsafe fn store_if(wanted: bool, address: u64, value: u64) {
    // SAFETY: the caller vouches for the address, where it is wanted.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {}, 0;",
            "@p st.global.b64 [{}], {}; }}",
            in(reg32) u32::from(wanted), in(reg64) address, in(reg64) value, options(nostack),
        );
    }
}

/// A relaxed load if `wanted`, and otherwise `value`.
#[inline(always)]
pub unsafe fn load_relaxed_or(wanted: bool, address: u64, mut value: u64) -> u64 {
    // SAFETY: the caller vouches for the address, where it is wanted.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {}, 0;",
            "@p ld.relaxed.sys.global.b64 {}, [{}]; }}",
            in(reg32) u32::from(wanted), inout(reg64) value, in(reg64) address, options(nostack),
        );
    }
    value
}

/// A relaxed store of a pair by each lane that `takes_part`, in one instruction for the whole warp.
///
/// It is one block so that the compiler cannot put a branch between the warp's meeting and its store.
#[inline(always)]
pub unsafe fn store_pairs_together(takes_part: bool, address: u64, [low, high]: [u64; 2]) {
    // SAFETY: the caller vouches for the address, where the lane takes part.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {}, 0;",
            "bar.warp.sync 0xffffffff;",
            "@p st.relaxed.sys.global.v2.b64 [{}], {{{}, {}}}; }}",
            in(reg32) u32::from(takes_part),
            in(reg64) address,
            in(reg64) low,
            in(reg64) high,
            options(nostack),
        );
    }
}

/// Replaces `expected` with `new`, acquiring and releasing at system scope, and gives the old value.
#[inline(always)]
pub unsafe fn compare_and_swap(address: u64, expected: u64, new: u64) -> u64 {
    let old;
    // SAFETY: the caller vouches for the address.
    unsafe {
        asm!(
            "atom.acq_rel.sys.global.cas.b64 {}, [{}], {}, {};",
            out(reg64) old, in(reg64) address, in(reg64) expected, in(reg64) new, options(nostack),
        );
    }
    old
}

/// Sets a `u32` of this GPU's memory to 1, and tells whether it was 0.
#[inline(always)]
pub unsafe fn is_first_to_set(address: u64) -> bool {
    let old: u32;
    // SAFETY: the caller vouches for the address.
    unsafe {
        asm!(
            "atom.relaxed.gpu.global.exch.b32 {}, [{}], 1;",
            out(reg32) old, in(reg64) address, options(nostack),
        );
    }
    old == 0
}
