//! Roundel's own memory pools.
//!
//! Unlike `cuMemAlloc` and `cuIpcOpenMemHandle`, a pool allocates and shares memory without waiting for running kernels.
//! Each takes addresses for twice its GPU's memory, so a context's ranks share theirs.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUdevice, CUmemoryPool};
use roundel_transports::Fault;

use super::arena::{Arena, Source};
use super::bindings;
use super::bindings::{Access, DESCRIPTOR, Location, PINNED, PoolProperties, READ_AND_WRITE};
use super::driver::{Attempt, Current, Handle, descriptor, output};
use super::retire::{Deferred, lock};

pub(super) const SHARE: &str =
    "share GPU memory with a peer (forcing the SHM transport avoids this)";
pub(super) const MAP: &str = "map a peer's GPU memory (forcing the SHM transport avoids this)";

/// Other processes' pools, by id. All contexts share them, since access to a pool is given by device.
static IMPORTED: Mutex<BTreeMap<u64, Weak<Pool>>> = Mutex::new(BTreeMap::new());

#[derive(Debug)]
pub(super) struct Pool {
    pub handle: Handle<sys::CUmemPoolHandle_st>,
    _pool: Deferred,
}

impl Pool {
    /// The context is current.
    fn create(context: &Arc<CudaContext>, handle_types: u32) -> Result<Self, Fault> {
        let properties = PoolProperties {
            kind: PINNED,
            handle_types,
            location: Location::of(context.cu_device()),
            unused: [0; 9],
        };
        // SAFETY: it writes the pool.
        let pool = unsafe { output(|pool| bindings::cuMemPoolCreate(pool, &properties)) };
        Ok(Self::owning(
            context,
            pool.trying_to("create a memory pool")?,
        ))
    }

    fn owning(context: &Arc<CudaContext>, pool: CUmemoryPool) -> Self {
        let handle = Handle(pool);
        Self {
            handle,
            // SAFETY: whoever uses the pool holds this value.
            _pool: Deferred::new(context, None, move || unsafe {
                sys::cuMemPoolDestroy(handle.get())
            }),
        }
    }
}

/// A pool that other processes can import. It gives no memory back to the driver until it is destroyed.
#[derive(Debug)]
pub(super) struct ExportedPool {
    pub pool: Arc<Pool>,
    /// Tells it from any other pool, of any process.
    pub id: u64,
    pub file: Arc<OwnedFd>,
}

/// One context's pools. Those for IPC last only while a rank uses them.
#[derive(Debug)]
pub(super) struct Pools {
    context: Arc<CudaContext>,
    /// For this process's own ranks, if the GPU has pools.
    pub private: Option<Arc<Pool>>,
    exported: Mutex<Weak<ExportedPool>>,
    registrable: Mutex<Weak<Mutex<Arena>>>,
}

impl Pools {
    /// The context is current.
    pub(super) fn new(context: &Arc<CudaContext>) -> Result<Self, Fault> {
        let private = context
            .has_async_alloc()
            .then(|| Pool::create(context, 0).map(Arc::new));
        Ok(Self {
            context: Arc::clone(context),
            private: private.transpose()?,
            exported: Mutex::default(),
            registrable: Mutex::default(),
        })
    }

    /// The arena for NICs, which cannot register a pool's memory.
    pub(super) fn registrable(&self) -> Arc<Mutex<Arena>> {
        let mut known = lock(&self.registrable);
        let arena = (known.upgrade())
            .unwrap_or_else(|| Arc::new(Mutex::new(Arena::new(Source::Registrable))));
        *known = Arc::downgrade(&arena);
        arena
    }

    pub(super) fn exported(&self) -> Result<Arc<ExportedPool>, Fault> {
        let mut known = lock(&self.exported);
        if let Some(pool) = known.upgrade() {
            return Ok(pool);
        }
        let _current = Current::for_upkeep(&self.context)?;
        let pool = Pool::create(&self.context, DESCRIPTOR)?;
        // SAFETY: it writes a new descriptor, which is the caller's to close.
        let file = unsafe {
            descriptor(SHARE, |file| {
                bindings::cuMemPoolExportToShareableHandle(file, pool.handle.0, DESCRIPTOR, 0)
            })
        }?;
        let exported = Arc::new(ExportedPool {
            pool: Arc::new(pool),
            id: unique_id(),
            file: Arc::new(file),
        });
        *known = Arc::downgrade(&exported);
        Ok(exported)
    }

    /// A peer's pool, which this context's kernels can reach. `file` is called unless it has been imported already.
    pub(super) fn imported(
        &self,
        id: u64,
        file: impl FnOnce() -> Result<OwnedFd, Fault>,
    ) -> Result<Arc<Pool>, Fault> {
        let pool = self.import_once(id, file)?;
        let _current = Current::for_upkeep(&self.context)?;
        // SAFETY: the pool is alive.
        unsafe { open_to(pool.handle.0, self.context.cu_device(), MAP) }.map(|()| pool)
    }

    fn import_once(
        &self,
        id: u64,
        file: impl FnOnce() -> Result<OwnedFd, Fault>,
    ) -> Result<Arc<Pool>, Fault> {
        let find = |imported: &BTreeMap<u64, Weak<Pool>>| imported.get(&id).and_then(Weak::upgrade);
        if let Some(pool) = find(&lock(&IMPORTED)) {
            return Ok(pool);
        }
        // The peer may be slow to answer, and must not hold up other communicators meanwhile.
        let file = file()?;
        let mut imported = lock(&IMPORTED);
        if let Some(pool) = find(&imported) {
            return Ok(pool);
        }
        let (_current, number) = (
            Current::for_upkeep(&self.context)?,
            file.as_raw_fd() as usize,
        );
        // SAFETY: it writes the pool, and the file stays open meanwhile.
        let pool = unsafe {
            output(|pool| bindings::cuMemPoolImportFromShareableHandle(pool, number, DESCRIPTOR, 0))
        };
        let pool = Arc::new(Pool::owning(&self.context, pool.trying_to(MAP)?));
        imported.retain(|_, pool| pool.strong_count() > 0);
        imported.insert(id, Arc::downgrade(&pool));
        Ok(pool)
    }
}

/// Lets a GPU's kernels reach a pool's memory, unless they can already.
///
/// # Safety
///
/// The pool is alive.
pub(super) unsafe fn open_to(
    pool: CUmemoryPool,
    device: CUdevice,
    action: &str,
) -> Result<(), Fault> {
    // SAFETY: the first call writes the flags, and the second reads one description.
    unsafe {
        let access =
            output(|flags| bindings::cuMemPoolGetAccess(flags, pool, &Location::of(device)));
        if access.trying_to(action)? == READ_AND_WRITE {
            return Ok(());
        }
        bindings::cuMemPoolSetAccess(pool, &Access::for_device(device), 1).trying_to(action)
    }
}

/// A number that no other pool or arena has, in any process. It need not be secret.
pub(super) fn unique_id() -> u64 {
    use std::hash::{BuildHasher, RandomState};
    RandomState::new().hash_one(std::process::id())
}
