//! The library's symbols. A call that is not here is missing, which its caller's loader reports.

#![allow(non_snake_case, non_upper_case_globals)]

use std::ffi::c_char;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::abi::{Handle, In, Out};
use crate::context::{cache_config, context_flags};
use crate::device::MEMORY;
use crate::driver::{self, Call, answer};
use crate::error::{Code, Result, describe, ensure, error, explain};
use crate::memory::End::{Device, Host, Unified};
use crate::memory::{
    AccessDescription, Directory, IpcHandle, MemoryProperties, MulticastProperties, Object,
    PoolProperties,
};
use crate::settings::driver_version;
use crate::statistics::{self, Statistics};
use crate::work::{LaunchConfig, NodeKind, Shape, Stream, StreamKind};

/// Exports and counts each function. `|call|` locks an initialised driver for its body.
macro_rules! export {
    ($($($name:ident)|+ ($($parameters:tt)*) $(|$call:ident|)? => $body:expr;)*) => {
        mod counts {
            $($(pub(super) static $name: super::AtomicU64 = super::AtomicU64::new(0);)+)*
        }

        static COUNTS: &[(&str, &AtomicU64)] = &[$($((stringify!($name), &counts::$name),)+)*];

        $(export!(@each [$($name)+] ($($parameters)*) { [$($call)?] $body });)*
    };
    (@each [$($name:ident)+] $parameters:tt $definition:tt) => {
        $(export!(@one $name $parameters $definition);)+
    };
    (@one $name:ident ($($parameter:ident: $type:ty),*) { [$($call:ident)?] $body:expr }) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($parameter: $type),*) -> u32 {
            counts::$name.fetch_add(1, Ordering::Relaxed);
            answer(stringify!($name), || {
                $(let $call = &mut Call::enter(stringify!($name))?;)?
                $body
            })
        }
    };
}

type Pointers = In<In<u8>>;
type SharedFor = Option<extern "C" fn(i32) -> usize>;

export! {
    cuInit(flags: u32) => driver::init(flags);
    cuDriverGetVersion(out: Out<u32>) => out.set(driver_version()?);
    cuGetErrorName(code: u32, out: Out<*const c_char>) => set_text(out, describe(code).map(|(name, _)| name.as_ptr().cast()));
    cuGetErrorString(code: u32, out: Out<*const c_char>) => set_text(out, explain(code).map(|text| text.as_ptr()));

    cuDeviceGetCount(out: Out<i32>) |call| => out.set(call.settings.visible.len() as i32);
    cuDeviceGet(out: Out<i32>, ordinal: i32) |call| => out.set(call.device(ordinal)? as i32);
    cuDeviceGetName(out: Out<u8>, len: i32, device: i32) |call| => set_name(out, len, &call.device_name(device)?);
    cuDeviceGetPCIBusId(out: Out<u8>, len: i32, device: i32) |call| => set_name(out, len, &call.bus_id(device)?);
    cuDeviceGetUuid(out: Out<[u8; 16]>, device: i32) |call| => out.set(call.uuid(device)?);
    cuDeviceGetUuid_v2(out: Out<[u8; 16]>, device: i32) |call| => out.set(call.instance_uuid(device)?);
    cuDeviceTotalMem_v2(out: Out<usize>, device: i32) |call| => out.set(call.device(device).map(|_| MEMORY)?);
    cuDeviceGetAttribute(out: Out<u32>, attribute: u32, device: i32) |call|
        => out.set(call.device_attribute(attribute, device)?);
    cuDeviceCanAccessPeer(out: Out<i32>, device: i32, peer: i32) |call|
        => out.set(call.are_peers(call.device(device)?, call.device(peer)?).into());
    cuDeviceGetP2PAttribute(out: Out<u32>, attribute: u32, from: i32, to: i32) |call|
        => out.set(call.peer_attribute(attribute, from, to)?);

    cuDevicePrimaryCtxRetain(out: Out<Handle>, device: i32) |call| => out.set(call.retain_primary(device)?);
    cuDevicePrimaryCtxRelease_v2(device: i32) |call| => call.release_primary(device);
    cuDevicePrimaryCtxReset_v2(device: i32) |call| => call.reset_primary(device);
    cuDevicePrimaryCtxGetState(device: i32, flags: Out<u32>, active: Out<i32>) |call| => {
        let state = call.primary_flags(device)?;
        flags.set(state.unwrap_or(0)).and(active.set(state.is_some().into()))
    };
    cuCtxCreate_v2(out: Out<Handle>, flags: u32, device: i32) |call| => out.set(call.create_context(true, flags, device)?);
    cuCtxCreate_v3(out: Out<Handle>, _affinities: In<u8>, count: i32, flags: u32, device: i32) |call|
        => out.set(call.create_context(count == 0, flags, device)?);
    cuCtxCreate_v4(out: Out<Handle>, extras: In<[usize; 3]>, flags: u32, device: i32) |call| => {
        let plain = extras.is_null() || matches!(extras.at(0)?, [0, _, 0]);
        out.set(call.create_context(plain, flags, device)?)
    };
    cuCtxDestroy_v2(context: Handle) |call| => call.destroy_context(context);
    cuCtxGetCurrent(out: Out<Handle>) |call| => out.set(call.current_handle());
    cuCtxSetCurrent(context: Handle) |call| => call.set_current(context);
    cuCtxPushCurrent_v2(context: Handle) |call| => call.push_context(context);
    cuCtxPopCurrent_v2(out: Out<Handle>) |call| => call.pop_context().map(|context| out.set_if_wanted(context));
    cuCtxGetDevice(out: Out<i32>) |call| => out.set(call.current()?.device as i32);
    cuCtxGetDevice_v2(out: Out<i32>, context: Handle) |call| => out.set(call.given_or_current(context)?.device as i32);
    cuCtxSynchronize() |call| => call.synchronize_context(0);
    cuCtxSynchronize_v2(context: Handle) |call| => call.synchronize_context(context);
    cuCtxGetFlags(out: Out<u32>) |call| => out.set(call.current()?.flags);
    cuCtxSetFlags(flags: u32) |call| => store(&mut call.current()?.flags, context_flags(flags)?);
    cuCtxGetLimit(out: Out<usize>, limit: u32) |call| => out.set(*call.current()?.limit(limit)?);
    cuCtxSetLimit(limit: u32, value: usize) |call| => store(call.current()?.limit(limit)?, value);
    cuCtxGetCacheConfig(out: Out<u32>) |call| => out.set(call.current()?.cache_config);
    cuCtxSetCacheConfig(config: u32) |call| => store(&mut call.current()?.cache_config, cache_config(config)?);
    cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) |call|
        => call.current().map(|_| set_both(least, greatest, (0, Stream::GREATEST_PRIORITY)));
    cuCtxEnablePeerAccess(peer: Handle, flags: u32) |call| => call.enable_peer(peer, flags);
    cuCtxDisablePeerAccess(peer: Handle) |call| => call.disable_peer(peer);

    cuStreamCreate(out: Out<Handle>, flags: u32) |call| => out.set(call.create_stream(flags, 0)?);
    cuStreamCreateWithPriority(out: Out<Handle>, flags: u32, priority: i32) |call|
        => out.set(call.create_stream(flags, priority)?);
    cuStreamDestroy_v2(stream: Handle) |call| => call.destroy_stream(stream);
    cuStreamGetCtx(stream: Handle, out: Out<Handle>) |call| => out.set(call.named_stream(stream)?.context);
    cuStreamGetPriority(stream: Handle, out: Out<i32>) |call| => out.set(call.named_stream(stream)?.priority);
    cuStreamGetFlags(stream: Handle, out: Out<u32>) |call|
        => out.set((call.named_stream(stream)?.kind == StreamKind::NonBlocking).into());
    cuStreamQuery(stream: Handle) |call| => call.query_stream(stream);
    cuStreamSynchronize(stream: Handle) |call| => call.synchronize_stream(stream);
    cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32) |call| => call.wait_for_event(stream, event, flags);

    cuEventCreate(out: Out<Handle>, flags: u32) |call| => out.set(call.create_event(flags)?);
    cuEventDestroy_v2(event: Handle) |call| => call.destroy_event(event);
    cuEventRecord(event: Handle, stream: Handle) |call| => call.record_event(event, stream, 0);
    cuEventRecordWithFlags(event: Handle, stream: Handle, flags: u32) |call| => call.record_event(event, stream, flags);
    cuEventQuery(event: Handle) |call| => call.query_event(event);
    cuEventSynchronize(event: Handle) |call| => call.synchronize_event(event);
    cuEventElapsedTime | cuEventElapsedTime_v2(out: Out<f32>, start: Handle, end: Handle) |call|
        => out.set(call.elapsed_milliseconds(start, end)?);

    cuThreadExchangeStreamCaptureMode(mode: Out<u32>) |call| => mode.set(call.exchange_capture_mode(mode.get()?)?);
    cuStreamBeginCapture_v2(stream: Handle, mode: u32) |call| => call.begin_capture(stream, mode);
    cuStreamEndCapture(stream: Handle, out: Out<Handle>) |call| => {
        out.set_if_wanted(0);
        out.set(call.end_capture(stream)?)
    };
    cuStreamIsCapturing(stream: Handle, out: Out<u32>) |call| => out.set(call.capture_info(stream)?.status);
    cuStreamGetCaptureInfo(stream: Handle, status: Out<u32>, id: Out<Handle>) |call| => {
        let info = call.capture_info(stream)?;
        id.set_if_wanted(info.id);
        status.set(info.status)
    };
    cuStreamGetCaptureInfo_v2(stream: Handle, status: Out<u32>, id: Out<Handle>, graph: Out<Handle>,
        nodes: Out<*const Handle>, count: Out<usize>) |call|
        => call.tell_capture(stream, status, [id, graph], nodes, count);
    cuStreamGetCaptureInfo_v3(stream: Handle, status: Out<u32>, id: Out<Handle>, graph: Out<Handle>,
        nodes: Out<*const Handle>, edges: In<u8>, count: Out<usize>) |call| => {
        ensure!(edges.is_null(), NOT_SUPPORTED, "the emulator's graphs have no edge data");
        call.tell_capture(stream, status, [id, graph], nodes, count)
    };
    cuGraphInstantiateWithFlags(out: Out<Handle>, graph: Handle, flags: u64) |call|
        => out.set(call.instantiate(graph, flags)?);
    cuGraphGetNodes(graph: Handle, nodes: Out<Handle>, count: Out<usize>) |call| => call.list_nodes(graph, &nodes, &count);
    cuGraphGetEdges(graph: Handle, from: Out<Handle>, to: Out<Handle>, count: Out<usize>) |call|
        => call.list_edges(graph, [from, to], &count);
    cuGraphNodeGetDependencies(node: Handle, nodes: Out<Handle>, count: Out<usize>) |call|
        => call.list_dependencies(node, &nodes, &count);
    cuGraphKernelNodeGetParams(node: Handle, out: Out<[usize; 7]>) |call| => out.set(call.kernel_node(node)?);
    cuGraphNodeGetType(node: Handle, out: Out<u32>) |call| => out.set(call.node_type(node)?);
    cuGraphAddEventWaitNode(out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, event: Handle) |call|
        => out.set(call.add_event_node(graph, NodeKind::EventWait, event, after, count)?);
    cuGraphAddEventRecordNode(out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, event: Handle) |call|
        => out.set(call.add_event_node(graph, NodeKind::EventRecord, event, after, count)?);
    cuGraphAddDependencies(graph: Handle, from: In<Handle>, to: In<Handle>, count: usize) |call|
        => call.add_edges(graph, from, to, count);
    cuGraphRemoveDependencies(graph: Handle, from: In<Handle>, to: In<Handle>, count: usize) |call|
        => call.remove_edges(graph, from, to, count);
    cuStreamUpdateCaptureDependencies(stream: Handle, nodes: In<Handle>, count: usize, flags: u32) |call|
        => call.update_capture_dependencies(stream, nodes, count, flags);
    cuGraphUpload(graph: Handle, stream: Handle) |call| => call.upload_graph(graph, stream);
    cuGraphLaunch(graph: Handle, stream: Handle) |call| => call.launch_graph(graph, stream);
    cuGraphDestroy(graph: Handle) |call| => call.destroy_graph(graph);
    cuGraphExecDestroy(graph: Handle) |call| => call.destroy_executable(graph);

    cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) |call|
        => call.free_memory().map(|bytes| set_both(free, total, (bytes, MEMORY)));
    cuMemGetAddressRange_v2(base: Out<u64>, len: Out<usize>, address: u64) |call|
        => call.address_range(address).map(|range| set_both(base, len, range));
    cuMemGetHandleForAddressRange(out: Out<i32>, address: u64, len: usize, kind: u32, flags: u64) |call|
        => out.set(call.dma_buf(address, len, kind, flags)?);
    cuMemAlloc_v2(out: Out<u64>, len: usize) |call| => out.set(call.allocate(len)?);
    cuMemFree_v2(address: u64) |call| => call.free(address);
    cuMemAllocAsync(out: Out<u64>, len: usize, stream: Handle) |call| => out.set(call.allocate_async(len, None, stream)?);
    cuMemAllocFromPoolAsync(out: Out<u64>, len: usize, pool: Handle, stream: Handle) |call|
        => out.set(call.allocate_async(len, Some(pool), stream)?);
    cuMemFreeAsync(address: u64, stream: Handle) |call| => call.free_async(address, stream);
    cuDeviceGetDefaultMemPool(out: Out<Handle>, device: i32) |call| => out.set(call.default_pool(device)?);
    cuDeviceGetMemPool(out: Out<Handle>, device: i32) |call| => out.set(call.current_pool(device)?);
    cuDeviceSetMemPool(device: i32, pool: Handle) |call| => call.set_current_pool(device, pool);
    cuMemPoolCreate(out: Out<Handle>, properties: In<PoolProperties>) |call| => out.set(call.create_pool(properties.at(0)?)?);
    cuMemPoolDestroy(pool: Handle) |call| => call.destroy_pool(pool);
    cuMemPoolExportToShareableHandle(out: Out<i32>, pool: Handle, handle_type: u32, flags: u64) |call|
        => call.export_pool(out, pool, handle_type, flags);
    cuMemPoolImportFromShareableHandle(out: Out<Handle>, descriptor: usize, handle_type: u32, flags: u64) |call|
        => out.set(call.import_pool(descriptor, handle_type, flags)?);
    cuMemPoolExportPointer(out: Out<IpcHandle>, address: u64) |call| => out.set(call.export_pool_pointer(address)?);
    cuMemPoolImportPointer(out: Out<u64>, pool: Handle, data: In<IpcHandle>) |call|
        => out.set(call.import_pool_pointer(pool, data.at(0)?)?);
    cuPointerGetAttribute(out: Out<Handle>, attribute: u32, address: u64) |call|
        => call.pointer_attribute(out, attribute, address);
    cuMemPoolSetAccess(pool: Handle, descriptions: In<AccessDescription>, count: usize) |call|
        => call.set_pool_access(pool, descriptions, count);
    cuMemPoolGetAccess(out: Out<u32>, pool: Handle, location: In<[i32; 2]>) |call|
        => out.set(call.pool_access(pool, location.at(0)?)?);

    cuMemGetAllocationGranularity(out: Out<usize>, properties: In<MemoryProperties>, option: u32) |call|
        => out.set(call.memory_granularity(properties.at(0)?, option)?);
    cuMemCreate(out: Out<Handle>, len: usize, properties: In<MemoryProperties>, flags: u64) |call| => {
        let memory = call.create_memory(len, properties.at(0)?, flags)?;
        call.hand_out(out, Object::Memory(memory))
    };
    cuMemRetainAllocationHandle(out: Out<Handle>, address: u64) |call| => out.set(call.retain_object(address)?);
    cuMemRelease(handle: Handle) |call| => call.release_object(handle);
    cuMemExportToShareableHandle(out: Out<i32>, handle: Handle, handle_type: u32, flags: u64) |call|
        => call.export_object(out, handle, handle_type, flags);
    cuMemImportFromShareableHandle(out: Out<Handle>, descriptor: usize, handle_type: u32) |call|
        => call.import_object(descriptor, handle_type).and_then(|object| call.hand_out(out, object));
    cuMemAddressReserve(out: Out<u64>, len: usize, alignment: usize, hint: u64, flags: u64) |call|
        => out.set(call.reserve_addresses(len, alignment, hint, flags)?);
    cuMemAddressFree(address: u64, len: usize) |call| => call.free_addresses(address, len);
    cuMemMap(address: u64, len: usize, offset: usize, handle: Handle, flags: u64) |call|
        => call.map(address, len, offset, handle, flags);
    cuMemUnmap(address: u64, len: usize) |call| => call.unmap(address, len);
    cuMemSetAccess(address: u64, len: usize, descriptions: In<AccessDescription>, count: usize) |call|
        => call.set_access(address, len, descriptions, count);

    cuMulticastGetGranularity(out: Out<usize>, properties: In<MulticastProperties>, option: u32) |call|
        => out.set(call.multicast_granularity(properties.at(0)?, option)?);
    cuMulticastCreate(out: Out<Handle>, properties: In<MulticastProperties>) |call|
        => call.create_multicast(properties.at(0)?).and_then(|object| call.hand_out(out, Object::Multicast(object)));
    cuMulticastAddDevice(object: Handle, device: i32) |call| => call.add_to_multicast(object, device);
    cuMulticastBindMem(object: Handle, offset: usize, memory: Handle, memory_offset: usize, len: usize, flags: u64) |call|
        => call.bind((object, offset), (memory, memory_offset), len, flags);
    cuMulticastUnbind(object: Handle, device: i32, offset: usize, len: usize) |call|
        => call.unbind(object, device, offset, len);

    cuMemHostAlloc(out: Out<u64>, len: usize, flags: u32) |call| => out.set(call.allocate_host(len, flags)?);
    cuMemAllocHost_v2(out: Out<u64>, len: usize) |call| => out.set(call.allocate_host(len, 0)?);
    cuMemFreeHost(address: u64) |call| => call.free_host(address);
    cuMemHostRegister_v2(address: u64, len: usize, flags: u32) |call| => call.register_host(address, len, flags);
    cuMemHostUnregister(address: u64) |call| => call.unregister_host(address);
    cuMemHostGetDevicePointer_v2(out: Out<u64>, address: u64, flags: u32) |call|
        => out.set(call.device_pointer(address, flags)?);

    cuIpcGetMemHandle(out: Out<IpcHandle>, address: u64) |call| => out.set(call.export(address)?);
    cuIpcOpenMemHandle_v2(out: Out<u64>, handle: IpcHandle, flags: u32) |call| => out.set(call.import(handle, flags)?);
    cuIpcCloseMemHandle(address: u64) |call| => call.close_import(address);

    cuMemcpy(to: u64, from: u64, len: usize) |call| => call.copy(Unified(to), Unified(from), len, None);
    cuMemcpyHtoD_v2(to: u64, from: u64, len: usize) |call| => call.copy(Device(to), Host(from), len, None);
    cuMemcpyDtoH_v2(to: u64, from: u64, len: usize) |call| => call.copy(Host(to), Device(from), len, None);
    cuMemcpyDtoD_v2(to: u64, from: u64, len: usize) |call| => call.copy(Device(to), Device(from), len, None);
    cuMemcpyPeer(to: u64, to_context: Handle, from: u64, from_context: Handle, len: usize) |call|
        => call.copy_peer((to, to_context), (from, from_context), len, None);
    cuMemcpyAsync(to: u64, from: u64, len: usize, stream: Handle) |call|
        => call.copy(Unified(to), Unified(from), len, Some(stream));
    cuMemcpyHtoDAsync_v2(to: u64, from: u64, len: usize, stream: Handle) |call|
        => call.copy(Device(to), Host(from), len, Some(stream));
    cuMemcpyDtoHAsync_v2(to: u64, from: u64, len: usize, stream: Handle) |call|
        => call.copy(Host(to), Device(from), len, Some(stream));
    cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: Handle) |call|
        => call.copy(Device(to), Device(from), len, Some(stream));
    cuMemcpyPeerAsync(to: u64, to_context: Handle, from: u64, from_context: Handle, len: usize, stream: Handle) |call|
        => call.copy_peer((to, to_context), (from, from_context), len, Some(stream));
    cuMemsetD8_v2(to: u64, value: u8, count: usize) |call| => call.fill(to, &[value], count, None);
    cuMemsetD16_v2(to: u64, value: u16, count: usize) |call| => call.fill(to, &value.to_le_bytes(), count, None);
    cuMemsetD32_v2(to: u64, value: u32, count: usize) |call| => call.fill(to, &value.to_le_bytes(), count, None);
    cuMemsetD8Async(to: u64, value: u8, count: usize, stream: Handle) |call| => call.fill(to, &[value], count, Some(stream));
    cuMemsetD16Async(to: u64, value: u16, count: usize, stream: Handle) |call|
        => call.fill(to, &value.to_le_bytes(), count, Some(stream));
    cuMemsetD32Async(to: u64, value: u32, count: usize, stream: Handle) |call|
        => call.fill(to, &value.to_le_bytes(), count, Some(stream));

    cuModuleLoad(out: Out<Handle>, path: In<u8>) |call| => out.set(call.load_module_file(path.text()?)?);
    cuModuleLoadData(out: Out<Handle>, image: In<u8>) |call| => out.set(call.load_module(image.text()?)?);
    cuModuleLoadDataEx(out: Out<Handle>, image: In<u8>, count: u32, options: In<u32>, values: Out<In<u8>>) |call|
        => out.set(call.load_module_with(image.text()?, count, options, values)?);
    cuModuleGetLoadingMode(out: Out<u32>) |call| => out.set(if call.settings.loads_eagerly { 1 } else { 2 });
    cuLibraryLoadData(out: Out<Handle>, image: In<u8>, jit_options: In<u32>, _jit_values: In<usize>, jit_count: u32,
        _options: In<u32>, _values: In<usize>, count: u32) |call|
        => out.set(call.load_library(image.text()?, jit_options, [jit_count, count])?);
    cuLibraryGetModule(out: Out<Handle>, library: Handle) |call| => out.set(call.library_module(library)?);
    cuLibraryUnload(library: Handle) |call| => call.unload_library(library);
    cuModuleUnload(module: Handle) |call| => call.unload_module(module);
    cuModuleGetFunction(out: Out<Handle>, module: Handle, name: In<u8>) |call|
        => out.set(call.get_function(module, name.text()?)?);
    cuFuncGetAttribute(out: Out<i32>, attribute: u32, function: Handle) |call|
        => out.set(call.function_attribute(function, attribute)?);
    cuFuncSetAttribute(function: Handle, attribute: u32, value: i32) |call|
        => call.set_function_attribute(function, attribute, value);
    cuFuncSetCacheConfig(function: Handle, config: u32) |call| => call.function(function).and(cache_config(config)).map(drop);

    cuLaunchKernel(function: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, dynamic_shared: u32,
        stream: Handle, parameters: Pointers, extra: Pointers) |call| => {
        let shape = Shape { grid: [gx, gy, gz], block: [bx, by, bz], dynamic_shared, cooperative: false, starts_early: false };
        call.launch(function, shape, stream, parameters, extra).map(|()| statistics::count_launch(false, false))
    };
    cuLaunchKernelEx(config: In<LaunchConfig>, function: Handle, parameters: Pointers, extra: Pointers) |call|
        => call.launch_with(config.at(0)?, function, parameters, extra);
    cuLaunchCooperativeKernel(function: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32,
        dynamic_shared: u32, stream: Handle, parameters: Pointers) |call| => {
        let shape = Shape { grid: [gx, gy, gz], block: [bx, by, bz], dynamic_shared, cooperative: true, starts_early: false };
        call.launch(function, shape, stream, parameters, In::number(0).cast()).map(|()| statistics::count_launch(false, false))
    };
    cuOccupancyMaxActiveBlocksPerMultiprocessor(out: Out<i32>, function: Handle, threads: i32, shared: usize) |call|
        => out.set(call.occupancy(function, threads, shared, 0)?);
    cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(out: Out<i32>, function: Handle, threads: i32, shared: usize,
        flags: u32) |call| => out.set(call.occupancy(function, threads, shared, flags)?);
    cuOccupancyAvailableDynamicSMemPerBlock(out: Out<usize>, function: Handle, blocks: i32, threads: i32) |call|
        => out.set(call.spare_shared(function, blocks, threads)?);
    cuOccupancyMaxPotentialBlockSize(blocks: Out<i32>, threads: Out<i32>, function: Handle, shared_for: SharedFor,
        shared: usize, limit: i32) |call|
        => call.best_shape(function, shared_for, shared, limit, 0).map(|best| set_both(blocks, threads, best));
    cuOccupancyMaxPotentialBlockSizeWithFlags(blocks: Out<i32>, threads: Out<i32>, function: Handle,
        shared_for: SharedFor, shared: usize, limit: i32, flags: u32) |call|
        => call.best_shape(function, shared_for, shared, limit, flags).map(|best| set_both(blocks, threads, best));

    // What `testing` asks of the library that is loaded.
    gpuEmulatorCounters(json: Out<u8>, capacity: usize) => {
        let counters = driver::lock().map(|driver| driver.counters).unwrap_or_default();
        let text = serde_json::to_string(&counters).map_err(|error| error!(UNKNOWN, "{error}"))?;
        json.set_text(&text, capacity).map(drop)
    };
    gpuEmulatorTraffic(out: Out<[[u64; 5]; 2]>, address: u64) => {
        let traffic = Directory::read().traffic(address).ok_or(Code::NOT_FOUND)?;
        out.set([traffic.loads().0, traffic.stores().0])
    };
    gpuEmulatorStatistics(out: Out<Statistics>, len: usize) => {
        ensure!(len == size_of::<Statistics>(), INVALID_VALUE, "the statistics do not have {len} bytes");
        out.set(statistics::so_far())
    };
    gpuEmulatorCalls(out: Out<u64>, name: In<u8>) => out.set(count_calls(name.text()?).ok_or(Code::NOT_FOUND)?);
}

/// A name without a version stands for all its versions, the extended one among them.
fn count_calls(name: &[u8]) -> Option<u64> {
    let named = COUNTS.iter().filter(|(symbol, _)| {
        let rest = symbol.as_bytes().strip_prefix(name);
        matches!(rest, Some([] | [b'_', b'v', _] | b"Ex"))
    });
    named
        .map(|(_, count)| count.load(Ordering::Relaxed))
        .reduce(|sum, count| sum + count)
}

fn store<T>(place: &mut T, value: T) -> Result {
    *place = value;
    Ok(())
}

fn set_both<A: Copy, B: Copy>(first: Out<A>, second: Out<B>, values: (A, B)) {
    first.set_if_wanted(values.0);
    second.set_if_wanted(values.1);
}

fn set_name(out: Out<u8>, len: i32, name: &str) -> Result {
    ensure!(len > 0, INVALID_VALUE, "the buffer has {len} bytes");
    out.set_text(name, len as usize).map(drop)
}

fn set_text(out: Out<*const c_char>, text: Option<*const c_char>) -> Result {
    out.set(text.unwrap_or_default())?;
    text.map(drop)
        .ok_or_else(|| error!(INVALID_VALUE, "the emulator never returns that code"))
}
