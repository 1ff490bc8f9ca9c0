//! A rank's device, whichever kind it is.

use std::ops::Deref;
use std::sync::{Arc, Mutex};

use super::cpu::Cpu;
use super::cuda::{CallStreams, Copier, Gpu, Stream, Streams};
use super::interface::Device;
use super::memory::{Memory, Owner};
use super::status::SharedStatus;
use crate::error::{Result, usage};

/// The device of one rank, which runs that rank's calls in order. A communicator that is split from
/// another shares its parent's device, and the buffers of both use that device too.
pub struct RankDevice {
    processor: Processor,
    /// The status of the communicator that made the latest call.
    latest: Mutex<Option<SharedStatus>>,
}

enum Processor {
    Cpu(Cpu),
    Gpu(Gpu),
}

impl Deref for RankDevice {
    type Target = dyn Device;

    fn deref(&self) -> &Self::Target {
        match &self.processor {
            Processor::Cpu(cpu) => cpu,
            Processor::Gpu(gpu) => gpu,
        }
    }
}

impl RankDevice {
    /// Opens the GPU with this ordinal, or the CPU for `None`.
    pub fn open(gpu: Option<u32>) -> Result<Arc<Self>> {
        let processor = match gpu {
            Some(ordinal) => Processor::Gpu(Gpu::open(ordinal)?),
            None => Processor::Cpu(Cpu::new()),
        };
        Ok(Arc::new(Self { processor, latest: Mutex::default() }))
    }

    fn gpu(&self) -> Option<&Gpu> {
        match &self.processor {
            Processor::Gpu(gpu) => Some(gpu),
            Processor::Cpu(_) => None,
        }
    }

    fn call_streams(&self) -> Option<&CallStreams> {
        self.gpu().map(Gpu::call_streams)
    }

    /// Whether this process has other ranks on the same GPU.
    pub(crate) fn has_other_ranks(&self) -> bool {
        self.gpu().is_some_and(Gpu::has_other_ranks)
    }

    /// The ordinal of its GPU, or `None` for the CPU.
    pub fn ordinal(&self) -> Option<u32> {
        self.gpu().map(Gpu::ordinal)
    }

    /// Makes a copier, which only a GPU has.
    pub fn copier(&self) -> Result<Copier> {
        self.gpu().map_or_else(|| usage("the ranks are not on GPUs"), Gpu::copier)
    }

    /// Maps pages of the host for the GPU. `is_register` says that they are a device's registers.
    pub fn map_from_host(&self, memory: Memory, is_register: bool) -> Result<Memory> {
        let map = |gpu: &Gpu| gpu.map_from_host(memory, is_register);
        self.gpu().map_or_else(|| usage("the ranks are not on GPUs"), map)
    }

    /// See [`Gpu::await_kernels`].
    pub fn await_kernels(&self) -> Result<()> {
        self.gpu().map_or(Ok(()), Gpu::await_kernels)
    }

    /// See [`Gpu::keep_for_kernels`].
    pub fn keep_for_kernels(&self, value: Owner) {
        self.gpu().inspect(|gpu| gpu.keep_for_kernels(value));
    }

    /// The rank's own stream. The CPU has none.
    pub fn stream(&self) -> Option<&Stream> {
        self.call_streams().map(CallStreams::own)
    }

    /// Runs `queue`, and puts the work that it queues on the program's streams.
    ///
    /// # Safety
    /// The streams and the event are alive, and belong to this device.
    #[inline]
    pub unsafe fn on_streams(
        &self,
        streams: Streams,
        queue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        match self.call_streams() {
            // SAFETY: the caller's promise.
            Some(own) => unsafe { own.borrow(streams, queue) },
            None => queue(),
        }
    }

    /// Whether work on these streams would be captured into a graph.
    ///
    /// # Safety
    /// As for [`Self::on_streams`].
    pub unsafe fn would_capture(&self, streams: Streams) -> Result<bool> {
        // SAFETY: the caller's promise.
        self.call_streams().map_or(Ok(false), |own| unsafe { own.would_capture(streams) })
    }

    /// Whether work is now being queued on one of the program's streams.
    pub fn is_on_borrowed_stream(&self) -> bool {
        self.call_streams().is_some_and(CallStreams::is_borrowed)
    }

    /// Whether the stream on which work is now queued is being captured into a graph.
    pub fn is_capturing(&self) -> Result<bool> {
        self.call_streams().map_or(Ok(false), CallStreams::is_capturing)
    }

    /// Whether a call on one of the program's streams has yet to end.
    pub fn has_borrowed_calls(&self) -> bool {
        self.call_streams().is_some_and(CallStreams::query_borrowed_calls)
    }

    /// Notes which communicator is making a call, for [`Self::has_failed`].
    pub fn note_call(&self, status: &SharedStatus) {
        let mut latest = self.latest.lock().expect("nothing panics under it");
        if latest.as_ref().is_none_or(|latest| latest.address() != status.address()) {
            *latest = Some(status.clone());
        }
    }

    /// Whether the latest call failed, so that a buffer's contents cannot be trusted. Peers write
    /// directly into a window, so for a window the failure of any rank counts.
    pub fn has_failed(&self, is_window: bool) -> bool {
        let latest = self.latest.lock().expect("nothing panics under it");
        let has_failed =
            |status: &SharedStatus| status.failure().is_some() || is_window && status.is_aborted();
        latest.as_ref().is_some_and(has_failed)
    }
}
