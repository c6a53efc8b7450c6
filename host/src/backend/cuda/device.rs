//! What the ranks in one CUDA context share: loaded kernels, memory pools, access to peers, and a stream for upkeep.

use std::ffi::CString;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, result};
use roundel_device::entry::Entry;
use roundel_device::launch::Span;
use roundel_transports::{Fault, Gpu};
use rustc_hash::FxHashMap;

use super::bindings::{LaunchAttribute, LaunchConfig};
use super::code::{self, Code};
use super::copy::Copying;
use super::driver::{Attempt, Current, Handle, driver_version};
use super::jit::{compile, find_kernel};
use super::pool::Pools;
use super::retire::{Deferred, Sweeper, lock};
use super::{bindings, copy, discovery, pool, ptx_linker, retire};
use crate::call::stage::epilogue::EpilogueVariant;
use crate::{Collective, ErrorKind};

#[derive(Clone, Copy, Debug)]
pub(super) struct Function {
    pub handle: Handle<sys::CUfunc_st>,
    /// Whether it is launched while the work before it ends, and waits for that itself.
    pub starts_early: bool,
}

/// CUDA 12.0.
const OLDEST_WITH_SYNC_DOMAINS: u32 = 12000;
/// Graphs can hold such a launch from CUDA 12.3 on.
const OLDEST_WITH_EARLY_STARTS: u32 = 12030;
/// How long a shared context's kernels are given to pause. They may never, if several threads keep it busy.
const PATIENCE: Duration = Duration::from_secs(10);

static DEVICES: Mutex<Vec<Weak<Device>>> = Mutex::new(Vec::new());

#[derive(Debug)]
pub(crate) struct Device {
    pub(super) context: Arc<CudaContext>,
    pub(super) capability: u32,
    has_sync_domains: bool,
    stream: Handle<sys::CUstream_st>,
    _stream: Deferred,
    modules: Mutex<FxHashMap<[u64; 5], Module>>,
    /// By hash, those that run by themselves.
    epilogues: Mutex<FxHashMap<u64, (Function, Deferred)>>,
    /// Held while modules are loaded, so that each is compiled once.
    loading: Mutex<()>,
    /// By index in [`copy::WIDTHS`].
    copy_kernels: Vec<Function>,
    _copy_module: Deferred,
    pub(super) pools: Pools,
    /// The devices of this process to which it has enabled peer access.
    peer_access: Mutex<Vec<Weak<Device>>>,
    /// Whether several ranks of one communicator have had this context.
    pub(super) is_shared: AtomicBool,
    /// Last, so that it finds the rest retired.
    _sweeper: Sweeper,
}

#[derive(Debug)]
struct Module {
    functions: FxHashMap<Entry, Function>,
    _module: Deferred,
}

impl Device {
    /// The one for this context, with the basic algorithms loaded.
    pub(crate) fn of(context: &Arc<CudaContext>) -> Result<Arc<Self>, Fault> {
        let device = {
            let mut devices = lock(&DEVICES);
            devices.retain(|device| device.strong_count() > 0);
            let known = (devices.iter().filter_map(Weak::upgrade))
                .find(|device| device.context == *context);
            match known {
                Some(device) => device,
                None => {
                    let device = Arc::new(Self::new(context)?);
                    devices.push(Arc::downgrade(&device));
                    device
                }
            }
        };
        device.load(crate::collectives::basic().map(Code::from))?;
        Ok(device)
    }

    pub(super) fn has_loaded(&self, code: Code) -> bool {
        lock(&self.modules).contains_key(&code.key())
    }

    fn new(context: &Arc<CudaContext>) -> Result<Self, Fault> {
        let _current = Current::for_upkeep(context)?;
        let (major, minor) = context.compute_capability().trying_to("query the GPU")?;
        let stream = result::stream::create(result::stream::StreamKind::NonBlocking);
        let stream = Handle(stream.trying_to("create a stream")?);
        let text = CString::new(copy::ptx((10 * major + minor) as u32)).unwrap_or_default();
        let (module, unload) = compile(context, &text, "the copy kernels")?;
        let copy_kernels = copy::WIDTHS
            .into_iter()
            .map(|width| find_kernel(module, &copy::name(width), false));
        let copy_kernels = copy_kernels.collect::<Result<_, _>>()?;
        Ok(Self {
            context: Arc::clone(context),
            capability: (10 * major + minor) as u32,
            has_sync_domains: major >= 9 && driver_version() >= Some(OLDEST_WITH_SYNC_DOMAINS),
            stream,
            // SAFETY: nothing else holds the stream.
            _stream: Deferred::new(context, None, move || unsafe {
                sys::cuStreamDestroy_v2(stream.get())
            }),
            modules: Mutex::default(),
            epilogues: Mutex::default(),
            loading: Mutex::default(),
            copy_kernels,
            _copy_module: unload,
            pools: Pools::new(context)?,
            peer_access: Mutex::default(),
            is_shared: AtomicBool::new(false),
            _sweeper: Sweeper,
        })
    }

    /// Enqueues work on a stream that no kernel uses, and waits for it.
    pub(super) fn upkeep<T>(
        &self,
        work: impl FnOnce(sys::CUstream) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let _current = Current::for_upkeep(&self.context)?;
        let outcome = work(self.stream.0);
        // SAFETY: the stream is alive.
        unsafe { sys::cuStreamSynchronize(self.stream.0) }.trying_to("prepare GPU memory")?;
        outcome
    }

    /// Makes driver calls that can wait for running kernels, and hold up later launches meanwhile.
    ///
    /// Where ranks share the context, one's kernel may be spinning for another's launch. So this first waits outside the
    /// driver for a moment at which none is running.
    pub(super) fn between_kernels<T>(&self, calls: impl FnOnce() -> T) -> T {
        let is_shared = self.is_shared.load(Relaxed);
        let _no_launch = is_shared.then(|| retire::await_idle(&self.context, PATIENCE));
        calls()
    }

    /// An epilogue as a kernel of its own, if it has been loaded.
    pub(super) fn epilogue(&self, epilogue: &EpilogueVariant) -> Option<Function> {
        lock(&self.epilogues)
            .get(&epilogue.hash)
            .map(|&(function, _)| function)
    }

    pub(super) fn load_epilogue(&self, epilogue: &EpilogueVariant) -> Result<Function, Fault> {
        let _loading = lock(&self.loading);
        if let Some(function) = self.epilogue(epilogue) {
            return Ok(function);
        }
        let owner = format!("{epilogue:?}");
        let ptx = code::terminated(code::text(epilogue.ptx, &owner, self.capability)?)?;
        self.between_kernels(|| {
            let _current = Current::for_upkeep(&self.context)?;
            let (module, unload) = compile(&self.context, &ptx, owner)?;
            let function = find_kernel(module, ptx_linker::EPILOGUE, false)?;
            lock(&self.epilogues).insert(epilogue.hash, (function, unload));
            Ok(function)
        })
    }

    /// Loads those of these modules that it lacks, on several threads, since the driver takes seconds to compile each.
    pub(super) fn load(&self, codes: impl IntoIterator<Item = Code>) -> Result<(), Fault> {
        let _loading = lock(&self.loading);
        let mut missing = Vec::<Code>::new();
        for code in codes {
            if !self.has_loaded(code) && missing.iter().all(|other| other.key() != code.key()) {
                missing.push(code);
            }
        }
        let (queue, failures) = (
            Mutex::new(missing.iter().enumerate()),
            Mutex::new(Vec::new()),
        );
        let work = || {
            for (index, &code) in std::iter::from_fn(|| lock(&queue).next()) {
                match self.load_module(code) {
                    Ok(module) => drop(lock(&self.modules).insert(code.key(), module)),
                    Err(fault) => return lock(&failures).push((index, fault)),
                }
            }
        };
        let cores = || thread::available_parallelism().map_or(1, usize::from);
        if missing.is_empty() {
            return Ok(());
        }
        let load_all = || {
            thread::scope(|scope| {
                for _ in (1..missing.len()).take_while(|&threads| threads < cores().max(2)) {
                    // A thread that cannot start only leaves more for the others.
                    let builder = thread::Builder::new().name("roundel-load".into());
                    drop(builder.spawn_scoped(scope, work));
                }
                work();
            })
        };
        self.between_kernels(load_all);
        let first = lock(&failures).drain(..).min_by_key(|&(index, _)| index);
        first.map_or(Ok(()), |(_, fault)| Err(fault))
    }

    /// Loads a module and every kernel in it, since a lazy load could later wait for a spinning kernel.
    fn load_module(&self, code: Code) -> Result<Module, Fault> {
        let (algorithm, ptx) = (code.algorithm, code.link(self.capability)?);
        let _current = Current::for_upkeep(&self.context)?;
        let (module, unload) = compile(&self.context, &ptx, code)?;
        let (collective, mut functions) = (algorithm.collective(), FxHashMap::default());
        let starts_early = code::target(algorithm.ptx(), algorithm, self.capability)?.0 >= 90
            && driver_version() >= Some(OLDEST_WITH_EARLY_STARTS);
        let entries = Entry::all(
            collective.reduces(),
            collective == Collective::SendRecv,
            algorithm.0.needs.hub(),
        );
        for entry in entries.filter(|&entry| code.keeps(entry)) {
            let name = entry.name(collective.name(), algorithm.name());
            functions.insert(entry, find_kernel(module, &name, starts_early)?);
        }
        Ok(Module {
            functions,
            _module: unload,
        })
    }

    pub(super) fn function(&self, code: Code, entry: Entry) -> Result<Function, Fault> {
        let modules = lock(&self.modules);
        let found = (modules.get(&code.key())).and_then(|module| module.functions.get(&entry));
        found.copied().ok_or_else(|| {
            Fault::new(
                ErrorKind::Internal,
                format!("{code} has no kernel for {entry:?}"),
            )
        })
    }

    /// Launches a kernel that has one parameter, and reads only so many of its first bytes.
    ///
    /// Where it can, it uses the remote memory-sync domain. The kernel's fences then do not wait for the writes of the
    /// program's own kernels, nor theirs for its writes to peers.
    ///
    /// # Safety
    ///
    /// This context is current, and the parameter is what the kernel takes. The memory that it names is the kernel's to
    /// use in the order of the stream.
    pub(super) unsafe fn launch<T>(
        &self,
        function: Function,
        [blocks, threads]: [u32; 2],
        (parameter, mut len): (&T, usize),
        stream: sys::CUstream,
    ) -> Result<(), Fault> {
        // These are `CU_LAUNCH_PARAM_BUFFER_POINTER`, `CU_LAUNCH_PARAM_BUFFER_SIZE` and `CU_LAUNCH_PARAM_END`.
        let mut extra = [
            without_provenance_mut(1),
            std::ptr::from_ref(parameter).cast_mut().cast(),
            without_provenance_mut(2),
            (&raw mut len).cast(),
            null_mut(),
        ];
        let extra = extra.as_mut_ptr();
        let attributes = [LaunchAttribute::REMOTE_DOMAIN, LaunchAttribute::EARLY_START];
        let config = LaunchConfig {
            grid: [blocks, 1, 1],
            block: [threads, 1, 1],
            dynamic_shared: 0,
            stream,
            attributes: attributes.as_ptr(),
            count: 1 + u32::from(function.starts_early),
        };
        // SAFETY: the caller's promise.
        unsafe {
            if self.has_sync_domains {
                bindings::cuLaunchKernelEx(&config, function.handle.0, null_mut(), extra)
            } else {
                sys::cuLaunchKernel(
                    function.handle.0,
                    blocks,
                    1,
                    1,
                    threads,
                    1,
                    1,
                    0,
                    stream,
                    null_mut(),
                    extra,
                )
            }
        }
        .trying_to("launch a kernel")
    }

    /// Copies between two equally long buffers, on at most so many blocks.
    ///
    /// # Safety
    ///
    /// This context is current, and the buffers are the copy's to use in the order of the stream.
    pub(super) unsafe fn copy(
        &self,
        from: Span,
        to: Span,
        most_blocks: u32,
        stream: sys::CUstream,
    ) -> Result<(), Fault> {
        let (copying, width) = Copying::new(from, to);
        let shape = [copying.blocks(most_blocks), copy::THREADS];
        // SAFETY: the caller's promise, and that is the kernel's parameter.
        unsafe {
            self.launch(
                self.copy_kernels[width],
                shape,
                (&copying, size_of_val(&copying)),
                stream,
            )
        }
    }

    /// What other ranks need to know of it.
    pub(super) fn describe(&self) -> Result<Gpu, Fault> {
        let (target, _) = code::target(
            crate::collectives::RING_ALL_REDUCE_PTX,
            "this build",
            self.capability,
        )?;
        discovery::describe(&self.context, self.capability, target)
    }

    /// Lets kernels reach the connections of another GPU of this process, and its `cuMemAlloc` buffers too if access
    /// `is_direct`. Returns that GPU, or `None` if it is this one or its ranks have left.
    pub(super) fn reach(
        &self,
        peer: &Gpu,
        is_direct: bool,
    ) -> Result<Option<sys::CUdevice>, Fault> {
        let devices = Vec::from_iter(lock(&DEVICES).iter().filter_map(Weak::upgrade));
        let is_peer = |device: &&Arc<Self>| device.context.cu_ctx().addr() as u64 == peer.context;
        let Some(peer) = devices
            .iter()
            .find(is_peer)
            .filter(|peer| peer.context != self.context)
        else {
            return Ok(None);
        };
        let _current = Current::for_upkeep(&self.context)?;
        let action = format!(
            "let GPU {} reach GPU {} (forcing the SHM transport avoids this)",
            self.context.ordinal(),
            peer.context.ordinal()
        );
        if let Some(pool) = &peer.pools.private {
            // SAFETY: the pool is alive.
            unsafe { pool::open_to(pool.handle.0, self.context.cu_device(), &action) }?;
        }
        let mut enabled = lock(&self.peer_access);
        enabled.retain(|known| known.strong_count() > 0);
        if is_direct
            && !enabled
                .iter()
                .any(|known| known.as_ptr() == Arc::as_ptr(peer))
        {
            // SAFETY: both contexts are alive.
            let enable = || unsafe { sys::cuCtxEnablePeerAccess(peer.context.cu_ctx(), 0) };
            match self.between_kernels(enable) {
                CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => {}
                outcome => outcome.trying_to(&action)?,
            }
            enabled.push(Arc::downgrade(peer));
        }
        Ok(Some(peer.context.cu_device()))
    }
}
