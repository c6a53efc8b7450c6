//! An allocator that counts each thread's allocations, and the bytes in use.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

static MOST_BYTES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

/// To install with `#[global_allocator]`.
pub struct Counting;

impl Counting {
    /// This thread's allocations so far.
    pub fn so_far(&self) -> usize {
        ALLOCATIONS.get()
    }

    /// What all threads have allocated and not freed.
    pub fn live_bytes(&self) -> usize {
        LIVE_BYTES.load(Relaxed)
    }

    /// The most that all threads held at once during some work, beyond what they held before it.
    pub fn peak_of(&self, work: impl FnOnce()) -> usize {
        let before = self.live_bytes();
        MOST_BYTES.store(before, Relaxed);
        work();
        MOST_BYTES.load(Relaxed) - before
    }
}

// SAFETY: it only counts, and leaves the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        MOST_BYTES.fetch_max(
            LIVE_BYTES.fetch_add(layout.size(), Relaxed) + layout.size(),
            Relaxed,
        );
        // SAFETY: passed on from the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}
