//! Allocates plain GPU memory from a stream-ordered pool.
//!
//! An ordinary `cuMemFree` waits for all work on the GPU. That can deadlock, because a peer's
//! kernel on the same GPU may be waiting for the rank that is freeing. A stream-ordered free does
//! not wait.

use std::sync::Arc;

use cudarc::driver::sys;

use super::driver::{Cleanup, Context, cuda, output};
use super::stream::Stream;
use crate::device::memory::Memory;
use crate::error::{Error, Result, out_of_memory};

pub const PINNED: sys::CUmemAllocationType =
    sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;

pub fn sized(bytes: u64) -> impl Fn(Error) -> Error {
    move |error| {
        if let Error::OutOfMemory(_) = error { out_of_memory(bytes, "the GPU's") } else { error }
    }
}

/// The pool from which one rank allocates plain memory.
pub struct Pool {
    raw: usize,
    owner: Arc<Cleanup>,
}

impl Pool {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let keep = context.clone();
        // SAFETY: zero is the default of every other field, and the pool is destroyed once.
        unsafe {
            let mut properties = std::mem::MaybeUninit::<sys::CUmemPoolProps>::zeroed();
            (&raw mut (*properties.as_mut_ptr()).allocType).write(PINNED);
            (&raw mut (*properties.as_mut_ptr()).location).write(context.location());
            let raw = output(|raw| cuda!(cuMemPoolCreate(raw, properties.as_ptr())))? as usize;
            let owner =
                Cleanup::new(move || keep.bind().and_then(|()| cuda!(cuMemPoolDestroy(raw as _))));
            // The pool never returns memory to the system, because that would wait for the GPU as
            // an ordinary free does.
            let (threshold, mut never) =
                (sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
            cuda!(cuMemPoolSetAttribute(raw as _, threshold, (&raw mut never).cast()))?;
            Ok(Self { raw, owner: Arc::new(owner) })
        }
    }

    /// Creates a stream on which the pool's memory may be freed. The stream keeps the pool, because
    /// the driver crashes or hangs if two threads destroy the two at once, and another rank's
    /// thread may be the last to hold the stream.
    pub fn stream(&self, context: &Arc<Context>) -> Result<Stream> {
        Stream::outlived_by(context, Some(self.owner.clone()))
    }

    /// Allocates memory in stream order on `stream`. When the result is dropped, the memory is
    /// freed in stream order on `user`, which must come from [`Self::stream`].
    ///
    /// # Safety
    /// `stream` is alive.
    pub unsafe fn allocate(
        &self,
        bytes: u64,
        stream: sys::CUstream,
        user: &Stream,
    ) -> Result<Memory> {
        let raw = self.raw as _;
        // SAFETY: the pool is alive, and the rest is the caller's promise.
        let address = unsafe {
            output(|address| cuda!(cuMemAllocFromPoolAsync(address, bytes as usize, raw, stream)))
        };
        let address = address.map_err(sized(bytes))?;
        let user = user.clone();
        let owner = Cleanup::new(move || {
            // SAFETY: the memory is freed once, after the work that is queued on `user`.
            unsafe { cuda!(cuMemFreeAsync(address, user.raw()?)) }
        });
        Ok(Memory::new(address, bytes, Arc::new(owner)))
    }
}
