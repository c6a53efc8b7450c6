//! Shared pages that a forked child gets its own copy of, as it does of the heap.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::sync::{Mutex, MutexGuard, Once};

use memmap2::MmapMut;
use roundel_device::arch::cpu::registration::Span;
use rustix::mm::{MprotectFlags, MremapFlags, mprotect, mremap_fixed};

use super::shared_buffers::{ARENA, Arena};
use crate::os::lock;

/// By address.
static ALL: Mutex<BTreeMap<usize, Span>> = Mutex::new(BTreeMap::new());

/// What is held across a fork.
struct Snapshot {
    all: MutexGuard<'static, BTreeMap<usize, Span>>,
    /// One for each entry, if there was memory for it.
    copies: Vec<Option<MmapMut>>,
    /// Another thread's lock on it would last for ever in the child.
    _arena: MutexGuard<'static, Option<Arena>>,
}

thread_local! {
    /// It has no destructor, so it still works for a fork in one of the program's.
    static HELD: Cell<Option<ManuallyDrop<Snapshot>>> = const { Cell::new(None) };
}

fn take_snapshot() -> Option<Snapshot> {
    HELD.take().map(ManuallyDrop::into_inner)
}

/// # Safety
///
/// They are whole pages, which stay mapped until they are [removed](remove).
pub(super) unsafe fn add(pages: Span) {
    static HOOKS: Once = Once::new();
    HOOKS.call_once(|| {
        // SAFETY: the hooks do not unwind, and the child's makes only system calls.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    });
    lock(&ALL).insert(pages.start().addr(), pages);
}

pub(super) fn remove(pages: Span) {
    lock(&ALL).remove(&pages.start().addr());
}

/// The copies are made here, since the parent may write its pages as soon as the fork has returned.
extern "C" fn before() {
    let copy = |pages: &Span| {
        let mut copy = MmapMut::map_anon(pages.size()).ok()?;
        // SAFETY: promised to `add`.
        unsafe { (copy.as_mut_ptr()).copy_from_nonoverlapping(pages.start(), pages.size()) };
        Some(copy)
    };
    let all = lock(&ALL);
    HELD.set(Some(ManuallyDrop::new(Snapshot {
        copies: all.values().map(copy).collect(),
        all,
        _arena: lock(&ARENA),
    })));
}

extern "C" fn in_parent() {
    drop(take_snapshot());
}

extern "C" fn in_child() {
    let Some(Snapshot {
        mut all,
        mut copies,
        _arena,
    }) = take_snapshot()
    else {
        return;
    };
    for (pages, copy) in all.values().zip(&mut copies) {
        let (start, len) = (pages.start().cast(), pages.size());
        // SAFETY: the child has no other thread, and each copy has the length of the pages whose place it takes.
        unsafe {
            let moved = copy.as_mut().and_then(|copy| {
                let from = copy.as_mut_ptr().cast();
                mremap_fixed(from, len, len, MremapFlags::MAYMOVE, start).ok()
            });
            // With no copy, a child that uses the buffer must crash, and not change its parent's.
            if moved.is_none() {
                let _ = mprotect(start, len, MprotectFlags::empty());
            }
        }
    }
    // The copies have moved, and their old addresses may be reused. The list is leaked, since freeing it is no system call.
    std::mem::forget((copies, std::mem::take(&mut *all)));
}
