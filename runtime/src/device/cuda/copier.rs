//! Makes the copies for which a running kernel is waiting.
//!
//! On any stream of the program's context, such a copy could be stuck for ever. The stream may
//! share a hardware queue with work that comes after the kernel, and the driver copies within one
//! GPU by a kernel of its own, which may find no room. So the copies are made in a separate
//! context.

use std::sync::Arc;

use cudarc::driver::sys;

use super::driver::{Context, check, cuda, with_relaxed_capture};
use super::stream::{Event, Stream};
use crate::device::memory::Memory;
use crate::error::Result;

/// Its copies run in order, and are numbered from 1.
pub struct Copier {
    stream: Stream,
    event: Event,
    /// Host memory through which [`Self::copy_within`] copies.
    staging: Memory,
    /// The numbers of the last copy that is queued, that comes before the event, and that has
    /// ended.
    queued: u64,
    recorded: u64,
    ended: u64,
}

impl Copier {
    pub const STAGING_BYTES: u64 = 4 << 20;

    pub(super) fn new(context: &Arc<Context>, staging: Memory) -> Result<Self> {
        let (stream, event) = (Stream::new(context)?, Event::new(context)?);
        Ok(Self { stream, event, staging, queued: 0, recorded: 0, ended: 0 })
    }

    /// Starts a copy, and returns its number.
    ///
    /// # Safety
    /// Both ranges stay valid until the copy has ended.
    pub unsafe fn copy(&mut self, from: u64, to: u64, bytes: u64) -> Result<u64> {
        // SAFETY: the caller's promise.
        unsafe { cuda!(cuMemcpyAsync(to, from, bytes as usize, self.stream.raw()?)) }?;
        self.queued += 1;
        Ok(self.queued)
    }

    /// Does the same as [`Self::copy`] within this GPU's memory. The data takes a detour through
    /// the host, because the driver's kernel would wait milliseconds for its context's turn on the
    /// GPU.
    ///
    /// # Safety
    /// As for `copy`.
    pub unsafe fn copy_within(&mut self, from: u64, to: u64, bytes: u64) -> Result<u64> {
        for done in (0..bytes).step_by(self.staging.bytes as usize) {
            let length = (bytes - done).min(self.staging.bytes);
            // SAFETY: the caller's promise.
            unsafe {
                self.copy(from + done, self.staging.address, length)?;
                self.copy(self.staging.address, to + done, length)?;
            }
        }
        Ok(self.queued)
    }

    /// Adds to a word in the GPU's memory, and waits for that.
    ///
    /// # Safety
    /// The word is valid, and nothing else writes it meanwhile.
    pub unsafe fn add(&mut self, address: u64, value: u64) -> Result<()> {
        // SAFETY: the caller's promise, and no copy uses the staging memory while the host does.
        with_relaxed_capture(|| unsafe {
            self.copy(address, self.staging.address, 8)?;
            self.stream.synchronize()?;
            self.staging.word(0).fetch_add(value, std::sync::atomic::Ordering::SeqCst);
            self.copy(self.staging.address, address, 8)?;
            self.stream.synchronize()
        })
    }

    /// The number of the last copy that is known to have ended. This does not wait.
    pub fn ended(&mut self) -> Result<u64> {
        if self.ended == self.queued {
            return Ok(self.ended);
        }
        let (stream, event) = (self.stream.raw()?, self.event.raw as _);
        // SAFETY: the stream and the event are alive.
        with_relaxed_capture(|| unsafe {
            if self.recorded == self.ended {
                cuda!(cuEventRecord(event, stream))?;
                self.recorded = self.queued;
            }
            match sys::cuEventQuery(event) {
                sys::CUresult::CUDA_ERROR_NOT_READY => {}
                result => self.ended = check("a copy", result).map(|()| self.recorded)?,
            }
            Ok(self.ended)
        })
    }
}
