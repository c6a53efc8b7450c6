//! Loads and launches `multiply.ptx`.

use std::ffi::CString;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use roundel::bf16;
use roundel::cuda::cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut, result, sys};

pub struct Kernel {
    module: sys::CUmodule,
    function: sys::CUfunction,
    stream: Arc<CudaStream>,
}

impl Kernel {
    pub fn load(stream: &Arc<CudaStream>) -> Result<Self> {
        let ptx = CString::new(include_str!("multiply.ptx"))?;
        stream.context().bind_to_thread()?;
        // SAFETY: the text ends in a nul, and the function is taken from a loaded module.
        unsafe {
            let module = result::module::load_data(ptx.as_ptr().cast())
                .context("cannot load multiply.ptx")?;
            Ok(Self {
                module,
                function: result::module::get_function(module, c"multiply".into())?,
                stream: Arc::clone(stream),
            })
        }
    }

    /// Enqueues `output = weights * clamp(input, -1, 1)`.
    pub fn multiply(
        &self,
        output: &mut CudaSlice<bf16>,
        weights: &CudaSlice<bf16>,
        input: &CudaSlice<bf16>,
    ) -> Result<()> {
        ensure!(
            !weights.is_empty() && weights.len() == output.len() * input.len(),
            "the matrix does not fit its vectors"
        );
        let (rows, mut columns) = (u32::try_from(output.len())?, u32::try_from(input.len())?);
        let (mut output, _writing) = output.device_ptr_mut(&self.stream);
        let [(mut weights, _reading), (mut input, _also_reading)] =
            [weights, input].map(|slice| slice.device_ptr(&self.stream));
        let mut parameters = [
            (&raw mut output).cast(),
            (&raw mut weights).cast(),
            (&raw mut input).cast(),
            (&raw mut columns).cast(),
        ];
        self.stream.context().bind_to_thread()?;
        let (grid, block, stream) = ((1, 1, 1), (rows, 1, 1), self.stream.cu_stream());
        // SAFETY: these are the kernel's parameters, and it stays within buffers of these lengths.
        unsafe { result::launch_kernel(self.function, grid, block, 0, stream, &mut parameters) }
            .context("cannot launch multiply")
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        if self.stream.synchronize().is_ok() {
            // SAFETY: its launches have ended, and nothing else holds the module.
            let _ = unsafe { result::module::unload(self.module) };
        }
    }
}
