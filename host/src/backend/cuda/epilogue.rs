//! Launches an epilogue: at the end of its collective's kernel, or by itself.

use std::mem::MaybeUninit;

use cudarc::driver::sys;
use roundel_device::launch::{Launch, MAX_CHANNELS, MAX_LINE_THREADS, Work};
use roundel_device::stage::epilogue::{ARGUMENTS_AT, Arguments};
use roundel_transports::Fault;

use super::device::Function;
use super::queue::Kernel;
use super::{Cuda, Device};
use crate::call::stage::epilogue::EpilogueVariant;
use crate::{Error, Result};

/// Enough to fill any GPU several times over.
const MOST_BLOCKS_ALONE: u64 = 1024;

/// The start of a [`Launch`] with one work, and then the epilogue's part.
#[repr(C)]
struct Parameter(MaybeUninit<[u8; ARGUMENTS_AT]>, Arguments);

pub(super) struct EpilogueLaunch {
    function: Function,
    /// The blocks, and the threads of each.
    shape: [u32; 2],
    parameter: Parameter,
}

impl EpilogueLaunch {
    /// `launch` has no work yet. The work's shares are those of a plan with rows.
    pub(super) fn fused(
        kernel: Kernel,
        mut launch: Launch,
        work: Work,
        mut arguments: Arguments,
    ) -> Self {
        let is_pushed = launch.push(work);
        debug_assert!(is_pushed && launch.used_len() <= ARGUMENTS_AT);
        let (share, row) = (
            work.geometry.channel_len,
            work.geometry.block_len / arguments.rows,
        );
        arguments.block_rows = (share / row).max(1);
        arguments.sharers_log = (row / share).max(1).ilog2().into();
        Self {
            function: kernel.function,
            shape: [launch.blocks(), kernel.threads],
            // SAFETY: a launch is longer, and these bytes need not be initialised.
            parameter: Parameter(unsafe { std::mem::transmute_copy(&launch) }, arguments),
        }
    }

    pub(super) fn alone(function: Function, mut arguments: Arguments) -> Self {
        arguments.block_rows = arguments.rows.div_ceil(MOST_BLOCKS_ALONE);
        Self {
            function,
            shape: [
                arguments.rows.div_ceil(arguments.block_rows) as u32,
                MAX_LINE_THREADS,
            ],
            parameter: Parameter(MaybeUninit::zeroed(), arguments),
        }
    }

    /// # Safety
    ///
    /// As for [`Command::issue`](super::command::Command::issue).
    pub(super) unsafe fn issue(&self, device: &Device, stream: sys::CUstream) -> Result<(), Fault> {
        let parameter = (&self.parameter, size_of::<Parameter>());
        // SAFETY: the caller's promise, and the kernel reads no further work.
        unsafe { device.launch(self.function, self.shape, parameter, stream) }
    }
}

impl Cuda {
    /// The address of the counts by which blocks share rows. A rank's kernels run in turn, so one set serves them all.
    pub(super) fn arrivals(&mut self) -> Result<u64> {
        if let Some(address) = self.routes.arrivals {
            return Ok(address);
        }
        let zeros = [0; 4 * MAX_CHANNELS];
        let address = self
            .routes
            .allocate(zeros.len(), &zeros)
            .map_err(|fault| self.fail(fault))?;
        Ok(*self.routes.arrivals.insert(address))
    }

    /// Its own kernel, which the first use loads.
    pub(super) fn epilogue_alone(&mut self, epilogue: &EpilogueVariant) -> Result<Function> {
        self.device.epilogue(epilogue).map_or_else(
            || {
                crate::backend::Backend::synchronize(self)?;
                self.device
                    .load_epilogue(epilogue)
                    .map_err(Error::from_fault)
            },
            Ok,
        )
    }
}
