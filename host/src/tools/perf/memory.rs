//! A rank's two buffers.

use std::fs;
use std::ops::DerefMut;

use crate::call::stage::epilogue::EpilogueVariant;
use crate::tools::harness::Harness;
use crate::tools::tensors::Tensors;
use crate::{Error, Op, Result, SharedBuffer};

const PAGE: usize = 4096;

/// An input and an output of one length, each on a page boundary and already touched.
pub(super) struct Memory {
    bytes: Box<dyn DerefMut<Target = [u8]>>,
    len: usize,
    /// Those of an epilogue.
    tensors: Option<Tensors>,
    /// The copies that a GPU has without them.
    mirror_count: usize,
}

impl Memory {
    /// Every rank calls this, and all succeed or all fail.
    pub(super) fn allocate(harness: &Harness<'_>, len: usize, is_shared: bool) -> Result<Self> {
        let topology = harness.topology();
        let layout = topology.layout(0);
        // Only the ranks of one node compete for memory.
        let ranks =
            (0..layout.nodes()).fold(1, |most, node| layout.node_ranks(node).len().max(most));
        let refuse = |why: &str| {
            Error::invalid(format!(
                "cannot allocate two buffers of {len} bytes per rank: {why}"
            ))
        };
        // Linux grants more than it has, and kills the process that touches it. The least of the ranks' readings
        // is taken before any of them allocates.
        let mut available = [available_bytes().unwrap_or(isize::MAX as u64)];
        harness.agree(&mut available, Op::Min)?;
        let (needed, [available]) = (2 * len as u128 * ranks as u128, available);
        if needed > available.into() {
            return Err(refuse(&format!(
                "that is {} MiB in all, but {} MiB of memory is available",
                needed >> 20,
                available >> 20
            )));
        }

        let total = 2 * len.next_multiple_of(PAGE) + PAGE;
        let bytes = zeroed(total, is_shared && harness.mirrors.is_none());
        let mut refused = [u8::from(bytes.is_none())];
        harness.agree(&mut refused, Op::Max)?;
        let bytes = bytes
            .filter(|_| refused == [0])
            .ok_or_else(|| refuse("the system refuses that much memory"))?;
        match harness.mirrors.as_ref().filter(|_| is_shared) {
            None => harness.mirror(&bytes)?,
            Some(mirrors) => {
                harness.share(total)?;
                harness.await_sharers()?;
                mirrors.mirror_shared(&bytes, bytes.as_ptr().addr().wrapping_neg() % PAGE, 0)?;
                // A busy rank maps its peers' buffers after the first, and they hear of that after the second.
                harness.barrier().and_then(|()| harness.barrier())?;
            }
        }
        Ok(Self {
            bytes,
            len,
            tensors: None,
            mirror_count: harness
                .mirrors
                .as_ref()
                .map_or(0, |mirrors| mirrors.mirror_count()),
        })
    }

    /// Replaces any earlier ones. Every rank calls this, and all succeed or all fail.
    pub(super) fn make_tensors(
        &mut self,
        harness: &Harness<'_>,
        epilogue: &'static EpilogueVariant,
        row_len: usize,
        most_rows: usize,
    ) -> Result<()> {
        harness.forget(self.mirror_count)?;
        self.tensors = Tensors::new(epilogue, row_len, most_rows);
        let mut refused = [u8::from(self.tensors.is_none())];
        harness.agree(&mut refused, Op::Max)?;
        match &mut self.tensors {
            Some(tensors) if refused == [0] => harness.mirror(tensors.memory()),
            _ => Err(Error::invalid(
                "the system refuses the memory for the epilogue's tensors",
            )),
        }
    }

    pub(super) fn buffers(&mut self) -> (&mut [u8], &mut [u8]) {
        let (input, output, _) = self.parts();
        (input, output)
    }

    pub(super) fn parts(&mut self) -> (&mut [u8], &mut [u8], Option<&mut Tensors>) {
        let start = self.bytes.as_ptr().addr().wrapping_neg() % PAGE;
        let (input, output) = self.bytes[start..].split_at_mut(self.len.next_multiple_of(PAGE));
        (
            &mut input[..self.len],
            &mut output[..self.len],
            self.tensors.as_mut(),
        )
    }
}

fn zeroed(len: usize, is_shared: bool) -> Option<Box<dyn DerefMut<Target = [u8]>>> {
    if is_shared {
        let mut bytes = SharedBuffer::zeroed(len).ok()?;
        bytes.fill(0);
        return Some(Box::new(bytes));
    }
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).ok()?;
    bytes.resize(len, 0);
    Some(Box::new(bytes))
}

/// What the machine can give without swapping, or the container's limit if that is less.
fn available_bytes() -> Option<u64> {
    let number = |path: &str, label: &str| {
        let text = fs::read_to_string(path).ok()?;
        let rest = text.lines().find_map(|line| line.strip_prefix(label))?;
        rest.split_whitespace().next()?.parse::<u64>().ok()
    };
    let machine = number("/proc/meminfo", "MemAvailable:").map(|kib| kib << 10);
    let container = number("/sys/fs/cgroup/memory.max", "");
    machine.into_iter().chain(container).min()
}
