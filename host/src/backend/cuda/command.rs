//! What a rank puts into a stream, and how tasks come to share it.

use cudarc::driver::sys;
use roundel_device::launch::{Launch, Span};
use roundel_transports::Fault;

use super::Device;
use super::epilogue::EpilogueLaunch;
use super::queue::{Kernel, Task};

#[expect(
    clippy::large_enum_variant,
    reason = "nearly all are launches, and a box would allocate"
)]
pub(super) enum Command {
    Copy { from: Span, to: Span },
    Launch(Kernel, Launch),
    Epilogue(EpilogueLaunch),
}

impl Command {
    /// A copy takes at most `blocks` blocks.
    ///
    /// # Safety
    ///
    /// The stream's context is current, and the memory that the command names is its to use in stream order.
    pub(super) unsafe fn issue(
        &self,
        device: &Device,
        blocks: u32,
        stream: sys::CUstream,
    ) -> Result<(), Fault> {
        match self {
            // SAFETY: the caller's promise, and the two are equally long.
            Self::Copy { from, to } => unsafe { device.copy(*from, *to, blocks, stream) },
            // SAFETY: the caller's promise.
            Self::Epilogue(launch) => unsafe { launch.issue(device, stream) },
            // SAFETY: the caller's promise, and the kernel is a checked algorithm's.
            Self::Launch(kernel, launch) => unsafe {
                device.launch(
                    kernel.function,
                    [launch.blocks(), kernel.threads],
                    (launch, launch.used_len()),
                    stream,
                )
            },
        }
    }

    /// Adds tasks that must share a launch: to the last command if it can take them, and otherwise to a new one.
    pub(super) fn append(commands: &mut Vec<Self>, blank: &Launch, tasks: &[Task]) {
        let works = || {
            tasks
                .iter()
                .filter_map(|task| Some((task.kernel?, task.work)))
        };
        let Some((first, _)) = works().next() else {
            return;
        };
        let takes_them = |present: &Kernel, launch: &Launch| {
            let joins = |new: Kernel| {
                present.function.handle.0 == new.function.handle.0
                    || present.mixed.and(new.mixed).is_some()
            };
            launch.room() >= tasks.len() && works().all(|(new, _)| joins(new))
        };
        if !matches!(commands.last(), Some(Self::Launch(present, launch)) if takes_them(present, launch))
        {
            commands.push(Self::Launch(first, *blank));
        }
        let Some(Self::Launch(present, launch)) = commands.last_mut() else {
            return;
        };
        for (new, work) in works() {
            present.threads = present.threads.max(new.threads);
            if present.function.handle.0 != new.function.handle.0 {
                present.function = present.mixed.unwrap_or(new.function);
            }
            let has_room = launch.push(work);
            debug_assert!(has_room);
        }
    }
}
