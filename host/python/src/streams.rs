//! The rules of streams on a GPU: what a call waits for, what waits for it, and how long its arrays are kept.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use pyo3::intern;
use pyo3::prelude::*;
use roundel::Result;
use roundel::cuda::cudarc::driver::CudaContext;
use roundel::raw::{self, Marker, OwnStream};
use roundel_foreign::lock;

use crate::blocking::blocking;
use crate::communicator::Communicator;
use crate::error::{invalid, raise};
use crate::group;
use crate::request::Request;

type Owners = Vec<Py<PyAny>>;

/// The default stream is both 0 and 1.
pub fn usual_name(stream: usize) -> usize {
    if stream == 1 { 0 } else { stream }
}

/// A `CUstream` as a number, or the stream of cuda-python, CuPy or PyTorch.
pub fn handle_of(given: &Bound<'_, PyAny>) -> PyResult<usize> {
    let handle = match given.getattr_opt(intern!(given.py(), "__cuda_stream__"))? {
        Some(method) => method.call0()?.extract::<(usize, usize)>()?.1,
        None => given.extract()?,
    };
    Ok(usual_name(handle))
}

/// One rank's streams and events. Every stream that it is given is a `CUstream` of its GPU, as the manual demands.
pub struct Gpu {
    context: Arc<CudaContext>,
    own: OwnStream,
    spare: Mutex<Vec<Marker>>,
    /// The arrays of calls that may not have ended. A rank's calls end in order.
    pending: Mutex<VecDeque<(Marker, Owners)>>,
}

impl Gpu {
    pub fn new(context: &Arc<CudaContext>) -> Result<Self> {
        Ok(Self {
            context: Arc::clone(context),
            own: OwnStream::new(context)?,
            spare: Mutex::default(),
            pending: Mutex::default(),
        })
    }

    /// The default stream refuses the question while a blocking stream captures, and never captures itself.
    fn is_capturing(&self, stream: usize) -> bool {
        // SAFETY: it is a stream of this GPU.
        unsafe { raw::is_capturing(&self.context, stream) }.unwrap_or(false)
    }

    /// An event for what the stream has been given so far.
    fn mark(&self, stream: usize) -> Result<Marker> {
        let spare = lock(&self.spare).pop();
        let marker = spare.map_or_else(|| Marker::new(&self.context), Ok)?;
        // SAFETY: it is a stream of this GPU.
        unsafe { marker.record(stream) }?;
        Ok(marker)
    }

    fn link(&self, earlier: usize, later: usize) -> Result<()> {
        // A graph cannot wait for what lies outside it.
        if earlier == later || self.is_capturing(later) && !self.is_capturing(earlier) {
            return Ok(());
        }
        let marker = self.mark(earlier)?;
        // SAFETY: it is a stream of this GPU.
        let held = unsafe { marker.hold(later) };
        lock(&self.spare).push(marker);
        held
    }

    /// Has a call's stream wait for its arrays' own.
    pub fn before(&self, request: &Request) -> Result<()> {
        let (stream, mut producers) =
            (request.loans.stream.unwrap_or(0), &*request.loans.producers);
        if let Some(overlap) = &request.overlap {
            let mut state = lock(&overlap.get().state);
            if producers.is_empty() && state.origins.is_empty() {
                producers = &[0];
            }
            for &producer in producers {
                if producer != stream && !state.origins.contains(&producer) {
                    state.origins.push(producer);
                }
            }
        }
        (producers.iter()).try_for_each(|&producer| self.link(producer, stream))
    }

    /// Keeps a call's arrays. Unless the caller chose its stream, their own streams wait for it.
    pub fn after(&self, python: Python<'_>, request: &Request) -> PyResult<()> {
        let (loans, stream) = (&request.loans, request.loans.stream.unwrap_or(0));
        let owners = || loans.owners.iter().map(|owner| owner.clone_ref(python));
        if let Some(overlap) = &request.overlap {
            lock(&overlap.get().state).owners.extend(owners());
            return Ok(());
        }
        self.keep(python, stream, owners().collect())?;
        let mut others = (loans.producers.iter())
            .filter(|&&other| !request.has_chosen_stream && other != stream)
            .filter(|&&other| self.is_capturing(other) == self.is_capturing(stream));
        (python.detach(|| others.try_for_each(|&other| self.link(stream, other)))).map_err(raise)
    }

    /// Holds objects until the stream has done what it has been given. Whoever captures a graph must hold them instead.
    fn keep(&self, python: Python<'_>, stream: usize, owners: Owners) -> PyResult<()> {
        let marker = python.detach(|| (!self.is_capturing(stream)).then(|| self.mark(stream)));
        if let Some(marker) = marker.transpose().map_err(raise)? {
            lock(&self.pending).push_back((marker, owners));
            self.release_ended();
        }
        Ok(())
    }

    pub fn release_ended(&self) {
        loop {
            // An array's destructor may run any code, so the queue is unlocked first.
            let ended = lock(&self.pending).pop_front_if(|(marker, _)| marker.is_done());
            let Some((marker, _owners)) = ended else {
                return;
            };
            lock(&self.spare).push(marker);
        }
    }
}

thread_local! {
    static OPEN: RefCell<Vec<Py<Overlap>>> = RefCell::default();
}

/// The one that this thread has entered for a communicator.
pub fn open_overlap(comm: &Bound<'_, Communicator>) -> Option<Py<Overlap>> {
    comm.get().gpu.as_ref()?;
    OPEN.with_borrow(|open| {
        let found = open.iter().rfind(|overlap| overlap.get().comm.is(comm));
        found.map(|overlap| overlap.clone_ref(comm.py()))
    })
}

#[derive(Default)]
struct State {
    /// The streams that its calls have waited for.
    origins: Vec<usize>,
    owners: Owners,
    has_begun: bool,
    /// The end of its calls, and whether that lies in a graph.
    end: Option<(Marker, bool)>,
}

/// Calls on the communicator's own stream, which the caller's joins later.
#[pyclass(frozen, module = "roundel")]
pub struct Overlap {
    comm: Py<Communicator>,
    gpu: Arc<Gpu>,
    state: Mutex<State>,
}

impl Overlap {
    pub fn new(comm: &Bound<'_, Communicator>, stream: Option<usize>) -> PyResult<Self> {
        let gpu = (comm.get().gpu.clone())
            .ok_or_else(|| invalid("only a communicator on a GPU has a stream to overlap on"))?;
        Ok(Self {
            comm: comm.clone().unbind(),
            gpu,
            state: Mutex::new(State {
                origins: stream.into_iter().collect(),
                ..State::default()
            }),
        })
    }
}

fn unfinished() -> roundel::Error {
    roundel::Error::invalid("the `with` block of this overlap has not ended")
}

#[pymethods]
impl Overlap {
    #[getter]
    pub fn stream(&self) -> usize {
        self.gpu.own.handle()
    }

    fn __enter__<'py>(this: Bound<'py, Self>) -> PyResult<Bound<'py, Self>> {
        let overlap = this.get();
        if group::is_open() {
            return Err(invalid("a group goes within an overlap, not round it"));
        } else if std::mem::replace(&mut lock(&overlap.state).has_begun, true) {
            return Err(invalid("an overlap can be entered only once"));
        }
        let origin = lock(&overlap.state).origins.first().copied();
        let fork = || origin.map_or(Ok(()), |origin| overlap.gpu.link(origin, overlap.stream()));
        blocking(this.py(), fork)?.map_err(raise)?;
        OPEN.with_borrow_mut(|open| open.push(this.clone().unbind()));
        Ok(this)
    }

    fn __exit__(
        this: &Bound<'_, Self>,
        _class: &Bound<'_, PyAny>,
        _error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        OPEN.with_borrow_mut(|open| open.retain(|other| !other.is(this)));
        let (python, Self { gpu, state, .. }) = (this.py(), this.get());
        let stream = gpu.own.handle();
        let end = python.detach(|| Ok((gpu.mark(stream)?, gpu.is_capturing(stream))));
        let (end, mut state) = (end.map_err(raise)?, lock(state));
        // In a graph, nothing may reuse the arrays' memory before the wait.
        let owners = (!end.1).then(|| std::mem::take(&mut state.owners));
        state.end = Some(end);
        drop(state);
        owners.map_or(Ok(()), |owners| gpu.keep(python, stream, owners))
    }

    #[pyo3(signature = (*objects))]
    fn keep(&self, objects: Vec<Py<PyAny>>) {
        lock(&self.state).owners.extend(objects);
    }

    #[pyo3(signature = (stream = None))]
    fn wait(&self, python: Python<'_>, stream: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let stream = stream.map(handle_of).transpose()?;
        let join = || {
            let mut state = lock(&self.state);
            let (end, _) = state.end.as_ref().ok_or_else(unfinished)?;
            for &stream in stream
                .as_ref()
                .map_or(&*state.origins, std::slice::from_ref)
            {
                // SAFETY: it is a stream of this GPU.
                unsafe { end.hold(stream) }?;
            }
            Ok(std::mem::take(&mut state.owners))
        };
        drop(python.detach(join).map_err(raise)?);
        self.gpu.release_ended();
        self.comm.get().raise_fault()
    }

    fn is_done(&self) -> PyResult<bool> {
        let is_done = match &lock(&self.state).end {
            Some((end, is_captured)) => !is_captured && end.is_done(),
            None => return Err(raise(unfinished())),
        };
        self.gpu.release_ended();
        Ok(is_done)
    }
}

impl Drop for Overlap {
    fn drop(&mut self) {
        let end = lock(&self.state).end.take();
        lock(&self.gpu.spare).extend(end.map(|(marker, _)| marker));
    }
}
