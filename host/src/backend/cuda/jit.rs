//! Choosing PTX for a GPU, and having the driver compile it.

use std::ffi::{CStr, CString};
use std::fmt;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUjit_option};
use cudarc::driver::{CudaContext, result};
use roundel_transports::{ErrorKind, Fault};

use super::bindings;
use super::device::Function;
use super::driver::{Attempt, Handle, driver_version, output};
use super::retire::Deferred;

/// A plain target runs on any later GPU; one that ends in `f` within its generation, and in `a` only on its own.
pub fn newest_target<'a>(
    targets: impl Iterator<Item = &'a str>,
    capability: u32,
) -> Option<(u32, &'a str)> {
    let runs = |target: &'a str| {
        let number: u32 = target
            .trim_matches(|c: char| !c.is_ascii_digit())
            .parse()
            .ok()?;
        let fits = match target.chars().last()? {
            'a' => number == capability,
            'f' => number / 10 == capability / 10,
            _ => true,
        };
        (fits && number <= capability).then_some((number, target))
    };
    targets.filter_map(runs).max()
}

pub(super) fn find_kernel(
    module: Handle<sys::CUmod_st>,
    name: &str,
    starts_early: bool,
) -> Result<Function, Fault> {
    let symbol =
        CString::new(name).map_err(|error| Fault::new(ErrorKind::Internal, error.to_string()))?;
    // SAFETY: the module is loaded.
    let function = unsafe { result::module::get_function(module.0, symbol) };
    let handle = Handle(function.trying_to(&format!("load {name}"))?);
    Ok(Function {
        handle,
        starts_early,
    })
}

/// A module, with what unloads it.
type Loaded = (Handle<sys::CUmod_st>, Deferred);

/// Loads a module in the current context.
///
/// The driver compiles libraries side by side, but plain modules one at a time, which takes over a minute for all the
/// built-ins. A plain one is for older drivers, and tells why PTX is refused.
pub(super) fn compile(
    context: &Arc<CudaContext>,
    ptx: &CStr,
    owner: impl fmt::Display,
) -> Result<Loaded, Fault> {
    load_library(context, ptx).map_or_else(|| load_module(context, ptx, owner), Ok)
}

fn load_library(context: &Arc<CudaContext>, ptx: &CStr) -> Option<Loaded> {
    const LAZY: u32 = 2;
    const SPLIT_COMPILE: u32 = 34;
    // From CUDA 13.0 on, several threads can share a module's kernels. The largest would take one thread ten seconds.
    let (mut option, mut threads) = (SPLIT_COMPILE, std::ptr::without_provenance_mut(4));
    let options = u32::from(driver_version() >= Some(13000));
    let loads_data_eagerly =
        std::env::var_os("CUDA_MODULE_DATA_LOADING").is_some_and(|mode| mode == "EAGER");
    // SAFETY: each call writes one value, the text ends in a nul, and the library is unloaded once, when nothing uses it.
    unsafe {
        // An eager driver would load it in every context, and so could wait for the kernels of any.
        output(|mode| bindings::cuModuleGetLoadingMode(mode))
            .ok()
            .filter(|&mode| mode == LAZY && !loads_data_eagerly)?;
        let load = |library| {
            bindings::cuLibraryLoadData(
                library,
                ptx.as_ptr(),
                &raw mut option,
                &raw mut threads,
                options,
                null_mut(),
                null_mut(),
                0,
            )
        };
        let library = Handle(output(load).ok()?);
        let unload = Deferred::new(context, None, move || {
            bindings::cuLibraryUnload(library.get())
        });
        let module = output(|module| bindings::cuLibraryGetModule(module, library.0)).ok()?;
        Some((Handle(module), unload))
    }
}

fn load_module(
    context: &Arc<CudaContext>,
    ptx: &CStr,
    owner: impl fmt::Display,
) -> Result<Loaded, Fault> {
    let mut log = [0_u8; 4096];
    let mut options = [
        CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
        CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
    ];
    let mut values = [
        log.as_mut_ptr().cast(),
        std::ptr::without_provenance_mut(log.len()),
    ];
    // SAFETY: the text ends in a nul, and the options describe the log.
    let module = unsafe {
        output(|module| {
            sys::cuModuleLoadDataEx(
                module,
                ptx.as_ptr().cast(),
                2,
                options.as_mut_ptr(),
                values.as_mut_ptr(),
            )
        })
    };
    let loaded = module.trying_to(&format!("load the PTX of {owner}"));
    let module = loaded.map(Handle).map_err(|mut fault| {
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default();
        if !log.is_empty() {
            fault.message += &format!(": {}", log.to_string_lossy().trim_end());
        }
        fault
    })?;
    // SAFETY: its functions are used only while their device lives.
    let unload = Deferred::new(context, None, move || unsafe {
        sys::cuModuleUnload(module.get())
    });
    Ok((module, unload))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_takes_the_newest_target_that_it_runs() {
        let built = ["sm_75", "sm_90a", "sm_100f"];
        let chosen = [70, 75, 89, 90, 103, 120].map(|capability| {
            newest_target(built.into_iter(), capability).map_or("none", |(_, target)| target)
        });
        assert_eq!(
            chosen,
            ["none", "sm_75", "sm_75", "sm_90a", "sm_100f", "sm_75"]
        );
    }
}
