//! The memory of this process that its peers may map: one sparse file, from which buffers are leased.
//!
//! A peer maps the whole file once, so a buffer is known to it by an offset, and none has to be registered.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::{io, process};

use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use roundel_device::arch::cpu::registration::Span;
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::retry_on_intr;
use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags, madvise, mmap_anonymous, mremap_fixed};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use super::inherited;
use crate::fault::{ErrorKind, Fault};
use crate::os::{lock, warn};

pub(super) static ARENA: Mutex<Option<Arena>> = Mutex::new(None);
/// The process whose arena that is. A forked child has a copy of the books, but must leave its parent's file alone.
static OWNER: AtomicU32 = AtomicU32::new(0);
/// An arena is so many times as long as the machine's memory, since withdrawn buffers use up its addresses.
const SPARENESS: u64 = 4;

pub(super) struct Arena {
    file: Arc<OwnedFd>,
    window: &'static Window,
    /// Lengths, by offset.
    free: BTreeMap<usize, usize>,
    /// What is [withdrawn](SharedAllocation::withdraw) from the file, for good.
    withdrawn: Vec<Range<usize>>,
}

/// A process's whole arena, as mapped here.
#[derive(Debug)]
pub struct Window(MmapRaw);

/// Zeroed pages of this process's arena, which go back to the system on drop.
#[derive(Debug)]
pub struct SharedAllocation {
    process: u32,
    pages: Span,
}

impl Window {
    pub(crate) fn new(file: &OwnedFd) -> io::Result<Self> {
        let map = MmapOptions::new().map_raw(file)?;
        // A core dump would otherwise fill every hole.
        map.advise(Advice::DontDump)?;
        Ok(Self(map))
    }

    /// Its bytes.
    pub fn span(&self) -> Span {
        Span::new(self.0.as_ptr(), self.0.len())
    }
}

impl Arena {
    fn new() -> io::Result<Self> {
        // Beyond this limit the kernel would kill the process.
        let most = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
        let len = (SPARENESS * memory_len()).min(most) as usize / page_size() * page_size();
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = fs::memfd_create("roundel-buffers", flags)?;
        fs::ftruncate(&file, len as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
        Ok(Self {
            window: Box::leak(Box::new(Window::new(&file)?)),
            file: Arc::new(file),
            free: BTreeMap::from([(0, len)]),
            withdrawn: Vec::new(),
        })
    }

    fn with<T>(act: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let owner = OWNER.load(Relaxed);
        act((owner != 0 && owner == process::id())
            .then(|| lock(&ARENA))?
            .as_mut()?)
    }

    fn place_of(&self, bytes: Span) -> Option<Range<usize>> {
        let whole = self.window.span();
        let offset = bytes.start().addr().checked_sub(whole.start().addr())?;
        whole.part(offset, bytes.size())?;
        Some(offset..offset + bytes.size())
    }

    fn is_withdrawn(&self, place: &Range<usize>) -> bool {
        (self.withdrawn.iter()).any(|other| other.start < place.end && place.start < other.end)
    }

    fn take(&mut self, len: usize) -> io::Result<Span> {
        let no_room = || io::Error::from(io::ErrorKind::OutOfMemory);
        let len = len
            .checked_next_multiple_of(page_size())
            .filter(|&len| len as u64 <= memory_len())
            .ok_or_else(no_room)?;
        let (&offset, &room) =
            (self.free.iter().find(|&(_, &room)| room >= len)).ok_or_else(no_room)?;
        self.free.remove(&offset);
        self.free
            .extend((room > len).then_some((offset + len, room - len)));
        self.window.span().part(offset, len).ok_or_else(no_room)
    }

    fn give_back(&mut self, place: Range<usize>) -> io::Result<()> {
        let (mut offset, mut len) = (place.start, place.len());
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fs::fallocate(&self.file, hole, offset as u64, len as u64)?;
        if self.is_withdrawn(&place) {
            // SAFETY: the allocation has ended, and these addresses are never leased again.
            return unsafe {
                (self.window.0).unchecked_advise_range(UncheckedAdvice::DontNeed, offset, len)
            };
        }
        len += self.free.remove(&place.end).unwrap_or(0);
        if let Some((&before, &room)) = self.free.range(..offset).next_back()
            && before + room == offset
        {
            (offset, len) = (before, room + len);
        }
        self.free.insert(offset, len);
        Ok(())
    }
}

impl SharedAllocation {
    /// At least `len` bytes.
    pub fn new(len: usize) -> Result<Self, Fault> {
        Self::reserve(len.max(1)).map_err(|error| {
            let message = format!("cannot reserve a shared buffer of {len} bytes: {error}");
            Fault::new(ErrorKind::System, message)
        })
    }

    /// One that a forked child gets a copy of. Each fork then takes the time to make that.
    pub fn inherited(len: usize) -> Result<Self, Fault> {
        let allocation = Self::new(len)?;
        // SAFETY: dropping it removes them.
        unsafe { inherited::add(allocation.pages) };
        Ok(allocation)
    }

    fn reserve(len: usize) -> io::Result<Self> {
        let (mut books, process) = (lock(&ARENA), process::id());
        let arena = match &mut *books {
            Some(own) if OWNER.load(Relaxed) == process => own,
            vacant => vacant.insert(Arena::new()?),
        };
        OWNER.store(process, Relaxed);
        let (pages, file) = (arena.take(len)?, Arc::clone(&arena.file));
        let offset = pages.start().addr() - arena.window.span().start().addr();
        drop(books);
        let allocation = Self { process, pages };
        // Reserved now, so that running out is an error here and never a SIGBUS later.
        retry_on_intr(|| {
            fs::fallocate(
                &file,
                FallocateFlags::empty(),
                offset as u64,
                pages.size() as u64,
            )
        })?;
        Ok(allocation)
    }

    /// Its first byte, which is that of a page.
    pub fn start(&self) -> *mut u8 {
        self.pages.start()
    }

    /// A buffer's offset and length in the arena. It is empty if peers cannot reach the buffer.
    pub fn locate(buffer: Span) -> Span {
        let find = |arena: &mut Arena| {
            let place = arena
                .place_of(buffer)
                .filter(|place| !arena.is_withdrawn(place))?;
            Some(Span::new(
                std::ptr::without_provenance(place.start),
                place.len(),
            ))
        };
        Arena::with(find).unwrap_or_default()
    }

    /// Puts the whole pages of a leased buffer out of peers' reach for good. They keep what they hold, if there is
    /// memory for a copy.
    ///
    /// # Safety
    ///
    /// Nothing else in this process is using the buffer.
    pub unsafe fn withdraw(buffer: Span) {
        let pages = buffer.whole_pages(page_size());
        let noted = Arena::with(|arena| {
            let place = arena.place_of(pages).filter(|place| !place.is_empty())?;
            arena.withdrawn.push(place);
            Some(())
        });
        if noted.is_none() {
            return;
        }
        let (start, len) = (pages.start(), pages.size());
        let (access, flags) = (
            ProtFlags::READ | ProtFlags::WRITE,
            MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE,
        );
        let copy = MmapOptions::new().len(len).map_anon();
        // SAFETY: the pages are the caller's, and the copy or fresh ones take their place and their length.
        let replaced = unsafe {
            let moved = copy.and_then(|copy| {
                let from = copy.as_ptr().cast_mut();
                from.copy_from_nonoverlapping(start, len);
                mremap_fixed(from.cast(), len, len, MremapFlags::MAYMOVE, start.cast())?;
                std::mem::forget(copy);
                Ok(())
            });
            moved.or_else(|_| mmap_anonymous(start.cast(), len, access, flags).map(drop))
        };
        if let Err(error) = replaced {
            // Returning, or unwinding, would hand the program memory that changes under it.
            warn(&format!(
                "cannot take a shared buffer back from a stopped peer, so this process must end: {error}"
            ));
            process::abort();
        }
    }
}

impl Drop for SharedAllocation {
    fn drop(&mut self) {
        if self.process == process::id() {
            inherited::remove(self.pages);
            // Pages that the system will not take back are left out of use.
            Arena::with(|arena| arena.give_back(arena.place_of(self.pages)?).ok());
        } else {
            // SAFETY: the allocation has ended. This frees a forked child's copy, and leaves its parent's file as it is.
            let _ = unsafe {
                madvise(
                    self.start().cast(),
                    self.pages.size(),
                    mm::Advice::LinuxDontNeed,
                )
            };
        }
    }
}

fn memory_len() -> u64 {
    let system = rustix::system::sysinfo();
    system.totalram * u64::from(system.mem_unit)
}

/// For a peer to map.
pub(crate) fn file() -> Option<Arc<OwnedFd>> {
    Arena::with(|arena| Some(Arc::clone(&arena.file)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_pages_join_up_and_come_back_zeroed() {
        let (mut arena, page) = (Arena::new().unwrap(), page_size());
        let whole = arena.free.clone();
        let taken = [1, page + 1, page].map(|len| arena.take(len).unwrap());
        // SAFETY: it is this test's own page.
        unsafe { taken[0].start().write(7) };
        for index in [0, 2, 1] {
            arena
                .give_back(arena.place_of(taken[index]).unwrap())
                .unwrap();
        }
        assert_eq!(arena.free, whole);
        assert_eq!(arena.take(1).unwrap(), taken[0]);
        // SAFETY: as above.
        assert_eq!(unsafe { taken[0].start().read() }, 0);
    }

    #[test]
    fn a_peer_cannot_write_what_was_withdrawn() {
        let (allocation, page) = (SharedAllocation::new(3 * page_size()).unwrap(), page_size());
        let (buffer, peers) = (
            Span::new(allocation.start(), 3 * page),
            Window::new(&file().unwrap()).unwrap(),
        );
        let theirs = peers
            .span()
            .part(SharedAllocation::locate(buffer).start().addr(), 3 * page)
            .unwrap();
        // SAFETY: both are this test's own pages.
        let found = unsafe {
            theirs.start().write_bytes(1, 3 * page);
            SharedAllocation::withdraw(buffer.part(1, 2 * page).unwrap());
            theirs.start().write_bytes(2, 3 * page);
            [0, 1, 2].map(|index| allocation.start().add(index * page).read_volatile())
        };
        assert_eq!(found, [2, 1, 2]);
        assert_eq!(SharedAllocation::locate(buffer).size(), 0);
    }

    #[test]
    fn nor_can_it_when_there_is_no_room_for_a_copy() {
        use rustix::process::{Resource, Rlimit, setrlimit};

        const NAME: &str =
            "local::shared_buffers::tests::nor_can_it_when_there_is_no_room_for_a_copy";
        const LEN: usize = 256 << 20;
        // The limit is the whole process's.
        if std::env::var_os("IS_ALONE").is_none() {
            let mut alone = process::Command::new(std::env::current_exe().unwrap());
            let output = alone
                .args(["--exact", NAME])
                .env("IS_ALONE", "1")
                .output()
                .unwrap();
            let report = String::from_utf8_lossy(&output.stdout);
            return assert!(report.contains("ok. 1 passed"), "{output:?}");
        }
        let allocation = SharedAllocation::new(LEN).unwrap();
        let (buffer, peers) = (
            Span::new(allocation.start(), LEN),
            Window::new(&file().unwrap()).unwrap(),
        );
        let theirs = peers
            .span()
            .part(SharedAllocation::locate(buffer).start().addr(), LEN)
            .unwrap();
        let sizes = std::fs::read_to_string("/proc/self/statm").unwrap();
        let pages: usize = sizes.split(' ').next().unwrap().parse().unwrap();
        let most = Some((pages * page_size() + LEN / 2) as u64);
        setrlimit(
            Resource::As,
            Rlimit {
                current: most,
                maximum: most,
            },
        )
        .unwrap();
        // SAFETY: both are this test's own pages.
        let found = unsafe {
            theirs.start().write(1);
            SharedAllocation::withdraw(buffer);
            theirs.start().write_volatile(2);
            allocation.start().read_volatile()
        };
        assert_eq!(found, 0);
    }
}
