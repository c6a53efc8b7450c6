//! Events and streams for callers in other languages. None of these changes the thread's context, or upsets its capture.

use std::ptr::with_exposed_provenance_mut as pointer;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUevent_flags};
use cudarc::driver::{CudaContext, result};
use roundel_transports::Fault;

use super::capture::capture_id;
use super::driver::{Attempt, Current, Handle};
use super::order::Event;
use super::retire::Deferred;
use crate::{Error, Result};

fn within<T>(context: &CudaContext, work: impl FnOnce() -> Result<T, Fault>) -> Result<T> {
    (Current::for_upkeep(context).and_then(|_current| work())).map_err(Error::from_fault)
}

/// Whether a stream is capturing a graph.
///
/// # Safety
///
/// It is a `CUstream` of this context.
pub unsafe fn is_capturing(context: &CudaContext, stream: usize) -> Result<bool> {
    within(context, || Ok(capture_id(pointer(stream))?.is_some()))
}

/// An event. The driver gets it back only at a quiet moment, so record it again in place of making another.
#[derive(Debug)]
pub struct Marker {
    event: Event,
    context: Arc<CudaContext>,
}

impl Marker {
    /// One that is done.
    pub fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING;
        Ok(Self {
            event: within(context, || Event::new(context, flags))?,
            context: Arc::clone(context),
        })
    }

    /// Makes it stand for what the stream has been given so far.
    ///
    /// # Safety
    ///
    /// It is a `CUstream` of the marker's context.
    pub unsafe fn record(&self, stream: usize) -> Result<()> {
        within(&self.context, || self.event.record(pointer(stream)))
    }

    /// Makes the stream wait for that.
    ///
    /// # Safety
    ///
    /// As for [`Self::record`].
    pub unsafe fn hold(&self, stream: usize) -> Result<()> {
        within(&self.context, || self.event.hold(pointer(stream)))
    }

    /// Whether that has ended. Its last record must not have been captured.
    pub fn is_done(&self) -> bool {
        self.event.is_done(&self.context)
    }
}

/// A stream that does not wait for the default one.
#[derive(Debug)]
pub struct OwnStream {
    handle: usize,
    _stream: Deferred,
}

impl OwnStream {
    /// Makes one.
    pub fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let create = || {
            result::stream::create(result::stream::StreamKind::NonBlocking)
                .trying_to("create a stream")
        };
        let stream = Handle(within(context, create)?);
        Ok(Self {
            handle: stream.get().expose_provenance(),
            // SAFETY: nothing else holds the stream.
            _stream: Deferred::new(context, None, move || unsafe {
                sys::cuStreamDestroy_v2(stream.get())
            }),
        })
    }

    /// Its `CUstream`.
    pub fn handle(&self) -> usize {
        self.handle
    }
}
