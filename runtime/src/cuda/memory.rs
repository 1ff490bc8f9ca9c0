//! GPU memory that can be freed without stalling.
//!
//! An ordinary free waits for the whole GPU, where a peer's kernel may be waiting for this very
//! rank. So plain buffers come from a stream-ordered pool, and a dropped window is unmapped only at
//! the next meeting of all ranks.

use std::sync::{Arc, Mutex};

use cudarc::driver::sys;

use super::Stream;
use super::driver::{Cleanup, Context, cuda, output};
use crate::device::Memory;
use crate::error::{Error, Result, out_of_memory};

const PINNED: sys::CUmemAllocationType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;

fn sized(bytes: u64) -> impl Fn(Error) -> Error {
    move |error| {
        if let Error::OutOfMemory(_) = error { out_of_memory(bytes, "the GPU's") } else { error }
    }
}

/// One rank's plain memory.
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
            // Giving memory back to the system is a free like any other.
            let (threshold, mut never) =
                (sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
            cuda!(cuMemPoolSetAttribute(raw as _, threshold, (&raw mut never).cast()))?;
            Ok(Self { raw, owner: Arc::new(owner) })
        }
    }

    /// Allocates in the order of `stream`, and frees in the order of `user`.
    pub fn allocate(&self, bytes: u64, stream: &Stream, user: &Stream) -> Result<Memory> {
        let (raw, stream) = (self.raw as _, stream.raw()?);
        // SAFETY: the pool and the stream are alive.
        let address = unsafe {
            output(|address| cuda!(cuMemAllocFromPoolAsync(address, bytes as usize, raw, stream)))
        };
        let address = address.map_err(sized(bytes))?;
        let (user, pool) = (user.clone(), self.owner.clone());
        let owner = Cleanup::new(move || {
            let _outlives_the_free = pool;
            // SAFETY: the memory is freed once, after the work queued on it.
            unsafe { cuda!(cuMemFreeAsync(address, user.raw()?)) }
        });
        Ok(Memory { address, stride: 0, _owner: Arc::new(owner) })
    }
}

/// The windows of a group of ranks.
pub struct Windows {
    /// What undoes the windows that have been dropped, in the order to run it.
    dropped: Mutex<Vec<Cleanup>>,
    /// Each rank's.
    pub contexts: Vec<Arc<Context>>,
    pub gpus: usize,
}

impl Windows {
    pub fn new(contexts: Vec<Arc<Context>>, gpus: usize) -> Self {
        Self { dropped: Mutex::default(), contexts, gpus }
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: each context is bound just before.
        self.contexts[..self.gpus]
            .iter()
            .try_for_each(|gpu| gpu.bind().and_then(|()| unsafe { cuda!(cuCtxSynchronize()) }))
    }

    fn unmap_dropped(&self) -> Result<()> {
        self.synchronize()?;
        self.dropped.lock().expect("nothing panics under it").clear();
        Ok(())
    }

    /// Maps zeroed memory of every rank side by side, for all GPUs to use. All ranks must be
    /// meeting.
    pub fn allocate(self: &Arc<Self>, bytes: u64) -> Result<Memory> {
        self.unmap_dropped()?;
        let mut undo = Vec::new();
        let mapped = self.map(bytes, &mut undo).map_err(sized(bytes * self.contexts.len() as u64));
        undo.reverse();
        let (address, stride) = mapped?;
        let windows = self.clone();
        let owner = Cleanup::new(move || {
            windows.dropped.lock().expect("nothing panics under it").extend(undo);
            Ok(())
        });
        Ok(Memory { address, stride, _owner: Arc::new(owner) })
    }

    fn map(&self, bytes: u64, undo: &mut Vec<Cleanup>) -> Result<(u64, u64)> {
        let properties = |context: &Context| sys::CUmemAllocationProp {
            type_: PINNED,
            requestedHandleTypes: sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
            location: context.location(),
            win32HandleMetaData: std::ptr::null_mut(),
            // SAFETY: these are plain integers.
            allocFlags: unsafe { std::mem::zeroed() },
        };
        let access = |context: &Arc<Context>| sys::CUmemAccessDesc {
            location: context.location(),
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        let access: Vec<_> = self.contexts[..self.gpus].iter().map(access).collect();
        let recommended =
            sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED;

        // SAFETY: this is the driver's sequence for virtual memory, and `undo` reverses each step
        // once.
        unsafe {
            let granule = output(|size| {
                cuda!(cuMemGetAllocationGranularity(
                    size,
                    &properties(&self.contexts[0]),
                    recommended
                ))
            })?;
            let stride = (bytes as usize).next_multiple_of(granule);
            let total = stride * self.contexts.len();
            let base = output(|base| cuda!(cuMemAddressReserve(base, total, granule, 0, 0)))?;
            undo.push(Cleanup::new(move || cuda!(cuMemAddressFree(base, total))));
            for (context, address) in self.contexts.iter().zip((base..).step_by(stride)) {
                context.bind()?;
                let handle =
                    output(|handle| cuda!(cuMemCreate(handle, stride, &properties(context), 0)))?;
                undo.push(Cleanup::new(move || cuda!(cuMemRelease(handle))));
                cuda!(cuMemMap(address, stride, 0, handle, 0))?;
                undo.push(Cleanup::new(move || cuda!(cuMemUnmap(address, stride))));
                cuda!(cuMemSetAccess(address, stride, access.as_ptr(), access.len()))?;
                cuda!(cuMemsetD8_v2(address, 0, stride))?;
            }
            self.synchronize()?;
            Ok((base, stride as u64))
        }
    }
}

impl Drop for Windows {
    fn drop(&mut self) {
        super::driver::report(self.unmap_dropped());
    }
}
