//! Queues calls on the streams of the program that embeds Hocket. Such a stream is called
//! *borrowed*. A rank's calls run in order, whichever streams they are queued on.
//!
//! One CUDA event keeps the order. The event is recorded after the latest call, and a call on a
//! different stream first waits for the event. A CUDA graph waits for the event before the graph's
//! first call, and records it after the graph's last call. The calls in between form a simple chain
//! of kernels, which runs faster than a graph that forks at every call.

use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::{self, CUgraphNode, CUstream, CUstreamCaptureStatus as Status};

use super::driver::{cuda, output, with_relaxed_capture};
use super::stream::{Event, Stream};
use crate::error::{Result, usage};

/// `CU_STREAM_LEGACY`, which is what a null stream means.
const LEGACY: usize = 1;
/// The number of recent graph captures that are remembered. CUDA gives no notice when a capture
/// ends, so the list needs a limit.
const CAPTURES: usize = 16;

/// The program's streams on which calls are to be queued.
#[derive(Clone, Copy, Debug)]
pub struct Streams<'a> {
    /// The `CUstream` handles. The calls are queued on the first stream. They run after the work
    /// that is already on any of the streams, and before any work that is added later.
    pub handles: &'a [usize],
    /// A `CUevent` to record once the earlier work has ended and the calls can start.
    pub launched: Option<usize>,
    /// Whether launches of a captured graph are also ordered with the rank's other calls. If this
    /// is false, the program has to order them itself.
    pub orders_graphs: bool,
}

/// Tracks all the streams on which one rank may have unfinished calls.
pub struct CallStreams {
    own: Stream,
    /// The borrowed stream on which calls are now queued, or zero for the rank's own stream.
    /// `is_captured` says whether the borrowed stream is being captured.
    current: AtomicUsize,
    is_captured: AtomicBool,
    /// Whether there is a hidden call. A call is *hidden* while neither the rank's own stream nor
    /// the `ended` event is ordered after it, so that querying those two would miss the call.
    has_hidden_call: AtomicBool,
    order: Mutex<Option<Order>>,
}

struct Order {
    ended: Event,
    /// The event that is used to make one stream wait for another.
    relay: Event,
    /// The id of the stream on which `ended` was last recorded. A handle would not identify the
    /// stream, because CUDA can reuse the handle of a destroyed stream.
    latest: Option<u64>,
    /// Whether a graph exists that records `ended`. A launch of that graph may have recorded the
    /// event after the stream in `latest` did.
    has_graphs: bool,
    /// Whether any graph contains calls but does not record `ended`.
    has_unordered_graphs: bool,
    captures: Vec<Captured>,
}

/// The calls that have been captured into one graph so far.
struct Captured {
    id: u64,
    /// The graph nodes in which the last captured call ends. `record` is the node that depends on
    /// those nodes and records the `ended` event.
    tail: Vec<CUgraphNode>,
    record: Option<CUgraphNode>,
}

// SAFETY: any thread may use a graph's nodes, and a lock admits only one thread at a time.
unsafe impl Send for Captured {}

/// The state of a stream that is being captured.
struct Capture {
    id: u64,
    graph: sys::CUgraph,
    /// The nodes on which the stream's next node will depend.
    tail: Vec<CUgraphNode>,
}

impl Capture {
    /// # Safety
    /// The stream is alive.
    unsafe fn of(stream: CUstream) -> Result<Option<Self>> {
        let (mut status, mut id) = (Status::CU_STREAM_CAPTURE_STATUS_NONE, 0);
        let (mut graph, mut nodes, mut edges, mut count) = (null_mut(), null(), null(), 0);
        // SAFETY: the caller's promise. The driver's list of nodes stays valid until the next
        // driver call on the stream.
        unsafe {
            cuda!(cuStreamGetCaptureInfo_v3(
                stream,
                &mut status,
                &mut id,
                &mut graph,
                &mut nodes,
                &mut edges,
                &mut count
            ))?;
            match status {
                Status::CU_STREAM_CAPTURE_STATUS_NONE => Ok(None),
                Status::CU_STREAM_CAPTURE_STATUS_ACTIVE => {
                    let tail = (0..count).map(|index| *nodes.add(index)).collect();
                    Ok(Some(Self { id, graph, tail }))
                }
                _ => usage("an earlier error has invalidated the stream's capture"),
            }
        }
    }
}

impl Order {
    /// Makes a stream wait for the rank's latest call. Returns whether the stream is being
    /// captured.
    ///
    /// # Safety
    /// The stream is alive.
    unsafe fn begin(&mut self, stream: CUstream, orders_graphs: bool) -> Result<bool> {
        let ended = self.ended.raw as _;
        // SAFETY: the caller's promise, and a graph keeps its nodes while it is being captured.
        unsafe {
            let Some(capture) = Capture::of(stream)? else {
                let id = output(|id| cuda!(cuStreamGetId(stream, id)))?;
                if self.latest.replace(id) != Some(id) || self.has_graphs {
                    cuda!(cuStreamWaitEvent(stream, ended, 0))?;
                }
                return Ok(false);
            };
            if let Some(earlier) = self.captures.iter().find(|it| it.id == capture.id) {
                let mut absent = earlier.tail.clone();
                absent.retain(|node| !capture.tail.contains(node));
                if !absent.is_empty() {
                    let (nodes, count) = (absent.as_mut_ptr(), absent.len());
                    cuda!(cuStreamUpdateCaptureDependencies(stream, nodes, count, 0))?;
                }
                return Ok(true);
            }
            self.captures.truncate(CAPTURES - 1);
            self.captures.insert(0, Captured { id: capture.id, tail: Vec::new(), record: None });
            if orders_graphs {
                let external = sys::CUevent_wait_flags::CU_EVENT_WAIT_EXTERNAL;
                cuda!(cuStreamWaitEvent(stream, ended, external as u32))?;
                self.has_graphs = true;
            }
            self.has_unordered_graphs |= !orders_graphs;
            Ok(true)
        }
    }

    /// Adds or moves the graph's node that records `ended`, so that the node follows the calls that
    /// have just been captured.
    ///
    /// # Safety
    /// The stream is alive.
    unsafe fn end_captured(&mut self, stream: CUstream, orders_graphs: bool) -> Result<()> {
        // SAFETY: as in `begin`. During a capture, CUDA allows any change to the graph except the
        // removal of a node.
        unsafe {
            let Some(Capture { id, graph, tail }) = Capture::of(stream)? else { return Ok(()) };
            let Some(own) = self.captures.iter_mut().find(|it| it.id == id) else { return Ok(()) };
            let earlier = std::mem::replace(&mut own.tail, tail);
            if let Some(record) = own.record {
                for node in earlier {
                    cuda!(cuGraphRemoveDependencies(graph, &node, &record, 1))?;
                }
                for node in &own.tail {
                    cuda!(cuGraphAddDependencies(graph, node, &record, 1))?;
                }
            } else if orders_graphs {
                let (nodes, count, ended) = (own.tail.as_ptr(), own.tail.len(), self.ended.raw);
                let add =
                    |node| cuda!(cuGraphAddEventRecordNode(node, graph, nodes, count, ended as _));
                own.record = Some(output(add)?);
            }
            Ok(())
        }
    }
}

impl CallStreams {
    pub fn new(own: Stream) -> Self {
        let (current, is_captured, has_hidden_call, order) = Default::default();
        Self { own, current, is_captured, has_hidden_call, order }
    }

    fn order(&self) -> MutexGuard<'_, Option<Order>> {
        self.order.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_borrowed(&self) -> bool {
        self.current.load(Relaxed) != 0
    }

    /// Whether calls on these streams would be captured.
    ///
    /// # Safety
    /// The streams are alive, and belong to the rank's GPU.
    pub unsafe fn would_capture(&self, streams: Streams) -> Result<bool> {
        // This makes the context current.
        self.own.raw()?;
        let is_captured = |&handle: &usize| {
            // SAFETY: the caller's promise.
            unsafe { Capture::of(handle.max(LEGACY) as _) }.map(|it| it.is_some())
        };
        streams.handles.first().map_or(Ok(false), is_captured)
    }

    pub(super) fn is_borrowed_capture(&self) -> bool {
        self.is_captured.load(Relaxed)
    }

    /// Notes that a call is being queued. On a borrowed stream, or on the stream that runs beside
    /// the calls, the call is hidden until [`Self::note_join`]. A captured call does not count.
    pub fn note_call(&self, is_on_side: bool) {
        if (is_on_side || self.is_borrowed()) && !self.is_borrowed_capture() {
            self.has_hidden_call.store(true, Relaxed);
        }
    }

    /// Notes that the rank's own stream or the `ended` event is now ordered after the hidden calls.
    /// This has no effect while a stream is still borrowed.
    pub fn note_join(&self) {
        self.has_hidden_call.fetch_and(self.is_borrowed(), Relaxed);
    }

    pub fn has_hidden_call(&self) -> bool {
        self.has_hidden_call.load(Relaxed)
    }

    /// Whether all of the rank's calls have ended. For this function and for `has_borrowed_calls`,
    /// the GPU's context must be current, and the thread's stream capture mode must be relaxed.
    pub fn is_idle(&self) -> bool {
        !self.has_hidden_call() && !self.has_borrowed_calls() && self.own.is_idle()
    }

    fn has_borrowed_calls(&self) -> bool {
        self.order().as_ref().is_some_and(|order| order.ended.is_pending())
    }

    pub fn has_unordered_graphs(&self) -> bool {
        self.order().as_ref().is_some_and(|order| order.has_unordered_graphs)
    }

    /// The rank's own stream.
    pub fn own(&self) -> &Stream {
        &self.own
    }

    /// Makes the GPU's context current on this thread, and returns the stream on which calls are
    /// now queued.
    pub(super) fn current(&self) -> Result<CUstream> {
        match self.current.load(Relaxed) {
            0 => self.own.raw(),
            borrowed => self.own.context.bind().map(|()| borrowed as _),
        }
    }

    /// Whether the stream on which calls are now queued is being captured.
    pub fn is_capturing(&self) -> Result<bool> {
        if self.is_borrowed() { Ok(self.is_borrowed_capture()) } else { self.own.is_capturing() }
    }

    /// Runs `queue`, and puts the calls that it makes on `streams` instead of the rank's own
    /// stream.
    ///
    /// # Safety
    /// The streams and the event are alive, and belong to this GPU.
    pub unsafe fn borrow(
        &self,
        streams: Streams,
        queue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut others = streams.handles.iter().map(|&handle| handle.max(LEGACY) as CUstream);
        let Some(first) = others.next() else { return queue() };
        self.own.context.bind()?;
        // SAFETY: the caller's promise.
        unsafe {
            let is_captured = {
                let order = &mut *self.order();
                let order = match order {
                    Some(order) => order,
                    none => none.insert(Order {
                        ended: Event::new(&self.own.context)?,
                        relay: Event::new(&self.own.context)?,
                        latest: None,
                        has_graphs: false,
                        has_unordered_graphs: false,
                        captures: Vec::new(),
                    }),
                };
                others.clone().try_for_each(|other| order.relay.pass(other, first))?;
                order.begin(first, streams.orders_graphs)?
            };
            if let Some(event) = streams.launched {
                cuda!(cuEventRecord(event as _, first))?;
            }
            self.current.store(first as usize, Relaxed);
            self.is_captured.store(is_captured, Relaxed);
            let outcome = queue();
            self.current.store(0, Relaxed);
            self.is_captured.store(false, Relaxed);

            // Record the event even after an error, because some calls may have been queued.
            let order = &mut *self.order();
            let order = order.as_mut().expect("it was made above");
            let ended = match is_captured {
                true => order.end_captured(first, streams.orders_graphs),
                false => cuda!(cuEventRecord(order.ended.raw as _, first)),
            };
            self.note_join();
            outcome.and(ended).and(others.try_for_each(|other| order.relay.pass(first, other)))
        }
    }

    /// Waits for the calls that have been queued on borrowed streams.
    pub(super) fn await_borrowed(&self) -> Result<()> {
        let Some(ended) = self.order().as_ref().map(|order| order.ended.raw) else {
            return Ok(());
        };
        // SAFETY: the event lasts as long as `self`, and a borrowed stream is alive.
        with_relaxed_capture(|| unsafe {
            cuda!(cuEventSynchronize(ended as _))?;
            cuda!(cuStreamSynchronize(self.current()?))
        })
    }

    /// Whether any call on a borrowed stream has yet to end.
    pub fn query_borrowed_calls(&self) -> bool {
        let query = || Ok(self.has_borrowed_calls());
        self.own.context.bind().and_then(|()| with_relaxed_capture(query)).unwrap_or(false)
    }
}
