//! Streams, events, and graphs captured from streams.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use cudarc::driver::sys;

use super::driver::{Cleanup, Context, cuda, output, with_relaxed_capture};
use crate::error::{Error, Result};

/// A CUDA stream.
#[derive(Clone)]
pub struct Stream {
    raw: usize,
    pub(super) context: Arc<Context>,
    /// Whether the stream was idle when its current capture began. CUDA does not allow a stream to
    /// be queried during a capture.
    was_idle: Arc<AtomicBool>,
    _owner: Arc<Cleanup>,
}

/// A CUDA graph that can be replayed. The memory and the kernels that the graph uses must outlive
/// its replays.
pub struct Graph {
    raw: usize,
    stream: Stream,
    _owner: Cleanup,
}

pub struct Event {
    pub raw: usize,
    _owner: Cleanup,
}

impl Event {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let (flags, context) = (sys::CUevent_flags::CU_EVENT_DISABLE_TIMING, context.clone());
        // SAFETY: the driver creates the event, and the event is destroyed once.
        unsafe {
            let raw = output(|raw| cuda!(cuEventCreate(raw, flags as u32)))? as usize;
            let destroy = move || context.bind().and_then(|()| cuda!(cuEventDestroy_v2(raw as _)));
            Ok(Self { raw, _owner: Cleanup::new(destroy) })
        }
    }

    /// Makes the stream `to` wait for the work that has been queued on `from` so far.
    ///
    /// # Safety
    /// The streams are alive.
    pub unsafe fn pass(&self, from: sys::CUstream, to: sys::CUstream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            cuda!(cuEventRecord(self.raw as _, from))?;
            cuda!(cuStreamWaitEvent(to, self.raw as _, 0))
        }
    }

    pub fn is_pending(&self) -> bool {
        // SAFETY: the event is alive.
        unsafe { sys::cuEventQuery(self.raw as _) == sys::CUresult::CUDA_ERROR_NOT_READY }
    }
}

impl Stream {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        Self::outlived_by(context, None)
    }

    /// Creates a stream that keeps `resource` until the stream has been destroyed.
    pub(super) fn outlived_by(
        context: &Arc<Context>,
        resource: Option<Arc<Cleanup>>,
    ) -> Result<Self> {
        context.bind()?;
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the driver writes the stream's handle.
        let raw = unsafe { output(|raw| cuda!(cuStreamCreate(raw, flags))) }? as usize;
        let keep = context.clone();
        let owner = Cleanup::new(move || {
            keep.bind()?;
            // The driver's own thread can crash if a pool is destroyed while a free is pending. The
            // stream's other work has ended, and any error in it has been reported.
            if resource.is_some() {
                // SAFETY: the stream is still alive.
                _ = with_relaxed_capture(|| unsafe { cuda!(cuStreamSynchronize(raw as _)) });
            }
            let _outlives_the_stream = resource;
            // SAFETY: the last user is gone, and the context is still retained.
            unsafe { cuda!(cuStreamDestroy_v2(raw as _)) }
        });
        Ok(Self {
            raw,
            context: context.clone(),
            was_idle: Arc::default(),
            _owner: Arc::new(owner),
        })
    }

    /// Makes the stream's context current on the calling thread, and returns the `CUstream`.
    pub fn bind(&self) -> Result<*mut std::ffi::c_void> {
        self.context.bind().map(|()| self.raw as _)
    }

    pub(super) fn raw(&self) -> Result<sys::CUstream> {
        self.bind().map(|raw| raw.cast())
    }

    pub(super) fn is_capturing(&self) -> Result<bool> {
        // SAFETY: the stream is alive, and the driver fills in its status.
        let status = unsafe { output(|status| cuda!(cuStreamIsCapturing(self.raw()?, status))) }?;
        Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// Whether all work on the stream is known to have ended.
    pub(super) fn is_idle(&self) -> bool {
        if self.is_capturing().unwrap_or(false) {
            return self.was_idle.load(Relaxed);
        }
        // SAFETY: the stream is alive.
        unsafe { sys::cuStreamQuery(self.raw as _) != sys::CUresult::CUDA_ERROR_NOT_READY }
    }

    /// Waits for the work queued so far.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { cuda!(cuStreamSynchronize(self.raw()?)) }
    }

    /// Records the work that `queue` puts on the stream, without running it.
    pub fn capture<E: From<Error>>(
        &self,
        queue: impl FnOnce() -> std::result::Result<(), E>,
    ) -> std::result::Result<Graph, E> {
        let stream = self.raw()?;
        // SAFETY: the stream is alive, the capture always ends, and each handle is destroyed once.
        unsafe {
            let launching = self.context.launch_lock();
            let was_idle = self.is_idle();
            cuda!(cuStreamBeginCapture_v2(
                stream,
                sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED
            ))?;
            self.was_idle.store(was_idle, Relaxed);
            drop(launching);
            let queued = queue();
            self.was_idle.store(false, Relaxed);
            let graph = output(|graph| cuda!(cuStreamEndCapture(stream, graph)))
                .map(|graph| graph as usize);
            let _template =
                graph.clone().map(|graph| Cleanup::new(move || cuda!(cuGraphDestroy(graph as _))));
            queued?;
            let graph = graph? as sys::CUgraph;
            let raw = output(|raw| cuda!(cuGraphInstantiateWithFlags(raw, graph, 0)))? as usize;
            let owner = Cleanup::new(move || cuda!(cuGraphExecDestroy(raw as _)));
            cuda!(cuGraphUpload(raw as _, stream))?;
            Ok(Graph { raw, stream: self.clone(), _owner: owner })
        }
    }

    /// Measures how long the GPU takes to run the work that `queue` puts on the stream. This waits
    /// for the work to end.
    pub fn time<E: From<Error>>(
        &self,
        queue: impl FnOnce() -> std::result::Result<(), E>,
    ) -> std::result::Result<Duration, E> {
        let stream = self.raw()?;
        // SAFETY: the stream is alive, and each event is destroyed once, after its last use.
        unsafe {
            let event = || {
                let raw = output(|raw| cuda!(cuEventCreate(raw, 0)))? as usize;
                Ok::<_, Error>((
                    raw as sys::CUevent,
                    Cleanup::new(move || cuda!(cuEventDestroy_v2(raw as _))),
                ))
            };
            let (start, end) = (event()?, event()?);
            cuda!(cuEventRecord(start.0, stream))?;
            queue()?;
            cuda!(cuEventRecord(end.0, stream))?;
            cuda!(cuEventSynchronize(end.0))?;
            let milliseconds = output(|time| cuda!(cuEventElapsedTime(time, start.0, end.0)))?;
            Ok(Duration::from_secs_f64(f64::from(milliseconds) / 1e3))
        }
    }

    /// Queues a device-to-device copy, which the driver performs with its own kernel.
    ///
    /// # Safety
    /// Both addresses are followed by at least `bytes` bytes.
    pub(crate) unsafe fn copy_bytes(&self, from: u64, to: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise, and the driver refuses memory that is not a GPU's.
        unsafe { cuda!(cuMemcpyDtoDAsync_v2(to, from, bytes, self.raw()?)) }
    }
}

impl Graph {
    /// Queues the work again, on the stream that it was captured from.
    pub fn replay(&self) -> Result<()> {
        let _launching = self.stream.context.launch_lock();
        // SAFETY: the graph and the stream are alive.
        unsafe { cuda!(cuGraphLaunch(self.raw as _, self.stream.raw()?)) }
    }
}
