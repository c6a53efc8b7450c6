//! What the CPU's caches call for.

use std::sync::LazyLock;

pub(super) const LINE: usize = crate::geometry::LINE as usize;

/// Beyond this, claiming a slot ahead of time takes longer than the wait that it would fill.
pub(super) const LONGEST_CLAIM: usize = 16 << 10;

/// A core has a few dozen misses in flight at most, so asking for more lines than this at once gains nothing.
pub(super) const LONGEST_RECLAIM: usize = 2560;

/// After this much, the CPU's own prefetcher has caught on.
pub(super) const LONGEST_FETCH: usize = 1 << 10;

/// A shorter copy stays within the level-1 cache, where a Zen 5's loop is faster than its string copy.
const SHORTEST_LOCAL_STRING: usize = 16 << 10;

/// How far ahead a fold asks for its lines, where it does.
pub(super) const LOOK_AHEAD: usize = 1 << 10;

/// Asks for lines that this core is about to read, or to write. It is only a hint.
#[inline(always)]
pub(super) fn prefetch<const TO_WRITE: bool>(start: *mut u8, len: usize) {
    for line in (0..len.div_ceil(LINE)).map(|line| start.wrapping_add(line * LINE)) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults and changes no data. An x86-64 CPU that lacks one ignores it.
        unsafe {
            if TO_WRITE {
                std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
            } else {
                std::arch::asm!("prefetcht0 [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
            }
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = line;
    }
}

pub(super) static IS_AMD: LazyLock<bool> = LazyLock::new(|| is_made_by("AuthenticAMD"));
pub(super) static IS_ZEN_5_OR_LATER: LazyLock<bool> =
    LazyLock::new(|| *IS_AMD && family() >= Some(0x1a));
static XEON_CACHE: LazyLock<Option<usize>> = LazyLock::new(private_cache_of_a_xeon);
static SHARED_CACHE: LazyLock<Option<usize>> = LazyLock::new(|| cache_len(3));

/// Whether a call on a block of this length should prefetch as it folds.
pub fn looks_ahead(block_len: usize) -> bool {
    is_skylake_xeon() && block_len > LONGEST_CLAIM
}

/// Whether a string copy beats a loop on so many bytes of this core's own, by filling whole lines without reading them first.
///
/// Before Zen 5, AMD's string copy is several times slower where the target lies just after the source in its page, as
/// neighbours on the heap do.
#[inline]
pub(super) fn copies_strings(len: usize) -> bool {
    #[cfg(target_arch = "x86_64")]
    let has_strings = is_x86_feature_detected!("ermsb");
    #[cfg(not(target_arch = "x86_64"))]
    let has_strings = true;
    match *IS_AMD {
        true => *IS_ZEN_5_OR_LATER && len >= SHORTEST_LOCAL_STRING,
        false => has_strings,
    }
}

/// The copy that [`copies_strings`] recommends. The C library's chooses well, except that it may take a loop on AMD's CPUs.
///
/// # Safety
///
/// Both are valid for `len` bytes, and are the same or do not overlap.
#[inline(always)]
pub(super) unsafe fn copy_local(source: *const u8, target: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        match *IS_AMD && source != target.cast_const() {
            true => copy_string(source, target, len),
            false => target.copy_from(source, len),
        }
    }
}

/// Copies by the CPU's string instruction, which fills whole lines without reading them. A later store cannot overtake it.
///
/// # Safety
///
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
pub(super) unsafe fn copy_string(source: *const u8, target: *mut u8, len: usize) {
    // SAFETY: the caller's promise. Rust keeps the direction flag clear.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("rep movsb", inout("rsi") source => _, inout("rdi") target => _, inout("rcx") len => _, options(nostack, preserves_flags));
        #[cfg(not(target_arch = "x86_64"))]
        target.copy_from_nonoverlapping(source, len);
    }
}

/// The Xeons before Ice Lake, whose streaming stores are slower than prefetched ones at any size.
fn is_skylake_xeon() -> bool {
    #[cfg(target_arch = "x86_64")]
    return XEON_CACHE.is_some() && !is_x86_feature_detected!("avx512vbmi");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Whether a call's output is better written past the cache, which saves reading each line first.
pub fn bypasses_cache([input_len, output_len]: [usize; 2], uses_fifos: bool) -> bool {
    if is_skylake_xeon() {
        return false;
    }
    // A Xeon's core reaches the shared cache little faster than memory, so only its own cache counts. The input
    // needs room there too, and so do FIFOs.
    match *XEON_CACHE {
        Some(len) if uses_fifos => output_len >= len * 2 / 5,
        Some(len) => output_len >= len * 4 / 5,
        None => {
            let touched = output_len + if uses_fifos { input_len } else { 0 };
            touched >= SHARED_CACHE.map_or(8 << 20, |len| (len / 2).min(16 << 20))
        }
    }
}

/// The bytes of level-2 cache, on an Intel CPU with AVX-512.
fn private_cache_of_a_xeon() -> Option<usize> {
    #[cfg(target_arch = "x86_64")]
    return cache_len(2)
        .filter(|_| is_made_by("GenuineIntel") && is_x86_feature_detected!("avx512f"));
    #[cfg(not(target_arch = "x86_64"))]
    None
}

fn family() -> Option<u8> {
    #[cfg(target_arch = "x86_64")]
    return (raw_cpuid::CpuId::new().get_feature_info()).map(|info| info.family_id());
    #[cfg(not(target_arch = "x86_64"))]
    None
}

fn is_made_by(vendor: &str) -> bool {
    #[cfg(target_arch = "x86_64")]
    return (raw_cpuid::CpuId::new().get_vendor_info()).is_some_and(|own| own.as_str() == vendor);
    #[cfg(not(target_arch = "x86_64"))]
    vendor.is_empty()
}

#[cfg(target_arch = "x86_64")]
fn cache_len(level: u8) -> Option<usize> {
    let cache =
        (raw_cpuid::CpuId::new().get_cache_parameters()?).find(|cache| cache.level() == level)?;
    Some(
        cache.associativity()
            * cache.physical_line_partitions()
            * cache.coherency_line_size()
            * cache.sets(),
    )
}

#[cfg(not(target_arch = "x86_64"))]
fn cache_len(_: u8) -> Option<usize> {
    None
}
