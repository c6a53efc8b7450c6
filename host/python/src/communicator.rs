//! One rank, on the host or on a GPU: its start, its children and its end. `calls.rs` has its calls.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::types::PyDict;
use roundel::raw::{Custom, Rank, Reduction};
use roundel::{AbortHandle, DataType, Error, ErrorKind, Plugin, UniqueId};
use roundel_foreign::{Place, gpu, lock};

use crate::array::Loans;
use crate::blocking::{PAUSE, blocking};
use crate::error::{invalid, raise};
use crate::options::{self, config, natural, place_name};
use crate::request::Request;
use crate::streams::{self, Gpu, Overlap};

const OPS: [(&str, Reduction); 5] = [
    ("sum", Reduction::Sum),
    ("prod", Reduction::Prod),
    ("max", Reduction::Max),
    ("min", Reduction::Min),
    ("avg", Reduction::Avg),
];

#[pyfunction]
#[pyo3(signature = (*, local = false))]
pub fn unique_id(local: bool) -> PyResult<Vec<u8>> {
    let config = config(None)?;
    let id = if local {
        UniqueId::local()
    } else {
        config.fresh_id()
    };
    Ok(id.map_err(raise)?.to_bytes().to_vec())
}

pub fn ended() -> Error {
    let message = "the communicator has been destroyed or shrunk";
    Error::new(ErrorKind::Aborted, message)
}

#[pyclass(frozen, weakref, module = "roundel")]
pub struct Communicator {
    /// It is locked only without the GIL.
    rank: parking_lot::Mutex<Option<Rank>>,
    pub place: Place,
    pub gpu: Option<Arc<Gpu>>,
    #[pyo3(get, name = "rank")]
    pub index: usize,
    #[pyo3(get)]
    pub ranks: usize,
    abort: AbortHandle,
    plugins: Mutex<Vec<Plugin>>,
    /// Returns once the calls that `roundel_torch` has queued for its own thread have run.
    queue: Mutex<Option<Py<PyAny>>>,
}

impl Communicator {
    fn of(rank: Rank) -> roundel::Result<Self> {
        let context = rank.context();
        Ok(Self {
            place: context.map_or(Place::Host, |context| Place::Gpu(context.ordinal())),
            gpu: context.map(Gpu::new).transpose()?.map(Arc::new),
            index: rank.rank(),
            ranks: rank.ranks(),
            abort: rank.abort_handle(),
            rank: Some(rank).into(),
            plugins: Mutex::default(),
            queue: Mutex::default(),
        })
    }

    pub fn take_turn(&self, python: Python<'_>) -> PyResult<()> {
        let queue = (lock(&self.queue).as_ref()).map(|queue| queue.clone_ref(python));
        queue.map_or(Ok(()), |queue| queue.call0(python).map(drop))
    }

    /// Waits for other threads' calls. A signal ends that as it would the call, which the peers are expecting.
    pub fn lock_rank(&self) -> roundel::Result<parking_lot::MutexGuard<'_, Option<Rank>>> {
        loop {
            if let Some(rank) = self.rank.try_lock_for(PAUSE) {
                return Ok(rank);
            } else if roundel::raw::is_interrupted() {
                self.abort.abort();
                return Err(ended());
            }
        }
    }

    fn with_slot<T: Send>(
        &self,
        python: Python<'_>,
        work: impl FnOnce(&mut Option<Rank>) -> roundel::Result<T> + Send,
    ) -> PyResult<T> {
        self.take_turn(python)?;
        blocking(python, || work(&mut *self.lock_rank()?))?.map_err(raise)
    }

    fn with<T: Send>(
        &self,
        python: Python<'_>,
        work: impl FnOnce(&Rank) -> roundel::Result<T> + Send,
    ) -> PyResult<T> {
        self.with_slot(python, |slot| work(slot.as_ref().ok_or_else(ended)?))
    }

    /// Has `run` run or enqueue a request, under the rules of streams.
    pub fn around(
        &self,
        python: Python<'_>,
        request: &Request,
        run: impl FnOnce(&Rank) -> roundel::Result<()> + Send,
    ) -> PyResult<()> {
        let Some(gpu) = &self.gpu else {
            return self.with(python, run);
        };
        let enqueued = self.with(python, |rank| gpu.before(request).and_then(|()| run(rank)));
        enqueued.and(gpu.after(python, request))
    }

    pub fn raise_fault(&self) -> PyResult<()> {
        self.abort.error().map_or(Ok(()), |error| Err(raise(error)))
    }

    pub fn stream_of(&self, given: &Bound<'_, PyAny>) -> PyResult<usize> {
        match self.place {
            Place::Host => Err(invalid("a communicator on the CPU takes no stream")),
            Place::Gpu(_) => streams::handle_of(given),
        }
    }

    /// A built-in op, or a plugin's function with the sum that it stands in for.
    pub fn reduction(
        &self,
        name: &str,
        data_type: DataType,
    ) -> PyResult<(Reduction, Option<Custom>)> {
        if let Some((_, op)) = OPS
            .iter()
            .find(|(known, _)| known.eq_ignore_ascii_case(name))
        {
            return Ok((*op, None));
        }
        let mut plugins = lock(&self.plugins).clone();
        plugins.extend(Plugin::from_environment().map_err(raise)?);
        let has_it = |plugin: &&Plugin| plugin.reductions().any(|known| known == name);
        let Some(plugin) = plugins.iter().find(has_it) else {
            let loaded = plugins.iter().flat_map(|plugin| plugin.reductions());
            let known = Vec::from_iter(OPS.iter().map(|(known, _)| *known).chain(loaded));
            let known = known.join(", ");
            return Err(invalid(format!(
                "there is no op `{name}`; choose from {known}"
            )));
        };
        let custom = plugin.untyped_reduction(name, data_type).map_err(raise)?;
        Ok((Reduction::Sum, Some(custom)))
    }

    fn release_ended(&self) {
        self.gpu.iter().for_each(|gpu| gpu.release_ended());
    }
}

#[pymethods]
impl Communicator {
    #[new]
    #[pyo3(signature = (id, rank, ranks, *, device = None, **options))]
    fn new(
        python: Python<'_>,
        id: &[u8],
        #[pyo3(from_py_with = natural)] rank: usize,
        #[pyo3(from_py_with = natural)] ranks: usize,
        device: Option<&Bound<'_, PyAny>>,
        options: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        let (config, place) = (config(options)?, options::place(device, gpu::current)?);
        let id = UniqueId::from_bytes(id).map_err(raise)?;
        let join = || Self::of(place.init_rank(&config, &id, rank, ranks)?);
        blocking(python, join)?.map_err(raise)
    }

    #[staticmethod]
    #[pyo3(signature = (*, device = None, **options))]
    fn from_launcher(
        python: Python<'_>,
        device: Option<&Bound<'_, PyAny>>,
        options: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        let config = config(options)?;
        let place = options::place(device, options::gpu_of_local_rank)?;
        blocking(python, || Self::of(place.init_from_launcher(&config)?))?.map_err(raise)
    }

    #[staticmethod]
    #[pyo3(signature = (devices, **options))]
    fn init_all(
        python: Python<'_>,
        devices: Vec<Bound<'_, PyAny>>,
        options: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Vec<Self>> {
        let config = config(options)?;
        let places = (devices.iter()).map(|device| options::place(Some(device), gpu::current));
        let places = places.collect::<PyResult<Vec<_>>>()?;
        let start = || (Place::init_all(&places, &config)?.into_iter().map(Self::of)).collect();
        blocking::<roundel::Result<_>>(python, start)?.map_err(raise)
    }

    #[getter]
    fn device(&self) -> String {
        place_name(self.place)
    }

    fn __repr__(&self) -> String {
        let (rank, ranks, device) = (self.index, self.ranks, self.device());
        format!("<roundel.Communicator: rank {rank} of {ranks}, on {device}>")
    }

    fn transport(
        &self,
        python: Python<'_>,
        #[pyo3(from_py_with = natural)] peer: usize,
    ) -> PyResult<Option<&'static str>> {
        self.with(python, |rank| Ok(rank.transport(peer).map(|it| it.name())))
    }

    #[getter]
    fn last_plan(&self, python: Python<'_>) -> PyResult<Option<Plan>> {
        self.with(python, |rank| Ok(rank.last_plan().map(Plan::of)))
    }

    fn load(&self, python: Python<'_>, path: PathBuf) -> PyResult<()> {
        let plugin = self.with(python, |rank| {
            // SAFETY: whoever names the file chooses the process's code, as with an import.
            let plugin = unsafe { Plugin::load(&path) }?;
            (plugin.algorithms_on(rank.context().is_some()))
                .try_for_each(|algorithm| rank.register(algorithm))?;
            Ok(plugin)
        })?;
        lock(&self.plugins).insert(0, plugin);
        Ok(())
    }

    fn register_buffer(&self, array: &Bound<'_, PyAny>) -> PyResult<Registration> {
        let mut loans = Loans::new(self.place, None);
        let buffer = loans.read("array", array)?.buffer;
        let register = |rank: &Rank| rank.register_buffer(buffer.address as u64, buffer.len);
        let registration = self.with(array.py(), register)?;
        Ok(Registration {
            is_shared: registration.is_shared(),
            held: Mutex::new(Some((registration, loans))),
        })
    }

    #[pyo3(signature = (stream = None))]
    fn overlap(this: &Bound<'_, Self>, stream: Option<&Bound<'_, PyAny>>) -> PyResult<Overlap> {
        Overlap::new(this, stream.map(streams::handle_of).transpose()?)
    }

    #[pyo3(signature = (color, key = 0))]
    fn split(
        &self,
        python: Python<'_>,
        #[pyo3(from_py_with = natural)] color: Option<usize>,
        #[pyo3(from_py_with = natural)] key: usize,
    ) -> PyResult<Option<Self>> {
        self.with(python, |rank| {
            rank.split(color, key)?.map(Self::of).transpose()
        })
    }

    #[pyo3(signature = (without = Vec::new()))]
    fn shrink(
        &self,
        python: Python<'_>,
        #[pyo3(from_py_with = natural)] without: Vec<usize>,
    ) -> PyResult<(Self, Vec<usize>)> {
        if let Some(rank) = without.iter().find(|&&rank| rank >= self.ranks) {
            let ranks = self.ranks;
            return Err(invalid(format!(
                "rank {rank} is out of range for {ranks} ranks"
            )));
        } else if without.contains(&self.index) {
            return Err(invalid("a rank cannot shrink without itself"));
        }
        self.with_slot(python, |slot| {
            let (rank, survivors) = slot.take().ok_or_else(ended)?.shrink(&without)?;
            Ok((Self::of(rank)?, survivors))
        })
    }

    fn set_timeout(&self, timeout: &Bound<'_, PyAny>) -> PyResult<()> {
        let duration = options::duration(timeout)?;
        self.with(timeout.py(), |rank| {
            rank.set_timeout(duration);
            Ok(())
        })
    }

    fn check(&self, python: Python<'_>) -> PyResult<()> {
        let check = || match self.rank.try_lock().as_deref() {
            // Only this sees a kernel's fault at once.
            Some(Some(rank)) => rank.check(),
            _ => self.abort.check(),
        };
        python.detach(check).map_err(raise)
    }

    fn synchronize(&self, python: Python<'_>) -> PyResult<()> {
        let outcome = self.with(python, Rank::synchronize);
        self.release_ended();
        outcome
    }

    fn abort(&self, python: Python<'_>) {
        python.detach(|| self.abort.abort());
    }

    fn destroy(&self, python: Python<'_>) -> PyResult<()> {
        let outcome = self.with_slot(python, |slot| slot.take().map_or(Ok(()), Rank::destroy));
        self.release_ended();
        outcome
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __exit__(
        &self,
        class: &Bound<'_, PyAny>,
        _error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        if class.is_none() {
            return self.destroy(class.py());
        }
        // The peers would otherwise wait for the calls that the exception has skipped.
        self.abort(class.py());
        drop(self.destroy(class.py()));
        Ok(())
    }

    /// Unlike `check`, it minds no rank's exit until a call needs that rank.
    fn _raise_fault(&self) -> PyResult<()> {
        self.raise_fault()
    }

    fn _set_queue(&self, drain: Option<Py<PyAny>>) {
        let _old = std::mem::replace(&mut *lock(&self.queue), drain);
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // It waits for its calls, whose peers may be threads that need the GIL.
        let rank = self.rank.get_mut().take();
        Python::try_attach(|python| python.detach(|| drop(rank)));
    }
}

/// How a call ran.
#[pyclass(frozen, get_all, module = "roundel")]
#[derive(Debug)]
pub struct Plan {
    algorithm: &'static str,
    protocol: &'static str,
    channels: usize,
    is_direct: bool,
    is_direct_if_shared: bool,
    uses_switch: bool,
}

impl Plan {
    fn of(plan: roundel::Plan) -> Self {
        Self {
            algorithm: plan.algorithm().name(),
            protocol: plan.protocol().name(),
            channels: plan.channels(),
            is_direct: plan.is_direct(),
            is_direct_if_shared: plan.is_direct_if_shared(),
            uses_switch: plan.uses_switch(),
        }
    }
}

#[pymethods]
impl Plan {
    fn __repr__(&self) -> String {
        format!("{self:?}")
    }
}

/// Lends an array to a communicator's peers, and keeps it alive.
#[pyclass(frozen, module = "roundel")]
pub struct Registration {
    #[pyo3(get)]
    is_shared: bool,
    held: Mutex<Option<(roundel::cuda::Registration, Loans)>>,
}

#[pymethods]
impl Registration {
    fn close(&self, python: Python<'_>) {
        let held = lock(&self.held).take();
        if let Some((registration, _loans)) = held {
            python.detach(|| drop(registration));
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        Python::try_attach(|python| self.close(python));
    }
}
