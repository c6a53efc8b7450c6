//! Moves small arrays in the way that keeps them in each machine's registers.

/// Calls `body` with each index below `N`, at most 64. A GPU has a copy for each, since a loop would need a stack.
#[inline(always)]
pub fn each<const N: usize>(mut body: impl FnMut(usize)) {
    const { assert!(N <= 64) };
    #[cfg(not(target_arch = "nvptx64"))]
    for index in 0..N {
        body(index);
    }
    #[cfg(target_arch = "nvptx64")]
    {
        macro_rules! copies {
            ($($eighth:literal)*) => {$(copies!(8 * $eighth; 0 1 2 3 4 5 6 7);)*};
            ($first:expr; $($place:literal)*) => {$(if const { $first + $place < N } {
                body($first + $place);
            })*};
        }
        copies!(0 1 2 3 4 5 6 7);
    }
}

#[inline(always)]
pub(crate) fn pointer<T>(address: u64) -> *mut T {
    core::ptr::with_exposed_provenance_mut(address as usize)
}

/// The widest access of a GPU that divides a length.
#[cfg(target_arch = "nvptx64")]
#[inline(always)]
fn unit(len: usize) -> usize {
    1 << (len | 16).trailing_zeros()
}

/// Reads a constant number of bytes: under 16, or up to 16 whole packs.
///
/// # Safety
///
/// Both places hold so many. On a GPU the address is global, and aligned to the largest power of two, up to 16, that
/// divides the length.
#[inline(always)]
pub(crate) unsafe fn read(address: u64, into: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(not(target_arch = "nvptx64"))]
        into.copy_from_nonoverlapping(pointer(address), len);
        #[cfg(target_arch = "nvptx64")]
        each::<16>(
            #[inline(always)]
            |index| {
                let at = index * unit(len);
                let (address, into) = (address + at as u64, into.wrapping_add(at));
                match unit(len) {
                    _ if at >= len => {}
                    1 => into.write(pointer::<u8>(address).read()),
                    2 => (into.cast::<u16>()).write_unaligned(pointer::<u16>(address).read()),
                    4 => (into.cast::<u32>()).write_unaligned(pointer::<u32>(address).read()),
                    8 => (into.cast::<u64>()).write_unaligned(pointer::<u64>(address).read()),
                    _ => {
                        let (a, b, c, d): (u32, u32, u32, u32);
                        core::arch::asm!(
                            "ld.global.v4.u32 {{{}, {}, {}, {}}}, [{}];",
                            out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg64) address,
                            options(pure, readonly, nostack),
                        );
                        into.cast::<[u32; 4]>().write_unaligned([a, b, c, d]);
                    }
                }
            },
        );
    }
}

/// Writes a constant number of bytes.
///
/// # Safety
///
/// As for [`read`].
#[inline(always)]
pub(crate) unsafe fn write(address: u64, from: *const u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(not(target_arch = "nvptx64"))]
        from.copy_to_nonoverlapping(pointer(address), len);
        #[cfg(target_arch = "nvptx64")]
        each::<16>(
            #[inline(always)]
            |index| {
                let at = index * unit(len);
                let (address, from) = (address + at as u64, from.wrapping_add(at));
                match unit(len) {
                    _ if at >= len => {}
                    1 => pointer::<u8>(address).write(from.read()),
                    2 => pointer::<u16>(address).write(from.cast::<u16>().read_unaligned()),
                    4 => pointer::<u32>(address).write(from.cast::<u32>().read_unaligned()),
                    8 => pointer::<u64>(address).write(from.cast::<u64>().read_unaligned()),
                    _ => {
                        let [a, b, c, d] = from.cast::<[u32; 4]>().read_unaligned();
                        core::arch::asm!(
                            "st.global.v4.u32 [{}], {{{}, {}, {}, {}}};",
                            in(reg64) address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
                            options(nostack),
                        );
                    }
                }
            },
        );
    }
}
