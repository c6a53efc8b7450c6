//! The driver's calls that cudarc lacks, or whose form varies with the CUDA version that it was built for.
//!
//! Each is found by name. One that the driver lacks returns `CUDA_ERROR_NOT_SUPPORTED`.

#![allow(non_snake_case, clippy::too_many_arguments)]

use std::ffi::{c_char, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::{
    CUdevice, CUevent, CUfunction, CUgraph, CUgraphNode, CUmemoryPool, CUmodule, CUresult, CUstream,
};

use super::library;

/// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR`.
pub(super) const DESCRIPTOR: u32 = 1;
/// `CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD`.
pub(super) const DMA_BUF: u32 = 1;
/// `CU_MEM_ALLOCATION_TYPE_PINNED`.
pub(super) const PINNED: i32 = 1;
/// `CU_MEM_ACCESS_FLAGS_PROT_READWRITE`.
pub(super) const READ_AND_WRITE: u32 = 3;

/// `CUmemLocation`.
#[repr(C)]
pub(super) struct Location {
    kind: i32,
    device: CUdevice,
}

impl Location {
    pub(super) fn of(device: CUdevice) -> Self {
        const DEVICE: i32 = 1;
        Self {
            kind: DEVICE,
            device,
        }
    }
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub(super) struct Access {
    location: Location,
    flags: u32,
}

impl Access {
    pub(super) fn for_device(device: CUdevice) -> Self {
        Self {
            location: Location::of(device),
            flags: READ_AND_WRITE,
        }
    }
}

/// `CUmulticastObjectProp`.
#[repr(C)]
pub(super) struct MulticastProperties {
    pub devices: u32,
    pub len: usize,
    pub handle_types: u64,
    pub flags: u64,
}

/// `CUmemAllocationProp`.
#[repr(C)]
pub(super) struct MemoryProperties {
    pub kind: i32,
    pub handle_types: u32,
    pub location: Location,
    pub unused: [u64; 2],
}

/// `CUmemPoolProps`.
#[repr(C)]
pub(super) struct PoolProperties {
    pub kind: i32,
    pub handle_types: u32,
    pub location: Location,
    pub unused: [u64; 9],
}

/// `CUmemPoolPtrExportData`.
pub(super) type ExportData = [u8; 64];

/// `CUlaunchConfig`.
#[repr(C)]
pub(super) struct LaunchConfig {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared: u32,
    pub stream: CUstream,
    pub attributes: *const LaunchAttribute,
    pub count: u32,
}

/// `CUlaunchAttribute`.
#[repr(C, align(8))]
pub(super) struct LaunchAttribute {
    id: [u32; 2],
    value: [u32; 16],
}

impl LaunchAttribute {
    /// `CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN`, set to `CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE`.
    pub(super) const REMOTE_DOMAIN: Self = Self::set(10);
    /// `CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION`.
    pub(super) const EARLY_START: Self = Self::set(6);

    const fn set(id: u32) -> Self {
        let mut value = [0; 16];
        value[0] = 1;
        Self { id: [id, 0], value }
    }
}

macro_rules! by_name {
    ($($name:ident($($parameter:ident: $type:ty),*);)*) => {$(
        /// # Safety
        ///
        /// The arguments are what the driver's manual asks for.
        pub(super) unsafe fn $name($($parameter: $type),*) -> CUresult {
            type Function = unsafe extern "C" fn($($type),*) -> CUresult;
            static FUNCTION: OnceLock<Option<Function>> = OnceLock::new();
            // SAFETY: that is the symbol's type, the library stays loaded, and the rest is the caller's promise.
            unsafe {
                match FUNCTION.get_or_init(|| Some(*library::driver()?.get(stringify!($name)).ok()?)) {
                    Some(function) => function($($parameter),*),
                    None => CUresult::CUDA_ERROR_NOT_SUPPORTED,
                }
            }
        }
    )*};
}

by_name! {
    cuInit(flags: u32);
    cuDriverGetVersion(version: *mut i32);
    cuDeviceGetCount(count: *mut i32);
    cuDeviceGetAttribute(value: *mut i32, attribute: u32, device: CUdevice);

    cuStreamGetCaptureInfo_v2(stream: CUstream, status: *mut u32, id: *mut u64, graph: *mut CUgraph,
        nodes: *mut *const CUgraphNode, count: *mut usize);
    cuStreamUpdateCaptureDependencies(stream: CUstream, nodes: *const CUgraphNode, count: usize, flags: u32);
    cuGraphAddDependencies(graph: CUgraph, from: *const CUgraphNode, to: *const CUgraphNode, count: usize);
    cuGraphRemoveDependencies(graph: CUgraph, from: *const CUgraphNode, to: *const CUgraphNode, count: usize);
    cuGraphNodeGetDependencies(node: CUgraphNode, after: *mut CUgraphNode, count: *mut usize);
    cuGraphAddEventWaitNode(node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
        event: CUevent);
    cuGraphAddEventRecordNode(node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
        event: CUevent);

    cuModuleGetLoadingMode(mode: *mut u32);
    cuLibraryLoadData(library: *mut *mut c_void, code: *const c_char, jit_options: *mut u32, jit_values: *mut *mut c_void,
        jit_count: u32, options: *mut u32, values: *mut *mut c_void, count: u32);
    cuLibraryGetModule(module: *mut CUmodule, library: *mut c_void);
    cuLibraryUnload(library: *mut c_void);

    cuLaunchKernelEx(config: *const LaunchConfig, function: CUfunction, parameters: *mut *mut c_void,
        extra: *mut *mut c_void);

    cuMemPoolCreate(pool: *mut CUmemoryPool, properties: *const PoolProperties);
    cuMemPoolGetAccess(flags: *mut u32, pool: CUmemoryPool, location: *const Location);
    cuMemPoolSetAccess(pool: CUmemoryPool, access: *const Access, count: usize);
    cuMemPoolExportToShareableHandle(file: *mut i32, pool: CUmemoryPool, kind: u32, flags: u64);
    cuMemPoolImportFromShareableHandle(pool: *mut CUmemoryPool, file: usize, kind: u32, flags: u64);
    cuMemPoolExportPointer(data: *mut ExportData, address: u64);
    cuMemPoolImportPointer(address: *mut u64, pool: CUmemoryPool, data: *mut ExportData);

    cuMemGetAllocationGranularity(bytes: *mut usize, properties: *const MemoryProperties, option: u32);
    cuMemCreate(memory: *mut u64, len: usize, properties: *const MemoryProperties, flags: u64);
    cuMemExportToShareableHandle(file: *mut i32, object: u64, kind: u32, flags: u64);
    cuMemImportFromShareableHandle(object: *mut u64, file: usize, kind: u32);
    cuMemGetHandleForAddressRange(file: *mut i32, address: u64, len: usize, kind: u32, flags: u64);
    cuMemRetainAllocationHandle(object: *mut u64, address: u64);
    cuMemSetAccess(address: u64, len: usize, access: *const Access, count: usize);

    cuMulticastGetGranularity(bytes: *mut usize, properties: *const MulticastProperties, option: u32);
    cuMulticastCreate(object: *mut u64, properties: *const MulticastProperties);
    cuMulticastAddDevice(object: u64, device: CUdevice);
    cuMulticastBindMem(object: u64, offset: usize, memory: u64, memory_offset: usize, len: usize, flags: u64);
    cuMulticastUnbind(object: u64, device: CUdevice, offset: usize, len: usize);
}
