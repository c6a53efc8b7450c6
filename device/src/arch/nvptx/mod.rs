//! The GPU's kernel driver, primitives and reductions. `docs/kernels.md` gives the overview.
//!
//! Two rules hold throughout. An array is indexed only by constants, or lies in shared memory, and a function
//! that is not inlined takes only scalars: anything else would need a stack. And since rustc may duplicate an
//! `asm!` block along diverging paths, no barrier or vote assumes that threads reach the same copy of it.

/// Expands `$body` for each `$index` below the constant `$len`, at most 8, where a loop might stay rolled.
macro_rules! unroll {
    ($index:ident < 2, $body:expr) => {
        unroll!($index < 2, $body, 0 1)
    };
    ($index:ident < 4, $body:expr) => {
        unroll!($index < 4, $body, 0 1 2 3)
    };
    ($index:ident < $len:expr, $body:expr) => {
        unroll!($index < $len, $body, 0 1 2 3 4 5 6 7)
    };
    ($index:ident < $len:expr, $body:expr, $($value:literal)*) => {{
        const { assert!($len <= 8) };
        $(if const { $value < $len } {
            let $index: usize = const { $value % ($len) };
            $body
        })*
    }};
}

mod any;
mod driver;
mod float;
mod form;
mod lines;
mod mean;
mod multimem;
mod one_sided;
mod pairwise;
mod peers;
mod ptx;
mod range;
mod reduction;
mod role;
mod shared;
mod simple;
mod wait;
mod word;
mod work;

pub use any::Any;
pub use driver::{Mixed, run};
pub use lines::{Ll, Ll128};
pub use reduction::{Bytes, SumBf16, SumF16, SumF32};
pub use simple::Simple;

/// What any of a schedule's primitives use. A kernel has no code for the rest.
pub trait Uses {
    /// Whether it has few enough primitives for each to be compiled on its own.
    const IS_SHORT: bool;
    /// Where its chunks lie.
    const BLOCKS: crate::geometry::Blocks;
    /// Whether a pass has one chunk, for any ranks.
    const ONE_CHUNK: bool;
    /// More than one peer on a side.
    const FANS: bool;
    /// A range of chunks.
    const RANGES: bool;
    /// A fold in `f32`.
    const WIDE_FOLDS: bool;
    /// A write or an offer, in a schedule that is not one-sided.
    const REGISTRATIONS: bool;
    /// Whether all its transfers are direct, and need only that the peers have started.
    const ONE_SIDED: bool = false;
    /// A range with a stride, which implies ranges.
    const STRIDES: bool = false;
    /// A fold of one of the rank's buffers into another.
    const LOCAL_FOLDS: bool = false;
    /// Whether every fold is a balanced tree. It then has no wide fold, hub or weights.
    const PAIRWISE: bool = false;
    /// The accumulator, which implies wide folds.
    const ACCUMULATOR: bool = false;
    /// A peer that is no [`Rank`](crate::schedule::Peer::Rank). The next two imply it.
    const DETOURS: bool = false;
    /// The network.
    const NETWORK: bool = false;
    /// The switch.
    const SWITCH: bool = false;
}

// What should be unrolled already is. So kernels are optimised for size, and ptxas is told the same.
core::arch::global_asm!(".pragma \"nounroll\";");

/// Defines a kernel from its name, its schedule, and the names of its protocol and reduction in this module.
#[macro_export]
macro_rules! kernel {
    ($name:ident, $schedule:ty, $protocol:ident, $reduction:ident) => {
        /// # Safety
        ///
        /// The launch must meet every condition that its module states.
        #[unsafe(no_mangle)]
        #[optimize(size)]
        pub unsafe extern "ptx-kernel" fn $name(_: $crate::launch::Launch) {
            use $crate::arch::nvptx::{run, $protocol, $reduction};
            let launch: u64;
            // SAFETY: this is the parameter's address, and the host vouches for its contents. Indexing the
            // argument itself would copy it to the stack.
            unsafe {
                ::core::arch::asm!(
                    concat!("mov.u64 {}, ", stringify!($name), "_param_0;"),
                    out(reg64) launch,
                    options(pure, nomem, nostack),
                );
                run::<$schedule, $protocol, $reduction>(launch);
            }
        }
    };
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    ptx::trap()
}
